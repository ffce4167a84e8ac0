// How near each block comes to the machine's limit, and what it holds in memory.

import { embedded } from "./api.js";
import { fill, h } from "./dom.js";
import { duration, percent, scaled } from "./format.js";
import { patch } from "./patch.js";
import { flopsPerSecond, ofLimit, roofline } from "./roofline.js";
import { changed, go, named, remember, setting } from "./route.js";
import { Table, numbers } from "./table.js";
import { card } from "./widgets.js";

const FIRST_ROWS = 12;
const BOUNDS = ["compute", "memory", "overhead"];

/** @param {import("./context.js").Context} context */
export function efficiencyPage(context) {
  const [parts, facts, holdings] = [h("div", { class: "page" }), h("div"), memoryTable()];
  /** @type {Map<string, ReturnType<typeof partCard>>} */
  const cards = new Map();
  const by = embedded ? embedded.by : setting("by") || "layer";
  const feed = context.feed(
    () => context.get("costs", { ...context.asked, by, ...named("peak_gflops", "peak_gbytes") }),
    (/** @type {Costs} */ costs) => {
      const shown = costs.parts.map((part, place) => {
        const own = cards.get(part.title) ?? partCard(part.title, place);
        cards.set(part.title, own);
        own.show(part);
        return own.element;
      });
      if (shown.length !== parts.childElementCount || shown.some((each, place) => each !== parts.children[place]))
        fill(parts, ...shown);
      patch(facts, ...sentences(costs.memory.lines));
      holdings.show(costs.memory.blocks.rows);
    },
  );
  return [feed.status, parts, card("Memory", [], facts, holdings.element)];
}

/** @param {string[]} lines */
const sentences = (lines) => lines.map((line) => h("p", { class: "fact" }, line[0].toUpperCase() + line.slice(1)));

/** @param {string} title @param {number} place */
function partCard(title, place) {
  const [facts, chart] = [h("div"), h("div")];
  /** @type {Efficiency | null} */
  let efficiency = null;
  const key = (/** @type {Rate} */ rate) => `${rate.name} ${rate.layers[0]}`;
  function draw() {
    const chosen = efficiency?.blocks.rows.find((rate) => key(rate) === setting("block"));
    const legend = BOUNDS.map((bound) => h("span", { class: bound }, bound));
    patch(
      chart,
      efficiency?.dots.rows.length ? roofline(efficiency, chosen ? new Set(chosen.layers) : null) : null,
      efficiency?.roofs.length ? h("p", { class: "bounds muted" }, "Each dot is a layer, bound by", ...legend) : null,
    );
  }
  const open = (/** @type {Rate} */ rate) => {
    remember({ block: setting("block") === key(rate) ? null : key(rate) });
    draw();
  };
  const table = new Table(rateColumns(), { setting: `rate${place}_sort`, key, open, first: FIRST_ROWS });
  const tools = place || embedded ? [] : [h("span", { class: "spacer" }), ...peakFields()];
  const body = h("div", { class: "roofed" }, chart, table.element);
  return {
    element: card(title ? `Efficiency, ${title}` : "Efficiency", tools, facts, body),
    /** @param {Costs["parts"][number]} part */
    show(part) {
      efficiency = part.efficiency;
      patch(facts, ...sentences(part.lines));
      table.show(efficiency?.blocks.rows ?? []);
      draw();
    },
  };
}

/** For a device that has not been calibrated. */
function peakFields() {
  const fields = { peak_gflops: "Peak GFLOP/s", peak_gbytes: "Peak GB/s" };
  return Object.entries(fields).map(([name, label]) => {
    const onchange = (/** @type {{currentTarget: HTMLInputElement}} */ event) =>
      go(changed({ [name]: Number(event.currentTarget.value) > 0 ? event.currentTarget.value : null }));
    const about = { type: "number", min: 0, step: "any", placeholder: label, "aria-label": label, "data-key": label };
    return h("input", { ...about, class: "peak", value: setting(name), onchange });
  });
}

/** @returns {import("./table.js").Column<Rate>[]} */
function rateColumns() {
  /** @param {string} title @param {(rate: Rate) => number} value */
  const rate = (title, value) => ({
    ...numbers(title, (/** @type {Rate} */ row) => value(row) || null, scaled),
    cell: (/** @type {Rate} */ row) => (value(row) ? `${row.estimated ? "~" : ""}${scaled(value(row))}` : ""),
  });
  return [
    { title: "Block", kind: "name", value: (row) => row.name },
    { title: "Bound", value: (row) => row.bound, optional: true },
    numbers("Time", (row) => row.time_ns, duration),
    rate("FLOP/s", flopsPerSecond),
    rate("B/s", (row) => (1e9 * (row.bytes ?? 0)) / (row.time_ns || 1)),
    numbers("Of limit", ofLimit, percent),
    numbers("Saving", (row) => row.saving_ns, duration),
  ];
}

function memoryTable() {
  const bytes = (/** @type {number} */ value) => scaled(value, "B");
  /** @type {import("./table.js").Column<Holding>[]} */
  const columns = [
    { title: "Block", kind: "name", value: (row) => row.name },
    { title: "Op", kind: "brief", value: (row) => row.op, optional: true },
    numbers("Parameters", (row) => row.parameters || null, scaled),
    numbers("Weights", (row) => row.weight_bytes || null, bytes),
    numbers("Activations", (row) => row.activation_bytes || null, bytes),
  ];
  return new Table(columns, { setting: "memory_sort", key: (row) => `${row.name} ${row.layers[0]}`, first: FIRST_ROWS });
}
