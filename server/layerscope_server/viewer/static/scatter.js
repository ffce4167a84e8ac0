// Latency against a numeric attribute. A point opens its inference.

import { Canvas, colour } from "./canvas.js";
import { h } from "./dom.js";
import { amount, count, duration } from "./format.js";
import { levels, verticalScale } from "./latency_chart.js";
import { go } from "./route.js";
import { hideTip, showTip } from "./widgets.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [64, 28, 12, 38];
const REACH = 12;
/** Beyond this ratio of greatest to least, a linear axis would put nearly all the points at one end. */
const LOGARITHMIC_FROM = 12;
/** The vertical axis spans this much of its greatest time, or its labels would need more digits than fit. */
const NARROWEST = 0.1;

/** @typedef {[value: number, ns: number, number: number, count: number]} Dot */

/** @param {number[]} values */
function extent(values) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return { low, high, logarithmic: low > 0 && high > LOGARITHMIC_FROM * low };
}

/** Round values along the horizontal axis. @param {ReturnType<typeof extent>} range @param {boolean} whole */
function marks({ low, high, logarithmic }, whole) {
  if (low === high) return [low];
  const first = Math.floor(Math.log10(logarithmic ? low : (high - low) / 6));
  const round = Array.from({ length: 40 }, (_, n) => [1, 2, 5][n % 3] * 10 ** (first + Math.floor(n / 3)));
  if (logarithmic)
    return round.filter((value, n) => low <= value && value <= high && (high < 1e3 * low || n % 3 === 0));
  const step = round.find((value) => (high - low) / value <= 6 && (!whole || value >= 1)) ?? high - low;
  const start = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - start + 1 }, (_, n) => (start + n) * step);
}

export class Scatter {
  /** @type {Dot[]} */
  #dots = [];
  /** @type {{dot: Dot, x: number, y: number}[]} */
  #drawn = [];
  #canvas;

  /** @param {import("./context.js").Context} context @param {string} key */
  constructor(context, key) {
    this.key = key;
    this.#canvas = new Canvas(context.signal, `Latency against ${key}`, (pen) => this.#draw(pen));
    const feed = context.feed(
      () => context.get("scatter", { ...context.asked, key }),
      (/** @type {{points: Dot[]}} */ { points }) => {
        this.#dots = points;
        this.#canvas.redraw();
      },
    );
    const canvas = this.#canvas.element;
    /** @param {Dot | undefined} dot */
    const open = (dot) =>
      dot && (context.sample?.includes(dot[2]) ?? true) && go(context.link("inference", { number: dot[2] }));
    canvas.tabIndex = 0;
    canvas.onclick = (event) => open(this.#nearest(event));
    canvas.onkeydown = (event) => void (event.key === "Enter" && open([...this.#dots].sort((a, b) => b[1] - a[1])[0]));
    canvas.onpointerleave = hideTip;
    canvas.onpointermove = (event) => {
      const dot = this.#nearest(event);
      if (!dot) return hideTip();
      const others = dot[3] > 1 && `and ${count(dot[3] - 1)} more like it`;
      showTip(event, `Inference ${count(dot[2])}`, `${key} ${amount(dot[0])}: ${duration(dot[1])}`, others);
    };
    this.element = h("div", { class: "chart scatter" }, canvas, feed.status);
  }

  /** @param {MouseEvent} event */
  #nearest({ offsetX, offsetY }) {
    const away = (/** @type {{x: number, y: number}} */ { x, y }) => Math.hypot(x - offsetX, y - offsetY);
    return this.#drawn.filter((each) => away(each) < REACH).sort((a, b) => away(a) - away(b))[0]?.dot;
  }

  /** @param {CanvasRenderingContext2D} pen */
  #draw(pen) {
    const [right, bottom] = [this.#canvas.width - RIGHT, this.#canvas.height - BOTTOM];
    pen.fillStyle = colour("muted");
    pen.textAlign = "center";
    pen.fillText(
      this.#dots.length ? this.key : `No inference has a number for ${this.key}`,
      (LEFT + right) / 2,
      bottom + 28,
    );
    this.#drawn = [];
    if (!this.#dots.length) return;
    const [across, up] = [0, 1].map((field) => extent(this.#dots.map((dot) => dot[field])));
    const margin = Math.max(0, Math.max(NARROWEST * up.high, 2) - (up.high - up.low)) / 2;
    const [low_ns, high_ns] = [Math.max(0, up.low - margin), up.high + margin];
    const times = { low_ns, high_ns, logarithmic: up.logarithmic, counts: [] };
    const [y, place] = [verticalScale(times, TOP, bottom - 6), across.logarithmic ? Math.log : Number];
    const width = place(across.high) - place(across.low);
    /** @param {number} value */
    const x = (value) => LEFT + 8 + (width ? (place(value) - place(across.low)) / width : 0.5) * (right - LEFT - 8);
    const whole = this.#dots.every(([value]) => Number.isInteger(value));
    for (const value of marks(across, whole)) pen.fillText(amount(value), x(value), bottom + 12);
    pen.textAlign = "right";
    for (const [ns, label] of levels(times)) {
      pen.fillStyle = colour("muted");
      pen.fillText(label, LEFT - 8, y(ns));
      pen.fillStyle = colour("grid");
      pen.fillRect(LEFT, Math.round(y(ns)), right - LEFT, 1);
    }
    pen.fillStyle = colour("accent");
    pen.globalAlpha = 0.6;
    this.#drawn = this.#dots.map((dot) => ({ dot, x: x(dot[0]), y: y(dot[1]) }));
    for (const each of this.#drawn) {
      pen.beginPath();
      pen.arc(each.x, each.y, Math.min(5, 2.6 + Math.log10(each.dot[3])), 0, 2 * Math.PI);
      pen.fill();
    }
  }
}
