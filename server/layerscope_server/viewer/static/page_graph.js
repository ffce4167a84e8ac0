// The network as a graph, beside the details of one layer.

import { fill, h } from "./dom.js";
import { count, duration, matches, percent, plural } from "./format.js";
import { Graph, weight } from "./graph.js";
import { layerDetail } from "./layer_detail.js";
import { isLayer } from "./layer_table.js";
import { remember, setting } from "./route.js";
import { button, card, empty, searchBox } from "./widgets.js";

const LISTED = 12;
/** So few layers are drawn larger. */
const FEW = 16;

/** @param {import("./context.js").Context} context */
export function graphPage(context) {
  /** @type {Layer[]} */
  let layers = [];
  /** @type {Map<string, Histogram>} */
  let histograms = new Map();
  const [side, caption, legend] = [h("aside"), h("span", { class: "muted" }), h("span", { class: "legend muted" })];
  const graph = new Graph(context.signal, pick);
  graph.zoom = Math.min(2, Math.max(0.3, Number(setting("zoom")) || 1));

  /** @param {string | null} id */
  function pick(id) {
    remember({ layer: id });
    refresh();
    graph.reveal();
  }

  /** @param {string} title @param {Layer[]} members */
  function list(title, members) {
    const items = members.slice(0, LISTED).map((layer) => {
      const share = h(
        "span",
        { class: "muted" },
        layer.share === null ? duration(layer.device_ns) : percent(layer.share),
      );
      return h(
        "button",
        { onclick: () => pick(layer.id), "data-key": `${title} ${layer.id}` },
        h("span", {}, layer.name),
        share,
      );
    });
    const more =
      members.length > LISTED &&
      title !== "Slowest" &&
      h("p", { class: "muted" }, `and ${count(members.length - LISTED)} more`);
    return members.length > 0 && h("div", { class: "list" }, h("h3", {}, title), ...items, more);
  }

  function refresh() {
    const [layer, q] = [layers.find(({ id }) => id === setting("layer")), setting("q")];
    graph.mark(setting("layer"), q);
    if (!layer) {
      const found = layers.filter(({ name, op, backend }) => matches(q, name, op, backend));
      found.sort((a, b) => weight(b) - weight(a));
      return fill(side, list(q ? "Matches" : "Slowest", found) || (q && empty("No layer matches")));
    }
    fill(
      side,
      h(
        "header",
        {},
        h("h2", {}, layer.name),
        button("×", () => pick(null), "Close"),
      ),
      layerDetail(layer, histograms.get(layer.id)),
      list(
        "Inputs",
        layers.filter(({ id }) => layer.inputs.includes(id)),
      ),
      list(
        "Outputs",
        layers.filter(({ inputs }) => inputs.includes(layer.id)),
      ),
      list(
        "Inside",
        layers.filter(({ id }) => id === layer.parent),
      ),
      list(
        "Contains",
        layers.filter(({ parent }) => parent === layer.id),
      ),
    );
  }

  const feed = context.feed(
    () => context.profile(),
    (profile) => {
      const first = !layers.length;
      layers = profile.rows.filter(isLayer);
      if (!layers.length)
        return fill(graph.element, empty("No layers were described", "So there is no graph to draw."));
      if (first && !setting("zoom") && layers.length <= FEW) graph.zoom = 1.56;
      graph.show(layers);
      const meaning = graph.flows
        ? "Data flows down each column, then on to the next."
        : "The runtime names no connections, so they are in the order that they ran.";
      const cut = profile.rows.length >= profile.total ? "" : `, the slowest of ${count(profile.total)}`;
      fill(caption, `${plural(graph.layers.length, "layer")}${cut}. ${meaning}`);
      fill(legend, "Self time 0", h("i"), duration(Math.max(...graph.layers.map(weight))));
      refresh();
      if (first) graph.reveal();
    },
  );
  context.feed(
    () => context.distributions(),
    ({ rows }) => {
      histograms = new Map(rows.map((row) => [row.id, row]));
      refresh();
    },
  );
  /** @param {number} factor */
  const zoom = (factor) => {
    graph.zoom = Math.min(2, Math.max(0.3, Math.round(100 * graph.zoom * factor) / 100));
    remember({ zoom: graph.zoom });
    graph.show();
    graph.reveal();
  };
  const search = searchBox("Find layers", setting("q"), (q) => {
    remember({ q, layer: null });
    refresh();
  });
  search.addEventListener("keydown", ({ key }) => {
    const found = graph.layers.filter(({ name, op, backend }) => matches(search.value, name, op, backend));
    if (key === "Enter" && found.length)
      pick(found[(found.findIndex(({ id }) => id === setting("layer")) + 1) % found.length].id);
  });
  const tools = [
    caption,
    h("span", { class: "spacer" }),
    legend,
    button("−", () => zoom(0.8), "Zoom out"),
    button("+", () => zoom(1.25), "Zoom in"),
    search,
  ];
  const page = card("Graph", tools, feed.status, graph.skyline, h("div", { class: "split" }, graph.element, side));
  page.classList.add("tall");
  return [page];
}
