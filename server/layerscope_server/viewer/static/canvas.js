// A canvas that stays sharp and follows its size and the theme, and the axes that charts draw on it.

import { h } from "./dom.js";
import { moment } from "./format.js";

/** Every chart over time has these margins, so that they line up. */
export const LEFT = 132;
export const RIGHT = 120;

/** @param {string} name of a colour in base.css */
export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export class Canvas {
  #draw;
  #scheduled = false;

  /** @param {AbortSignal} signal @param {string} label @param {(pen: CanvasRenderingContext2D) => void} draw */
  constructor(signal, label, draw) {
    this.element = h("canvas", { role: "img", "aria-label": label, "data-key": label });
    this.#draw = draw;
    const observer = new ResizeObserver(() => this.redraw());
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
    addEventListener("theme", () => this.redraw(), { signal });
  }

  get width() {
    return this.element.clientWidth;
  }

  get height() {
    return this.element.clientHeight;
  }

  set height(pixels) {
    this.element.style.height = `${pixels}px`;
  }

  redraw() {
    if (this.#scheduled) return;
    this.#scheduled = true;
    requestAnimationFrame(() => {
      this.#scheduled = false;
      const [width, height] = [this.width, this.height].map((length) => Math.round(length * devicePixelRatio));
      if (this.element.width !== width || this.element.height !== height)
        Object.assign(this.element, { width, height });
      const pen = /** @type {CanvasRenderingContext2D} */ (this.element.getContext("2d"));
      pen.reset();
      pen.scale(devicePixelRatio, devicePixelRatio);
      pen.font = `11px ${getComputedStyle(this.element).fontFamily}`;
      pen.textBaseline = "middle";
      if (this.width) this.#draw(pen);
    });
  }
}

/** About `wanted` round values. @param {number} low @param {number} high @param {number} wanted */
export function ticks(low, high, wanted) {
  const rough = Math.max(1, (high - low) / Math.max(1, wanted));
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const first = Math.ceil(low / step);
  return { step, values: Array.from({ length: Math.floor(high / step) - first + 1 }, (_, n) => (first + n) * step) };
}

/**
 * Grid lines from `top` to `bottom`, with labels at the height `labels`.
 * @param {CanvasRenderingContext2D} pen @param {import("./axis.js").Scale} scale
 * @param {number} top @param {number} bottom @param {number} [labels]
 */
export function drawTimeGrid(pen, scale, top, bottom, labels) {
  const { step, values } = ticks(scale.start, scale.end, scale.width / 100);
  const [grid, muted] = [colour("grid"), colour("muted")];
  pen.textAlign = "center";
  for (const time of values) {
    const x = Math.round(scale.x(time));
    pen.fillStyle = grid;
    pen.fillRect(x, top, 1, bottom - top);
    pen.fillStyle = muted;
    if (labels !== undefined) pen.fillText(moment(time, step), x, labels);
  }
}

/**
 * Draws only between the margins.
 * @param {CanvasRenderingContext2D} pen @param {import("./axis.js").Scale} scale @param {() => void} draw
 */
export function clipped(pen, scale, draw) {
  pen.save();
  pen.beginPath();
  pen.rect(scale.left - 3, 0, scale.width + 6, pen.canvas.clientHeight);
  pen.clip();
  draw();
  pen.restore();
}

/**
 * The text, or as much of its end as fits: names tend to differ there.
 * @param {CanvasRenderingContext2D} pen @param {string} text @param {number} width
 */
export function shortened(pen, text, width) {
  const needed = pen.measureText(text).width;
  if (needed <= width) return text;
  const last = text.split(/[./]/).at(-1) ?? "";
  if (last.length > 2 && pen.measureText(last).width <= width) return last;
  const kept = Math.floor((text.length * width) / needed) - 2;
  return kept < 4 ? "" : `…${text.slice(-kept)}`;
}
