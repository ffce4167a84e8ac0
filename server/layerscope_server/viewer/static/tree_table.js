// The tree as a table whose blocks open and close. It sorts siblings, and a search opens the way to its matches.

import { h } from "./dom.js";
import { setting } from "./route.js";
import { Table } from "./table.js";
import { Opened, ancestors, heaviest, isMatch, weight } from "./tree.js";
import { button, longName } from "./widgets.js";

const FIRST_ROWS = 26;

export class TreeTable {
  #opened = new Opened();
  /** @type {Block[]} */
  #outermost = [];
  /** @type {Block[]} */
  #everything = [];
  /** While there is a search: the blocks that hold a match. @type {Set<Block>} */
  #onTheWay = new Set();
  #table;

  /**
   * @param {import("./table.js").Column<Block>[]} columns those after the name
   * @param {{select: (key: string | null) => void, detail: (block: Block) => import("./dom.js").Child}} [opening]
   */
  constructor(columns, opening, title = "Layer") {
    this.#table = new Table([this.#names(title), ...columns], {
      setting: "sort",
      chosen: () => setting("layer"),
      key: (row) => row.key,
      open: opening && ((row) => row.isRest || opening.select(row.key === setting("layer") ? null : row.key)),
      below: (row) => row.key === setting("layer") && opening?.detail(row),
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

  buttons() {
    /** @param {boolean} open */
    const setAll = (open) => {
      this.#opened.setAll(open);
      this.#table.show();
    };
    return [button("Open all", () => setAll(true)), button("Close all", () => setAll(false))];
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

  /** @param {string} title @returns {import("./table.js").Column<Block>} */
  #names(title) {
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
        block.repeats > 1 && h("span", { class: "chip" }, `×${block.repeats}`),
        (block.layer ?? block.change)?.device_time && h("span", { class: "chip" }, "device"),
      );
    };
    return { title, kind: "name", value: (block) => block.name, cell: name };
  }
}
