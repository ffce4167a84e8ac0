// The figures of one layer, with the shape of its durations, or of one block, with its twins.

import { h, svg } from "./dom.js";
import { count, duration, percent } from "./format.js";
import { bar, figure, longName } from "./widgets.js";

const MOST_TWINS = 48;

/**
 * @typedef {object} Surroundings
 * @property {Map<string | undefined, Histogram>} histograms
 * @property {(key: string) => string} [link] to the graph
 */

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

/** @param {Block} block @param {Surroundings} surroundings */
export function blockDetail(block, surroundings) {
  if (block.layer) return layerDetail(block.layer, surroundings);
  const { link } = surroundings;
  const most = block.twins.reduce((greatest, twin) => Math.max(greatest, twin.total_ns), 1);
  const slowest = new Set(block.twins.toSorted((a, b) => b.total_ns - a.total_ns).slice(0, MOST_TWINS));
  const twins = block.twins
    .filter((twin) => slowest.has(twin) && slowest.size > 1)
    .map((twin) =>
      h(
        "a",
        { href: link?.(twin.key), title: twin.name },
        longName(twin.name),
        bar(twin.total_ns / most, duration(twin.total_ns)),
      ),
    );
  const times = { Total: block.total_ns, Self: block.self_ns, Device: block.device_ns };
  const figures = Object.entries(times).map(([label, ns]) => ns > 0 && figure(label, duration(ns)));
  return h(
    "div",
    { class: "detail" },
    h(
      "div",
      {},
      h("dl", {}, figure("Share", percent(block.share)), ...figures),
      twins.length > 0 && h("div", { class: "twins" }, ...twins),
      block.twins.length > MOST_TWINS &&
        h("p", { class: "muted" }, `These are the slowest of ${count(block.twins.length)}.`),
      link && !twins.length && h("p", {}, h("a", { href: link(block.key) }, "Show in the graph")),
    ),
  );
}

/** @param {Layer} layer @param {Surroundings} surroundings */
export function layerDetail(layer, { histograms, link }) {
  const histogram = layer.max_ns ? histograms.get(layer.id) : undefined;
  const facts = {
    Op: layer.op,
    Backend: layer.backend,
    "Share of self": layer.share === null ? null : percent(layer.share),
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
      link && h("p", {}, h("a", { href: link(layer.id) }, "Show in the graph")),
    ),
  );
}
