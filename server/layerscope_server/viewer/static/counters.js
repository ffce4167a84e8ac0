// Counters: a strip for each chosen one on the latency chart's time axis, and a table of them all.

import { embedded } from "./api.js";
import { steer } from "./axis.js";
import { strokeBrokenLine } from "./broken_line.js";
import { Canvas, LEFT, RIGHT, clipped, colour, drawTimeGrid, shortened } from "./canvas.js";
import { h } from "./dom.js";
import { amount, count, moment } from "./format.js";
import { remember, setting } from "./route.js";
import { Table, numbers } from "./table.js";
import { card, hideTip, showTip } from "./widgets.js";

const STRIP = 40;
const MOST_STRIPS = 12;
const STRIPS_AT_FIRST = 3;

/** @param {Counter} counter */
export function counterName({ name, device, core }) {
  const place = [device, core === null ? null : `core ${core}`].filter(Boolean);
  return place.length ? `${name} (${place.join(", ")})` : name;
}

export class Counters {
  /** @type {Counter[]} */
  #counters = [];
  /** @type {Series[]} */
  #series = [];
  /** @type {string[] | null} */
  #picked = setting("counters") ? setting("counters").split(",") : null;
  #axis;
  /** The room for times, which the latency chart has if there is one. */
  #ruler;
  #canvas;
  #feed;
  #table;

  /** @param {import("./context.js").Context} context @param {import("./axis.js").Axis} axis */
  constructor(context, axis) {
    this.#axis = axis;
    this.#ruler = context.inferences ? 0 : 20;
    this.#canvas = new Canvas(context.signal, "Counters over time", (pen) => this.#draw(pen));
    this.#feed = context.feed(
      async () => {
        const ids = this.#chosen.map((counter) => counter.id).join(",");
        return ids ? (await context.get("counters", { ids, ...axis.query(this.#scale.width) })).series : [];
      },
      (/** @type {Series[]} */ series) => {
        this.#series = series;
        this.#canvas.redraw();
      },
    );
    axis.listen(() => {
      this.#canvas.redraw();
      this.#feed.refresh();
    });
    const canvas = this.#canvas.element;
    steer(canvas, axis, () => this.#scale, { dragPans: false });
    canvas.addEventListener("pointermove", (event) => this.#point(event));
    canvas.addEventListener("pointerleave", hideTip);
    this.#table = new Table(this.#columns(), { setting: "counter_sort", key: (counter) => counter.id });
    this.strips = h("div", { class: "chart strips", hidden: true }, canvas, this.#feed.status);
    this.card = card("Counters", [], this.#table.element);
    this.card.hidden = true;
  }

  /** @param {Counter[]} counters */
  show(counters = this.#counters) {
    const before = this.#chosen.map((counter) => counter.id).join();
    this.#counters = counters.filter((counter) => counter.samples);
    this.card.hidden = !this.#counters.length;
    this.#table.show(this.#counters);
    this.strips.hidden = !this.#chosen.length;
    this.#canvas.height = this.#chosen.length * STRIP + 4 + this.#ruler;
    if (before !== this.#chosen.map((counter) => counter.id).join()) this.#feed.refresh();
  }

  get #scale() {
    return this.#axis.scale(LEFT, this.#canvas.width - RIGHT);
  }

  /** Until the user picks, those that change most often. */
  get #chosen() {
    const picked = this.#picked;
    if (picked) return this.#counters.filter((counter) => picked.includes(counter.id)).slice(0, MOST_STRIPS);
    const varying = this.#counters.filter((counter) => counter.min !== counter.max && counter.total !== counter.max);
    return varying.slice(0, STRIPS_AT_FIRST);
  }

  /** @returns {import("./table.js").Column<Counter>[]} */
  #columns() {
    /** @param {string} title @param {"min" | "mean" | "max" | "last"} name */
    const scaled = (title, name) => numbers(title, (/** @type {Counter} */ c) => c[name] * c.multiplier, amount);
    return [
      { title: "Counter", kind: "name", value: counterName, cell: (counter) => this.#checkbox(counter) },
      { title: "Unit", value: (counter) => counter.unit, optional: true },
      numbers("Samples", (counter) => counter.samples, count),
      numbers("Total", (counter) => (counter.kind === "delta" ? counter.total * counter.multiplier : null), amount),
      ...[scaled("Min", "min"), scaled("Mean", "mean"), scaled("Max", "max"), scaled("Last", "last")],
    ];
  }

  /** @param {Counter} counter */
  #checkbox(counter) {
    const ids = this.#chosen.map(({ id }) => id);
    const checked = ids.includes(counter.id);
    const onchange = () => {
      this.#picked = checked ? ids.filter((id) => id !== counter.id) : [...ids, counter.id];
      remember({ counters: this.#picked.join(",") || "none" });
      this.show();
      this.#feed.refresh();
    };
    const absent = embedded && !this.#series.some(({ id }) => id === counter.id) && this.#series.length >= MOST_STRIPS;
    const disabled = !checked && (ids.length >= MOST_STRIPS || absent);
    const input = h("input", { type: "checkbox", checked, disabled, onchange, "data-key": `plot ${counter.id}` });
    return h("label", { title: "Draw it under the latency chart" }, input, counterName(counter));
  }

  /** @param {Counter} counter */
  #points(counter) {
    return this.#series.find(({ id }) => id === counter.id)?.points ?? [];
  }

  /** @param {MouseEvent} event */
  #point(event) {
    const [counter, scale] = [this.#chosen[Math.floor(event.offsetY / STRIP)], this.#scale];
    const away = (/** @type {number[]} */ [time]) => Math.abs(scale.x(time) - event.offsetX);
    const [point] = counter ? [...this.#points(counter)].sort((a, b) => away(a) - away(b)) : [];
    if (!point) return hideTip();
    const [min, mean, max] = point.slice(1).map((value) => amount(value * counter.multiplier));
    const value = `${mean} ${counter.unit ?? ""}${min === max ? "" : `, from ${min} to ${max}`}`;
    showTip(event, counterName(counter), value, `at ${moment(point[0], (scale.end - scale.start) / 1000)}`);
  }

  /** @param {CanvasRenderingContext2D} pen */
  #draw(pen) {
    const scale = this.#scale;
    const floor = this.#canvas.height - this.#ruler;
    drawTimeGrid(pen, scale, 0, floor, this.#ruler ? floor + 8 : undefined);
    this.#chosen.forEach((counter, place) => {
      const [points, top] = [this.#points(counter), place * STRIP];
      const low = counter.kind === "delta" ? 0 : Math.min(...points.map((point) => point[1]));
      const high = Math.max(low, ...points.map((point) => point[3]));
      const y = (/** @type {number} */ value) => top + STRIP - 5 - ((value - low) / (high - low || 1)) * (STRIP - 12);
      pen.fillStyle = colour("grid");
      pen.fillRect(0, top, this.#canvas.width, 1);
      pen.fillStyle = colour("muted");
      pen.textAlign = "right";
      pen.fillText(shortened(pen, counterName(counter), LEFT - 16), LEFT - 10, top + STRIP / 2);
      pen.textAlign = "left";
      const range = [low, high].map((value) => amount(value * counter.multiplier)).join(" to ");
      const shortRange = counter.unit && counter.unit.length <= 4 ? `${range} ${counter.unit}` : range;
      pen.fillText(points.length ? shortRange : "no samples", LEFT + scale.width + 12, top + STRIP / 2, RIGHT - 16);
      clipped(pen, scale, () => {
        pen.fillStyle = pen.strokeStyle = colour("counter");
        const line = points.map(([time, , mean]) => ({ x: scale.x(time), y: y(mean) }));
        strokeBrokenLine(pen, line);
        pen.globalAlpha = 0.45;
        for (const [time, min, , max] of points) pen.fillRect(scale.x(time) - 1, y(max) - 1, 2, y(min) - y(max) + 2);
      });
    });
  }
}
