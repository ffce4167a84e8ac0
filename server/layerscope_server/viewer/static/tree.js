// A network's layers as a tree, with its repeats folded or apart, and which of its blocks are open.

import { matches } from "./format.js";
import { remember, setting } from "./route.js";

/** @param {Ranked} row @returns {row is Layer} */
export const isLayer = (row) => row.id !== undefined;

/** The host only launches a device's work. @param {Block} block */
export const weight = (block) => block.interest ?? Math.max(block.total_ns, block.device_ns);

/** @param {Block} block */
export const title = ({ label, repeats }) => (repeats > 1 ? `${label} ×${repeats}` : label);

/** Outermost first. @param {Block} block */
export function ancestors(block) {
  const found = [];
  for (let around = block.parent; around; around = around.parent) found.unshift(around);
  return found;
}

/** @param {Block} block @param {string} query */
export const isMatch = ({ name, op, layer, backend, change }, query) =>
  matches(query, name, layer?.name, op, backend, change?.verdict);

/** @param {Partial<Block> & Pick<Block, "key" | "name">} known @returns {Block} */
export const block = (known) => ({
  ...{ label: known.name, op: null, backend: null, depth: 0, parent: null, children: [], twins: [], layer: null },
  ...{ total_ns: 0, self_ns: 0, device_ns: 0, count: 0, share: 0, repeats: 1 },
  ...known,
});

/** Gives the outermost. @param {Block[]} blocks in the order of a walk */
export function nested(blocks) {
  /** @type {Block[]} */
  const above = [];
  for (const each of blocks) {
    above[each.depth] = each;
    each.parent = above[each.depth - 1] ?? null;
    each.parent?.children.push(each);
  }
  return blocks.filter((each) => !each.parent);
}

/**
 * Gives each block the greatest interest of any in it, so that a table opens on the way there.
 * @param {Block[]} blocks nested, and in the order of a walk @param {(block: Block) => number} own
 */
export function leadTo(blocks, own) {
  for (const each of blocks.toReversed())
    each.interest = each.children.reduce((most, child) => Math.max(most, weight(child)), own(each));
}

export class Tree {
  /** @param {TreeRow[]} shape @param {Ranked[]} ranking has the times */
  constructor(shape, ranking) {
    const layers = new Map(ranking.filter(isLayer).map((layer) => [layer.id, layer]));
    const shared = (/** @type {TreeRow} */ { key, name, label, op, depth }) => ({ key, name, label, op, depth });
    /** Every layer, and every step of a path. */
    this.nodes = shape.flatMap((row) =>
      row.members ? [] : block({ ...shared(row), layer: layers.get(row.layer ?? "") ?? null }),
    );
    this.outermostNodes = nested(this.nodes);
    for (const node of this.nodes.toReversed()) {
      const { layer, parent } = node;
      node.self_ns = layer && !layer.kernel ? layer.self_ns : 0;
      node.total_ns += node.self_ns;
      node.device_ns += layer?.device_ns ?? 0;
      node.count += layer?.count ?? 0;
      node.share += layer?.share ?? 0;
      node.backend = layer?.backend ?? null;
      if (!parent) continue;
      for (const name of /** @type {const} */ (["total_ns", "share", "count"])) parent[name] += node[name];
      if (!layer?.kernel) parent.device_ns += node.device_ns;
    }
    const byKey = new Map(this.nodes.map((node) => [node.key, node]));
    /** The same, with twins as one. */
    this.blocks = shape.flatMap((row) => {
      const twins = row.members?.flatMap((key) => byKey.get(key) ?? []) ?? [];
      if (!twins.length) return [];
      const made = block({ ...shared(row), twins, layer: twins.length > 1 ? null : twins[0].layer });
      for (const name of /** @type {const} */ (["total_ns", "device_ns", "share", "count"]))
        made[name] = twins.reduce((sum, twin) => sum + twin[name], 0);
      made.repeats = twins.length;
      made.backend = [...new Set(twins.flatMap((twin) => twin.backend ?? []))].join(", ") || null;
      return made;
    });
    this.outermostBlocks = nested(this.blocks);
    // Not its twins' self times: a step of a path that holds one layer goes by that layer's node.
    for (const each of this.blocks) each.self_ns = each.children.reduce((ns, x) => ns - x.total_ns, each.total_ns);
    this.isFlat = this.blocks.every(({ depth, twins, layer }) => layer?.kernel || (!depth && twins.length < 2));
    const left = [...layers.values()].filter((layer) => layer.share && !byKey.has(layer.id));
    const rest = ranking.filter((row) => !isLayer(row));
    if (left.length) {
      const [self_ns, share] = [
        left.reduce((sum, x) => sum + x.self_ns, 0),
        left.reduce((sum, x) => sum + (x.share ?? 0), 0),
      ];
      rest.push({ name: "(other layers)", self_ns, share });
    }
    /** The time that is in none of them. */
    this.others = rest.map(({ name, self_ns, share }) =>
      block({ key: name, name, self_ns, total_ns: self_ns, share: share ?? 0, isRest: true }),
    );
  }
}

/**
 * The blocks to open at first: the heaviest, for as long as no more than `room` are in sight.
 * @param {Block[]} outermost @param {number} room @param {(block: Block) => boolean} [isWanted]
 */
export function heaviest(outermost, room, isWanted = () => true) {
  const [open, waiting] = [new Set(), [...outermost]];
  const least = 0.02 * outermost.reduce((sum, each) => sum + weight(each), 0);
  for (room -= outermost.length; waiting.length;) {
    const next = /** @type {Block} */ (waiting.sort((a, b) => weight(a) - weight(b)).pop());
    const { length } = next.children;
    // A screen that has next to nothing on it is worse than one that scrolls.
    const isNeeded = open.size < 4 && weight(next) > 25 * least;
    if (!length || !isWanted(next) || (!isNeeded && (length > room || weight(next) < least))) continue;
    open.add(next.key);
    room -= length;
    waiting.push(...next.children);
  }
  return open;
}

/** Which blocks are open. Once the user has changed that, it is in the URL. */
export class Opened {
  /** @type {Set<string> | null} */
  #keys = null;
  #all = setting("open") === "all";

  constructor() {
    if (setting("open") && !this.#all) this.#keys = new Set(setting("open").split("."));
  }

  /** @param {() => Set<string>} choose is asked unless something has been chosen */
  start(choose) {
    this.#keys ??= choose();
  }

  /** @param {Block} block */
  has(block) {
    return block.children.length > 0 && (this.#all || Boolean(this.#keys?.has(block.key)));
  }

  /** @param {Block[]} blocks @param {boolean} open @param {Block[]} everything */
  set(blocks, open, everything) {
    if (blocks.every((each) => this.has(each) === open)) return;
    const keys = new Set(everything.filter((each) => this.has(each)).map((each) => each.key));
    for (const { key } of blocks) open ? keys.add(key) : keys.delete(key);
    [this.#keys, this.#all] = [keys, false];
    remember({ open: [...keys].join(".") || "none" });
  }

  /** @param {boolean} open */
  setAll(open) {
    [this.#keys, this.#all] = [new Set(), open];
    remember({ open: open ? "all" : "none" });
  }
}
