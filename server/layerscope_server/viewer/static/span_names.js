// What a span is called, and whether a search means it. viewer/span_names.py has the same rules.

import { h } from "./dom.js";
import { count, duration } from "./format.js";

/** As in the tables, so `conv #2` where layers share a name. @param {Span} span */
export const titleOf = (span) => span.title ?? span.name;

/** As on the timeline, where an inference has its number. @param {Span} span */
export const labelOf = (span) =>
  span.kind === "inference" && span.number ? `${span.name} #${span.number}` : titleOf(span);

/** Each word must be in the span's title, or be the number of an inference. @param {Span} span @param {string} q */
export function isSought(span, q) {
  const text = titleOf(span).toLowerCase();
  const number = span.kind === "inference" && span.number && String(span.number);
  /** `#1` is not in `conv #12`. @param {string} word */
  const has = (word) => (/^#\d+$/.test(word) ? new RegExp(`${word}(?!\\d)`).test(text) : text.includes(word));
  const words = q.toLowerCase().split(/\s+/);
  return words.every((word) => has(word) || word.replace(/^#/, "") === number);
}

/** @param {Span} span */
export function describe(span) {
  const self = span.self_ns === span.duration_ns ? "" : `, of which ${duration(span.self_ns)} is self time`;
  return [
    duration(span.duration_ns) + self,
    span.number && `Inference ${count(span.number)}`,
    span.task && `Task ${span.task}`,
    span.failed && "Failed",
  ].filter((line) => typeof line === "string");
}

/** The line under a chart for its selected span. @param {Span} span */
export const caption = (span) => [h("b", {}, titleOf(span)), ...describe(span).map((line) => h("span", {}, line))];
