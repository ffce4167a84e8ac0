// The whole recording in one strip, with the part in view marked. Dragging moves that part.

import { Canvas, LEFT, colour, drawTimeGrid } from "./canvas.js";
import { h } from "./dom.js";
import { MARGIN } from "./flame.js";
import { verticalScale } from "./latency_chart.js";

const LABELS = 18;

/** @param {import("./context.js").Context} context @param {import("./axis.js").Axis} axis */
export function minimap(context, axis) {
  /** @type {Latency | null} */
  let latency = null;
  const scale = () => axis.scale(LEFT, canvas.width - MARGIN, 0, axis.length);
  /** @type {Canvas} */
  const canvas = new Canvas(context.signal, "The whole recording", (pen) => {
    const [whole, floor] = [scale(), canvas.height - LABELS];
    drawTimeGrid(pen, whole, 0, floor, floor + LABELS / 2);
    pen.textAlign = "left";
    pen.fillText(latency?.count ? "Latency" : "Recording", 14, floor / 2);
    pen.fillStyle = colour("bar");
    if (latency?.count) {
      const y = verticalScale(latency.histogram, 6, floor - 4);
      for (const point of latency.points) pen.fillRect(whole.x(point.start_ns), floor, 1.5, y(point.max_ns) - floor);
    }
    const [left, width] = [whole.x(axis.start), Math.max(2, whole.x(axis.end) - whole.x(axis.start))];
    pen.fillStyle = pen.strokeStyle = colour("slow");
    pen.strokeRect(left, 1.5, width, floor - 2);
    pen.globalAlpha = 0.15;
    pen.fillRect(left, 1, width, floor - 1);
  });
  const feed = context.feed(
    () => context.get("latency", { network: context.network, warmup: context.warmup }),
    (answer) => {
      latency = answer;
      canvas.redraw();
    },
  );
  /** @param {PointerEvent} event */
  const move = (event) => {
    if (event.buttons !== 1) return;
    const [middle, half] = [scale().time(event.offsetX), (axis.end - axis.start) / 2];
    axis.show(middle - half, middle + half);
  };
  axis.listen(() => canvas.redraw());
  return h("div", { class: "chart minimap", onpointerdown: move, onpointermove: move }, canvas.element, feed.status);
}
