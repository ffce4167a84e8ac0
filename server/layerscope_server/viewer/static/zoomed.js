// The layers' times in the part of the chart that is in view.

import { embedded } from "./api.js";

/**
 * The whole's ranking with the times of the inferences in view. It has no percentiles.
 * An offline file holds slices of the whole, and those in view are added up.
 * @param {import("./context.js").Context} context @param {import("./axis.js").Axis} axis
 * @param {string} by @param {Ranked[]} ranking
 */
export async function inView(context, { start, end }, by, ranking) {
  const { slices, rows } = await context.slices(embedded ? { by } : { by, start_ns: start, end_ns: end, columns: 1 });
  const places = slices.flatMap((slice, at) => (slice.end_ns >= start && slice.start_ns <= end ? at : []));
  const sum = (/** @type {number[] | undefined} */ values) =>
    places.reduce((total, at) => total + (values?.[at] ?? 0), 0);
  const found = new Map(rows.map((row) => [row.id ?? row.name, row]));
  const unknown = {
    total_ns: 0,
    first_ns: 0,
    min_ns: 0,
    mean_ns: 0,
    p50_ns: 0,
    p95_ns: 0,
    p99_ns: 0,
    max_ns: 0,
    failed: 0,
  };
  /** @type {Ranked[]} */
  const ranked = ranking.flatMap((row) => {
    const own = found.get(row.id ?? row.name);
    if (row.count === undefined || (!own && row.id === undefined)) return [];
    return { ...row, ...unknown, self_ns: sum(own?.self_ns), device_ns: sum(own?.device_ns), count: sum(own?.count) };
  });
  const inLayers = ranked.reduce((total, row) => total + (row.kernel ? 0 : row.self_ns), 0);
  const whole = Math.max(inLayers, sum(slices.map((slice) => slice.total_ns)));
  ranked.sort((a, b) => Math.max(b.self_ns, b.device_ns ?? 0) - Math.max(a.self_ns, a.device_ns ?? 0));
  ranked.push({ name: "(outside the layers)", self_ns: whole - inLayers, share: 0 });
  return {
    inferences: sum(slices.map((slice) => slice.count)),
    rows: ranked.map((row) => ({ ...row, share: row.kernel ? null : row.self_ns / (whole || 1) })),
  };
}
