// The network as a graph, beside the details of one block.

import { fill, h } from "./dom.js";
import { count, duration, percent, plural } from "./format.js";
import { Graph } from "./graph.js";
import { blockDetail } from "./layer_detail.js";
import { patch } from "./patch.js";
import { remember, setting } from "./route.js";
import { Tree, isMatch, weight } from "./tree.js";
import { button, card, empty, longName, searchBox } from "./widgets.js";

const LISTED = 12;

/** @param {import("./context.js").Context} context */
export function graphPage(context) {
  /** @type {import("./layer_detail.js").Surroundings} */
  const surroundings = { histograms: new Map() };
  const [side, caption, legend] = [h("aside"), h("span", { class: "muted" }), h("span", { class: "legend muted" })];
  const graph = new Graph(context.signal, refresh);
  const matching = () => graph.layout?.nodes.filter((node) => node.layer && isMatch(node, setting("q"))) ?? [];

  /** @param {string} title @param {Block[]} members @param {(node: Block) => number} [share] */
  function list(title, members, share = (node) => node.share) {
    const items = members.slice(0, LISTED).map((node) => {
      const figure = node.layer?.kernel ? duration(node.device_ns) : percent(share(node));
      const name = node.layer?.name ?? node.name;
      const about = { onclick: () => graph.select(node), "data-key": `${title} ${node.key}`, title: name };
      return h("button", about, longName(node.name), h("span", { class: "muted" }, figure));
    });
    const more = members.length > LISTED && h("p", { class: "muted" }, `and ${count(members.length - LISTED)} more`);
    return members.length > 0 && h("div", { class: "list" }, h("h3", {}, title), ...items, more);
  }

  function refresh() {
    const [{ selected, layout }, q] = [graph, setting("q")];
    patch(legend, layout && "Total time 0", layout && h("i"), layout && duration(graph.most));
    if (!selected || !layout) {
      const own = (/** @type {Block} */ node) => Math.max(node.self_ns, node.layer?.device_ns ?? 0);
      const found = matching().sort((a, b) => own(b) - own(a));
      const listed = list(q ? "Matches, by self time" : "Most self time", found, (node) => node.layer?.share ?? 0);
      return patch(side, listed || (q && empty("No layer matches")));
    }
    const feeding = selected.layer?.inputs.flatMap((id) => layout.byKey.get(id) ?? []) ?? [];
    patch(
      side,
      h(
        "header",
        {},
        h("h2", {}, selected.layer?.name ?? selected.name),
        button("×", () => graph.select(null), "Close"),
      ),
      blockDetail(selected, surroundings),
      list("Inputs", feeding),
      list(
        "Outputs",
        layout.nodes.filter(({ layer }) => layer?.inputs.includes(selected.key)),
      ),
      list("Inside", selected.parent?.parent ? [selected.parent] : []),
      list(
        "Contains",
        selected.children.toSorted((a, b) => weight(b) - weight(a)),
      ),
    );
  }

  const feed = context.feed(
    () => Promise.all([context.profile(), context.tree()]),
    ([profile, shape]) => {
      const tree = new Tree(shape.rows, profile.rows);
      if (!tree.nodes.length)
        return fill(graph.element, empty("No layers were described", "So there is no graph to draw."));
      graph.show(tree);
      const layers = plural(tree.nodes.filter((node) => node.layer).length, "layer");
      const isCut = tree.others.some(({ name }) => name === "(other layers)");
      const meaning = graph.layout?.flows
        ? ""
        : ". No connections are known, so the lines show the order that they ran in";
      patch(caption, `${isCut ? "The slowest " : ""}${layers}${meaning}`);
    },
  );
  context.feed(
    () => context.distributions(),
    ({ rows }) => {
      surroundings.histograms = new Map(rows.map((row) => [row.id, row]));
      refresh();
    },
  );
  /** @param {string} q */
  function filter(q) {
    remember(q ? { q, layer: null } : { q }); // what was found stays selected when the search ends
    graph.search();
    refresh();
  }
  /** @param {boolean} backwards */
  function find(backwards) {
    const found = backwards ? matching().reverse() : matching();
    if (found.length) graph.select(found[(found.findIndex((node) => node === graph.selected) + 1) % found.length]);
  }
  const search = searchBox("Find layers", setting("q"), filter, find);
  const tools = [
    caption,
    h("span", { class: "spacer" }),
    legend,
    button("Open all", () => graph.setAll(true)),
    button("Close all", () => graph.setAll(false)),
    button("−", () => graph.zoom(0.8), "Zoom out"),
    button("+", () => graph.zoom(1.25), "Zoom in"),
    button("Fit", () => graph.fit()),
    search,
  ];
  const page = card("Graph", tools, feed.status, h("div", { class: "split" }, graph.element, side));
  page.classList.add("tall");
  return [page];
}
