// The ranking of layers, operators or backends.

import { embedded } from "./api.js";
import { fill, h } from "./dom.js";
import { count, duration, matches, percent, plural } from "./format.js";
import { distribution, layerDetail } from "./layer_detail.js";
import { changed, go, remember, setting } from "./route.js";
import { Table, numbers } from "./table.js";
import { bar, card, choice, empty, searchBox } from "./widgets.js";

const TITLES = { layer: "Layer", op: "Operator", backend: "Backend" };

/** @param {Ranked} row @returns {row is Layer} */
export const isLayer = (row) => row.id !== undefined;

/** @param {string} title @param {"p50_ns" | "p95_ns" | "p99_ns" | "max_ns"} name */
export const percentile = (title, name) =>
  numbers(title, (/** @type {Partial<Times>} */ row) => (row.count ? row[name] : null), duration);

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
  /** @type {Profile | null} */
  #profile = null;
  /** @type {Map<string | undefined, Histogram>} */
  #histograms = new Map();
  #greatest = 1;
  #message = h("div");
  #total = h("span", { class: "muted" });
  #table;

  /** @param {import("./context.js").Context} context */
  constructor(context) {
    const offered = Object.entries(TITLES).filter(([by]) => !embedded || by === "layer" || by === embedded.by);
    const [by, title] = offered.find(([by]) => by === (setting("by") || embedded?.by)) ?? offered[0];
    this.by = by;
    this.#table = new Table(this.#columns(title), {
      setting: "sort",
      key: (row) => row.id ?? row.name,
      open: (row) => this.#set({ layer: row.id === setting("layer") ? null : row.id }),
      below: (row) => {
        if (!isLayer(row) || row.id !== setting("layer")) return null;
        const graph = h("a", { href: context.link("graph", { layer: row.id }) }, "Show in the graph");
        return layerDetail(row, this.#histograms.get(row.id), h("p", {}, graph));
      },
    });
    const groupings = offered.map(([key, text]) => [key, `By ${text.toLowerCase()}`]);
    const tools = [
      this.#total,
      h("span", { class: "spacer" }),
      offered.length > 1 && choice("Group", groupings, by, (chosen) => go(changed({ by: chosen, sort: null }))),
      searchBox("Filter layers", setting("q"), (q) => this.#set({ q })),
    ];
    const feed = context.feed(
      async () => (by === "layer" ? (await context.distributions()).rows : []),
      (rows) => {
        this.#histograms = new Map(rows.map((row) => [row.id, row]));
        this.show();
      },
    );
    this.element = card("Layers", tools, this.#table.element, this.#message, feed.status);
  }

  /** @param {Profile | null} profile */
  show(profile = this.#profile) {
    this.#profile = profile;
    if (!profile) return;
    this.#greatest = Math.max(1e-9, ...profile.rows.map((row) => row.share ?? 0));
    const q = setting("q");
    const timed = inPlace(profile.rows).filter((row) => row.count !== 0 || !row.parent);
    const rows = timed.filter((row) => matches(q, row.name, row.op, row.backend));
    const share = rows.reduce((sum, row) => sum + (row.share ?? 0), 0);
    const remarks = [
      profile.load_ns > 0 && !q && `loading took ${duration(profile.load_ns)}`,
      q && `${plural(rows.length, "row")}, with ${percent(share)} of the time`,
      timed.length < profile.rows.length &&
        `${plural(profile.rows.length - timed.length, "nested layer")} with no times left out`,
      profile.rows.length < profile.total && `only the first ${count(profile.rows.length)} of ${count(profile.total)}`,
    ];
    fill(this.#total, remarks.filter(Boolean).join("; "));
    this.#table.show(rows);
    const nothing = q
      ? empty("No layer matches", "Try part of a name, an operator or a backend.")
      : empty("No layers were described");
    fill(this.#message, !rows.length && nothing);
  }

  /** @param {Query} settings */
  #set(settings) {
    remember(settings);
    this.show();
  }

  /** @param {string} title @returns {import("./table.js").Column<Ranked>[]} */
  #columns(title) {
    /** @param {Ranked} row */
    const name = (row) => {
      const kind = row.kernel ? "kernel" : isLayer(row) || row.members ? null : "muted";
      return h("span", { class: kind }, row.name, row.device_time && h("span", { class: "chip" }, "device"));
    };
    /** @param {Ranked} row */
    const spread = (row) => (this.#histograms.has(row.id) && isLayer(row) ? row.p99_ns / (row.p50_ns || 1) : null);
    return [
      { title, kind: "name", value: (row) => row.name, cell: name },
      { title: "Op", value: (row) => row.op, optional: true },
      { title: "Backend", value: (row) => row.backend, optional: true },
      {
        title: "Share",
        kind: "number",
        value: (row) => row.share,
        cell: (row) => row.share !== null && bar(row.share / this.#greatest, percent(row.share)),
      },
      numbers("Self", (row) => (row.share === null ? null : row.self_ns), duration),
      numbers("Device", (row) => row.device_ns || null, duration),
      numbers("Layers", (row) => row.members, count),
      numbers("Count", (row) => row.count, count),
      ...[percentile("p50", "p50_ns"), percentile("p99", "p99_ns"), percentile("Max", "max_ns")],
      numbers("Failed", (row) => row.failed || null, count),
      {
        title: "Distribution",
        kind: "number",
        value: spread,
        cell: (row) => distribution(this.#histograms.get(row.id)),
        optional: true,
      },
    ];
  }
}
