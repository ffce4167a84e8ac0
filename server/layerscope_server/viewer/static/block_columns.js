// The columns of the overview's tree.

import { count, duration, percent } from "./format.js";
import { numbers } from "./table.js";
import { bar } from "./widgets.js";

/** How far the quickest and the slowest twin are from halfway between them. @param {Block} block */
function spread({ twins }) {
  const totals = twins.map((twin) => twin.total_ns).sort((a, b) => a - b);
  const [least, most] = [totals[0], totals[totals.length - 1]];
  return totals.length > 1 && most ? (most - least) / (most + least) : null;
}

/** @returns {import("./table.js").Column<Block>[]} */
export function blockColumns() {
  const onHost = (/** @type {Block} */ block) => !block.layer?.kernel;
  const backend = (/** @type {Block} */ block) => block.backend?.replaceAll("ExecutionProvider", "");
  return [
    { title: "Op", kind: "brief", value: (block) => block.op, optional: true },
    { title: "Backend", value: backend, optional: true },
    {
      title: "Share of total",
      kind: "number",
      value: (block) => block.share,
      cell: (block) => onHost(block) && bar(block.share, percent(block.share)),
    },
    numbers("Total", (block) => (onHost(block) ? block.total_ns : null), duration),
    numbers("Self", (block) => (block.isRest ? null : block.self_ns || null), duration),
    numbers("Device", (block) => block.device_ns || null, duration),
    numbers("Spread", spread, (width) => `±${count(100 * width)}%`),
    numbers("Count", (block) => block.layer?.count, count),
    numbers("p50", (block) => block.layer?.p50_ns || null, duration),
    numbers("p99", (block) => block.layer?.p99_ns || null, duration),
    numbers("Failed", (block) => block.layer?.failed || null, count),
  ];
}
