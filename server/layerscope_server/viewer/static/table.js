// A table that sorts by any column, draws long lists in stages, and is walked with the arrow keys.

import { h } from "./dom.js";
import { isAtRest } from "./focus.js";
import { count } from "./format.js";
import { patch } from "./patch.js";
import { remember, setting } from "./route.js";
import { button, longName } from "./widgets.js";

const STAGE = 100;

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => string | number | null | undefined} value what it sorts by
 * @property {(row: Row) => import("./dom.js").Child} [cell]
 * @property {string} [kind] a class: `number` is aligned right, and `name` takes the spare width
 * @property {boolean} [optional] left out if no row has a value
 */

/**
 * A column of numbers.
 * @template Row
 * @param {string} title @param {(row: Row) => number | null | undefined} value @param {(value: number) => string} show
 * @returns {Column<Row>}
 */
export function numbers(title, value, show) {
  const cell = (/** @type {Row} */ row) => {
    const found = value(row);
    return found == null ? "" : show(found);
  };
  return { title, value, cell, kind: "number", optional: true };
}

/** Not if it is on a link or a tick box, or ends a drag that selected some of the row's text. @param {MouseEvent} event */
function opensRow({ target, currentTarget, detail }) {
  const selection = getSelection();
  const selects = detail === 1 && selection?.isCollapsed === false;
  const inRow = currentTarget instanceof Node && currentTarget.contains(selection?.focusNode ?? null);
  return !(target instanceof Element && target.closest("a, label")) && !(selects && inRow);
}

/** @template Row */
export class Table {
  element = h("div", { class: "table" });
  /** @type {Row[]} */
  #rows = [];
  #limit;
  #isNew = true;
  #sort;
  #columns;
  #options;

  /**
   * @param {Column<Row>[]} columns
   * @param {object} options
   * @param {string} options.setting the name that the order has in the URL, which ends in `sort`
   * @param {(row: Row) => string} options.key
   * @param {number} [options.first] how many rows are drawn until more are asked for
   * @param {() => void} [options.reorder] where the server sorts: asks it for the rows in the URL's order
   * @param {() => string} [options.chosen] the key of a row that is drawn however far down it is
   * @param {(row: Row) => void} [options.open]
   * @param {(row: Row) => import("./dom.js").Child} [options.below] more about a row, if it is open
   * @param {(order: ((a: Row, b: Row) => number) | null) => Row[]} [options.arrange] for a tree: the rows in sight
   * @param {(row: Row) => [number, boolean | null]} [options.level] its depth from 1, and whether it is open
   * @param {(row: Row, open: boolean) => Row | null} [options.turn] opens or closes it, or gives a row to go to
   */
  constructor(columns, options) {
    this.#columns = columns;
    this.#options = options;
    this.#sort = setting(options.setting);
    this.#limit = Math.max(options.first ?? STAGE, parseInt(setting(this.#limitSetting)) || 0);
    this.element.addEventListener("keydown", (event) => this.#walk(event));
  }

  get #limitSetting() {
    return this.#options.setting.replace(/sort$/, "rows");
  }

  /** @param {Row[]} rows */
  show(rows = this.#rows) {
    this.#rows = rows;
    const columns = this.#columns.filter((column) => !column.optional || rows.some((row) => column.value(row) != null));
    const order = this.#order();
    rows = this.#options.arrange?.(order) ?? (order ? rows.toSorted(order) : rows);
    const chosen = this.#options.chosen?.();
    const needed = chosen ? rows.findIndex((row) => this.#options.key(row) === chosen) + 1 : 0;
    const shown = rows.slice(0, Math.max(this.#limit, STAGE * Math.ceil(needed / STAGE)));
    const more = () => {
      this.#limit = 5 * shown.length;
      remember({ [this.#limitSetting]: this.#limit });
      this.show();
    };
    const head = h("thead", {}, h("tr", {}, ...columns.map((column) => this.#heading(column))));
    const body = h("tbody", {}, ...shown.flatMap((row, place) => this.#row(row, place, columns)));
    const rest = `${count(shown.length)} of ${count(rows.length)} `;
    patch(
      this.element,
      rows.length > 0 && h("table", { role: this.#options.level && "treegrid" }, head, body),
      rows.length > shown.length && h("p", { class: "more" }, rest, button("Show more", more)),
    );
    if (this.#isNew && needed) requestAnimationFrame(() => this.#scrollToChosen());
    this.#isNew = false;
  }

  #scrollToChosen() {
    const row = this.element.querySelector("tr.open");
    if (row && isAtRest() && row.getBoundingClientRect().bottom > innerHeight) row.scrollIntoView({ block: "center" });
  }

  #order() {
    const column = this.#columns.find(({ title }) => title === this.#sort.replace(/^-/, ""));
    if (!column || this.#options.reorder) return null;
    const sign = this.#sort.startsWith("-") ? -1 : 1;
    const { compare } = new Intl.Collator("en", { numeric: true });
    return (/** @type {Row} */ first, /** @type {Row} */ second) => {
      const [a, b] = [column.value(first), column.value(second)];
      if (a == null || b == null) return Number(a == null) - Number(b == null);
      return sign * (typeof a === "number" && typeof b === "number" ? a - b : compare(String(a), String(b)));
    };
  }

  /** @param {Column<Row>} column */
  #heading({ title, kind }) {
    const [up, down] = [title, `-${title}`];
    const cycle = kind?.includes("number") ? [down, up, ""] : [up, down, ""];
    const sort = () => {
      this.#sort = cycle[cycle.indexOf(this.#sort) + 1] ?? cycle[0];
      remember({ [this.#options.setting]: this.#sort });
      this.show();
      this.#options.reorder?.();
    };
    const order = this.#sort === up ? "ascending" : this.#sort === down ? "descending" : null;
    return h("th", { class: kind, scope: "col", "aria-sort": order, "data-part": title }, button(title, sort));
  }

  /** @param {Row} row @param {number} place @param {Column<Row>[]} columns */
  #row(row, place, columns) {
    const { key, open, below, level } = this.#options;
    const cells = columns.map(({ title, kind, cell, value }) => {
      const text = String(value(row) ?? "");
      const content = cell ? cell(row) : kind === "name" ? longName(text) : text;
      const whole = kind === "name" || kind === "brief" ? text : null;
      return h("td", { class: kind, title: whole, "data-part": title }, content);
    });
    const more = below?.(row);
    const [depth, isOpen] = level?.(row) ?? [];
    const attributes = {
      "data-key": `row ${key(row)}`,
      tabindex: place ? -1 : 0,
      class: [more && "open", open && "opens"].filter(Boolean).join(" ") || null,
      "aria-level": depth,
      "aria-expanded": isOpen == null ? null : String(isOpen),
      onclick: (/** @type {MouseEvent} */ event) => opensRow(event) && open?.(row),
      onkeydown: (/** @type {KeyboardEvent} */ event) =>
        event.target === event.currentTarget && this.#press(event, row),
    };
    const detail = more && h("td", { colspan: columns.length }, more);
    return [h("tr", attributes, ...cells), detail && h("tr", { class: "below", "data-part": key(row) }, detail)];
  }

  /** @param {KeyboardEvent} event @param {Row} row */
  #press(event, row) {
    const { key, open, turn } = this.#options;
    if (event.key === "Enter") open?.(row);
    if (!turn || !["ArrowLeft", "ArrowRight"].includes(event.key) || event.altKey) return;
    event.preventDefault();
    const other = turn(row, event.key === "ArrowRight");
    [...this.element.querySelectorAll("tr")].find((each) => other && each.dataset.key === `row ${key(other)}`)?.focus();
  }

  /** @param {KeyboardEvent} event */
  #walk(event) {
    const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 }[event.key];
    const rows = [...this.element.querySelectorAll("tr")].filter((row) => row.dataset.key);
    const place = rows.findIndex((row) => row === event.target);
    if (!step || place < 0) return;
    event.preventDefault();
    rows[place + step]?.focus();
  }
}
