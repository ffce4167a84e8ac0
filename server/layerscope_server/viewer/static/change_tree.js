// A comparison's layers: an icicle coloured by change, above the folded tree or a list of self times.

import {
  backends,
  changeColumns,
  greatest,
  interval,
  isClear,
  legend,
  moved,
  paint,
  points,
  verdict,
} from "./changes.js";
import { fill, h } from "./dom.js";
import { count, duration } from "./format.js";
import { Icicle } from "./icicle.js";
import { TITLES, VIEWS } from "./layer_table.js";
import { patch } from "./patch.js";
import { changed, go, remember, setting } from "./route.js";
import { block, leadTo, nested } from "./tree.js";
import { TreeTable } from "./tree_table.js";
import { card, choice, empty, figure, searchBox } from "./widgets.js";

/** A tree is opened where it changed, and after that where the time is. */
const UNCHANGED_WEIGHT = 0.1;

const changeOf = (/** @type {Block} */ { change }) => /** @type {Change} */ (change);
const time = (/** @type {number | null} */ ns) => (ns === null ? "none" : duration(ns));

/** @type {import("./icicle.js").Look} */
const LOOK = {
  label: "Change by block",
  figure(each) {
    const change = changeOf(each);
    const isTold = isClear(change) || change.verdict === "no_interval";
    return isTold && change.change_percent != null ? points(change.change_percent) : verdict(change);
  },
  isQuiet: (each) => !isClear(changeOf(each)),
  tip(each) {
    const change = changeOf(each);
    const within = interval(change) && ` (${interval(change)})`;
    const size = change.change_percent == null ? "" : `: ${points(change.change_percent)}${within}`;
    return [`${time(change.base_ns)} → ${time(change.new_ns)}`, verdict(change) + size];
  },
  paint: (each) => paint(changeOf(each)),
};

/** Gives the outermost blocks, and all. @param {ChangeRow[]} rows @param {Change | null} rest */
function blocksOf(rows, rest) {
  const most = rows.reduce((found, row) => Math.max(found, row.new_count ?? 0), 1);
  /** A layer that runs in few inferences has that much less of the width. @param {Change} change */
  const made = (change) => ({
    ...{ op: change.op, backend: backends(change), count: 1, change },
    total_ns: change.device_time ? 0 : (change.new_ns ?? 0) * Math.min(1, (change.new_count ?? most) / most),
  });
  const blocks = rows.map((row) => {
    const { key, title, depth = 0, twins = 1 } = row;
    const name = row.list === "tree" ? row.name : title;
    return block({ key, name, label: title, depth, repeats: twins, ...made(row) });
  });
  const others = rest ? [block({ key: "rest", name: rest.title, isRest: true, ...made(rest) })] : [];
  const [outermost, all] = [
    [...nested(blocks), ...others],
    [...blocks, ...others],
  ];
  // Trimmed means do not quite add up, and a block must be as wide as what is in it.
  const sum = (/** @type {Block[]} */ some) => some.reduce((total, each) => total + each.total_ns, 0);
  for (const each of blocks.toReversed()) each.total_ns = Math.max(each.total_ns, sum(each.children));
  const whole = sum(outermost) || 1;
  for (const each of all) each.share = each.total_ns / whole;
  leadTo(all, (each) => {
    const change = changeOf(each);
    return (isClear(change) ? Math.abs(moved(change) ?? 0) / whole : 0) + UNCHANGED_WEIGHT * change.share;
  });
  return [outermost, blocks];
}

/** @param {Block} each */
function detail(each) {
  const change = changeOf(each);
  const facts = [
    change.base_name && figure("Was named", change.base_name),
    change.op && figure("Op", change.op),
    each.backend && figure("Backend", each.backend),
    change.base_count != null && figure("Inferences in the base", count(change.base_count)),
    change.new_count != null && figure("In the new", count(change.new_count)),
  ];
  return h("div", { class: "detail" }, h("div", {}, h("b", {}, each.name), h("dl", {}, ...facts)));
}

/** @param {number} confidence */
export function changeTree(confidence) {
  const view = Object.hasOwn(VIEWS, setting("by")) ? setting("by") : "tree";
  /** @type {import("./changes.js").Scale} */
  const scale = { greatest_ns: 0, fails: () => false };
  /** @type {[Block[], Block[]]} */
  let [drawn, listed] = [[], []];
  const [remark, tools, message] = [h("span", { class: "muted" }), h("span", { class: "controls" }), h("div")];
  /** @param {Query} settings */
  function set(settings) {
    remember(settings);
    draw();
  }
  const select = (/** @type {string | null} */ layer) => set({ layer });
  const table = new TreeTable(
    [
      { title: "Op", kind: "brief", value: (each) => each.op, optional: true },
      ...changeColumns(changeOf, confidence, scale),
    ],
    { select, detail },
    TITLES[view],
  );
  const icicle = new Icicle((each) => {
    table.reveal(each);
    select(each.isRest ? null : each.key);
  }, LOOK);
  const key = legend();
  function draw() {
    icicle.show(drawn, listed);
    key.hidden = !icicle.element.childElementCount;
    const found = table.show(drawn, listed);
    const nothing = setting("q") ? !found.length && "No layer matches" : !listed.length && "No layers to compare";
    patch(message, nothing && empty(nothing));
  }
  const search = searchBox("Filter layers", setting("q"), (q) => set({ q }));
  const heading = [remark, h("span", { class: "spacer" }), tools, search];
  const element = card("Layers", heading, icicle.element, key, table.element, message);
  element.classList.add("changes");

  /** @param {Comparison} comparison @param {NetworkDiff} network @param {(change: Change) => boolean} fails */
  function show({ rows }, network, fails) {
    const tree = rows.filter((row) => row.list === "tree");
    const asTree = tree.length > 0 && view === "tree";
    const shown = asTree ? tree : rows.filter((row) => row.list === "layers" && !row.compared_in);
    [drawn, listed] = blocksOf(shown, network.no_layer);
    Object.assign(scale, { greatest_ns: greatest(drawn.concat(listed).map(changeOf)), fails });
    const times = asTree ? "A block's time includes what is inside it." : "Times are self times.";
    patch(remark, `${times} Share is on the side where it is greater.`);
    const open = (/** @type {string} */ by) => go(changed({ by, sort: null, rows: null, root: null, layer: null }));
    const views = choice("Group", Object.entries(VIEWS), view, open);
    if (!tools.childElementCount) fill(tools, ...(asTree ? table.buttons() : []), views);
    draw();
  }
  return { element, show };
}
