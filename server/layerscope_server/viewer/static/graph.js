// Draws a network's blocks and connections, coloured by time. Only what is in or near the view is in the page.

import { fill, h, svg } from "./dom.js";
import { duration, percent } from "./format.js";
import { Layout, NODE, heading } from "./graph_layout.js";
import { remember, setting } from "./route.js";
import { Opened, ancestors, heaviest, isMatch, weight } from "./tree.js";
import { hideTip, showTip } from "./widgets.js";

const FIRST_NODES = 24;
const [LEAST_ZOOM, LEGIBLE, SMALLEST_AT_FIRST, MOST_ZOOM] = [0.1, 0.35, 0.8, 2];
const AHEAD = 400; // pixels that are drawn beyond the view
const DRAG_PIXELS = 4;

/** @typedef {import("./graph_layout.js").Box} Box */

export class Graph {
  element = h("div", { class: "graph" });
  /** @type {Layout | undefined} */
  layout;
  /** The time that the hottest colour stands for. */
  most = 1;
  #zoom = Math.min(MOST_ZOOM, Math.max(LEAST_ZOOM, Number(setting("zoom")) || 1));
  #opened = new Opened();
  #picture = svg("svg");
  #drawn = { x: 0, y: 0 };
  /** The blocks that match the search, or hold one that does. @type {Set<Block> | null} */
  #found = null;
  #changed;

  /** @param {AbortSignal} signal @param {() => void} changed is called when the selection or the open blocks have */
  constructor(signal, changed) {
    this.#changed = changed;
    const { element } = this;
    const observer = new ResizeObserver(() => requestAnimationFrame(() => this.#draw()));
    observer.observe(element, { box: "border-box" });
    signal.addEventListener("abort", () => observer.disconnect());
    element.addEventListener("scroll", () => {
      const moved = Math.max(Math.abs(element.scrollLeft - this.#drawn.x), Math.abs(element.scrollTop - this.#drawn.y));
      if (moved > AHEAD / 2) this.#draw();
    });
    element.addEventListener("keydown", (event) => this.#press(event));
    const wheel = (/** @type {WheelEvent} */ event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      this.zoom(Math.exp(-Math.max(-100, Math.min(100, event.deltaY)) / 400), event);
    };
    element.addEventListener("wheel", wheel, { passive: false });
    this.#panOnDrag();
  }

  get selected() {
    return this.layout?.byKey.get(setting("layer"));
  }

  /** @param {import("./tree.js").Tree} tree */
  show(tree) {
    const isFirst = !this.layout;
    const layout = (this.layout = new Layout(tree, (node) => this.#opened.has(node)));
    this.#opened.start(() => this.#firstOpen(tree, layout));
    if (!this.element.contains(this.#picture)) fill(this.element, this.#picture);
    this.search();
    if (isFirst && this.selected) return this.select(this.selected);
    if (isFirst && !setting("zoom")) this.#zoom = Math.min(1.25, Math.max(SMALLEST_AT_FIRST, this.#fitting()));
    this.#refresh();
    if (isFirst) this.element.scrollLeft = (this.element.scrollWidth - this.element.clientWidth) / 2;
  }

  /** Dims what does not match the URL's search. */
  search() {
    const found = this.layout?.nodes.filter((node) => isMatch(node, setting("q"))) ?? [];
    this.#found = setting("q") ? new Set(found.flatMap((node) => [...ancestors(node), node])) : null;
    this.#draw();
  }

  /** Opens the way to it, and brings it into view. @param {Block | null} node @param {boolean} [focus] */
  select(node, focus) {
    remember({ layer: node?.key });
    const closed = node ? ancestors(node).filter((around) => around.parent && !this.#opened.has(around)) : [];
    this.#open(closed, true);
    this.#refresh();
    if (!node || !this.layout) return;
    const [{ x, y, width }, view] = [this.layout.box(node), this.#view(0)];
    const [right, bottom] = [x + Math.min(width, view.width), y + 2 * NODE.height];
    if (x < view.x || right > view.x + view.width)
      this.element.scrollLeft += ((x + right - view.width) / 2 - view.x) * this.#zoom;
    if (y < view.y || bottom > view.y + view.height)
      this.element.scrollTop += (y - view.height / 3 - view.y) * this.#zoom;
    this.#draw();
    const element = this.element.querySelector(".node.selected");
    if (focus && element instanceof SVGElement) element.focus({ preventScroll: true });
  }

  /** @param {boolean} open */
  setAll(open) {
    this.#opened.setAll(open);
    this.layout?.forget();
    if (!open) remember({ layer: null });
    this.select(this.selected ?? null);
    if (!this.selected) this.element.scrollTo((this.element.scrollWidth - this.element.clientWidth) / 2, 0);
  }

  /** @param {number} factor @param {MouseEvent} [about] stays where it is. By default, the middle does */
  zoom(factor, about) {
    const frame = this.element.getBoundingClientRect();
    const [x, y] = about ? [about.clientX - frame.x, about.clientY - frame.y] : [frame.width / 2, frame.height / 2];
    const view = this.#view(0);
    const point = { x: view.x + x / this.#zoom, y: view.y + y / this.#zoom };
    this.#keepingInPlace(
      () => point,
      () => (this.#zoom = Math.min(MOST_ZOOM, Math.max(LEAST_ZOOM, Math.round(1000 * this.#zoom * factor) / 1000))),
    );
    remember({ zoom: this.#zoom });
  }

  fit() {
    this.zoom(this.#fitting() / this.#zoom);
  }

  /** As much as fits the view. Of some twins, the slowest shows what they all are like.
   * @param {import("./tree.js").Tree} tree @param {Layout} layout */
  #firstOpen(tree, layout) {
    const alike = new Map(tree.blocks.flatMap(({ twins }) => twins.map((twin) => [twin, twins])));
    const isWanted = (/** @type {Block} */ node) =>
      !alike.get(node)?.some((twin) => twin.parent === node.parent && weight(twin) > weight(node));
    for (let room = FIRST_NODES; ; room -= 2) {
      const keys = heaviest(layout.root.children, room, isWanted);
      if (room <= 0 || this.#fitting(layout.sizeWith(keys)) >= SMALLEST_AT_FIRST) return keys;
    }
  }

  #fitting({ width, height } = this.layout?.inside(this.layout.root) ?? { width: 1, height: 1 }) {
    return Math.min((this.element.clientWidth - 4) / width, (this.element.clientHeight - 4) / height);
  }

  /** @param {Block[]} nodes @param {boolean} open */
  #open(nodes, open) {
    this.#opened.set(nodes, open, this.layout?.nodes ?? []);
    this.layout?.forget(nodes);
  }

  /** @param {Block} node */
  #toggle(node, open = !this.#opened.has(node)) {
    const middle = () => {
      const { x = 0, y = 0, width = 0 } = this.layout?.box(node) ?? {};
      return { x: x + width / 2, y };
    };
    hideTip();
    this.#keepingInPlace(middle, () => this.#open(node.children.length ? [node] : [], open));
    this.select(node, true);
  }

  /** @param {() => {x: number, y: number}} point is in the graph's own units @param {() => unknown} change */
  #keepingInPlace(point, change) {
    const onScreen = () => {
      const [view, { x, y }] = [this.#view(0), point()];
      return [(x - view.x) * this.#zoom, (y - view.y) * this.#zoom];
    };
    const before = onScreen();
    change();
    this.#resize();
    const after = onScreen();
    this.element.scrollBy(after[0] - before[0], after[1] - before[1]);
    this.#draw();
  }

  /** In the graph's own units. @param {number} margin in pixels @returns {Box} */
  #view(margin) {
    const [frame, picture] = [this.element.getBoundingClientRect(), this.#picture.getBoundingClientRect()];
    const [x, y] = [frame.x - picture.x - margin, frame.y - picture.y - margin].map((pixels) => pixels / this.#zoom);
    const [width, height] = [this.element.clientWidth, this.element.clientHeight].map(
      (n) => (n + 2 * margin) / this.#zoom,
    );
    return { x, y, width, height };
  }

  /** Those that no closed block hides, in the order of a walk. @returns {Block[]} */
  #inSight(holder = this.layout?.root) {
    return holder?.children.flatMap((node) => [node, ...(this.#opened.has(node) ? this.#inSight(node) : [])]) ?? [];
  }

  #refresh() {
    this.most = this.#inSight().reduce((most, node) => Math.max(most, this.#opened.has(node) ? 0 : weight(node)), 1);
    this.#resize();
    this.#draw();
    this.#changed();
  }

  #resize() {
    const { width = 0, height = 0 } = this.layout?.inside(this.layout.root) ?? {};
    const size = { viewBox: `0 0 ${width} ${height}`, width: width * this.#zoom, height: height * this.#zoom };
    for (const [name, value] of Object.entries(size)) this.#picture.setAttribute(name, String(value));
  }

  #draw() {
    const { layout, selected } = this;
    if (!layout) return;
    this.#drawn = { x: this.element.scrollLeft, y: this.element.scrollTop };
    const view = this.#view(AHEAD);
    // The keyboard's way in has to be in the page, wherever it is.
    const entry =
      selected && ancestors(selected).every((x) => !x.parent || this.#opened.has(x))
        ? selected
        : layout.root.children[0];
    const needed = new Set([...ancestors(entry), entry]);
    /** @param {Block} holder @param {number} left @param {number} top @returns {SVGElement[]} */
    const inside = (holder, left, top) => {
      const { boxes, edges } = layout.inside(holder);
      const isNear = (/** @type {number} */ from, /** @type {number} */ to) =>
        top + to > view.y && top + from < view.y + view.height;
      const lines = edges
        .filter((edge) => isNear(edge.top, edge.bottom))
        .map(({ from, to, path }) => {
          const kinds = `edge${layout.flows ? "" : " guessed"}${[from, to].includes(selected?.key ?? "") ? " selected" : ""}`;
          return svg("path", { d: path, class: kinds, "data-ends": `${from} ${to}` });
        });
      const parts = [...boxes].flatMap(([key, box]) => {
        const node = layout.byKey.get(key);
        if (!node)
          return [svg("circle", { class: "port", cx: box.x + box.width / 2, cy: box.y + box.height / 2, r: 3 })];
        const isBeside = left + box.x + box.width < view.x || left + box.x > view.x + view.width;
        if ((isBeside || !isNear(box.y, box.y + box.height)) && !needed.has(node)) return [];
        const within = this.#opened.has(node) ? inside(node, left + box.x, top + box.y) : [];
        return [
          svg("g", { transform: `translate(${box.x} ${box.y})` }, ...this.#node(node, box, node === entry), ...within),
        ];
      });
      return [...lines, ...parts];
    };
    const arrow = {
      id: "arrow",
      viewBox: "0 0 8 8",
      refX: 7,
      refY: 4,
      markerWidth: 5.5,
      markerHeight: 5.5,
      orient: "auto",
    };
    fill(this.#picture, svg("marker", arrow, svg("path", { d: "M0 0L8 4L0 8z" })), ...inside(layout.root, 0, 0));
  }

  /** An open block has a frame, with this as its heading. @param {Block} node @param {Box} box @param {boolean} isEntry */
  #node(node, { width, height }, isEntry) {
    const [isOpen, isBlock, heat] = [this.#opened.has(node), node.children.length > 0, weight(node) / this.most];
    const figure = !node.count ? "" : node.layer?.kernel ? duration(node.device_ns) : percent(node.share);
    const kinds = {
      node: true,
      ...{ block: isBlock, open: isOpen, hot: !isOpen && heat > 0.62, idle: !node.count },
      ...{ selected: node.key === setting("layer"), dimmed: this.#found && !this.#found.has(node) },
    };
    const times = node.count ? `${duration(node.total_ns)} total, ${duration(node.self_ns)} self` : "It has no times";
    const about = {
      class: Object.entries(kinds)
        .flatMap(([name, holds]) => (holds ? name : []))
        .join(" "),
      role: "button",
      tabindex: isEntry ? 0 : -1,
      "aria-label": `${node.name} ${figure}`,
      "aria-expanded": isBlock && String(isOpen),
      "data-key": `node ${node.key}`,
      "--heat": `${(100 * Math.min(1, heat)).toFixed(1)}%`,
      onclick: () => this.#toggle(node),
      onpointermove: (/** @type {MouseEvent} */ event) => showTip(event, node.name, node.op, times, node.layer?.shapes),
      onpointerleave: hideTip,
    };
    const [label, op] = heading(node);
    const texts = this.#zoom >= LEGIBLE && [
      svg("text", { x: 9, y: 18 }, isBlock && (isOpen ? "− " : "+ "), label, op && svg("tspan", { dx: 6 }, op)),
      svg("text", { x: width - 8, y: 18, class: "value" }, figure),
    ];
    const own = svg("g", about, svg("rect", { width, height: NODE.height, rx: 5 }), ...(texts || []));
    return isOpen
      ? [svg("rect", { class: `frame${ancestors(node).length % 2 ? "" : " inner"}`, width, height, rx: 5 }), own]
      : [own];
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const nodes = this.#inSight();
    const key = event.target instanceof SVGElement && event.target.dataset.key;
    const place = nodes.findIndex((node) => key === `node ${node.key}`);
    const here = nodes[place];
    const goTo = (/** @type {Block | null | undefined} */ node) => node?.parent && this.select(node, true);
    /** @type {Record<string, () => unknown>} */
    const actions = {
      ...Object.fromEntries(["w", "+", "="].map((name) => [name, () => this.zoom(1.25)])),
      ...Object.fromEntries(["s", "-"].map((name) => [name, () => this.zoom(0.8)])),
      0: () => this.fit(),
      ...(here && {
        Enter: () => this.#toggle(here),
        ArrowDown: () => goTo(nodes[place + 1]),
        ArrowUp: () => goTo(nodes[place - 1]),
        ArrowRight: () => this.#toggle(here, true),
        ArrowLeft: () => (this.#opened.has(here) ? this.#toggle(here, false) : goTo(here.parent)),
      }),
    };
    if (!Object.hasOwn(actions, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    actions[event.key]();
  }

  #panOnDrag() {
    /** @type {{x: number, y: number} | null} */
    let last = null;
    this.element.addEventListener("pointerdown", (event) => {
      const isOnScrollbar = event.target === this.element && event.offsetX >= this.element.clientWidth;
      last = event.pointerType === "mouse" && !isOnScrollbar ? { x: event.clientX, y: event.clientY } : null;
    });
    this.element.addEventListener("pointermove", (event) => {
      if (!last || event.buttons !== 1) return;
      const [x, y] = [last.x - event.clientX, last.y - event.clientY];
      if (!this.element.hasPointerCapture(event.pointerId) && Math.hypot(x, y) < DRAG_PIXELS) return;
      this.element.setPointerCapture(event.pointerId); // so that the drag does not end as a click on a node
      this.element.scrollBy(x, y);
      last = { x: event.clientX, y: event.clientY };
    });
  }
}
