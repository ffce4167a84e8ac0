// What changed between two sides, each of one recording or several.

import { getAll } from "./api.js";
import { changedCard, editsCard } from "./change_lists.js";
import { changeTree } from "./change_tree.js";
import { between, changeColumns, greatest, interval, points, toned, verdict } from "./changes.js";
import { fill, h } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { TITLES } from "./layer_table.js";
import { patch } from "./patch.js";
import { changed, go, named, setting } from "./route.js";
import { Sides } from "./sides.js";
import { Table } from "./table.js";
import { card, figure, longName, notice } from "./widgets.js";

/** @type {Record<string, string>} */
const OUTCOMES = { passed: "good", failed: "bad", undecided: "slower" };
const ASKED = ["base", "new", "warmup", "where", "split", "relative", "fail_above", "network", "part"];

/** @param {import("./context.js").Context} context */
export function comparePage(context) {
  const sides = new Sides(context);
  if (!setting("base")) return [card("Sides", [], sides.element), sides.list()];
  const [summary, networks, whole] = [h("div", { class: "prose" }), h("div", { class: "networks" }), h("div")];
  const [notes, cards] = [h("div", { class: "notices" }), h("div", { class: "page" })];
  /** @type {ReturnType<typeof changeTree>[] | undefined} */
  let parts;
  const by = Object.hasOwn(TITLES, setting("by")) ? setting("by") : null;
  const feed = context.feed(
    () => getAll(`recordings/${context.id}/compare`, { ...named(...ASKED), by }),
    (/** @type {Comparison} */ found) => {
      const { outcome, confidence, rows, total } = found;
      const network = found.networks[found.part ?? 0];
      const fails = failing(found);
      sides.show(found);
      const check = outcome && h("b", { class: OUTCOMES[outcome] }, `Check ${outcome}. `);
      patch(summary, h("p", { class: "summary" }, check, found.summary), h("p", { class: "muted" }, found.method));
      fill(networks, found.networks.length > 1 && networkTable(found, fails));
      patch(whole, ...(network ? about(network, confidence, fails) : []));
      const cut =
        rows.length < total && notice("note", `Only ${count(rows.length)} of ${count(total)} rows are shown.`);
      patch(notes, found.loss && notice("loss", found.loss), cut, ...found.notes.map((note) => notice("note", note)));
      cards.hidden = !network;
      if (!network) return;
      if (!parts) {
        parts = [changeTree(confidence), changedCard(confidence), editsCard()];
        fill(cards, ...parts.map((part) => part.element));
      }
      for (const part of parts) part.show(found, network, fails);
    },
  );
  return [card("Comparison", [], sides.element, feed.status, summary, networks, whole), notes, cards];
}

/** Only what the summary counts is marked as failing. @param {Comparison} found */
function failing({ outcome, rows }) {
  const identity = (/** @type {Change} */ { kind, name, device_time }) => `${kind} ${device_time} ${name}`;
  const counted = new Set(rows.filter((row) => row.list === "changed").map(identity));
  return (/** @type {Change} */ change) =>
    Boolean(outcome && change.regressed && (!("list" in change) || counted.has(identity(change))));
}

/** A row opens its network, or its phase of one. @param {Comparison} found @param {(change: Change) => boolean} fails */
function networkTable({ networks, part, confidence }, fails) {
  const scale = { greatest_ns: greatest(networks.map((each) => each.inference)), fails };
  /** @param {NetworkDiff} row */
  const name = (row) => h("span", { "aria-current": row === networks[part ?? 0] && "true" }, longName(row.name));
  /** @type {import("./table.js").Column<NetworkDiff>[]} */
  const columns = [
    { title: "Network", kind: "name", value: (row) => row.name, cell: name },
    ...changeColumns((/** @type {NetworkDiff} */ row) => row.inference, confidence, scale),
  ];
  const table = new Table(columns, {
    setting: "network_sort",
    key: (row) => `network ${networks.indexOf(row)}`,
    open: (row) => go(changed({ part: networks.indexOf(row), root: null, layer: null, open: null })),
    first: 12,
  });
  table.show(networks);
  return table.element;
}

/** @param {NetworkDiff} network @param {number} confidence @param {(change: Change) => boolean} fails */
function about(network, confidence, fails) {
  const { inference, outlook, edits, token, work_change } = network;
  const time = (/** @type {number | null} */ ns) => (ns === null ? "unknown" : duration(ns));
  const fromTo = (/** @type {Change} */ change) =>
    `from ${time(change.base_ns)} to ${time(change.new_ns)}: ${points(change.change_percent ?? 0)} ` +
    `(${interval(change)}), ${fails(change) ? "which fails the check" : verdict(change)}`;
  const figures = [
    figure("Network", network.name),
    figure("Base", time(inference.base_ns)),
    figure("New", time(inference.new_ns)),
    inference.change_percent != null && figure("Change", toned(inference, points(inference.change_percent))),
    interval(inference) && figure(`${count(100 * confidence)}% interval`, interval(inference)),
    figure("Verdict", fails(inference) ? h("span", { class: "bad" }, "fails") : toned(inference, verdict(inference))),
  ];
  const was = network.base_name === network.name ? "" : ` of ${network.base_name}`;
  const facts = [
    network.means === "inference"
      ? `The base has ${plural(network.base_runs, "run")}${was}, and the new side ${count(network.new_runs)}.`
      : `The base has ${plural(inference.base_count ?? 0, "inference")}${was} in ${plural(network.base_runs, "run")}, ` +
        `and the new side ${count(inference.new_count ?? 0)} in ${count(network.new_runs)}.`,
    outlook &&
      `These runs show ${between(outlook.seen_low_percent, outlook.seen_high_percent)}, and the new is the slower in ` +
        `${count(100 * outlook.slower_share)}% of pairs of inferences. A rerun might show ` +
        between(outlook.rerun_low_percent, outlook.rerun_high_percent) +
        (network.between_runs ? "." : ", by a guess from their drift."),
    edits && `By its edits alone, the inference would go ${fromTo(edits)}.`,
    token && `With the time between steps, a token goes ${fromTo(token)}.`,
    ...network.remarks.map((remark) => `${remark[0].toUpperCase()}${remark.slice(1)}.`),
  ];
  const rest = network.equal_work ? "Only equal work is compared." : "No work is equal, so no layer is blamed.";
  return [
    h("dl", { class: "figures" }, ...figures),
    h("div", { class: "prose muted" }, ...facts.map((fact) => fact && h("p", {}, fact))),
    work_change && notice("finding", `The work changed: ${work_change}. ${rest}`),
  ];
}
