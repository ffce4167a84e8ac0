// The overview's layers: an icicle above a table. Both follow the chart's zoom, the conditions and the search.

import { ApiError, embedded } from "./api.js";
import { blockColumns } from "./block_columns.js";
import { fill, h } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";
import { Icicle } from "./icicle.js";
import { blockDetail } from "./layer_detail.js";
import { LayerTable, VIEWS } from "./layer_table.js";
import { patch } from "./patch.js";
import { changed, go, remember, setting } from "./route.js";
import { Tree, isMatch } from "./tree.js";
import { TreeTable } from "./tree_table.js";
import { card, choice, empty, searchBox } from "./widgets.js";
import { inView } from "./zoomed.js";

const SETTLE_MS = 120;

/** @param {import("./context.js").Context} context @param {import("./axis.js").Axis} axis */
export function layersCard(context, axis) {
  const offered = Object.entries(VIEWS).filter(([by]) => !embedded || ["tree", "layer", embedded.by].includes(by));
  const wanted = setting("by") || (embedded && embedded.by !== "layer" ? embedded.by : "tree");
  const view = offered.some(([by]) => by === wanted) ? wanted : "tree";
  const by = view === "tree" ? "layer" : view;
  /** @type {import("./layer_detail.js").Surroundings} */
  const surroundings = { histograms: new Map(), link: (layer) => context.link("graph", { layer }) };
  const [remarks, treeTools, body, message] = [
    h("span", { class: "muted" }),
    h("span", { class: "controls" }),
    h("div"),
    h("div"),
  ];
  /** @type {(Awaited<ReturnType<typeof load>> & {tree: Tree}) | undefined} */
  let known;

  /** @param {Query} settings */
  function set(settings) {
    remember(settings);
    draw();
  }
  const select = (/** @type {string | null} */ layer) => set({ layer });
  const ranking = new LayerTable(by, surroundings, select);
  const treeTable = new TreeTable(blockColumns(), { select, detail: (block) => blockDetail(block, surroundings) });
  const icicle = new Icicle((block) => {
    treeTable.reveal(block);
    select(block.isRest ? null : block.key);
  });

  async function load() {
    const [whole, grouped, shape] = await Promise.all([context.profile(), context.profile(by), context.tree()]);
    const cut = grouped.total - grouped.rows.length;
    const base = { shape: shape.rows, load_ns: whole.load_ns, cut, untimed: whole.why_no_layers };
    const unzoomed = { ...base, layers: whole.rows, rows: grouped.rows, zoomed: false };
    if (whole.averages) return { ...unzoomed, remark: "in the average inference" };
    if (axis.whole || !whole.inferences.count) return { ...unzoomed, remark: "" };
    try {
      const layers = await inView(context, axis, "layer", whole.rows);
      const { rows } = by === "layer" ? layers : await inView(context, axis, by, grouped.rows);
      const remark = `of ${plural(layers.inferences, "inference")} ${embedded ? "in or next to the view" : "in view"}`;
      const isTimed = !layers.inferences || layers.rows.some((row) => row.id && row.count);
      const untimed = base.untimed ?? (isTimed ? null : "No layer was timed in the inferences in view.");
      return { ...base, layers: layers.rows, rows, zoomed: true, remark, untimed };
    } catch (error) {
      if (!embedded || !(error instanceof ApiError)) throw error;
      return { ...unzoomed, remark: "of all inferences, as this file cannot follow the zoom" };
    }
  }

  function draw() {
    if (!known) return;
    const [{ tree }, q] = [known, setting("q")];
    // One twin is found by its own name, or picked by its id.
    const isOfOne = (/** @type {Block[]} */ blocks) =>
      blocks.some((block) => (q ? isMatch(block, q) : block.key === setting("layer")));
    const apart = setting("fold") === "0" || (!isOfOne(tree.blocks) && isOfOne(tree.nodes));
    const [outermost, everything] = apart ? [tree.outermostNodes, tree.nodes] : [tree.outermostBlocks, tree.blocks];
    const asTree = view === "tree" && !tree.isFlat && !known.untimed;
    // With no layer times, there may still be named spans or other networks to tell from the rest.
    const timed = known.rows.filter((row) => row.self_ns);
    const rows = !known.untimed ? known.rows : timed.some(({ name }) => name !== "(no layer)") ? timed : [];
    const tops = known.untimed && !rows.length ? [] : [...outermost, ...tree.others];
    icicle.show(tops, everything);
    const found = asTree ? treeTable.show(tops, everything) : ranking.show(rows, known.zoomed);
    const share = found.reduce((sum, row) => sum + (row.share ?? 0), 0);
    const said = [
      known.remark,
      known.load_ns > 0 && !q && !known.zoomed && `loading took ${duration(known.load_ns)}`,
      q && `${plural(found.length, "row")}, with ${percent(share)} of the time`,
      known.cut > 0 && `${count(known.cut)} more are left out`,
    ];
    patch(remarks, said.filter(Boolean).join("; "));
    const table = asTree ? treeTable.element : ranking.element;
    if (!body.contains(table)) fill(body, table);
    treeTools.hidden = !asTree;
    const nothing = q
      ? !found.length && empty("No layer matches", "Try part of a name, an operator or a backend.")
      : !known.rows.length && empty("No layers were described");
    patch(message, known.untimed ? empty("No layer times", known.untimed) : nothing);
  }

  const feed = context.feed(load, (answer) => {
    known = { ...answer, tree: new Tree(answer.shape, answer.layers) };
    draw();
  });
  const histograms = context.feed(
    async () => (by === "layer" ? (await context.distributions()).rows : []),
    (rows) => {
      surroundings.histograms = new Map(rows.map((row) => [row.id, row]));
      draw();
    },
  );
  histograms.status.hidden = true;
  /** @type {number | undefined} */
  let timer;
  axis.listen(() => {
    clearTimeout(timer);
    if (!axis.following) timer = setTimeout(() => feed.refresh(), SETTLE_MS);
  });
  const fold = h("input", { type: "checkbox", checked: setting("fold") !== "0", "data-key": "fold" });
  fold.onchange = () => go(changed({ fold: fold.checked ? null : 0, open: null, root: null, layer: null }));
  fill(treeTools, h("label", { class: "muted" }, fold, "Fold twins"), ...treeTable.buttons());
  treeTools.hidden = true;
  const tools = [
    remarks,
    h("span", { class: "spacer" }),
    treeTools,
    choice("Group", offered, view, (chosen) => go(changed({ by: chosen, sort: null, rows: null }))),
    searchBox("Filter layers", setting("q"), (q) => set({ q })),
  ];
  return card("Layers", tools, icicle.element, body, message, feed.status);
}
