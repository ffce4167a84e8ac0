// The frame around a recording's pages: what it is, its tabs, and what can be done with it.

import { embedded, get } from "./api.js";
import { Context, networkShown } from "./context.js";
import { fill, h } from "./dom.js";
import { offerExports } from "./downloads.js";
import { Feed } from "./feed.js";
import { filters, requestFinder } from "./filters.js";
import { count, date, plural, processName } from "./format.js";
import { liveControls } from "./live_controls.js";
import { comparePage } from "./page_compare.js";
import { efficiencyPage } from "./page_efficiency.js";
import { graphPage } from "./page_graph.js";
import { inferencePage } from "./page_inference.js";
import { overviewPage } from "./page_overview.js";
import { timelinePage } from "./page_timeline.js";
import { patch } from "./patch.js";
import { go, remember, rememberRecording, setting } from "./route.js";
import { badge } from "./state_badge.js";
import { button, chips, choice, empty } from "./widgets.js";

const PAGES = [
  { path: "", title: "Overview", make: overviewPage, offline: true },
  { path: "graph", title: "Graph", make: graphPage, offline: true },
  { path: "timeline", title: "Timeline", make: timelinePage, offline: false },
  { path: "inference", title: "Inference", make: inferencePage, offline: true },
  { path: "compare", title: "Compare", make: comparePage, offline: false },
  { path: "efficiency", title: "Efficiency", make: efficiencyPage, offline: true },
].filter((page) => page.offline || !embedded);

/** The states from which a sender can still add to a recording. */
const UNFINISHED = ["live", "disconnected", "interrupted", "stopped"];

/**
 * A page is made again when this changes. Other changes reach it through its feeds.
 * @param {About} about @param {string | undefined} network
 */
function outline({ spans, attributes, networks }, network) {
  return JSON.stringify([spans > 0, attributes, network, networks.some((x) => x.id === network && x.inferences > 0)]);
}

/** With this, the frame does not blink from tab to tab. @type {{name: string, about: About} | undefined} */
let lastSeen;

/** @param {string} id @param {string} path @param {AbortSignal} signal */
export function recordingPage(id, path, signal) {
  const [facts, tabs, content] = [
    h("div", { class: "facts" }),
    h("div", { class: "tabs" }),
    h("div", { class: "page" }),
  ];
  const page = PAGES.find((page) => page.path === path);
  /** @type {Context | undefined} */
  let context;
  let life = new AbortController();
  signal.addEventListener("abort", () => life.abort());
  const controls = liveControls(() => /** @type {Context} */ (context));
  function frame() {
    if (!context) return;
    patch(facts, ...describe(context.about, path), context.live && controls);
    patch(tabs, ...navigation(context, path));
  }
  addEventListener("health", frame, { signal });
  /** @param {About} about */
  function show(about) {
    if (JSON.stringify(context?.about) === JSON.stringify(about)) return;
    const name = about.state === "file" ? id : about.id;
    if (id !== name && (id === "latest" || name.startsWith(id))) rememberRecording(name);
    lastSeen = { name, about };
    document.title = `${processName(about)} · ${page?.title ?? "Not found"} · layerscope`;
    // Which network is first can change as others come to run.
    if (context?.inferences && about.networks.length > 1 && !setting("network")) remember({ network: context.network });
    if (context && outline(context.about, context.network) === outline(about, networkShown(about))) {
      context.update(about);
      return frame();
    }
    life.abort();
    life = new AbortController();
    context = new Context(name, about, life.signal);
    frame();
    fill(content, ...(page?.make(context) ?? [empty("There is no such page", "Choose one of the tabs.")]));
  }
  const feed = new Feed(signal, () => get(`recordings/${context?.id ?? id}`), show);
  if (lastSeen?.name === id) show(lastSeen.about);
  feed.poll(() => !embedded && UNFINISHED.includes(context?.about.state ?? ""));
  return [facts, tabs, feed.status, content];
}

/** @param {About} about @param {string} path */
function describe(about, path) {
  const details = [
    about.software,
    about.host,
    about.pid && `pid ${about.pid}`,
    date(about.started),
    about.recordings > 1 && plural(about.recordings, "recording"),
    about.averages && !about.spans ? "only means" : plural(about.spans, "span"),
    ...about.conditions,
  ];
  return [
    h("h1", {}, processName(about)),
    badge(about),
    h("code", { class: "muted" }, about.id),
    ...details.map((detail) => (detail ? h("span", { class: "muted" }, String(detail)) : null)),
    h("span", {}, ...chips(about.tags)),
    path && about.loss && h("span", { class: "bad" }, `Loss: ${about.loss}`), // the overview has a notice of its own
  ];
}

/** @param {Context} context @param {string} path */
function navigation(context, path) {
  const { networks, spans } = context.about;
  const tabs = PAGES.filter((page) => page.path !== "timeline" || !context.merged).map((page) => {
    const attributes = {
      href: context.link(page.path),
      "aria-current": page.path === path ? "page" : null,
      "data-key": page.title,
    };
    return h("a", attributes, page.title);
  });
  const options = networks.map(({ id, name, inferences }) => [
    id,
    context.live || (context.about.averages && !inferences) ? name : `${name} (${count(inferences)})`,
  ]);
  const choose = (/** @type {string} */ network) => go(context.link(path, { network, part: null }));
  return [
    h("nav", { "aria-label": "Pages" }, ...tabs),
    networks.length === 1 && h("span", { class: "chip", title: "The network" }, networks[0].name),
    networks.length > 1 && choice("Network", options, context.network ?? "", choose),
    ...((context.about.attributes || context.where.length) && path !== "timeline" ? filters(context) : []),
    h("span", { class: "spacer", "data-part": "spacer" }),
    context.about.attributes && !embedded && requestFinder(context),
    !embedded && (spans > 0 || context.about.averages) && button("Export…", () => offerExports(context)),
  ];
}
