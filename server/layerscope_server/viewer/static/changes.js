// How a change is worded, coloured and laid out in columns.

import { h } from "./dom.js";
import { count, duration, percent, signed } from "./format.js";
import { numbers } from "./table.js";

/** Orange and blue, which stay apart in the common kinds of colour blindness. @type {Record<string, string>} */
const TONES = { slower: "slower", added: "slower", faster: "faster", removed: "faster" };
/** From this change in percent, a colour has this strength. */
const STEPS = [
  [0, 35],
  [10, 65],
  [30, 100],
];
const UNCLEAR = "var(--span-inference)";
const NOT_COMPARED = "repeating-linear-gradient(135deg, var(--span-inference) 0 3px, var(--surface) 3px 6px)";

/** @param {number} value in percent */
export const points = (value) =>
  value >= 1e6 ? "any" : signed(value, (size) => (size < 999.95 ? percent(size / 100) : `${count(size)}%`));

/** @param {number | null | undefined} low @param {number | null | undefined} high */
export const between = (low, high) => (low == null || high == null ? "" : `${points(low)} to ${points(high)}`);

/** @param {Change} change */
export const interval = (change) => between(change.low_percent, change.high_percent);

/** @param {Change} change */
export const moved = ({ base_ns, new_ns, verdict }) => (verdict === "too_few" ? null : (new_ns ?? 0) - (base_ns ?? 0));

/** @param {Change} change */
export const isClear = ({ verdict }) => verdict in TONES;

/** @param {Change} change @param {string} text */
export const toned = ({ verdict }, text) => h("span", { class: TONES[verdict] ?? "muted" }, text);

/** @param {Change} change */
export const verdict = (change) =>
  change.kind === "block" && !change.base_count && change.new_count ? "new" : change.verdict.replaceAll("_", " ");

/** @param {Change} change */
export const backends = ({ base_backend, new_backend }) =>
  [...new Set([base_backend, new_backend])].filter(Boolean).join(" → ").replaceAll("ExecutionProvider", "") || null;

/** @param {string} tone @param {number} strength */
const shade = (tone, strength) => `color-mix(in srgb, var(--${tone}-fill) ${strength}%, var(--surface))`;

/** Only a clear change has a colour. @param {Change} change */
export function paint(change) {
  if (change.change_percent == null || change.verdict === "no_interval") return NOT_COMPARED;
  const step = STEPS.findLast(([from]) => Math.abs(change.change_percent ?? 0) >= from) ?? STEPS[0];
  return isClear(change) ? shade(TONES[change.verdict], step[1]) : UNCLEAR;
}

export function legend() {
  const swatch = (/** @type {string} */ colour) => h("i", { "--colour": colour });
  /** @param {string} tone @param {string} title */
  const scale = (tone, title) =>
    h(
      "span",
      {},
      h("b", { class: tone }, title),
      ...STEPS.flatMap(([from, strength]) => [swatch(shade(tone, strength)), from ? `${from}%+` : `<${STEPS[1][0]}%`]),
    );
  return h(
    "div",
    { class: "swatches", role: "note", "aria-label": "Legend" },
    scale("faster", "Faster"),
    scale("slower", "Slower"),
    h("span", {}, swatch(UNCLEAR), "No clear change"),
    h("span", {}, swatch(NOT_COMPARED), "New, or not compared"),
    h("span", {}, "Width is the new side's time."),
  );
}

/**
 * What a table's columns need to know of all its rows.
 * @typedef {object} Scale
 * @property {number} greatest_ns of the differences
 * @property {(change: Change) => boolean} fails
 */

/**
 * @template Row
 * @param {(row: Row) => Change} of @param {number} confidence @param {Scale} scale
 * @returns {import("./table.js").Column<Row>[]}
 */
export function changeColumns(of, confidence, scale) {
  /** @param {Change} change */
  const difference = (change) => {
    const by = moved(change);
    if (by === null) return null;
    const part = Math.max(-1, Math.min(1, by / Math.max(1, scale.greatest_ns)));
    const mark = h("i", { class: TONES[change.verdict] ?? "muted", "--by": part });
    return h("span", { class: "change" }, mark, h("span", {}, signed(by)));
  };
  /** @param {Change} change */
  const judged = (change) => (scale.fails(change) ? h("b", { class: "bad" }, "fails") : toned(change, verdict(change)));
  return [
    { title: "Verdict", value: (row) => verdict(of(row)), cell: (row) => judged(of(row)) },
    { title: "Difference", kind: "number", value: (row) => moved(of(row)), cell: (row) => difference(of(row)) },
    numbers("Base", (row) => of(row).base_ns, duration),
    numbers("New", (row) => of(row).new_ns, duration),
    numbers("Change", (row) => of(row).change_percent, points),
    {
      title: `${count(100 * confidence)}% interval`,
      kind: "number",
      value: (row) => of(row).low_percent,
      cell: (row) => h("span", { class: "muted" }, interval(of(row))),
      optional: true,
    },
    numbers("Share", (row) => (["inference", "edits"].includes(of(row).kind ?? "") ? null : of(row).share), percent),
  ];
}

/** @param {Change[]} changes */
export const greatest = (changes) => changes.reduce((most, each) => Math.max(most, Math.abs(moved(each) ?? 0)), 0);
