// Brings a part of a page up to date in place, so that selected text, the focus and an open menu all stay.

import { listen, listenersOf, nodesOf } from "./dom.js";
import { keepingFocus } from "./focus.js";

/**
 * Like `fill`, but each child only lends its text, attributes and listeners to the node that is there already.
 * So nothing may hold on to the children: a listener finds its element in `currentTarget`.
 * Nodes are paired by their `data-key` or `data-part`, and those with neither in order.
 * @param {Element} element @param {import("./dom.js").Child[]} children
 */
export function patch(element, ...children) {
  const selected = selectedEnds(element);
  const held = [document.activeElement, ...selected.map(({ node }) => node)];
  keepingFocus(element, () => reconcile(element, nodesOf(children), held));
  if (selected.length) selectAgain(selected);
}

/** @param {Node} node */
function identity(node) {
  const name = node instanceof Element && (node.getAttribute("data-key") ?? node.getAttribute("data-part"));
  return `${node.nodeName} ${name || ""}`;
}

/** @param {Element} parent @param {Node[]} wanted @param {(Node | null)[]} held are not moved, if that can be helped */
function reconcile(parent, wanted, held) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  const staying = new Set(wanted);
  for (const node of [...parent.childNodes].reverse()) {
    const name = identity(node);
    if (!spare.has(name)) spare.set(name, []);
    if (!staying.has(node)) spare.get(name)?.push(node);
  }
  const nodes = wanted.map((fresh) => {
    const old = fresh.parentNode !== parent && spare.get(identity(fresh))?.pop();
    return old ? update(old, fresh, held) : fresh;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    const isAhead = () => next && next.compareDocumentPosition(node) === Node.DOCUMENT_POSITION_FOLLOWING;
    if (node === next || (held.some((each) => node.contains(each)) && isAhead())) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {Node} old @param {Node} fresh @param {(Node | null)[]} held */
function update(old, fresh, held) {
  if (!(old instanceof HTMLElement || old instanceof SVGElement)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return old;
  }
  const model = /** @type {HTMLElement | SVGElement} */ (fresh);
  for (const name of old.getAttributeNames()) if (!model.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style")
      old.style.cssText = value; // the content security policy refuses the attribute
    else old.setAttribute(name, value);
  }
  listen(old, listenersOf(model));
  const chosen = model instanceof HTMLSelectElement && model.value;
  reconcile(old, [...model.childNodes], held);
  if (old instanceof HTMLSelectElement && chosen !== false && old.value !== chosen) old.value = chosen;
  if (old instanceof HTMLInputElement && model instanceof HTMLInputElement) old.checked = model.checked;
  return old;
}

/** Both ends of the selected text, if one is in the element. @param {Element} element */
function selectedEnds(element) {
  const selection = getSelection();
  if (!selection?.anchorNode || !selection.focusNode || selection.isCollapsed) return [];
  const ends = [
    { node: selection.anchorNode, offset: selection.anchorOffset },
    { node: selection.focusNode, offset: selection.focusOffset },
  ];
  return ends.some(({ node }) => element.contains(node))
    ? ends.map((end) => ({ ...end, was: end.node.nodeValue }))
    : [];
}

/** A selected figure that has changed stays selected. @param {ReturnType<typeof selectedEnds>} ends */
function selectAgain(ends) {
  if (ends.some(({ node }) => !node.isConnected) || ends.every(({ node, was }) => node.nodeValue === was)) return;
  const [from, to] = ends.map(({ node, offset, was }) => {
    const length = node.nodeValue?.length ?? node.childNodes.length;
    return offset === was?.length ? length : Math.min(offset, length);
  });
  getSelection()?.setBaseAndExtent(ends[0].node, from, ends[1].node, to);
}
