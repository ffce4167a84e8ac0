// One inference beside the median, with the reason that it was slow.

import { ApiError, embedded } from "./api.js";
import { Axis } from "./axis.js";
import { fill, h } from "./dom.js";
import { Feed } from "./feed.js";
import { Flame } from "./flame.js";
import { count, duration, signed } from "./format.js";
import { patch } from "./patch.js";
import { changed, go, remember, rememberer, setting } from "./route.js";
import { caption, titleOf } from "./span_names.js";
import { whyCard } from "./why_card.js";
import { button, card, choice, empty, figure, onlyMeans } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

const SLOWEST = 10;
const HINT = "Click a span, or step with [ and ], to see its name and to find it in both.";

/** It does not follow a live recording: what has finished stays as it is. @param {Context} context */
export function inferencePage(context) {
  if (context.about.averages && !context.about.spans) return [card("Inference", [], onlyMeans())];
  if (context.inferences <= (context.about.conditions.length ? 0 : context.warmup))
    return [card("Inference", [], empty("No inferences", "There is none to look at."))];
  if (context.sample?.length === 0) return [card("Inference", [], empty("This file has no inference of this network"))];
  const [tools, figures, charts, why] = [
    h("span", { class: "controls" }),
    h("dl", { class: "figures" }),
    h("div", { class: "side-by-side" }),
    h("div"),
  ];
  const [of, attributes] = [context.asked, h("div", { class: "attributes" })];
  // At once, so that the keyboard can step on before the answers come.
  if (parseInt(setting("number"))) fill(tools, ...pickers(context, parseInt(setting("number")), []));
  const feed = new Feed(
    context.signal,
    async () => {
      /** @type {Latency} */
      const latency = await context.get("latency", of);
      if (!latency.count) throw new ApiError("No inference is among those selected.");
      const slowest = [...latency.points].sort((a, b) => b.max_ns - a.max_ns).slice(0, SLOWEST);
      const number = parseInt(setting("number")) || slowest[0].number;
      remember({ number });
      patch(tools, ...pickers(context, number, slowest));
      /** @type {Inference} */
      const chosen = await context.get("inference", { network: context.network, number });
      // An encoder's run and a decoder's step have no layer in common.
      const kind = chosen.attributes.filter(([key]) => ["phase", "module"].includes(key)).slice(0, 1);
      const alike = { ...of, where: kind[0]?.join("=") ?? of.where };
      /** @type {Inference} */
      const median = await context.get("inference", alike).catch(() => context.get("inference", of));
      // ONNX Runtime times the layers of only some inferences, and timing them has a cost of its own.
      const layered = chosen.layered && !median.layered && number > context.warmup;
      /** @type {Inference} */
      const peer = layered ? await context.get("inference", { ...alike, layered: 1 }).catch(() => median) : median;
      const label = kind.length && !embedded ? `The median of ${kind[0][1]}` : "The median";
      return { median: peer, chosen, label: peer === median ? label : "The median of those with layer times" };
    },
    ({ median, chosen, label }) => {
      const [start, end] = [chosen.start_ns - chosen.duration_ns / 2, chosen.start_ns + 1.5 * chosen.duration_ns].map(
        Math.round,
      );
      /** @param {number | null} usual_ns */
      const measure = (usual_ns) => fill(figures, ...figuresOf(chosen, usual_ns));
      measure(null);
      if (!embedded && !context.merged)
        tools.append(h("a", { href: context.link("timeline", { start, end }) }, "Show in the timeline"));
      fill(attributes, ...chosen.attributes.map((pair) => h("span", { class: "chip" }, pair.join("="))));
      fill(charts, ...sideBySide(context, chosen, median, label));
      fill(why, whyCard(context, chosen.number, measure));
    },
  );
  return [card("Inference", [h("span", { class: "spacer" }), tools], feed.status, figures, attributes, charts), why];
}

/** @param {Inference} chosen @param {number | null} usual_ns what `explain` sets it against, once that is known */
function figuresOf({ number, duration_ns, start_ns, failed }, usual_ns) {
  const against = usual_ns !== null && [
    figure("Usual", duration(usual_ns)),
    figure("Difference", signed(duration_ns - usual_ns)),
    figure("Ratio", `${(duration_ns / Math.max(1, usual_ns)).toFixed(2)}×`),
  ];
  return [
    figure(`Inference ${count(number)}`, duration(duration_ns), failed > 0 && h("span", { class: "bad" }, " failed")),
    ...(against || []),
    figure("Started at", duration(start_ns)),
  ];
}

/** @param {Context} context @param {number} number @param {Point[]} slowest */
function pickers(context, number, slowest) {
  const open = (/** @type {number | string} */ other) =>
    other && go(changed({ number: other, from: null, to: null, span: null }));
  if (context.sample)
    return [
      choice(
        "Inference",
        context.sample.map((n) => [String(n), `Inference ${count(n)}`]),
        String(number),
        open,
      ),
    ];
  /** @param {{currentTarget: HTMLInputElement}} event */
  const onchange = ({ currentTarget: input }) => input.reportValidity() && open(input.valueAsNumber);
  const about = { type: "number", min: 1, required: true, "aria-label": "Number", "data-key": "Number" };
  const options = slowest.map((point) => [
    String(point.number),
    `${duration(point.max_ns)}: inference ${count(point.number)}`,
  ]);
  /** A disabled button would lose the focus. @param {string} label @param {string} title @param {number} to */
  const step = (label, title, to) => {
    const isBeyond = to < 1 || (to > context.inferences && !context.live && !context.about.conditions.length);
    const made = button(label, () => isBeyond || open(to), title);
    made.ariaDisabled = String(isBeyond);
    return made;
  };
  return [
    choice("Slow ones", [["", "Slow ones…"], ...options], String(number), open),
    step("‹", "Previous", number - 1),
    h("input", { ...about, value: number, onchange }),
    step("›", "Next", number + 1),
  ];
}

/**
 * Both on one scale. Picking a span dims the others in both.
 * @param {Context} context @param {Inference} chosen @param {Inference} median @param {string} label
 */
function sideBySide(context, chosen, median, label) {
  const axis = new Axis(Math.max(1, chosen.duration_ns, median.duration_ns));
  axis.keepInUrl(context.signal, "from", "to");
  const [picked, note] = [h("footer", { "aria-live": "polite" }), rememberer(context.signal)];
  const titles = [`Inference ${count(chosen.number)}`, `${label}: inference ${count(median.number)}`];
  /** @param {Span | undefined} span */
  const describe = (span) => fill(picked, ...(span ? caption(span) : [h("span", { class: "muted" }, HINT)]));
  /** @param {Span | undefined} span */
  function select(span) {
    describe(span);
    note({ span: span?.id });
    for (const flame of flames) {
      flame.selected = span;
      flame.highlights = (other) => !span || span.kind === "inference" || titleOf(other) === titleOf(span);
      flame.canvas.redraw();
    }
  }
  /** @type {Flame[]} */
  const flames = titles.map((title) => new Flame(context.signal, axis, title, { wheelZooms: false, select }));
  const spans = [chosen, median].flatMap(({ timeline }) => timeline.tracks.flatMap((track) => track.spans));
  const inUrl = spans.find(({ id }) => id === setting("span"));
  if (inUrl) select(inUrl);
  else describe(undefined);
  const reset = button("Reset zoom", () => axis.reset());
  reset.hidden = axis.whole;
  axis.listen(() => (reset.hidden = axis.whole));
  const charts = [chosen, median].flatMap(({ timeline }, place) => {
    flames[place].show(timeline);
    return [h("header", {}, h("h3", {}, titles[place]), !place && reset), flames[place].element];
  });
  return [...charts, picked];
}
