// The list of recordings, with the live ones first.

import { embedded, get } from "./api.js";
import { h } from "./dom.js";
import { Feed } from "./feed.js";
import { amount, count, date, matches, plural, processName } from "./format.js";
import { isInDoubt } from "./health.js";
import { patch } from "./patch.js";
import { changed, go, lasting, link, remember, setting } from "./route.js";
import { badge, shownState } from "./state_badge.js";
import { Table, numbers } from "./table.js";
import { card, chips, empty, notice, searchBox } from "./widgets.js";

/** The API's field for a column, where that is not its title. @type {Record<string, string>} */
const FIELDS = { Networks: "network_names" };

/** @param {(row: Listed) => string} target @returns {import("./table.js").Column<Listed>[]} */
function columns(target) {
  const tags = (/** @type {Listed} */ row) =>
    Object.entries(row.tags)
      .map((tag) => tag.join("="))
      .join(" ") || null;
  const loss = (/** @type {Listed} */ { loss }) =>
    loss !== null && h("span", { class: loss ? "bad" : "muted", title: loss }, loss || "none");
  return [
    { title: "State", value: shownState, cell: badge },
    {
      title: "Process",
      value: processName,
      cell: (row) => h("a", { href: target(row), tabindex: -1 }, processName(row)),
    },
    { title: "Networks", kind: "brief", value: (row) => row.network_names?.join(", ") || null, optional: true },
    { title: "Id", value: (row) => row.id, cell: (row) => h("code", { class: "muted" }, row.id) },
    { title: "Host", value: (row) => row.host, optional: true },
    { title: "Software", kind: "brief", value: (row) => row.software },
    { title: "Tags", kind: "name", value: tags, cell: (row) => h("span", {}, ...chips(row.tags)), optional: true },
    { title: "Started", value: (row) => row.started && date(row.started), optional: true },
    numbers(
      "Rate",
      (row) => (isInDoubt() ? null : row.rate),
      (rate) => `${amount(rate)}/s`,
    ),
    numbers("Inferences", (row) => row.inferences, count),
    numbers("Spans", (row) => row.spans, count),
    { title: "Loss", kind: "brief", value: (row) => row.loss, cell: loss },
  ];
}

/** @param {string} q @param {string} order is a column's title @returns {Promise<Recordings>} */
async function search(q, order) {
  const title = order.replace(/^-/, "");
  const isColumn = columns(String).some((column) => column.title === title);
  const sort = isColumn ? order.replace(title, FIELDS[title] ?? title.toLowerCase()) : "";
  if (!embedded) return get("recordings", { q, sort, offset: setting("offset") });
  const rows = embedded.recordings.filter((row) =>
    matches(q, row.id, row.process, row.host, ...(row.network_names ?? [])),
  );
  return { rows, total: rows.length, next: null, damaged: 0, live: 0, uncounted: 0 };
}

/**
 * @param {AbortSignal} signal
 * @param {object} options
 * @param {string} options.title
 * @param {(row: Listed) => string} options.target
 * @param {() => HTMLElement} options.none
 * @param {string} [options.without] an id
 * @param {(usual: ReturnType<typeof columns>) => ReturnType<typeof columns>} [options.adapt] gives the columns
 */
export function recordingList(signal, { title, target, without, none, adapt = (usual) => usual }) {
  const table = new Table(adapt(columns(target)), {
    setting: "sort",
    key: (row) => row.id,
    open: (row) => go(target(row)),
    reorder: embedded ? undefined : () => ask({}),
  });
  const [counts, message] = [h("span", { class: "muted" }), h("div")];
  /** @type {(Recordings & {q: string, order: string}) | undefined} */
  let known;
  function draw() {
    if (!known) return;
    const { q, order, total, next, damaged, live, uncounted } = known;
    const rows = known.rows.filter((row) => row.id !== without);
    const said = [
      !without && (live && !isInDoubt() ? `${count(live)} live, of ${count(total)}` : count(total)),
      order && uncounted > 0 && `${count(uncounted)} not counted yet`,
    ];
    patch(counts, said.filter(Boolean).join("; "));
    table.show(rows);
    /** @param {string} text @param {number | null} offset */
    const turn = (text, offset) => h("a", { href: changed({ offset }), "data-key": text }, text);
    const first = setting("offset") && turn(order ? "First" : "Newest", null);
    const later = next !== null && turn(order ? "Next" : "Older", next);
    patch(
      message,
      !rows.length &&
        (q ? empty("No recording matches", "Search by id, process, network, host, state or tag.") : none()),
      (first || later) && h("p", { class: "more" }, first, later),
      damaged > 0 && notice("note", `${plural(damaged, "recording")} cannot be read. \`layerscope list\` says why.`),
    );
  }
  addEventListener("health", draw, { signal });
  const feed = new Feed(
    signal,
    async () => {
      const [q, order] = [setting("q"), setting("sort")];
      return { q, order, ...(await search(q, order)) };
    },
    (answer) => {
      known = answer;
      draw();
    },
  );
  /** From the first page. @param {Query} settings */
  function ask(settings) {
    remember({ ...settings, offset: null });
    feed.refresh();
  }
  feed.poll(() => !embedded);
  const box = searchBox("Search recordings", setting("q"), (q) => ask({ q }));
  return card(title, [counts, h("span", { class: "spacer" }), box], feed.status, table.element, message);
}

/** @param {AbortSignal} signal */
export function recordingsPage(signal) {
  const [demo, record] = ["layerscope demo", "layerscope record -- YOUR_PROGRAM"];
  const none = () =>
    empty(
      "No recordings yet",
      "They appear here as they start. Try ",
      h("code", {}, demo),
      " or ",
      h("code", {}, record),
    );
  return [recordingList(signal, { title: "Recordings", target: ({ id }) => link(id, "", lasting()), none })];
}
