// What changed between another recording and this one.

import { get, getAll } from "./api.js";
import { fill, h } from "./dom.js";
import { Feed } from "./feed.js";
import { count, date, duration, matches, percent, processName, signed } from "./format.js";
import { recordingList } from "./page_recordings.js";
import { patch } from "./patch.js";
import { changed, link, remember, setting } from "./route.js";
import { Table, numbers } from "./table.js";
import { card, chips, empty, figure, notice, searchBox } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

/** @type {Record<string, string>} */
const TONES = { slower: "bad", added: "bad", faster: "good", removed: "good" };

/** @param {number} value */
const points = (value) =>
  value >= 1e6 ? "any" : signed(value, (size) => (size < 999.95 ? percent(size / 100) : `${count(size)}%`));
/** @param {Change} change */
const moved = ({ base_ns, new_ns, verdict }) => (verdict === "too_few" ? null : (new_ns ?? 0) - (base_ns ?? 0));
/** @param {Change} change */
const interval = ({ low_percent: low, high_percent: high }) =>
  low == null || high == null ? "" : `${points(low)} to ${points(high)}`;
/** @param {Change} change @param {string} text */
const toned = ({ verdict }, text) => h("span", { class: TONES[verdict] ?? "muted" }, text);
/** @param {Change} change */
const verdict = (change) => toned(change, change.verdict.replaceAll("_", " "));

/** @param {Context} context */
export function comparePage(context) {
  const base = encodeURIComponent(setting("base"));
  if (!base) {
    const none = () =>
      empty(
        "There is nothing to compare with",
        "It takes a second recording in the same store. ",
        h("code", {}, "layerscope import FILE"),
        " adds one.",
      );
    return [
      recordingList(context.signal, {
        title: "Choose the base",
        target: (id) => changed({ base: id, q: null, sort: null, offset: null }),
        without: context.id,
        none,
      }),
    ];
  }
  const [sides, answer, notes, message] = [
    h("span", { class: "controls" }),
    h("div"),
    h("div", { class: "notices" }),
    h("div"),
  ];
  const other = new Feed(
    context.signal,
    () => get(`recordings/${base}`),
    (/** @type {About} */ about) => {
      if (base === "latest" || about.id.startsWith(base)) remember({ base: about.id });
      fill(sides, side("Base", about), "→", side("New", context.about));
      swap.href = link(encodeURIComponent(setting("base")), "compare", { base: context.id });
    },
  );
  /** @type {Diff | null} */
  let diff = null;
  const table = new Table(
    columns(() => diff),
    { setting: "sort", key: (row) => `${row.network} ${row.title} ${row.device_time}` },
  );
  const showRows = () => {
    const rows = diff?.rows.filter((row) => matches(setting("q"), row.title, row.op, row.verdict)) ?? [];
    table.show(rows);
    patch(message, diff && !rows.length && empty(setting("q") ? "No layer matches" : "No layers to compare"));
  };
  const feed = context.feed(
    () =>
      getAll(
        `recordings/${context.id}/diff`,
        Object.fromEntries(["base", "warmup", "where", "split"].map((name) => [name, setting(name)])),
      ),
    (/** @type {Diff} */ found) => {
      diff = found;
      patch(
        answer,
        ...found.inferences.map((change) => whole(change, found)),
        h("div", { class: "prose" }, found.summary),
      );
      const cut =
        found.rows.length < found.total &&
        notice("note", `Only ${count(found.rows.length)} of ${count(found.total)} layers are shown.`);
      patch(notes, found.loss && notice("loss", found.loss), cut, ...found.notes.map((note) => notice("note", note)));
      showRows();
    },
  );
  const search = searchBox("Filter layers", setting("q"), (q) => {
    remember({ q });
    showRows();
  });
  const swap = h("a", { href: link(base, "compare", { base: context.id }), "data-key": "Swap" }, "Swap");
  const links = [
    swap,
    h("a", { href: changed({ base: null, q: null, sort: null, rows: null }) }, "Choose another base"),
  ];
  other.status.hidden = true; // the comparison fails for the same cause, and says so
  return [
    card(
      "Comparison",
      [sides, h("span", { class: "spacer" }), h("span", { class: "links" }, ...links)],
      feed.status,
      answer,
    ),
    notes,
    card("Layers", [h("span", { class: "spacer" }), search], table.element, message),
  ];
}

/** @param {string} role @param {About} about */
function side(role, about) {
  const name = h("a", { href: link(about.id), title: date(about.started) }, `${processName(about)} ${about.id}`);
  return h("span", {}, h("span", { class: "muted" }, `${role} `), name, " ", ...chips(about.tags));
}

/** @param {Change} change @param {Diff} diff */
function whole(change, diff) {
  const time = (/** @type {number | null} */ ns) => (ns === null ? "unknown" : duration(ns));
  return h(
    "dl",
    { class: "figures" },
    figure("Network", change.network),
    figure(`Base, of ${count(change.base_count ?? 0)}`, time(change.base_ns)),
    figure(`New, of ${count(change.new_count ?? 0)}`, time(change.new_ns)),
    change.change_percent != null && figure("Change", toned(change, points(change.change_percent))),
    interval(change) && figure(`${count(100 * diff.confidence)}% interval`, interval(change)),
    figure("Verdict", verdict(change)),
  );
}

/** @param {() => Diff | null} diff @returns {import("./table.js").Column<Change>[]} */
function columns(diff) {
  /** @type {WeakMap<Diff, number>} */
  const greatest = new WeakMap();
  /** @param {Change} row */
  const difference = (row) => {
    const [by, all] = [moved(row), diff()];
    if (by === null || !all) return null;
    if (!greatest.has(all)) greatest.set(all, Math.max(1, ...all.rows.map((each) => Math.abs(moved(each) ?? 0))));
    const mark = h("i", { class: TONES[row.verdict] ?? "muted", "--by": by / (greatest.get(all) ?? 1) });
    return h("span", { class: "change" }, mark, h("span", {}, signed(by)));
  };
  /** @param {Change} row */
  const backend = (row) =>
    [...new Set([row.base_backend, row.new_backend])].filter(Boolean).join(" → ").replaceAll("ExecutionProvider", "") ||
    null;
  return [
    { title: "Layer", kind: "name", value: (row) => row.title + (row.device_time ? " (device)" : "") },
    {
      title: "Network",
      kind: "brief",
      value: (row) => ((diff()?.inferences.length ?? 0) > 1 ? row.network : null),
      optional: true,
    },
    { title: "Op", kind: "brief", value: (row) => row.op, optional: true },
    { title: "Backend", value: backend, optional: true },
    { title: "Verdict", value: (row) => row.verdict, cell: verdict },
    { title: "Difference", kind: "number", value: moved, cell: difference, optional: true },
    numbers("Base", (row) => row.base_ns, duration),
    numbers("New", (row) => row.new_ns, duration),
    numbers("Change", (row) => row.change_percent, points),
    {
      title: "Interval",
      kind: "number",
      value: (row) => row.low_percent,
      cell: (row) => h("span", { class: "muted" }, interval(row)),
      optional: true,
    },
    numbers("Share", (row) => row.share, percent),
  ];
}
