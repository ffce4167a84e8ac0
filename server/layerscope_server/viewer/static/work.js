// What the inferences were asked to do: generation, requests, and their times by attribute.

import { embedded } from "./api.js";
import { fill, h } from "./dom.js";
import { narrowTo } from "./filters.js";
import { amount, count, duration, percent } from "./format.js";
import { percentile } from "./layer_table.js";
import { patch } from "./patch.js";
import { changed, go, setting } from "./route.js";
import { Scatter } from "./scatter.js";
import { Table, numbers } from "./table.js";
import { bar, card, choice, figure } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

/** @param {Context} context */
export function workCards(context) {
  const [figures, tools, body] = [h("dl", { class: "figures" }), h("span", { class: "controls" }), h("div")];
  const [requests, splits] = [requestTable(), splitTable(context)];
  const [generationCard, requestCard] = [card("Generation", [], figures), card("Requests", [], requests.element)];
  generationCard.hidden = requestCard.hidden = true;
  /** @type {Scatter | undefined} */
  let scatter;
  const feed = context.feed(
    () => context.get("work", { ...context.asked, split: setting("split") }),
    (/** @type {Work} */ work) => {
      generationCard.hidden = !work.generation;
      patch(figures, ...(work.generation ? generationFigures(work.generation) : []));
      requestCard.hidden = !work.requests.length;
      requests.show(work.requests);
      byAttribute.hidden = !work.keys.length && !work.split;
      const whole = work.splits.reduce((sum, split) => sum + split.total_ns, 0) || 1;
      splits.show(work.splits.map((split) => ({ ...split, share: split.total_ns / whole })));
      const plotted = (!embedded && setting("plot")) || work.plotted;
      if (plotted && plotted !== scatter?.key) scatter = new Scatter(context, plotted);
      patch(tools, ...choices(work, plotted));
      const parts = [work.splits.length > 0 && splits.element, scatter?.element].filter(Boolean);
      if (parts.length !== body.childElementCount || parts.some((part, place) => part !== body.children[place]))
        fill(body, ...parts);
      body.className = body.childElementCount > 1 ? "beside" : "";
    },
  );
  const byAttribute = card("By attribute", [h("span", { class: "spacer" }), tools], feed.status, body);
  return [generationCard, requestCard, byAttribute];
}

/** @param {Generation} generation */
function generationFigures(generation) {
  /** @param {string} label @param {Times} times */
  const spread = (label, times) =>
    times.count > 0 &&
    figure(label, duration(times.p50_ns), h("span", { class: "muted" }, ` p99 ${duration(times.p99_ns)}`));
  return [
    spread("Time to first token", generation.first_token),
    spread("Each further token", generation.next_token),
    figure("Tokens a second", amount(generation.tokens_per_second)),
    figure("Outside the model", percent(generation.outside_ns / (generation.total_ns || 1))),
    generation.other_networks_ns > 0 &&
      figure("In other networks", percent(generation.other_networks_ns / (generation.total_ns || 1))),
    figure("Requests", count(generation.requests)),
    figure("Prompt tokens", count(generation.prompt_tokens)),
    figure("Generated", count(generation.generated_tokens)),
  ];
}

/** @param {Work} work @param {string | null} plotted */
function choices({ keys, split }, plotted) {
  if (embedded) return [split && h("span", { class: "muted" }, `Split by ${split}`)];
  /** @param {string} label @param {string} name @param {Work["keys"]} among @param {string | null} chosen */
  const menu = (label, name, among, chosen) => {
    const options = [["", `${label}…`], ...among.map((key) => [key.name, `${label} ${key.name}`])];
    return among.length > 0 && choice(label, options, chosen ?? "", (key) => go(changed({ [name]: key })));
  };
  const numeric = keys.filter((key) => key.numeric);
  return [menu("Split by", "split", keys, split), menu("Plot against", "plot", numeric, plotted)];
}

/** @template {Times} Row @returns {import("./table.js").Column<Row>[]} */
const timeColumns = () => [
  numbers("Total", (row) => row.total_ns, duration),
  numbers("Count", (row) => row.count, count),
  ...[percentile("p50", "p50_ns"), percentile("p99", "p99_ns")],
  numbers("Failed", (row) => row.failed || null, count),
];

/**
 * @template Row
 * @param {string} title @param {(row: Row) => number} value @returns {import("./table.js").Column<Row>}
 */
const shares = (title, value) => ({
  title,
  kind: "number",
  value,
  cell: (row) => bar(value(row), percent(value(row))),
});

function requestTable() {
  /** @type {import("./table.js").Column<Route>[]} */
  const columns = [
    { title: "Request", kind: "name", value: (route) => route.name },
    shares("In inference", (route) => route.inference_ns / (route.total_ns || 1)),
    ...timeColumns(),
  ];
  return new Table(columns, { setting: "request_sort", key: (route) => route.name });
}

/** Opening a row narrows the whole page to it. @param {Context} context */
function splitTable(context) {
  /** @type {import("./table.js").Column<Split & {share: number}>[]} */
  const columns = [
    { title: "Value", kind: "name", value: (split) => split.value ?? "(none)" },
    shares("Share", (split) => split.share),
    ...timeColumns(),
  ];
  /** An `=` that was there would be an alternative to the row's. @param {Split} split */
  const open = ({ where, held }) => {
    if (embedded && !held) return;
    const equality = `${where[0].split(/[!<>]?=/)[0]}=`;
    narrowTo([...context.where.filter((condition) => !condition.startsWith(equality)), ...where]);
  };
  const key = (/** @type {Split} */ split) => split.where.join();
  return new Table(columns, { setting: "split_sort", key, open });
}
