// A comparison's short lists: what clearly changed, and how the model itself was edited.

import { backends, changeColumns, greatest } from "./changes.js";
import { h } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { patch } from "./patch.js";
import { Table, numbers } from "./table.js";
import { card, longName } from "./widgets.js";

const FIRST_ROWS = 12;

/** @typedef {ChangeRow & {edit: string}} Edit */

/** @param {ChangeRow} row */
const name = ({ title, twins = 1, device_time }) =>
  h(
    "span",
    { class: "branch" },
    longName(title),
    twins > 1 && h("span", { class: "chip" }, `×${twins}`),
    device_time && h("span", { class: "chip" }, "device"),
  );

/** Each thing once, as the summary counts them. @param {number} confidence */
export function changedCard(confidence) {
  /** @type {import("./changes.js").Scale} */
  const scale = { greatest_ns: 0, fails: () => false };
  /** @type {import("./table.js").Column<ChangeRow>[]} */
  const columns = [
    { title: "Layer", kind: "name", value: (row) => row.title, cell: name },
    ...changeColumns((row) => row, confidence, scale),
  ];
  const table = new Table(columns, { setting: "changed_sort", key: (row) => row.key, first: FIRST_ROWS });
  const remark = h(
    "span",
    { class: "muted" },
    "A layer's time is its self time. Twins that changed together are one row.",
  );
  const element = card("What changed", [remark], table.element);
  /** @param {Comparison} comparison @param {NetworkDiff} network @param {(change: Change) => boolean} fails */
  function show({ rows }, network, fails) {
    const changes = rows.filter((row) => row.list === "changed");
    // Without a tree, the table of layers already begins with these.
    element.hidden = !changes.length || !network.equal_work || !rows.some((row) => row.list === "tree");
    Object.assign(scale, { greatest_ns: greatest(changes), fails });
    table.show(changes);
  }
  return { element, show };
}

/** @param {ChangeRow} row */
function editsTo(row) {
  if (["added", "removed"].includes(row.verdict)) return row.is_shared_block && !row.compared_in ? [] : [row.verdict];
  const isMoved = row.base_backend && row.new_backend && row.base_backend !== row.new_backend;
  return [...(isMoved ? ["moved"] : []), ...(row.base_name ? ["renamed"] : [])];
}

/** @param {Edit} row */
const detail = (row) =>
  row.compared_in ? `in ${row.compared_in}` : row.edit === "renamed" ? `was ${row.base_name}` : backends(row);

export function editsCard() {
  /** @type {import("./table.js").Column<Edit>[]} */
  const columns = [
    { title: "Layer", kind: "name", value: (row) => row.title, cell: name },
    { title: "Edit", value: (row) => row.edit },
    { title: "Op", kind: "brief", value: (row) => row.op, optional: true },
    { title: "Detail", value: detail, cell: (row) => h("span", { title: detail(row) }, detail(row)), optional: true },
    numbers("Self", (row) => row.new_ns ?? row.base_ns, duration),
  ];
  const key = (/** @type {Edit} */ row) => `${row.key} ${row.edit}`;
  const table = new Table(columns, { setting: "edit_sort", key, first: FIRST_ROWS });
  const remark = h("span", { class: "muted" });
  const element = card("Edits", [remark], table.element);
  /** @param {Comparison} comparison */
  function show({ rows }) {
    const layers = rows.filter((row) => row.list === "layers");
    const onHost = new Set(layers.flatMap((row) => (row.device_time ? [] : row.title)));
    const edits = layers
      .filter((row) => !row.device_time || !onHost.has(row.title))
      .flatMap((row) => editsTo(row).map((edit) => ({ ...row, edit })))
      .sort((a, b) => Number(Boolean(a.compared_in)) - Number(Boolean(b.compared_in)) || b.share - a.share);
    const of = (/** @type {string} */ edit, inBlock = false) =>
      edits.filter((row) => row.edit === edit && Boolean(row.compared_in) === inBlock).length;
    const blocks = layers.filter((row) => row.kind === "replaced").length;
    const [before, after] = [plural(of("removed", true), "layer"), plural(of("added", true), "other")];
    const said = [
      ["moved", "renamed", "added", "removed"]
        .flatMap((edit) => (of(edit) ? `${count(of(edit))} ${edit}` : []))
        .join(", "),
      blocks > 0 && `${before} became ${after}, compared as ${plural(blocks, "block")}`,
    ];
    element.hidden = !edits.length;
    patch(remark, said.filter(Boolean).join("; "));
    table.show(edits);
  }
  return { element, show };
}
