// One layer's figures, and the shape of its durations.

import { h, svg } from "./dom.js";
import { count, duration, percent } from "./format.js";
import { figure } from "./widgets.js";

/** @param {Histogram | undefined} histogram */
export function distribution(histogram) {
  if (!histogram) return null;
  const { counts, low_ns, high_ns } = histogram;
  const [most, spare] = [Math.max(...counts), Math.max(0, 18 - counts.length) / 2];
  const bars = counts.map((found, bin) =>
    found ? `M${bin} 100h0.85v-${Math.max(6, (100 * found) / most)}h-0.85z` : "",
  );
  const range = `From about ${duration(low_ns)} to ${duration(high_ns)}, on a log scale`;
  return svg(
    "svg",
    {
      class: "distribution",
      viewBox: `${-spare} 0 ${counts.length + 2 * spare} 100`,
      preserveAspectRatio: "none",
      role: "img",
    },
    svg("title", {}, range),
    svg("path", { d: bars.join("") }),
  );
}

/** @param {Layer} layer @param {Histogram | undefined} histogram @param {import("./dom.js").Child[]} more */
export function layerDetail(layer, histogram, ...more) {
  const facts = {
    Op: layer.op,
    Backend: layer.backend,
    Share: layer.share === null ? null : percent(layer.share),
    Count: count(layer.count),
    Failed: layer.failed ? count(layer.failed) : null,
  };
  const times = {
    Self: layer.self_ns,
    Total: layer.total_ns,
    Device: layer.device_ns,
    First: layer.first_ns,
    Min: layer.min_ns,
    Mean: layer.mean_ns,
    p50: layer.p50_ns,
    p95: layer.p95_ns,
    p99: layer.p99_ns,
    Max: layer.max_ns,
  };
  const ends = [layer.min_ns, layer.max_ns].map((ns) => h("span", {}, duration(ns)));
  return h(
    "div",
    { class: "detail" },
    histogram && h("figure", {}, distribution(histogram), h("figcaption", {}, ...ends)),
    h(
      "div",
      {},
      h(
        "dl",
        {},
        ...Object.entries(facts).map(([label, value]) => value && figure(label, value)),
        ...Object.entries(times).map(([label, ns]) => ns > 0 && figure(label, duration(ns))),
      ),
      layer.shapes && h("p", {}, h("code", {}, layer.shapes)),
      ...more,
    ),
  );
}
