// The small parts that pages are made of.

import { fill, h } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */

/** @param {string} title @param {Child[]} tools @param {Child[]} content */
export function card(title, tools, ...content) {
  return h(
    "section",
    { class: "card", "aria-label": title },
    h("header", {}, h("h2", {}, title), ...tools),
    ...content,
  );
}

/** @param {string} title @param {Child[]} advice */
export function empty(title, ...advice) {
  return h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, ...advice));
}

/** @param {"loss" | "finding" | "shift" | "note" | "error"} kind @param {Child[]} content */
export function notice(kind, ...content) {
  const role = kind === "error" ? "alert" : null;
  return h("p", { class: `notice ${kind}`, role }, h("b", {}, kind), h("span", {}, ...content));
}

/** @param {string} label @param {Child[]} value */
export function figure(label, ...value) {
  return h("div", { class: "figure" }, h("dt", {}, label), h("dd", {}, ...value));
}

/** Where it does not fit, its middle goes: names tend to differ at their ends. @param {string} name */
export function longName(name) {
  const cut = name.length > 24 ? Math.min(8, Math.floor(name.length / 5)) : 0;
  return h(
    "span",
    { class: "long" },
    cut > 0 && h("span", {}, name.slice(0, cut)),
    h("span", {}, h("bdi", {}, name.slice(cut))),
  );
}

/** @param {string} state */
export function badge(state) {
  return h("span", { class: "badge", "data-state": state }, state);
}

/** @param {Record<string, string>} tags */
export function chips(tags) {
  return Object.entries(tags).map(([key, value]) => h("span", { class: "chip" }, `${key}=${value}`));
}

/** @param {number} share @param {string} label */
export function bar(share, label) {
  return h("span", { class: "share" }, h("i", { "--share": Math.min(1, Math.max(0, share)) }), h("span", {}, label));
}

/** @param {string} label @param {string} value @param {(text: string) => void} changed */
export function searchBox(label, value, changed) {
  const input = h("input", { type: "search", placeholder: `${label}  /`, "aria-label": label, value, maxlength: 200 });
  input.addEventListener("input", () => changed(input.value));
  return input;
}

/** @param {string} label @param {string[][]} options @param {string} value @param {(value: string) => void} changed */
export function choice(label, options, value, changed) {
  const items = options.map(([key, text]) => h("option", { value: key, selected: key === value }, text));
  const select = h("select", { "aria-label": label, "data-key": label }, ...items);
  select.addEventListener("change", () => changed(select.value));
  return select;
}

/** @param {string} label @param {() => unknown} onclick @param {string} [title] */
export function button(label, onclick, title) {
  return h("button", { type: "button", onclick, title, "aria-label": title, "data-key": label }, label);
}

/** @param {string} title @param {Child[]} content */
export function dialog(title, ...content) {
  const element = h("dialog", { "aria-label": title });
  element.onclose = () => element.remove();
  fill(
    element,
    h(
      "header",
      {},
      h("h2", {}, title),
      button("×", () => element.close(), "Close"),
    ),
    ...content,
  );
  document.body.append(element);
  element.showModal();
  return element;
}

const tip = h("div", { class: "tooltip", role: "tooltip" });

/** @param {MouseEvent} event @param {string} title @param {Child[]} lines */
export function showTip(event, title, ...lines) {
  fill(tip, h("b", {}, title), ...lines.map((line) => line && h("div", {}, line)));
  document.body.append(tip);
  /** @param {number} at @param {number} size @param {number} room */
  const beside = (at, size, room) => `${Math.max(0, at + 14 + size < room ? at + 14 : at - 10 - size)}px`;
  tip.style.left = beside(event.clientX, tip.offsetWidth, innerWidth);
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight);
}

export function hideTip() {
  tip.remove();
}
