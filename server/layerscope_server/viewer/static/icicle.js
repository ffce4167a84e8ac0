// The tree as an icicle: each block is as wide as its total time, and lies under the one that holds it.

import { h } from "./dom.js";
import { duration, percent } from "./format.js";
import { patch } from "./patch.js";
import { remember, setting } from "./route.js";
import { ancestors, isMatch, title } from "./tree.js";
import { hideTip, showTip } from "./widgets.js";

const NARROWEST = 0.002;
const MOST_LEVELS = 10;
const COLOURS = 8;

/** @typedef {{block: Block, left: number, width: number, level: number, colour: number}} Cell */

/**
 * What the blocks say.
 * @typedef {object} Look
 * @property {string} label
 * @property {(block: Block) => string} figure beside the name
 * @property {(block: Block) => boolean} [isQuiet] its figure is only read aloud, and leaves the room to its name
 * @property {(block: Block) => string[]} tip
 * @property {(block: Block) => string} [paint] a background, in place of the colours that tell siblings apart
 */

/** @type {Look} */
const TIMES = {
  label: "Total time by block",
  figure: (block) => percent(block.share),
  tip: ({ total_ns, self_ns, share }) => [
    `${duration(total_ns)} total${self_ns ? `, ${duration(self_ns)} self` : ""}`,
    percent(share),
  ],
};

export class Icicle {
  /** @type {Cell[]} */
  #cells = [];
  #pick;
  #look;

  /** @param {(block: Block) => void} pick */
  constructor(pick, look = TIMES) {
    this.element = h("div", { class: "icicle", role: "group", "aria-label": look.label });
    this.#look = look;
    this.#pick = pick;
    this.element.addEventListener("keydown", (event) => this.#walk(event));
  }

  /** @param {Block[]} outermost @param {Block[]} everything */
  show(outermost, everything) {
    const root = everything.find(({ key, total_ns }) => key === setting("root") && total_ns);
    const around = root ? ancestors(root) : [];
    this.#cells = around.map((block, level) => ({ block, left: 0, width: 1, level, colour: -1 }));
    const tops = root ? [root] : outermost;
    const whole = tops.reduce((sum, each) => sum + each.total_ns, 0);
    let colours = 0;
    /** A block keeps its holder's colour, unless it has a sizeable sibling to be told from.
     * @param {Block[]} blocks @param {number} left @param {number} level @param {number} inherited */
    const place = (blocks, left, level, inherited) => {
      const ordered = blocks.toSorted(
        (a, b) => Number(a.isRest ?? 0) - Number(b.isRest ?? 0) || b.total_ns - a.total_ns,
      );
      const parts = ordered.length > 1 && ordered[1].total_ns > 0.04 * whole && !ordered[1].isRest;
      for (const block of ordered) {
        const width = block.total_ns / whole;
        if (width >= NARROWEST && level < around.length + MOST_LEVELS) {
          const colour = block.isRest ? -1 : parts ? ++colours % COLOURS : inherited;
          this.#cells.push({ block, left, width, level, colour });
          place(block.children, left, level + 1, colour);
        }
        left += width;
      }
    };
    place(tops, 0, around.length, 0);
    const entry = this.#cells.find(({ block }) => block.key === setting("layer")) ?? this.#cells[0];
    this.element.style.setProperty("--levels", String(1 + Math.max(-1, ...this.#cells.map(({ level }) => level))));
    patch(this.element, ...this.#cells.map((cell) => this.#button(cell, cell === entry, root)));
  }

  /** @param {Cell} cell @param {boolean} isEntry @param {Block | undefined} root */
  #button({ block, left, width, level, colour }, isEntry, root) {
    const q = setting("q");
    const { figure, isQuiet, tip, paint } = this.#look;
    const tell = (/** @type {{clientX: number, clientY: number}} */ at) =>
      showTip(at, block.name, block.op, ...tip(block));
    const kinds = [block.key === setting("layer") && "selected", q && !isMatch(block, q) && "dimmed"];
    const attributes = {
      class: kinds.filter(Boolean).join(" "),
      "data-key": `cell ${block.key}`,
      "aria-label": `${block.name} ${figure(block)}`,
      tabindex: isEntry ? 0 : -1,
      ...{ "--left": left, "--width": width, "--level": level },
      "--colour": paint?.(block) ?? (colour < 0 ? "var(--span-inference)" : `var(--span-${colour})`),
      onclick: () => {
        const wanted = block === root ? block.parent : block.children.length ? block : root;
        remember({ root: wanted?.parent || (wanted?.share !== undefined && wanted.share < 0.5) ? wanted.key : null });
        hideTip();
        this.#pick(block);
      },
      onpointermove: tell,
      onpointerleave: hideTip,
      onfocus: (/** @type {{currentTarget: HTMLElement}} */ { currentTarget: cell }) => {
        const { left, bottom } = cell.getBoundingClientRect();
        if (cell.matches(":focus-visible")) tell({ clientX: left, clientY: bottom - 10 });
      },
      onblur: hideTip,
    };
    const text = width > 0.025 && [h("span", {}, title(block)), !isQuiet?.(block) && h("small", {}, figure(block))];
    return h("button", attributes, ...(text || []));
  }

  /** @param {KeyboardEvent} event */
  #walk(event) {
    const buttons = [...this.element.querySelectorAll("button")];
    const here = this.#cells[buttons.findIndex((each) => each === event.target)];
    const level = this.#cells.filter((cell) => cell.level === here?.level);
    const next = {
      ArrowLeft: level[level.indexOf(here) - 1],
      ArrowRight: level[level.indexOf(here) + 1],
      ArrowUp: this.#cells.find(({ block }) => block === here?.block.parent),
      ArrowDown: this.#cells.find(({ block }) => block.parent === here?.block),
    }[event.key];
    if (event.key.startsWith("Arrow")) event.preventDefault();
    if (next) buttons[this.#cells.indexOf(next)].focus();
  }
}
