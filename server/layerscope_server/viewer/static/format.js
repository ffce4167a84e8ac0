// Numbers as people read them.

/** @type {[number, string][]} */
const UNITS = [
  [1e9, "s"],
  [1e6, "ms"],
  [1e3, "µs"],
  [1, "ns"],
];
const WHOLE = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });

/** @param {number} value */
export const count = (value) => WHOLE.format(value);

/** @param {number} value @param {string} noun */
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} share */
export const percent = (share) => `${(100 * share).toFixed(1)}%`;

/** @param {number} value */
export const amount = (value) => (Math.abs(value) >= 1000 ? count(value) : String(Number(value.toPrecision(3))));

/** As in 8.21 GFLOP. @param {number} value @param {string} [unit] */
export function scaled(value, unit = "") {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(value / 0.9995) / 3)));
  return `${amount(value / 1000 ** power)} ${["", ..."kMGTP"][power]}${unit}`.trim();
}

/** Three significant digits. @param {number} ns */
export function duration(ns) {
  const [size, unit] = UNITS.find(([size]) => ns >= 0.9995 * size) ?? UNITS[3];
  const value = ns / size;
  return `${size === 1 || value >= 99.95 ? count(value) : value.toFixed(value < 9.995 ? 2 : 1)} ${unit}`;
}

/** @param {number} value @param {(size: number) => string} [show] */
export const signed = (value, show = duration) => (value > 0 ? "+" : value < 0 ? "−" : "") + show(Math.abs(value));

/** A place on an axis, with the digits that tell it from one `step` away. @param {number} ns @param {number} step */
export function moment(ns, step) {
  if (ns === 0) return "0";
  const [size, unit] = UNITS.find(([size]) => Math.abs(ns) >= size) ?? UNITS[3];
  return `${(ns / size).toFixed(Math.max(0, Math.ceil(Math.log10(size / Math.max(1, step)) - 1e-9)))} ${unit}`;
}

/** In the browser's time zone. @param {string | null} iso */
export const date = (iso) => (iso ? new Date(iso).toLocaleString("sv-SE") : "");

/** Without its middle, if it has more letters. @param {string} text @param {number} most */
export const shortened = (text, most) =>
  text.length > most ? `${text.slice(0, most >> 2)}…${text.slice(1 + (most >> 2) - most)}` : text;

/** @param {Listed} recording */
export const processName = (recording) => recording.process || "unnamed process";

/** Whether every word of `query` is in one of `texts`. @param {string} query @param {unknown[]} texts */
export function matches(query, ...texts) {
  const text = texts.join(" ").toLowerCase();
  return query
    .toLowerCase()
    .split(/\s+/)
    .every((word) => text.includes(word));
}
