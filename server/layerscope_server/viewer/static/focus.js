// Passes the focus from an element that is replaced to its heir, which is the one with the same `data-key`.

/** Of the element that last had the focus, while its heir is awaited. @type {{key: string, caret: number[]} | null} */
let lost = null;
for (const name of ["focusin", "pointerdown"]) addEventListener(name, () => (lost = null));

/** The heir may come with a later change, once its answer has. @param {Element} element @param {() => void} change */
export function keepingFocus(element, change) {
  const active = document.activeElement;
  const before = (active instanceof HTMLElement || active instanceof SVGElement) && element.contains(active) && active;
  change();
  if (document.activeElement !== document.body) return;
  if (before && before.isConnected) return before.focus({ preventScroll: true });
  if (before && before.dataset.key) lost = { key: before.dataset.key, caret: caretOf(before) };
  const heir = lost && element.querySelector(`[data-key="${CSS.escape(lost.key)}"]`);
  if (!lost || !(heir instanceof HTMLElement || heir instanceof SVGElement)) return;
  const { caret } = lost;
  heir.focus({ preventScroll: true });
  if (heir instanceof HTMLInputElement && caret.length) heir.setSelectionRange(caret[0], caret[1]);
}

/** @param {Element} element */
function caretOf(element) {
  const ends = element instanceof HTMLInputElement ? [element.selectionStart, element.selectionEnd] : [];
  return ends.filter((end) => end !== null);
}

/** Whether the user is at nothing that a page could take them away from. */
export const isAtRest = () =>
  Boolean(document.activeElement?.matches("body, .tabs nav a") && getSelection()?.isCollapsed);
