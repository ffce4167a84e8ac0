// Draws a network, with each layer coloured by its time.

import { fill, h, svg } from "./dom.js";
import { duration, matches, percent } from "./format.js";
import { NODE, layOut } from "./graph_layout.js";
import { hideTip, showTip } from "./widgets.js";

/** As in the ranking: the host only launches a device's work. @param {Layer} layer */
export const weight = (layer) => Math.max(layer.self_ns, layer.device_ns);

export class Graph {
  element = h("div", { class: "graph" });
  /** Every layer as a bar, in the graph's order: a map of where the time is. */
  skyline = h("div", { class: "skyline" });
  zoom = 1;
  #window = svg("rect", { class: "window", height: 100 });
  /** @type {Layer[]} */
  #layers = [];
  /** @type {ReturnType<typeof layOut> | null} */
  #layout = null;
  #selected = "";
  #query = "";
  #pick;

  /** @param {AbortSignal} signal @param {(id: string) => void} pick */
  constructor(signal, pick) {
    this.#pick = pick;
    const observer = new ResizeObserver(() => requestAnimationFrame(() => this.show()));
    observer.observe(this.element, { box: "border-box" });
    signal.addEventListener("abort", () => observer.disconnect());
    this.element.addEventListener("scroll", () => this.#markWindow());
    this.element.addEventListener("keydown", (event) => this.#walk(event));
    this.element.addEventListener(
      "wheel",
      (event) => {
        if (!event.ctrlKey && this.element.scrollHeight <= this.element.clientHeight)
          this.element.scrollLeft += event.deltaY;
      },
      { passive: true },
    );
  }

  get flows() {
    return this.#layout?.flows;
  }

  /** In the order that they are drawn. */
  get layers() {
    return [...(this.#layout?.nodes.values() ?? [])].map((node) => node.layer);
  }

  /** @param {Layer[]} layers */
  show(layers = this.#layers) {
    this.#layers = layers;
    if (!layers.length) return;
    const { nodes, edges, width, height } = (this.#layout = layOut(
      layers,
      (this.element.offsetHeight - 16) / this.zoom,
    ));
    const most = Math.max(1, ...this.layers.map(weight));
    const lines = edges.map(({ from, to, path }) =>
      svg("path", { d: path, class: "edge", "data-ends": `${from} ${to}` }),
    );
    const size = { viewBox: `0 0 ${width} ${height}`, width: width * this.zoom, height: height * this.zoom };
    fill(this.element, svg("svg", size, ...lines, ...[...nodes.values()].map((node) => this.#node(node, most))));
    const bars = this.layers.map((layer, place) => {
      const tall = Math.max(2, (100 * weight(layer)) / most);
      const bar = svg("rect", { x: place, y: 100 - tall, width: 0.86, height: tall });
      return svg("g", this.#handlers(layer), svg("rect", { class: "target", x: place, width: 1, height: 100 }), bar);
    });
    fill(
      this.skyline,
      svg(
        "svg",
        { viewBox: `0 0 ${Math.max(60, bars.length)} 100`, preserveAspectRatio: "none", "aria-hidden": "true" },
        this.#window,
        ...bars,
      ),
    );
    this.#markWindow();
    this.mark(this.#selected, this.#query);
  }

  /** Outlines the selected layer, and dims those that do not match. @param {string} selected @param {string} query */
  mark(selected, query) {
    [this.#selected, this.#query] = [selected, query];
    const entry = this.#layout?.nodes.has(selected) ? selected : this.layers[0]?.id;
    for (const element of [this.element, this.skyline].flatMap((part) => [...part.querySelectorAll("g")])) {
      const layer = this.#layout?.nodes.get(element.dataset.id ?? "")?.layer;
      element.classList.toggle("selected", layer?.id === selected);
      element.classList.toggle("dimmed", !matches(query, layer?.name, layer?.op, layer?.backend));
      if (element.dataset.key) element.tabIndex = layer?.id === entry ? 0 : -1;
    }
    for (const edge of this.element.querySelectorAll("path")) {
      edge.classList.toggle("selected", edge.dataset.ends?.split(" ").includes(selected));
    }
  }

  /** @param {boolean} [focus] */
  reveal(focus) {
    const node = this.element.querySelector("g.selected");
    node?.scrollIntoView({ block: "nearest", inline: "nearest" });
    if (focus && node instanceof SVGElement) node.focus();
  }

  /** Shades the skyline behind the layers that are in view, unless they all are. */
  #markWindow() {
    const nodes = [...(this.#layout?.nodes.values() ?? [])];
    const [left, right] = [0, this.element.clientWidth].map((x) => (this.element.scrollLeft + x) / this.zoom);
    const seen = nodes.flatMap(({ x, width }, place) => (x + width > left && x < right ? [place] : []));
    this.#window.setAttribute("x", String(seen[0] ?? 0));
    this.#window.setAttribute("width", String(seen.length < nodes.length ? seen.length : 0));
  }

  /** @param {Layer} layer */
  #handlers(layer) {
    const times = layer.count ? `${duration(layer.self_ns)} self, p50 ${duration(layer.p50_ns)}` : "It has no times";
    return {
      "data-id": layer.id,
      onclick: () => this.#pick(layer.id),
      onpointermove: (/** @type {MouseEvent} */ event) => showTip(event, layer.name, layer.op, times, layer.shapes),
      onpointerleave: hideTip,
    };
  }

  /** @param {import("./graph_layout.js").Placed} node @param {number} most */
  #node({ layer, x, y, width, dot }, most) {
    const heat = weight(layer) / most;
    const room = Math.round((width - NODE.padding) / NODE.letter);
    const name = layer.name.length > room ? `…${layer.name.slice(1 - room)}` : layer.name;
    const op = layer.op && layer.op !== layer.name && name.length + layer.op.length + 1 < room ? layer.op : null;
    const share = layer.count && layer.share !== null ? percent(layer.share) : "";
    const kind = `node${heat > 0.62 ? " hot" : ""}${layer.count ? "" : " idle"}`;
    const about = {
      class: kind,
      role: "button",
      "aria-label": `${layer.name} ${share}`,
      "data-key": `node ${layer.id}`,
    };
    return svg(
      "g",
      {
        ...about,
        ...this.#handlers(layer),
        transform: `translate(${x} ${y})`,
        "--heat": `${(100 * heat).toFixed(1)}%`,
      },
      dot !== null && svg("circle", { cx: dot - x, cy: NODE.height / 2, r: 3 }),
      svg("rect", { width, height: NODE.height, rx: 4 }),
      svg("text", { x: 7, y: 14 }, name, op && svg("tspan", { dx: 6 }, op)),
      svg("text", { x: width - 6, y: 14, class: "value" }, share),
    );
  }

  /** @param {KeyboardEvent} event */
  #walk(event) {
    const nodes = [...(this.#layout?.nodes.values() ?? [])];
    const place = nodes.findIndex(
      ({ layer }) => event.target instanceof SVGElement && layer.id === event.target.dataset.id,
    );
    const here = nodes[place];
    /** @param {number} step */
    const beside = (step) =>
      nodes
        .filter(({ column }) => column === here.column + step)
        .sort((a, b) => Math.abs(a.y - here.y) - Math.abs(b.y - here.y))[0];
    const next =
      here &&
      {
        Enter: here,
        ArrowDown: nodes[place + 1],
        ArrowUp: nodes[place - 1],
        ArrowRight: beside(1),
        ArrowLeft: beside(-1),
      }[event.key];
    if (!next) return;
    event.preventDefault();
    this.#pick(next.layer.id);
    this.reveal(true);
  }
}
