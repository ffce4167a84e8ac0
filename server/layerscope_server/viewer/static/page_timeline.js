// Spans by thread, with zoom, pan and search.

import { Axis } from "./axis.js";
import { fill, h } from "./dom.js";
import { Feed } from "./feed.js";
import { Flame, describe } from "./flame.js";
import { duration, plural } from "./format.js";
import { minimap } from "./minimap.js";
import { go, remember, setting } from "./route.js";
import { button, card, empty, notice, searchBox } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

const HINT = "Scroll or W and S to zoom. Drag or A and D to pan. Click a span, or step with [ and ].";

/** @param {Context} context */
export function timelinePage(context) {
  if (!context.about.spans) return [card("Timeline", [], empty("No spans", "No inference or span has finished."))];
  const axis = Axis.inUrl(context);
  const [picked, width, cut] = [h("footer", { "aria-live": "polite" }), h("span", { class: "muted" }), h("div")];
  /** @param {Span} span */
  const target = ({ network, number }) => context.link("inference", { network, number });
  /** @param {Span | undefined} span */
  const select = (span) => {
    if (!span) return fill(picked, h("span", { class: "muted" }, HINT));
    const open = span.number !== undefined && h("a", { href: target(span) }, "See it beside the median");
    fill(picked, h("b", {}, span.name), ...describe(span).map((line) => h("span", {}, line)), open);
  };
  select(undefined);
  const flame = new Flame(context.signal, axis, "Timeline", { wheelZooms: true, select });
  flame.element.onkeydown = ({ key }) => void (key === "Enter" && flame.selected?.number && go(target(flame.selected)));

  let placed = Boolean(setting("end")) || !context.inferences;
  const feed = context.feed(
    async () => {
      if (!placed) await placeAtFirst(context, axis);
      placed = true;
      return context.get("timeline", axis.query(flame.scale.width));
    },
    (/** @type {Timeline} */ timeline) => {
      flame.show(timeline);
      fill(width, `${duration(timeline.end_ns - timeline.start_ns)} in view`);
      fill(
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
  queueMicrotask(() => flame.canvas.element.focus({ preventScroll: true })); // so that the keys work at once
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
  /** @type {number | null} */
  let last = null;
  let asked = false;
  const feed = new Feed(
    context.signal,
    async () => {
      if (!asked || !flame.highlight) return;
      const inView = last !== null && axis.start <= last && last <= axis.end;
      const time_ns = inView ? last : backwards ? axis.end : axis.start - 1;
      /** @type {{span: Pick<Span, "start_ns" | "duration_ns"> | null}} */
      const { span } = await context.get("find", { q: flame.highlight, time_ns, backwards: Number(backwards) });
      fill(result, !span && `No ${backwards ? "earlier" : "later"} match`);
      if (!span) return;
      last = span.start_ns;
      flame.seek(span);
      const width = Math.min(Math.max(axis.end - axis.start, 1.2 * span.duration_ns), 20 * span.duration_ns);
      axis.show(last + (span.duration_ns - width) / 2, last + (span.duration_ns + width) / 2);
    },
    () => {},
  );
  const find = (/** @type {boolean} */ back) => {
    [asked, backwards] = [true, back];
    feed.refresh();
  };
  flame.highlight = setting("q");
  const box = searchBox("Find spans", flame.highlight, (q) => {
    [flame.highlight, last] = [q, null];
    remember({ q });
    fill(result);
    flame.canvas.redraw();
  });
  box.addEventListener("keydown", (event) => event.key === "Enter" && find(event.shiftKey));
  return [
    feed.status,
    result,
    box,
    button("‹", () => find(true), "Previous match"),
    button("›", () => find(false), "Next match"),
  ];
}
