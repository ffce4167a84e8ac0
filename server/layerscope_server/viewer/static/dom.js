// Builds elements. Strings only ever become text nodes, so no name is read as markup.

import { keepingFocus } from "./focus.js";

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */
/** @typedef {Record<string, (event: any) => unknown>} Listeners */

/** Kept beside the elements, so that patch.js can replace them. @type {WeakMap<EventTarget, Listeners>} */
const listeners = new WeakMap();

/** @param {Event} event */
const pass = (event) => event.currentTarget && listenersOf(event.currentTarget)[event.type]?.(event);

/** @param {EventTarget} element */
export const listenersOf = (element) => listeners.get(element) ?? {};

/** These take the place of those that it had. @param {Element} element @param {Listeners} wanted */
export function listen(element, wanted) {
  const names = Object.keys(wanted);
  for (const name of names) element.addEventListener(name, pass);
  if (names.length) listeners.set(element, wanted);
  else listeners.delete(element);
}

/** @param {Child[]} children */
export const nodesOf = (children) =>
  children.flatMap((child) => (!child ? [] : child instanceof Node ? child : new Text(child)));

/**
 * @template {HTMLElement | SVGElement} E
 * @param {E} element @param {Attributes} attributes @param {Child[]} children
 */
function build(element, attributes, children) {
  /** @type {Listeners} */
  const own = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") own[name.slice("on".length)] = value;
    else if (name.startsWith("--")) element.style.setProperty(name, String(value));
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  listen(element, own);
  element.append(...nodesOf(children));
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag @param {Attributes} attributes @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/**
 * @template {keyof SVGElementTagNameMap} K
 * @param {K} tag @param {Attributes} attributes @param {Child[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Replaces the children. If one had the focus, it passes to the new one with the same `data-key`.
 * @param {Element} element @param {Child[]} children
 */
export function fill(element, ...children) {
  keepingFocus(element, () => element.replaceChildren(...nodesOf(children)));
}
