// The ranking of layers, operators or backends.

import { h } from "./dom.js";
import { count, duration, matches, percent } from "./format.js";
import { distribution, layerDetail } from "./layer_detail.js";
import { setting } from "./route.js";
import { Table, numbers } from "./table.js";
import { isLayer } from "./tree.js";
import { bar, longName } from "./widgets.js";

/** @type {Record<string, string>} */
export const TITLES = { layer: "Layer", block: "Block", op: "Operator", backend: "Backend" };
export const VIEWS = {
  tree: "As a tree",
  layer: "By layer",
  block: "By block",
  op: "By operator",
  backend: "By backend",
};

/** @param {string} title @param {"p50_ns" | "p95_ns" | "p99_ns" | "max_ns"} name */
export const percentile = (title, name) =>
  numbers(title, (/** @type {Partial<Times>} */ row) => (row.count && row.max_ns ? row[name] : null), duration);

/** Time in no layer moves up to its rank, or a long table would hide it. @param {Ranked[]} rows */
function inPlace(rows) {
  const ranked = rows.filter((row) => row.count !== undefined);
  for (const rest of rows.filter((row) => row.count === undefined)) {
    const place = ranked.findIndex((row) => !row.kernel && Math.max(row.self_ns, row.device_ns ?? 0) < rest.self_ns);
    ranked.splice(place < 0 ? ranked.length : place, 0, rest);
  }
  return ranked;
}

export class LayerTable {
  #greatest = 1;
  #zoomed = false;
  #surroundings;
  #table;

  /**
   * @param {string} by @param {import("./layer_detail.js").Surroundings} surroundings
   * @param {(id: string | null) => void} select
   */
  constructor(by, surroundings, select) {
    this.#surroundings = surroundings;
    this.#table = new Table(this.#columns(TITLES[by]), {
      setting: "sort",
      chosen: () => setting("layer"),
      key: (row) => row.id ?? row.name,
      open: (row) => select(row.id === setting("layer") ? null : (row.id ?? null)),
      below: (row) => isLayer(row) && row.id === setting("layer") && layerDetail(row, surroundings),
    });
    this.element = this.#table.element;
  }

  /** Gives those that match the search. @param {Ranked[]} ranking @param {boolean} zoomed */
  show(ranking, zoomed) {
    this.#zoomed = zoomed;
    this.#greatest = ranking.reduce((most, row) => Math.max(most, row.share ?? 0), 1e-9);
    const timed = inPlace(ranking).filter((row) => row.count !== 0 || !row.parent);
    const rows = timed.filter((row) => matches(setting("q"), row.name, row.op, row.backend));
    this.#table.show(rows);
    return rows;
  }

  /** @param {string} title @returns {import("./table.js").Column<Ranked>[]} */
  #columns(title) {
    /** @param {Ranked} row */
    const name = (row) => {
      const kind = row.kernel ? "kernel" : isLayer(row) || row.members !== undefined ? null : "muted";
      return h(
        "span",
        { class: `branch ${kind ?? ""}` },
        longName(row.name),
        row.device_time && h("span", { class: "chip" }, "device"),
      );
    };
    const histogram = (/** @type {Ranked} */ row) =>
      this.#zoomed ? undefined : this.#surroundings.histograms.get(row.id);
    /** @param {Ranked} row */
    const spread = (row) => (histogram(row) && isLayer(row) ? row.p99_ns / (row.p50_ns || 1) : null);
    return [
      { title, kind: "name", value: (row) => row.name, cell: name },
      { title: "Op", kind: "brief", value: (row) => row.op, optional: true },
      { title: "Backend", value: (row) => row.backend?.replaceAll("ExecutionProvider", ""), optional: true },
      {
        title: "Share",
        kind: "number",
        value: (row) => row.share,
        cell: (row) => row.share !== null && bar(row.share / this.#greatest, percent(row.share)),
      },
      numbers("Self", (row) => (row.share === null ? null : row.self_ns), duration),
      numbers("Total", (row) => (row.members === undefined ? null : row.total_ns || null), duration),
      numbers("Device", (row) => row.device_ns || null, duration),
      numbers("Layers", (row) => row.members, count),
      numbers("Count", (row) => row.count, count),
      ...[percentile("p50", "p50_ns"), percentile("p99", "p99_ns"), percentile("Max", "max_ns")],
      numbers("Failed", (row) => row.failed || null, count),
      {
        title: "Distribution",
        kind: "number",
        value: spread,
        cell: (row) => distribution(histogram(row)),
        optional: true,
      },
    ];
  }
}
