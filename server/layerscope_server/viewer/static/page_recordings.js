// The list of recordings, with the live ones first.

import { embedded, get } from "./api.js";
import { fill, h } from "./dom.js";
import { Feed } from "./feed.js";
import { amount, count, date, matches, plural, processName } from "./format.js";
import { changed, go, lasting, link, remember, setting } from "./route.js";
import { Table, numbers } from "./table.js";
import { badge, card, chips, empty, notice, searchBox } from "./widgets.js";

/** @param {(id: string) => string} target @returns {import("./table.js").Column<Listed>[]} */
function columns(target) {
  const tags = (/** @type {Listed} */ row) =>
    Object.entries(row.tags)
      .map((tag) => tag.join("="))
      .join(" ");
  const loss = (/** @type {Listed} */ { loss }) =>
    loss !== null && h("span", { class: loss ? "bad" : "muted", title: loss }, loss || "none");
  return [
    { title: "State", value: (row) => row.state, cell: (row) => badge(row.state) },
    {
      title: "Process",
      value: processName,
      cell: (row) => h("a", { href: target(row.id), tabindex: -1 }, processName(row)),
    },
    { title: "Networks", kind: "brief", value: (row) => row.network_names?.join(", ") || null, optional: true },
    { title: "Id", value: (row) => row.id, cell: (row) => h("code", { class: "muted" }, row.id) },
    { title: "Host", value: (row) => row.host, optional: true },
    { title: "Software", kind: "brief", value: (row) => row.software },
    { title: "Tags", kind: "name", value: tags, cell: (row) => h("span", {}, ...chips(row.tags)) },
    { title: "Started", value: (row) => row.started && date(row.started), optional: true },
    numbers(
      "Rate",
      (row) => row.rate,
      (rate) => `${amount(rate)}/s`,
    ),
    numbers("Inferences", (row) => row.inferences, count),
    numbers("Spans", (row) => row.spans, count),
    { title: "Loss", kind: "brief", value: (row) => row.loss, cell: loss },
  ];
}

/** @param {string} q @returns {Promise<Paged<Listed> & {damaged: number}>} */
async function search(q) {
  if (!embedded) return get("recordings", { q, offset: setting("offset") });
  const rows = embedded.recordings.filter((row) =>
    matches(q, row.id, row.process, row.host, ...(row.network_names ?? [])),
  );
  return { rows, total: rows.length, next: null, damaged: 0 };
}

/**
 * @param {AbortSignal} signal
 * @param {{title: string, target: (id: string) => string, without?: string, none: HTMLElement}} options
 */
export function recordingList(signal, { title, target, without, none }) {
  const table = new Table(columns(target), {
    setting: "sort",
    key: (row) => row.id,
    open: (row) => go(target(row.id)),
  });
  const [counts, message] = [h("span", { class: "muted" }), h("div")];
  const feed = new Feed(
    signal,
    async () => ({ q: setting("q"), ...(await search(setting("q"))) }),
    ({ q, rows: all, total, next, damaged }) => {
      const rows = all.filter((row) => row.id !== without);
      const live = rows.filter((row) => row.state === "live").length;
      fill(counts, !without && (live ? `${count(live)} live, of ${count(total)}` : count(total)));
      table.show(rows);
      const newest = setting("offset") && h("a", { href: changed({ offset: null }) }, "Newest");
      const older = next !== null && h("a", { href: changed({ offset: next }) }, "Older");
      fill(
        message,
        !rows.length &&
          (q ? empty("No recording matches", "Search by id, process, network, host, state or tag.") : none),
        (newest || older) && h("p", { class: "more" }, newest, older),
        damaged > 0 && notice("note", `${plural(damaged, "recording")} cannot be read. \`layerscope list\` says why.`),
      );
    },
  );
  feed.poll(() => !embedded);
  const box = searchBox("Search recordings", setting("q"), (q) => {
    remember({ q, offset: null });
    feed.refresh();
  });
  return card(title, [counts, h("span", { class: "spacer" }), box], feed.status, table.element, message);
}

/** @param {AbortSignal} signal */
export function recordingsPage(signal) {
  const [demo, record] = ["layerscope demo", "layerscope record -- YOUR_PROGRAM"].map((text) => h("code", {}, text));
  const none = empty("No recordings yet", "They appear here as they start. Try ", demo, " or ", record);
  return [recordingList(signal, { title: "Recordings", target: (id) => link(id, "", lasting()), none })];
}
