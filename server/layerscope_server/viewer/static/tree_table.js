// The tree as a table whose blocks open and close. It sorts siblings, and a search opens the way to its matches.

import { h } from "./dom.js";
import { count, duration, percent } from "./format.js";
import { blockDetail } from "./layer_detail.js";
import { setting } from "./route.js";
import { Table, numbers } from "./table.js";
import { Opened, ancestors, heaviest, isMatch, weight } from "./tree.js";
import { bar, longName } from "./widgets.js";

const FIRST_ROWS = 26;

/** @typedef {import("./layer_detail.js").Surroundings} Surroundings */

/** How far the quickest and the slowest twin are from halfway between them. @param {Block} block */
function spread({ twins }) {
  const totals = twins.map((twin) => twin.total_ns).sort((a, b) => a - b);
  const [least, most] = [totals[0], totals[totals.length - 1]];
  return totals.length > 1 && most ? (most - least) / (most + least) : null;
}

export class TreeTable {
  #opened = new Opened();
  /** @type {Block[]} */
  #outermost = [];
  /** @type {Block[]} */
  #everything = [];
  /** While there is a search: the blocks that hold a match. @type {Set<Block>} */
  #onTheWay = new Set();
  #table;

  /** @param {Surroundings} surroundings @param {(key: string | null) => void} select */
  constructor(surroundings, select) {
    this.#table = new Table(this.#columns(), {
      setting: "sort",
      chosen: () => setting("layer"),
      key: (row) => row.key,
      open: (row) => row.isRest || select(row.key === setting("layer") ? null : row.key),
      below: (row) => row.key === setting("layer") && blockDetail(row, surroundings),
      arrange: (order) => this.#inSight(this.#outermost, order, !setting("q")),
      level: (row) => [row.depth + 1, row.children.length ? this.#isOpen(row) : null],
      turn: (row, open) => this.#turn(row, open),
    });
    this.element = this.#table.element;
  }

  /** Gives the outermost blocks that match the search. @param {Block[]} outermost @param {Block[]} everything */
  show(outermost, everything) {
    [this.#outermost, this.#everything] = [outermost, everything];
    this.#opened.start(() => {
      const selected = everything.find(({ key }) => key === setting("layer"));
      return new Set([
        ...heaviest(outermost, FIRST_ROWS),
        ...(selected ? ancestors(selected) : []).map(({ key }) => key),
      ]);
    });
    const q = setting("q");
    const found = everything.filter((block) => q && block.count && isMatch(block, q));
    const matching = new Set(found);
    const first = found.filter((block) => !ancestors(block).some((around) => matching.has(around)));
    this.#onTheWay = new Set(first.flatMap(ancestors));
    this.#table.show([...everything, ...outermost.filter((block) => block.isRest)]);
    return first;
  }

  /** @param {Block} block */
  reveal(block) {
    this.#opened.set([...ancestors(block), ...(block.children.length ? [block] : [])], true, this.#everything);
  }

  /** @param {boolean} open */
  setAll(open) {
    this.#opened.setAll(open);
    this.#table.show();
  }

  /** @param {Block} block */
  #isOpen(block) {
    return this.#onTheWay.has(block) || this.#opened.has(block);
  }

  /** Gives the row to go to, if there is nothing to close. @param {Block} block @param {boolean} open */
  #turn(block, open) {
    if (!open && !this.#isOpen(block)) return block.parent;
    this.#onTheWay.delete(block);
    this.#opened.set(block.children.length ? [block] : [], open, this.#everything);
    this.#table.show();
    return null;
  }

  /**
   * @param {Block[]} siblings @param {((a: Block, b: Block) => number) | null} order @param {boolean} all
   * @returns {Block[]}
   */
  #inSight(siblings, order, all) {
    const q = setting("q");
    const wanted = (/** @type {Block} */ block) => all || this.#onTheWay.has(block) || isMatch(block, q);
    return siblings
      .filter((block) => (block.count || block.isRest) && wanted(block))
      .sort(order ?? ((a, b) => weight(b) - weight(a)))
      .flatMap((block) => {
        const inside = this.#isOpen(block) ? this.#inSight(block.children, order, all || isMatch(block, q)) : [];
        return [block, ...inside];
      });
  }

  /** @returns {import("./table.js").Column<Block>[]} */
  #columns() {
    /** @param {Block} block */
    const name = (block) => {
      const open = this.#isOpen(block);
      const onclick = (/** @type {Event} */ event) => {
        event.stopPropagation();
        this.#turn(block, !open);
      };
      const about = {
        class: "twisty",
        tabindex: -1,
        "aria-label": `${open ? "Close" : "Open"} ${block.name}`,
        onclick,
      };
      return h(
        "span",
        { class: `branch${block.isRest || block.layer?.kernel ? " muted" : ""}`, "--depth": block.depth },
        block.children.length ? h("button", about, open ? "▾" : "▸") : h("span", { class: "twisty" }),
        longName(block.label),
        block.twins.length > 1 && h("span", { class: "chip" }, `×${block.twins.length}`),
        block.layer?.device_time && h("span", { class: "chip" }, "device"),
      );
    };
    const onHost = (/** @type {Block} */ block) => !block.layer?.kernel;
    const backend = (/** @type {Block} */ block) => block.backend?.replaceAll("ExecutionProvider", "");
    return [
      { title: "Layer", kind: "name", value: (block) => block.name, cell: name },
      { title: "Op", kind: "brief", value: (block) => block.op, optional: true },
      { title: "Backend", value: backend, optional: true },
      {
        title: "Share of total",
        kind: "number",
        value: (block) => block.share,
        cell: (block) => onHost(block) && bar(block.share, percent(block.share)),
      },
      numbers("Total", (block) => (onHost(block) ? block.total_ns : null), duration),
      numbers("Self", (block) => (block.isRest ? null : block.self_ns || null), duration),
      numbers("Device", (block) => block.device_ns || null, duration),
      numbers("Spread", spread, (width) => `±${count(100 * width)}%`),
      numbers("Count", (block) => block.layer?.count, count),
      numbers("p50", (block) => block.layer?.p50_ns || null, duration),
      numbers("p99", (block) => block.layer?.p99_ns || null, duration),
      numbers("Failed", (block) => block.layer?.failed || null, count),
    ];
  }
}
