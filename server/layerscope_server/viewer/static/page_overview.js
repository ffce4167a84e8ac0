// A recording: latency, counters, findings and the layers.

import { embedded } from "./api.js";
import { Axis } from "./axis.js";
import { Counters } from "./counters.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { LatencyChart } from "./latency_chart.js";
import { percentile } from "./layer_table.js";
import { layersCard } from "./layers_card.js";
import { patch } from "./patch.js";
import { changed, go, setting } from "./route.js";
import { Table, numbers } from "./table.js";
import { button, card, empty, figure, notice } from "./widgets.js";
import { workCards } from "./work.js";

/** @typedef {import("./context.js").Context} Context */

/** @param {Context} context */
export function overviewPage(context) {
  const axis = Axis.inUrl(context);
  const [counters, layers] = [new Counters(context, axis), context.network && layersCard(context, axis)];
  const [warnings, findings] = [h("div", { class: "notices" }), h("div", { class: "notices" })];
  const [spans, figures] = [spanTable(), h("dl", { class: "figures" })];
  const spanCard = card("Named spans", [], spans.element);
  spanCard.hidden = true;
  const report = context.feed(
    () => context.profile(["op", "backend"].find((by) => by === (setting("by") || embedded?.by))),
    (profile) => {
      const cut = Object.entries({ "named spans": profile.spans, counters: profile.counters }).filter(
        ([, list]) => list.next,
      );
      const notes = [
        ...profile.notes,
        ...cut.map(([what, { rows, total }]) => `Only ${count(rows.length)} of ${count(total)} ${what} are shown.`),
      ];
      const shown = [profile.loss && notice("loss", profile.loss), ...notes.map((note) => notice("note", note))];
      const last = shown.at(-1);
      if (profile.percentiles === "approximate" && !embedded && last)
        last.append(" ", h("a", { href: changed({ percentiles: "exact" }) }, "Make them exact"));
      patch(warnings, ...shown);
      patch(findings, ...profile.findings.map((finding) => notice("finding", finding.text)));
      // The chart reads every inference, which takes longer. Its own figures then replace these.
      if (profile.averages && !context.inferences) patch(figures, ...meanFigures(profile));
      else if (axis.whole && !figures.childElementCount) patch(figures, ...latencyFigures("Inferences", profile.inferences));
      counters.show(profile.counters.rows);
      spans.show(profile.spans.rows);
      spanCard.hidden = !profile.spans.total;
    },
  );
  const failure = !context.network && report.status;
  return [
    warnings,
    ...(context.about.attributes ? workCards(context) : []),
    latencyCard(context, axis, figures, counters.strips),
    findings,
    layers,
    failure,
    spanCard,
    counters.card,
  ];
}

/** @param {string} counted @param {Latency | Times} times @param {string} [slowest] is a link to that inference */
function latencyFigures(counted, times, slowest) {
  const spread = { Min: times.min_ns, p50: times.p50_ns, p95: times.p95_ns, p99: times.p99_ns };
  const longest = duration(times.max_ns);
  return [
    figure(counted, count(times.count)),
    ...Object.entries(spread).map(([label, ns]) => times.count > 0 && figure(label, duration(ns))),
    times.count > 0 &&
      figure("Max", slowest ? h("a", { href: slowest, title: "Open it", "data-key": "max" }, longest) : longest),
    times.failed > 0 && figure("Failed", count(times.failed)),
  ];
}

/** @param {Profile} profile */
function meanFigures({ averages, inferences }) {
  const times = Object.entries({ Mean: inferences.mean_ns, Min: inferences.min_ns, Max: inferences.max_ns });
  return [
    figure("Inferences", averages?.inferences ? count(averages.inferences) : "unknown"),
    ...times.map(([label, ns]) => ns > 0 && figure(label, duration(ns))),
  ];
}

/** @param {Context} context @param {Axis} axis @param {HTMLElement} figures @param {HTMLElement} strips */
function latencyCard(context, axis, figures, strips) {
  if (!context.inferences && context.about.averages)
    return card("Latency", [h("span", { class: "muted" }, "The layers' times added up")], figures);
  if (!context.inferences) {
    const advice = context.live ? "They appear here as they finish." : "This recording has none that finished.";
    return card("Latency", [], empty(context.live ? "No inferences yet" : "No inferences", advice), strips);
  }
  const chart = new LatencyChart(context, axis);
  const feed = context.feed(
    () => context.get("latency", { ...context.asked, ...axis.query(chart.columns) }),
    (/** @type {Latency} */ latency) => {
      chart.show(latency);
      const counted = axis.whole || embedded ? "Inferences" : "Inferences in view";
      patch(figures, ...latencyFigures(counted, latency, context.link("inference", { number: chart.slowest?.number })));
    },
  );
  const reset = button("Reset zoom", () => axis.reset());
  reset.hidden = axis.whole;
  axis.listen(() => {
    reset.hidden = axis.whole;
    feed.refresh();
  });
  const hint = embedded ? "Click a ringed point to open it" : "Drag to zoom. Click a point to open it";
  const tools = [h("span", { class: "muted" }, hint), h("span", { class: "spacer" }), reset, warmupField(context)];
  return card("Latency", tools, figures, feed.status, chart.element, strips);
}

/** @param {Context} context */
function warmupField(context) {
  if (embedded)
    return context.warmup > 0 && h("span", { class: "muted" }, `Without the first ${count(context.warmup)}`);
  const input = h("input", { type: "number", min: 0, max: 999999, value: context.warmup, "data-key": "warmup" });
  input.onchange = () => input.reportValidity() && go(changed({ warmup: input.valueAsNumber || null }));
  const unit = context.about.warmup_unit === "request" && "requests";
  return h("label", { class: "muted" }, "Leave out the first", input, unit);
}

function spanTable() {
  /** @type {import("./table.js").Column<Times & {name: string}>[]} */
  const columns = [
    { title: "Span", kind: "name", value: (span) => span.name },
    numbers("Self", (span) => span.self_ns, duration),
    numbers("Total", (span) => span.total_ns, duration),
    numbers("Count", (span) => span.count, count),
    ...[percentile("p50", "p50_ns"), percentile("p99", "p99_ns"), percentile("Max", "max_ns")],
    numbers("Failed", (span) => span.failed || null, count),
  ];
  return new Table(columns, { setting: "span_sort", key: (span) => span.name });
}
