// Draws tracks of spans, and lets the pointer or the keys pick one.

import { steer } from "./axis.js";
import { Canvas, LEFT, clipped, colour, drawTimeGrid, shortened } from "./canvas.js";
import { h } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { describe, labelOf, titleOf } from "./span_names.js";
import { hideTip, showTip } from "./widgets.js";

const RULER = 24;
const LANE = 21;
const STRIP = 26;
const GAP = 8;
const HUES = 8;
export const MARGIN = 24;

/** The same name has the same colour everywhere. @param {string} name */
const hue = (name) => [...name].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 65521, 7) % HUES;

export class Flame {
  /** The other spans are dimmed. @type {(span: Span) => boolean} */
  highlights = () => true;
  /** @type {Span | undefined} */
  selected;
  /** @type {Timeline | null} */
  #timeline = null;
  /** @type {{track: Track, top: number, strip: number, bottom: number}[]} */
  #rows = [];
  /** Whether to scroll to the selected span, once it is among those shown. */
  #seeking = false;
  #axis;
  #pick;

  /**
   * @param {AbortSignal} signal @param {import("./axis.js").Axis} axis @param {string} label
   * @param {{wheelZooms: boolean, select: (span: Span | undefined) => void}} options
   */
  constructor(signal, axis, label, { wheelZooms, select }) {
    this.#axis = axis;
    this.canvas = new Canvas(signal, label, (pen) => this.#draw(pen));
    const canvas = this.canvas.element;
    this.element = h("div", { class: "chart flame" }, canvas);
    const pick = (/** @type {Span | undefined} */ span) => {
      this.selected = span;
      this.canvas.redraw();
      select(span);
    };
    this.#pick = pick;
    axis.listen(() => this.canvas.redraw());
    steer(canvas, axis, () => this.scale, { dragPans: wheelZooms, click: (event) => pick(this.#at(event)) });
    canvas.addEventListener("pointermove", (event) => this.#point(event));
    canvas.addEventListener("pointerleave", hideTip);
    canvas.addEventListener("dblclick", (event) => this.#fit(this.#at(event)));
    canvas.addEventListener("keydown", ({ key }) => {
      if (key === "f") this.#fit(this.selected);
      if (key === "[" || key === "]") this.seek(this.#neighbour(key === "]" ? 1 : -1));
    });
  }

  get scale() {
    // Following a live recording, what is drawn stays until its successor comes. The new stretch would be blank.
    const held = this.#axis.following ? this.#timeline : null;
    return this.#axis.scale(LEFT, this.canvas.width - MARGIN, held?.start_ns, held?.end_ns);
  }

  /** @param {Timeline} timeline */
  show(timeline) {
    this.#timeline = timeline;
    let top = RULER;
    this.#rows = timeline.tracks.map((track) => {
      const strip = top + GAP + LANE * Math.max(1, ...track.spans.map((span) => span.lane + 1));
      const row = { track, top, strip, bottom: strip + (track.busy.length ? STRIP : 0) + GAP };
      top = row.bottom;
      return row;
    });
    this.canvas.height = top;
    this.canvas.redraw();
    if (this.#seeking) this.#scrollToSelected();
  }

  /** Selects a span, which need not be among those shown yet. @param {Span | undefined} span */
  seek(span) {
    this.#pick(span);
    this.#scrollToSelected();
  }

  #scrollToSelected() {
    this.#seeking = Boolean(this.selected);
    for (const { track, top } of this.#rows) {
      const span = track.spans.find((span) => this.#isSelected(span));
      if (!span) continue;
      const [y, { scrollTop, clientHeight }] = [top + GAP + span.lane * LANE, this.element];
      if (y < scrollTop || y + LANE > scrollTop + clientHeight) this.element.scrollTop = y - clientHeight / 2;
      this.#seeking = false;
    }
  }

  /** @param {Span | undefined} span */
  #fit(span) {
    if (span) this.#axis.show(span.start_ns - span.duration_ns / 20, span.start_ns + span.duration_ns * 1.05);
  }

  /** @param {Span} span */
  #isSelected({ id }) {
    return this.selected?.id === id;
  }

  /** @param {number} step */
  #neighbour(step) {
    const spans = this.#rows.flatMap((row) => row.track.spans);
    return spans[spans.findIndex((span) => this.#isSelected(span)) + step] ?? spans.at(step > 0 ? 0 : -1);
  }

  /** @param {MouseEvent} event */
  #at({ offsetX, offsetY }) {
    const [row, { x }] = [this.#rows.find(({ bottom }) => offsetY < bottom), this.scale];
    if (!row || offsetX < LEFT) return undefined;
    const lane = Math.floor((offsetY - row.top - GAP) / LANE);
    const away = (/** @type {Span} */ span) =>
      Math.max(x(span.start_ns) - offsetX, offsetX - x(span.start_ns + span.duration_ns));
    return row.track.spans.filter((span) => span.lane === lane && away(span) < 3).sort((a, b) => away(a) - away(b))[0];
  }

  /** @param {MouseEvent} event */
  #point(event) {
    const span = this.#at(event);
    const row = this.#rows.find(({ strip, bottom }) => strip <= event.offsetY && event.offsetY < bottom - GAP);
    if (event.buttons) hideTip();
    else if (span) showTip(event, titleOf(span), ...describe(span));
    else if (row)
      showTip(
        event,
        `${plural(row.track.not_drawn, "span")} too short to draw`,
        "The strip shows how busy they keep the thread. Zoom in to see them.",
      );
    else hideTip();
  }

  /** @param {CanvasRenderingContext2D} pen */
  #draw(pen) {
    const scale = this.scale;
    drawTimeGrid(pen, scale, RULER, this.canvas.height, RULER / 2);
    if (this.#timeline && !this.#rows.length)
      pen.fillText("Nothing runs in this stretch", LEFT + scale.width / 2, RULER + 24);
    pen.textAlign = "left";
    for (const { track, top, strip } of this.#rows) {
      pen.fillStyle = colour("line");
      pen.fillRect(0, top, this.canvas.width, 1);
      pen.fillStyle = colour("text");
      pen.fillText(
        shortened(pen, `${track.device ? "Device of" : "Thread"} ${track.thread}`, LEFT - 20),
        14,
        top + GAP + LANE / 2,
      );
      pen.fillStyle = colour("muted");
      if (track.busy.length) pen.fillText(`${count(track.not_drawn)} short spans`, 14, strip + STRIP / 2, LEFT - 20);
      clipped(pen, scale, () => {
        this.#drawStrip(pen, track.busy, strip + STRIP);
        this.#drawSpans(pen, track.spans, top + GAP);
      });
    }
  }

  /** @param {CanvasRenderingContext2D} pen @param {number[]} busy @param {number} floor */
  #drawStrip(pen, busy, floor) {
    const { start_ns, end_ns } = /** @type {Timeline} */ (this.#timeline);
    const [left, right] = [start_ns, end_ns].map(this.scale.x);
    const step = (right - left) / busy.length;
    // A pale column says that something ran, and the dark part of it for how much of the time.
    for (const pale of [true, false]) {
      pen.fillStyle = colour(pale ? "accent-soft" : "accent");
      busy.forEach((share, column) => {
        const [x, next] = [column, column + 1].map((edge) => Math.round(left + edge * step));
        if (share) pen.fillRect(x, floor, Math.max(1, next - x), -(pale ? 1 : share / 100) * (STRIP - 3));
      });
    }
  }

  /** @param {CanvasRenderingContext2D} pen @param {Track["spans"]} spans @param {number} top */
  #drawSpans(pen, spans, top) {
    const { scale } = this;
    const hues = Array.from({ length: HUES }, (_, number) => colour(`span-${number}`));
    const [text, inference, bad, sliver] = ["text", "span-inference", "bad", "bar"].map(colour);
    for (const span of spans) {
      const left = Math.max(scale.x(span.start_ns), LEFT - 4);
      const width = Math.min(scale.x(span.start_ns + span.duration_ns), LEFT + scale.width + 4) - left;
      if (width < 0) continue;
      const y = top + span.lane * LANE;
      pen.globalAlpha = this.highlights(span) ? 1 : 0.22;
      pen.fillStyle = width < 1 ? sliver : span.kind === "inference" ? inference : hues[hue(span.name)];
      pen.fillRect(left, y, Math.max(1, width - (width > 3 ? 1 : 0)), LANE - 1);
      pen.fillStyle = bad;
      if (span.failed) pen.fillRect(left, y + LANE - 4, Math.max(1, width), 3);
      pen.fillStyle = pen.strokeStyle = text;
      if (this.#isSelected(span)) pen.strokeRect(left, y, Math.max(1, width - 1), LANE - 1);
      if (width < 30) continue;
      const name = labelOf(span);
      const full = `${name}  ${duration(span.duration_ns)}`;
      pen.fillText(
        pen.measureText(full).width < width - 10 ? full : shortened(pen, name, width - 10),
        Math.max(left, LEFT) + 5,
        y + LANE / 2,
      );
    }
  }
}
