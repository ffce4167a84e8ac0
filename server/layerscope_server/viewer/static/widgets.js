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

/** @param {"loss" | "finding" | "shift" | "note" | "waiting" | "error"} kind @param {Child[]} content */
export function notice(kind, ...content) {
  const role = kind === "error" ? "alert" : kind === "waiting" ? "status" : null;
  return h("p", { class: `notice ${kind}`, role, "data-part": kind }, h("b", {}, kind), h("span", {}, ...content));
}

/** @param {string} label @param {Child[]} value */
export function figure(label, ...value) {
  return h("div", { class: "figure", "data-part": label }, h("dt", {}, label), h("dd", {}, ...value));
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

/** @param {Record<string, string>} tags */
export function chips(tags) {
  return Object.entries(tags).map(([key, value]) => h("span", { class: "chip" }, `${key}=${value}`));
}

/** @param {number} share @param {string} label */
export function bar(share, label) {
  return h("span", { class: "share" }, h("i", { "--share": Math.min(1, Math.max(0, share)) }), h("span", {}, label));
}

/**
 * Escape ends the search, and hands the keys to the card's chart. Enter goes to the card's first row.
 * @param {string} label @param {string} value @param {(text: string) => void} changed
 * @param {(backwards: boolean) => void} [find] is called for Enter instead
 */
export function searchBox(label, value, changed, find) {
  const about = { type: "search", placeholder: `${label}  /`, "aria-label": label, "data-key": label, maxlength: 200 };
  const input = h("input", { ...about, value });
  input.addEventListener("input", () => changed(input.value));
  /** @param {string} selector */
  const inCard = (selector) => /** @type {HTMLElement | null} */ (input.closest(".card")?.querySelector(selector));
  input.addEventListener("keydown", (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault(); // some browsers empty the box on Escape, and tell nobody
    if (event.key === "Enter") return find ? find(event.shiftKey) : inCard("tbody tr")?.focus();
    if (input.value) changed((input.value = ""));
    input.blur();
    inCard('canvas[tabindex], .node[tabindex="0"]')?.focus({ preventScroll: true });
  });
  return input;
}

/** @param {string} label @param {string[][]} options @param {string} value @param {(value: string) => void} changed */
export function choice(label, options, value, changed) {
  const items = options.map(([key, text]) => h("option", { value: key, selected: key === value }, text));
  const onchange = (/** @type {{currentTarget: HTMLSelectElement}} */ event) => changed(event.currentTarget.value);
  return h("select", { "aria-label": label, "data-key": label, onchange }, ...items);
}

/** @param {string} label @param {() => unknown} onclick @param {string} [title] */
export function button(label, onclick, title) {
  return h("button", { type: "button", onclick, title, "aria-label": title, "data-key": title ?? label }, label);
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

/** @param {{clientX: number, clientY: number}} event @param {string} title @param {Child[]} lines */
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

/** For a page that needs single inferences. */
export const onlyMeans = () =>
  empty("Only means", "This profile has no single inferences, and so no timeline. The overview has its layers.");
