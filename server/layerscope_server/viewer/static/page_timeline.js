// Spans by thread, with zoom, pan and search.

import { Axis } from "./axis.js";
import { fill, h } from "./dom.js";
import { Feed } from "./feed.js";
import { Flame } from "./flame.js";
import { isAtRest } from "./focus.js";
import { duration, plural } from "./format.js";
import { minimap } from "./minimap.js";
import { patch } from "./patch.js";
import { go, remember, rememberer, setting } from "./route.js";
import { caption, isSought } from "./span_names.js";
import { button, card, empty, notice, onlyMeans, searchBox } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

const HINT = "Scroll or W and S to zoom. Drag or A and D to pan. Click a span, or step with [ and ].";

/** @param {Context} context */
export function timelinePage(context) {
  if (context.about.averages && !context.about.spans) return [card("Timeline", [], onlyMeans())];
  if (!context.about.spans) return [card("Timeline", [], empty("No spans", "No inference or span has finished."))];
  const axis = Axis.inUrl(context, { start: 0 }); // with no start, the page chooses what to show
  const [picked, width, cut] = [h("footer", { "aria-live": "polite" }), h("span", { class: "muted" }), h("div")];
  /** @param {Span} span */
  const target = ({ network, number }) => context.link("inference", { network, number });
  /** @param {Span | undefined} span */
  const describe = (span) => {
    if (!span) return fill(picked, h("span", { class: "muted" }, HINT));
    const open = span.number !== undefined && h("a", { href: target(span) }, "See it beside the median");
    fill(picked, ...caption(span), open);
  };
  describe(undefined);
  const note = rememberer(context.signal);
  /** @param {Span | undefined} span */
  const select = (span) => {
    describe(span);
    note({ span: span?.id });
  };
  const flame = new Flame(context.signal, axis, "Timeline", { wheelZooms: true, select });
  flame.element.onkeydown = ({ key }) => void (key === "Enter" && flame.selected?.number && go(target(flame.selected)));

  const id = setting("span");
  /** @returns {Promise<{span?: Span | null}>} */
  const inUrl = async () => (id ? context.get("span", { id }) : {});
  new Feed(context.signal, inUrl, ({ span }) => span && !flame.selected && flame.seek(span));

  let placed = Boolean(setting("start")) || !context.inferences;
  const feed = context.feed(
    async () => {
      if (!placed) await placeAtFirst(context, axis);
      placed = true;
      return context.get("timeline", axis.query(flame.scale.width));
    },
    (/** @type {Timeline} */ timeline) => {
      flame.show(timeline);
      patch(width, `${duration(timeline.end_ns - timeline.start_ns)} in view`);
      patch(
        cut,
        timeline.more_tracks > 0 &&
          notice("note", `Left out: the ${plural(timeline.more_tracks, "thread")} with the fewest spans.`),
      );
    },
  );
  axis.listen(() => feed.refresh());
  const tools = [
    width,
    h("span", { class: "spacer" }),
    button("−", () => axis.zoom(2), "Zoom out"),
    button("+", () => axis.zoom(0.5), "Zoom in"),
    button("Show all", () => axis.reset()),
    context.live && button("Follow", () => axis.pan(axis.length)),
    ...search(context, axis, flame),
  ];
  // So that the keys work at once.
  queueMicrotask(() => isAtRest() && flame.canvas.element.focus({ preventScroll: true }));
  const timeline = card("Timeline", tools, minimap(context, axis), feed.status, cut, flame.element, picked);
  timeline.classList.add("timeline");
  return [timeline];
}

/** A few inferences say more than a whole recording's blur. @param {Context} context @param {Axis} axis */
async function placeAtFirst(context, axis) {
  const { network } = context;
  /** @type {Inference} */
  let median = await context.get("inference", { network });
  if (!median.layered && (await context.profile("layer")).rows.some((row) => row.id && row.count))
    median = await context.get("inference", { network, layered: 1 }).catch(() => median);
  const { start_ns, duration_ns } = median;
  if (context.live)
    axis.show(axis.length - Math.max(3 * duration_ns, (3 * axis.length) / context.inferences), axis.length);
  else axis.show(start_ns - duration_ns / 4, start_ns + 2.25 * duration_ns);
}

/** @param {Context} context @param {Axis} axis @param {Flame} flame */
function search(context, axis, flame) {
  const result = h("span", { class: "muted", role: "status" });
  let backwards = false;
  let asked = false;
  let q = setting("q");
  const feed = new Feed(
    context.signal,
    async () => {
      if (!asked || !q.trim()) return;
      const [sought, last] = [q, flame.selected];
      const goesOn = last && isSought(last, q) && axis.start <= last.start_ns && last.start_ns <= axis.end;
      const from = goesOn
        ? { time_ns: last.start_ns, after: last.id }
        : { time_ns: backwards ? axis.end : axis.start - 1 };
      /** @type {{span: Span | null, wrapped: boolean}} */
      const { span, wrapped } = await context.get("find", { q, ...from, backwards: Number(backwards), wrap: 1 });
      if (q !== sought) return;
      fill(result, span ? wrapped && `From the ${backwards ? "end" : "start"} again` : "No match");
      if (!span) return;
      flame.seek(span);
      const { start_ns, duration_ns } = span;
      const width = Math.min(Math.max(axis.end - axis.start, 1.2 * duration_ns), 20 * duration_ns);
      axis.show(start_ns + (duration_ns - width) / 2, start_ns + (duration_ns + width) / 2);
    },
    () => {},
  );
  const find = (/** @type {boolean} */ back) => {
    [asked, backwards] = [true, back];
    feed.refresh();
  };
  flame.highlights = (span) => !q || isSought(span, q);
  /** @param {string} text */
  function filter(text) {
    q = text;
    remember({ q });
    fill(result);
    flame.canvas.redraw();
  }
  const box = searchBox("Find spans", q, filter, find);
  return [
    feed.status,
    result,
    box,
    button("‹", () => find(true), "Previous match"),
    button("›", () => find(false), "Next match"),
  ];
}
