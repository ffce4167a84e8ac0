// Latency over time, with its histogram turned on its side to share the vertical axis.

import { steer } from "./axis.js";
import { strokeBrokenLine } from "./broken_line.js";
import { Canvas, LEFT, RIGHT, clipped, colour, drawTimeGrid, ticks } from "./canvas.js";
import { h } from "./dom.js";
import { count, duration, moment, plural } from "./format.js";
import { go } from "./route.js";
import { hideTip, showTip } from "./widgets.js";

const TOP = 10;
const BOTTOM = 22;
const REACH = 16;

/** @param {Histogram} histogram @param {number} top @param {number} bottom */
export function verticalScale({ low_ns, high_ns, logarithmic }, top, bottom) {
  const place = logarithmic ? (/** @type {number} */ ns) => Math.log(Math.max(1, ns)) : Number;
  const [low, high] = [place(low_ns), place(high_ns)];
  return (/** @type {number} */ ns) => bottom - ((place(ns) - low) / (high - low)) * (bottom - top);
}

/** @param {Histogram} histogram @returns {[number, string][]} */
export function levels({ low_ns, high_ns, logarithmic }) {
  const { step, values } = ticks(low_ns, high_ns, 6);
  if (!logarithmic) return values.map((value) => [value, moment(value, step)]);
  const decades = Math.log10(high_ns / low_ns);
  const factors = decades > 2.5 ? [1] : decades > 1.3 ? [1, 2, 5] : [1, 2, 3, 5, 7];
  const round = Array.from({ length: 19 }, (_, power) => factors.map((factor) => factor * 10 ** power)).flat();
  return round.filter((value) => low_ns <= value && value <= high_ns).map((value) => [value, moment(value, value)]);
}

export class LatencyChart {
  /** @type {Latency | null} */
  #latency = null;
  /** @type {Point | undefined} */
  #pointed;
  #context;
  #axis;
  #canvas;

  /** @param {import("./context.js").Context} context @param {import("./axis.js").Axis} axis */
  constructor(context, axis) {
    this.#context = context;
    this.#axis = axis;
    this.#canvas = new Canvas(context.signal, "Latency over time, and its histogram", (pen) => this.#draw(pen));
    const canvas = this.#canvas.element;
    this.element = h("div", { class: "chart latency" }, canvas);
    axis.listen(() => this.#canvas.redraw());
    steer(canvas, axis, () => this.#scale, { dragPans: false, click: (event) => this.#open(this.#nearest(event)) });
    canvas.addEventListener("pointermove", (event) => this.#point(event));
    canvas.addEventListener("pointerleave", () => this.#point(null));
    canvas.addEventListener("keydown", (event) => event.key === "Enter" && this.#open(this.slowest));
  }

  get columns() {
    return this.#scale.width;
  }

  get slowest() {
    return this.#latency?.points.find((point) => point.max_ns === this.#latency?.max_ns);
  }

  /** @param {Latency} latency */
  show(latency) {
    this.#latency = latency;
    this.#canvas.redraw();
  }

  get #scale() {
    return this.#axis.scale(LEFT, this.#canvas.width - RIGHT);
  }

  /** @param {Latency} latency */
  #y(latency) {
    return verticalScale(latency.histogram, TOP, this.#canvas.height - BOTTOM - 6);
  }

  /** @param {Point} point */
  #opens(point) {
    return this.#context.sample?.includes(point.number) ?? true;
  }

  /** @param {Point | undefined} point */
  #open(point) {
    if (point && this.#opens(point)) go(this.#context.link("inference", { number: point.number }));
  }

  /** @param {MouseEvent} event */
  #nearest({ offsetX, offsetY }) {
    if (!this.#latency) return undefined;
    const [scale, y] = [this.#scale, this.#y(this.#latency)];
    const away = (/** @type {Point} */ point) =>
      Math.hypot(scale.x(point.start_ns) - offsetX, y(point.max_ns) - offsetY);
    return this.#latency.points.filter((point) => away(point) < REACH).sort((a, b) => away(a) - away(b))[0];
  }

  /** @param {MouseEvent | null} event */
  #point(event) {
    const point = (this.#pointed = event ? this.#nearest(event) : undefined);
    this.#canvas.element.style.cursor = point && this.#opens(point) ? "pointer" : "";
    this.#canvas.redraw();
    if (!event || !point) return hideTip();
    showTip(
      event,
      `Inference ${count(point.number)}: ${duration(point.max_ns)}`,
      point.count > 1 && `The slowest of ${count(point.count)} here, whose median is ${duration(point.p50_ns)}`,
      point.failed > 0 && `${plural(point.failed, "inference")} failed`,
      this.#opens(point) && "Click to see it beside the median",
    );
  }

  /** @param {CanvasRenderingContext2D} pen */
  #draw(pen) {
    const [latency, scale, floor] = [this.#latency, this.#scale, this.#canvas.height - BOTTOM];
    drawTimeGrid(pen, scale, 0, floor, floor + 12);
    if (latency && !latency.count)
      pen.fillText("No inference starts in this stretch", LEFT + scale.width / 2, floor / 2);
    if (!latency?.count) return;
    const y = this.#y(latency);
    pen.textAlign = "right";
    for (const [level, label] of levels(latency.histogram)) {
      pen.fillStyle = colour("grid");
      pen.fillRect(LEFT, Math.round(y(level)), scale.width, 1);
      pen.fillStyle = colour("muted");
      pen.fillText(label, LEFT - 10, y(level));
    }
    pen.textAlign = "left";
    if (latency.histogram.logarithmic) pen.fillText("log scale", 14, TOP);
    clipped(pen, scale, () => this.#drawPoints(pen, latency));
    this.#drawHistogram(pen, latency, LEFT + scale.width + 12);
  }

  /** @param {CanvasRenderingContext2D} pen @param {Latency} latency */
  #drawPoints(pen, latency) {
    const [{ x }, y, { points }] = [this.#scale, this.#y(latency), latency];
    const [accent, slow, bad] = ["accent", "slow", "bad"].map(colour);
    const merged = latency.count > points.length;
    pen.fillStyle = colour("accent-soft");
    for (const point of points)
      pen.fillRect(x(point.start_ns) - 0.5, y(point.max_ns), 1, y(point.min_ns) - y(point.max_ns));
    pen.strokeStyle = merged ? accent : colour("accent-soft");
    strokeBrokenLine(
      pen,
      points.map(({ start_ns, p50_ns, max_ns }) => ({ x: x(start_ns), y: y(p50_ns), until: x(start_ns + max_ns) })),
    );
    const radius = merged ? 1.3 : points.length > 200 ? 1.8 : 2.8;
    for (const point of points) {
      const tail = point.max_ns >= latency.p99_ns && point.max_ns > latency.p50_ns;
      const ringed = point === this.#pointed || this.#context.sample?.includes(point.number);
      if (merged && !tail && !point.failed && !ringed) continue;
      pen.fillStyle = pen.strokeStyle = point.failed ? bad : tail ? slow : accent;
      for (const ring of ringed ? [false, true] : [false]) {
        pen.beginPath();
        pen.arc(x(point.start_ns), y(point.max_ns), ring ? 5.5 : radius + (tail && !merged ? 0.8 : 0), 0, 2 * Math.PI);
        if (ring) pen.stroke();
        else pen.fill();
      }
    }
  }

  /** @param {CanvasRenderingContext2D} pen @param {Latency} latency @param {number} left */
  #drawHistogram(pen, latency, left) {
    const [y, { counts, low_ns, high_ns }] = [this.#y(latency), latency.histogram];
    const [step, most, width] = [(y(low_ns) - y(high_ns)) / counts.length, Math.max(...counts), RIGHT - 52];
    pen.fillStyle = colour("bar");
    counts.forEach((found, bin) => {
      if (found) pen.fillRect(left, y(low_ns) - (bin + 1) * step, Math.max(1.5, (width * found) / most), step - 0.6);
    });
    pen.fillStyle = colour("muted");
    const [median, tail] = [y(latency.p50_ns), y(latency.p99_ns)];
    for (const [label, level] of Object.entries(median - tail > 11 ? { p50: median, p99: tail } : { p50: median })) {
      for (let x = LEFT; x < left + width; x += 6) pen.fillRect(x, Math.round(level), 2, 1);
      pen.fillText(label, left + width + 5, level);
    }
  }
}
