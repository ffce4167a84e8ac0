// The roofline: each layer's rate against its operations for each byte, under the machine's limits.

import { svg } from "./dom.js";
import { amount, duration, percent, scaled } from "./format.js";
import { hideTip, showTip } from "./widgets.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [480, 380, 58, 14, 18, 42];

/** @param {Rate} rate */
export const flopsPerSecond = (rate) => (1e9 * rate.flops) / (rate.time_ns || 1);
/** @param {Rate} rate */
export const ofLimit = (rate) => (rate.limit_ns === null ? null : rate.limit_ns / (rate.time_ns || 1));
/** @param {Rate} rate */
const intensity = (rate) => rate.flops / (rate.bytes || 1);

/** Over whole powers of ten. @param {number[]} values @param {number} from @param {number} to */
function axis(values, from, to) {
  const low = Math.floor(Math.log10(Math.min(...values) / 1.2));
  const high = Math.ceil(Math.log10(Math.max(...values) * 1.2));
  const step = Math.ceil((high - low) / 8);
  return {
    least: 10 ** low,
    most: 10 ** high,
    marks: Array.from({ length: Math.floor((high - low) / step) + 1 }, (_, n) => 10 ** (low + n * step)),
    at: (/** @type {number} */ value) => from + ((Math.log10(value) - low) / (high - low)) * (to - from),
  };
}

/** @param {Efficiency} efficiency @param {Set<string> | null} chosen the layers that stand out */
export function roofline({ dots: { rows }, roofs, bytes_per_second: bandwidth, total }, chosen) {
  const ridges = bandwidth ? roofs.map(([, peak]) => peak / bandwidth) : [];
  const x = axis([...rows.map(intensity), ...ridges], LEFT, WIDTH - RIGHT);
  const y = axis([...rows.map(flopsPerSecond), ...roofs.map(([, peak]) => peak)], HEIGHT - BOTTOM, TOP);
  /** @param {number} x @param {number} y @param {string} anchor @param {string} text */
  const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
  const grid = [
    ...x.marks.flatMap((value) => [
      svg("path", { class: "grid", d: `M${x.at(value)} ${TOP}V${HEIGHT - BOTTOM}` }),
      label(x.at(value), HEIGHT - BOTTOM + 15, "middle", amount(value)),
    ]),
    ...y.marks.flatMap((value) => [
      svg("path", { class: "grid", d: `M${LEFT} ${y.at(value)}H${WIDTH - RIGHT}` }),
      label(LEFT - 6, y.at(value) + 4, "end", scaled(value)),
    ]),
  ];
  const limits = roofs.flatMap(([dtype, peak], place) => {
    const from = Math.max(x.least, y.least / (bandwidth ?? 1));
    const d = `M${x.at(from)} ${y.at(from * (bandwidth ?? 1))}L${x.at(ridges[place])} ${y.at(peak)}H${WIDTH - RIGHT}`;
    const name = [dtype, scaled(peak, "FLOP/s")].filter(Boolean).join(": ");
    return [svg("path", { class: "roof", d }), label(WIDTH - RIGHT - 4, y.at(peak) - 5, "end", name)];
  });
  const dots = rows.map((rate) => {
    const share = rate.time_ns / (total.time_ns || 1);
    const near = ofLimit(rate);
    const lines = [
      `${rate.estimated ? "An estimated " : ""}${scaled(flopsPerSecond(rate), "FLOP/s")}, ${amount(intensity(rate))} a byte`,
      `${duration(rate.time_ns)}, ${percent(share)} of the time`,
      near !== null && `${percent(near)} of the limit, bound by ${rate.bound}`,
    ];
    return svg("circle", {
      class: `${rate.bound ?? "compute"}${chosen && !chosen.has(rate.layers[0]) ? " dim" : ""}`,
      cx: x.at(intensity(rate)),
      cy: y.at(flopsPerSecond(rate)),
      r: 2.5 + 14 * Math.sqrt(share),
      onpointermove: (/** @type {PointerEvent} */ event) => showTip(event, rate.name, ...lines),
      onpointerleave: hideTip,
    });
  });
  return svg(
    "svg",
    { class: "roofline", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Roofline" },
    ...grid,
    label((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 6, "middle", "Operations for each byte"),
    label(LEFT - 6, 9, "end", "FLOP/s"),
    ...limits,
    ...dots,
  );
}
