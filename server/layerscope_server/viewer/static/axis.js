// The stretch of time that charts show, and the gestures that change it.

import { h } from "./dom.js";
import { rememberer, setting } from "./route.js";

const NARROWEST_NS = 100;
const DRAG_PIXELS = 4;

/** @typedef {ReturnType<Axis["scale"]>} Scale */

export class Axis {
  /** @type {(() => void)[]} */
  #listeners = [];
  /** Whether it last moved by itself, to keep up with a live recording. */
  following = false;

  /** @param {number} length */
  constructor(length) {
    this.length = length;
    this.start = 0;
    this.end = length;
  }

  /**
   * One over the whole recording, which starts as the URL says and keeps it up to date.
   * @param {import("./context.js").Context} context @param {Query} whole is how the URL says that all is in view
   */
  static inUrl(context, whole = {}) {
    const axis = new Axis(context.about.length_ns);
    axis.keepInUrl(context.signal, "start", "end", whole);
    context.follow(() => axis.grow(context.about.length_ns));
    return axis;
  }

  /** @param {AbortSignal} signal @param {string} from @param {string} to are the ends' names @param {Query} whole */
  keepInUrl(signal, from, to, whole = {}) {
    const [start, end] = [parseInt(setting(from)), parseInt(setting(to))];
    if (start < end) this.show(start, end);
    const note = rememberer(signal);
    this.listen(() =>
      note(this.whole ? { [from]: null, [to]: null, ...whole } : { [from]: this.start, [to]: this.end }),
    );
  }

  get whole() {
    return this.start === 0 && this.end === this.length;
  }

  /** @param {() => void} listener */
  listen(listener) {
    this.#listeners.push(listener);
  }

  /** @param {number} start @param {number} end */
  show(start, end, following = false) {
    this.following = following;
    const width = Math.round(Math.min(this.length, Math.max(NARROWEST_NS, end - start)));
    this.start = Math.round(Math.max(0, Math.min(start, this.length - width)));
    this.end = this.start + width;
    for (const listener of this.#listeners) listener();
  }

  /** A view that reaches the end stays at the end. @param {number} length */
  grow(length) {
    const [whole, atEnd, added] = [this.whole, this.end >= this.length, length - this.length];
    this.length = length;
    if (added && atEnd) this.show(whole ? 0 : this.start + added, length, true);
  }

  /** @param {number} factor @param {number} about */
  zoom(factor, about = (this.start + this.end) / 2) {
    const bounded = Math.max(factor, NARROWEST_NS / (this.end - this.start));
    this.show(about - (about - this.start) * bounded, about + (this.end - about) * bounded);
  }

  /** @param {number} widths */
  pan(widths) {
    const by = widths * (this.end - this.start);
    this.show(this.start + by, this.end + by);
  }

  reset() {
    this.show(0, this.length);
  }

  /** @param {number} left @param {number} right in pixels */
  scale(left, right, start = this.start, end = this.end) {
    const width = Math.max(1, right - left);
    return {
      start,
      end,
      left,
      width,
      x: (/** @type {number} */ time) => left + ((time - start) / (end - start)) * width,
      time: (/** @type {number} */ x) => start + ((x - left) / width) * (end - start),
    };
  }

  /** @param {number} pixels */
  query(pixels) {
    return { start_ns: this.start, end_ns: this.end, columns: Math.max(100, Math.min(2000, Math.round(pixels))) };
  }
}

/**
 * Keys zoom and pan. If `dragPans`, so do the wheel and dragging. Otherwise dragging selects a stretch, and the
 * wheel is left to scroll the page unless Ctrl is held.
 * @param {HTMLElement} element @param {Axis} axis @param {() => Scale} scale
 * @param {{dragPans: boolean, click?: (event: MouseEvent) => void}} options
 */
export function steer(element, axis, scale, { dragPans, click }) {
  /** @type {[string[], () => void][]} */
  const keys = [
    [["w", "+", "="], () => axis.zoom(1 / 1.5)],
    [["s", "-"], () => axis.zoom(1.5)],
    [["a", "ArrowLeft"], () => axis.pan(-0.2)],
    [["d", "ArrowRight"], () => axis.pan(0.2)],
    [["Home"], () => axis.pan(-axis.length)],
    [["End"], () => axis.pan(axis.length)],
    [["0"], () => axis.reset()],
  ];
  element.tabIndex = 0;
  element.addEventListener("keydown", (event) => {
    const action = keys.find(([names]) => names.includes(event.key))?.[1];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
  element.addEventListener(
    "wheel",
    (event) => {
      const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      if (!sideways && !event.ctrlKey && !(dragPans && event.offsetX > scale().left)) return;
      event.preventDefault();
      if (sideways) axis.pan(event.deltaX / scale().width);
      else axis.zoom(Math.exp(Math.max(-100, Math.min(100, event.deltaY)) / 250), scale().time(event.offsetX));
    },
    { passive: false },
  );

  const band = h("div", { class: "band" });
  /** @type {{x: number, scale: Scale, moved: boolean, pans: boolean} | null} */
  let drag = null;
  element.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    drag = { x: event.offsetX, scale: scale(), moved: false, pans: dragPans !== event.shiftKey };
    element.setPointerCapture(event.pointerId);
  });
  element.addEventListener("pointermove", (event) => {
    if (!drag || !(drag.moved ||= Math.abs(event.offsetX - drag.x) > DRAG_PIXELS)) return;
    const by = drag.scale.time(drag.x) - drag.scale.time(event.offsetX);
    if (drag.pans) return axis.show(drag.scale.start + by, drag.scale.end + by);
    band.style.left = `${Math.min(drag.x, event.offsetX)}px`;
    band.style.width = `${Math.abs(drag.x - event.offsetX)}px`;
    element.after(band);
  });
  element.addEventListener("pointerup", (event) => {
    if (drag && !drag.moved) click?.(event);
    else if (drag && !drag.pans) {
      const times = [drag.x, event.offsetX].map(drag.scale.time);
      axis.show(Math.max(0, Math.min(...times)), Math.min(axis.length, Math.max(...times)));
    }
  });
  element.addEventListener("lostpointercapture", () => {
    drag = null;
    band.remove();
  });
}
