// Places a network's blocks. Each open block's own children are laid out by dagre, and it then counts as one node.
// So no layout is large, however many layers there are, and opening a block lays out only what is around it.

import { Graph, layout } from "./dagre.esm.js";
import { shortened } from "./format.js";
import { ancestors, block } from "./tree.js";

export const NODE = { height: 28, figures: 78 };
const FRAME = { top: 30, side: 12, bottom: 10 };
const PORT = 8;
const MOST_CHILDREN = 48;
const [ENTRY, EXIT] = ["entry", "exit"];

/**
 * @typedef {{x: number, y: number, width: number, height: number}} Box
 * @typedef {{from: string, to: string, path: string, top: number, bottom: number}} Edge
 * @typedef {{width: number, height: number, boxes: Map<string, Box>, edges: Edge[]}} Inside
 */

/** A step of a path has run when its first layer has. @param {Block} node @returns {number} */
function inRunOrder(node) {
  const orders = new Map(node.children.map((child) => [child, inRunOrder(child)]));
  node.children.sort((a, b) => (orders.get(a) ?? 0) - (orders.get(b) ?? 0));
  return Math.min(node.layer?.order ?? Number.MAX_VALUE, orders.get(node.children[0]) ?? Number.MAX_VALUE);
}

/** @param {Block} parent @param {Block[]} children @param {string} name */
function gathered(parent, children, name) {
  const made = block({ key: `${children[0].key}r${children.length}`, name, parent, children });
  for (const child of children) {
    child.parent = made;
    for (const field of /** @type {const} */ (["total_ns", "device_ns", "share", "count"])) made[field] += child[field];
  }
  return made;
}

/** Too many siblings are divided into blocks of neighbours. So are the odds and ends beside blocks. @param {Block} node */
function divide(node) {
  const lone = node.children.filter((child) => !child.children.length);
  const isMinor = lone.reduce((sum, child) => sum + child.total_ns, 0) < 0.1 * node.total_ns;
  if (lone.length > MOST_CHILDREN / 4 && isMinor)
    node.children = [
      gathered(node, lone, `${lone.length} small layers`),
      ...node.children.filter((x) => x.children.length),
    ];
  node.children.forEach(divide);
  while (node.children.length > MOST_CHILDREN) {
    const size = Math.min(MOST_CHILDREN / 2, Math.ceil(node.children.length / (MOST_CHILDREN / 4)));
    node.children = Array.from({ length: Math.ceil(node.children.length / size) }, (_, at) => {
      const children = node.children.slice(at * size, (at + 1) * size);
      const [first, last] = [children[0], children[children.length - 1]];
      const name = `${first.label.split(" … ")[0]} … ${last.label.split(" … ").at(-1)}`;
      return first === last ? first : gathered(node, children, name);
    });
  }
}

/** @param {Block} node @returns {Block[]} */
const walk = (node) => node.children.flatMap((child) => [child, ...walk(child)]);

/** @param {{x: number, y: number}[]} points */
function curve(points) {
  const text = (/** @type {{x: number, y: number}} */ { x, y }) => `${x.toFixed(1)} ${y.toFixed(1)}`;
  const bends = points.slice(1, -1).map((point, at) => {
    const next = points[at + 2];
    return `Q${text(point)} ${text(at + 3 < points.length ? { x: (point.x + next.x) / 2, y: (point.y + next.y) / 2 } : next)}`;
  });
  return `M${text(points[0])}${bends.join("") || `L${text(points[1])}`}`;
}

/** Twins have the same layout, and so has a live network from one refresh to the next. @type {Map<string, any>} */
const known = new Map();

/** @param {[number, number][]} sizes @param {[number, number][]} pairs are of places among those */
function layOut(sizes, pairs) {
  const signature = JSON.stringify([sizes, pairs]);
  if (!known.has(signature)) {
    const graph = new Graph().setGraph({ nodesep: 14, ranksep: 22, edgesep: 10 });
    sizes.forEach(([width, height], at) => graph.setNode(String(at), { width, height }));
    for (const [from, to] of pairs) graph.setEdge(String(from), String(to), {});
    layout(graph);
    const centres = sizes.map((_, at) => graph.node(String(at)));
    const lines = pairs.map(([from, to]) => graph.edge(String(from), String(to)).points);
    if (known.size > 2000) known.clear();
    known.set(signature, { ...graph.graph(), centres, lines });
  }
  return /** @type {{width: number, height: number, centres: Box[], lines: Box[][]}} */ (known.get(signature));
}

export class Layout {
  /** By the block that holds both ends. @type {Map<Block, Map<string, [string, string]>>} */
  #links = new Map();
  /** @type {Map<Block, Inside>} */
  #insides = new Map();
  #isOpen;

  /** It takes the tree's nodes over. @param {import("./tree.js").Tree} tree @param {(node: Block) => boolean} isOpen */
  constructor(tree, isOpen) {
    this.#isOpen = isOpen;
    this.root = block({ key: "", name: "", children: [...tree.outermostNodes] });
    for (const node of this.root.children) node.parent = this.root;
    inRunOrder(this.root);
    divide(this.root);
    this.nodes = walk(this.root);
    this.byKey = new Map(this.nodes.map((node) => [node.key, node]));
    for (const target of this.nodes)
      for (const source of target.layer?.inputs ?? []) this.#connect(this.byKey.get(source), target);
    /** Whether the runtime named any connections. If not, each layer is followed by the one that ran next. */
    this.flows = this.#links.size > 0;
    for (const { children } of this.flows ? [] : [this.root, ...this.nodes])
      children.slice(1).forEach((child, at) => this.#connect(children[at], child));
  }

  /** Call it when blocks have opened or closed. @param {Block[]} [changed] by default, any */
  forget(changed) {
    if (!changed) this.#insides.clear();
    for (const node of changed?.flatMap(ancestors) ?? []) this.#insides.delete(node);
  }

  /** The whole graph's, if just these were open. @param {Set<string>} keys */
  sizeWith(keys) {
    const isOpen = this.#isOpen;
    this.#isOpen = (/** @type {Block} */ node) => keys.has(node.key);
    const found = this.inside(this.root);
    this.#isOpen = isOpen;
    this.forget();
    return found;
  }

  /** Of an open block, from its top left corner. @param {Block} node @returns {Inside} */
  inside(node) {
    const found = this.#insides.get(node) ?? this.#work(node);
    this.#insides.set(node, found);
    return found;
  }

  /** Of one that is in sight. @param {Block} node @returns {Box} */
  box(node) {
    const [own, around] = node.parent ? [this.inside(node.parent).boxes.get(node.key), this.box(node.parent)] : [];
    return own && around ? { ...own, x: around.x + own.x, y: around.y + own.y } : { x: 0, y: 0, width: 0, height: 0 };
  }

  /** A connection is drawn between siblings. In each block that it enters or leaves, it goes to a port.
   * @param {Block | undefined} source @param {Block} target */
  #connect(source, target) {
    const [from, to] = [source ? [...ancestors(source), source] : [], [...ancestors(target), target]];
    const level = from.findIndex((node, at) => node !== to[at]);
    if (level < 0 || level >= to.length) return;
    /** @param {Block} holder @param {string} first @param {string} second */
    const add = (holder, first, second) => {
      if (!this.#links.has(holder)) this.#links.set(holder, new Map());
      this.#links.get(holder)?.set(`${first} ${second}`, [first, second]);
    };
    add(from[level - 1], from[level].key, to[level].key);
    for (let at = level + 1; at < from.length; at++) add(from[at - 1], from[at].key, EXIT);
    for (let at = level + 1; at < to.length; at++) add(to[at - 1], ENTRY, to[at].key);
  }

  /** @param {Block} node @returns {[number, number]} */
  #size(node) {
    if (!this.#isOpen(node)) return [headingWidth(node), NODE.height];
    const inside = this.inside(node);
    return [inside.width, inside.height];
  }

  /** @param {Block} node @returns {Inside} */
  #work(node) {
    const all = [...(this.#links.get(node)?.values() ?? [])];
    // A port with one connection would tell nothing.
    const ports = [ENTRY, EXIT].filter((port) => all.filter((link) => link.includes(port)).length > 1);
    const links = all.filter((link) => [ENTRY, EXIT].every((port) => ports.includes(port) || !link.includes(port)));
    const keys = [...node.children.map((child) => child.key), ...ports];
    /** @type {[number, number][]} */
    const sizes = [
      ...node.children.map((child) => this.#size(child)),
      ...ports.map(() => /** @type {[number, number]} */ ([PORT, PORT])),
    ];
    const placed = layOut(
      sizes,
      links.map(([from, to]) => [keys.indexOf(from), keys.indexOf(to)]),
    );
    const xs = [0, placed.width, ...placed.lines.flatMap((points) => points.map(({ x }) => x))];
    const [least, most] = [xs.reduce((a, b) => Math.min(a, b)), xs.reduce((a, b) => Math.max(a, b))];
    const width = Math.round(Math.max(most - least + 2 * FRAME.side, headingWidth(node)));
    const [left, top] = [(width - least - most) / 2, node.parent ? FRAME.top : FRAME.bottom];
    const boxes = sizes.map(([wide, high], at) => {
      const { x, y } = placed.centres[at];
      return { x: left + x - wide / 2, y: top + y - high / 2, width: wide, height: high };
    });
    const edges = links.map(([from, to], at) => {
      const points = placed.lines[at].map(({ x, y }) => ({ x: left + x, y: top + y }));
      const heights = points.map(({ y }) => y);
      return { from, to, path: curve(points), top: Math.min(...heights), bottom: Math.max(...heights) };
    });
    return {
      width,
      height: top + placed.height + FRAME.bottom,
      boxes: new Map(keys.map((key, at) => [key, boxes[at]])),
      edges,
    };
  }
}

/** Its label, and its operator unless that says the same. @param {Block} node */
export const heading = ({ op, label }) => [shortened(label, 44), op && !label.includes(op) ? shortened(op, 24) : ""];

const pen = /** @type {CanvasRenderingContext2D} */ (document.createElement("canvas").getContext("2d"));

/** Rounded up, so that twins come out alike. @param {Block} node */
function headingWidth(node) {
  const [[label, op], isBlock] = [heading(node), node.children.length > 0];
  const widths = [`${isBlock ? "+ " : ""}${label}`, op].map((text, at) => {
    pen.font = `${isBlock && !at ? 600 : 400} 12px system-ui, -apple-system, "Segoe UI", Roboto, sans-serif`;
    return pen.measureText(text).width;
  });
  return NODE.figures + 8 * Math.ceil((widths[0] + widths[1]) / 8);
}
