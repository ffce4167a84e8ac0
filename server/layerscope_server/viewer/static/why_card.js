// The answer of `explain` for one inference.

import { fill, h } from "./dom.js";
import { Feed } from "./feed.js";
import { duration, percent, signed } from "./format.js";
import { Table, numbers } from "./table.js";
import { block, leadTo, nested } from "./tree.js";
import { TreeTable } from "./tree_table.js";
import { bar, card, notice } from "./widgets.js";

/** @template Row @param {(row: Row) => Excess} of @returns {import("./table.js").Column<Row>[]} */
const columns = (of) => [
  {
    title: "Share of the excess",
    kind: "number",
    value: (row) => of(row).share,
    cell: (row) => bar(of(row).share, percent(of(row).share)),
  },
  numbers("Excess", (row) => of(row).excess_ns, signed),
  numbers("Took", (row) => of(row).time_ns, duration),
  numbers("Usual", (row) => of(row).usual_ns, duration),
];

/** What is in no layer stands beside the tree. @param {Explanation} answer */
function treeOf({ tree, causes }) {
  const blocks = tree.map((cause) => {
    const { key, name, label, depth, twins } = cause;
    return block({ key, name, label, depth, repeats: twins, count: 1, cause });
  });
  const others = causes
    .filter(({ kind }) => kind !== "layer")
    .map((cause) => block({ key: cause.title, name: cause.title, isRest: true, cause }));
  const table = new TreeTable(columns((row) => /** @type {Excess} */ (row.cause)));
  const outermost = [...nested(blocks), ...others];
  leadTo([...blocks, ...others], ({ cause }) => Math.max(0, cause?.share ?? 0));
  table.show(outermost, blocks);
  return table.element;
}

/** @param {Explanation} answer */
function listOf({ causes }) {
  /** @type {import("./table.js").Column<Cause>[]} */
  const all = [{ title: "Where", kind: "name", value: (cause) => cause.title }, ...columns((cause) => cause)];
  const table = new Table(all, { setting: "sort", key: (cause) => cause.title });
  table.show(causes);
  return table.element;
}

/**
 * One part that has much of the excess is the answer. Otherwise the tree shows how it is spread.
 * @param {import("./context.js").Context} context @param {number} number
 * @param {(usual_ns: number | null) => void} measured is told what the inference is set against
 */
export function whyCard(context, number, measured) {
  const [prose, where, notes] = [h("div", { class: "prose" }), h("div"), h("div")];
  const feed = new Feed(
    context.signal,
    () => context.get("explain", { ...context.asked, number }),
    (/** @type {Explanation} */ answer) => {
      measured(answer.usual_ns);
      fill(prose, ...answer.lines.map((line, place) => h("p", { class: place ? "muted" : null }, line)));
      fill(where, answer.tree.length && !answer.has_main_cause ? treeOf(answer) : listOf(answer));
      const shifts = answer.shifts.map((shift) => notice("shift", shift.text));
      fill(
        notes,
        answer.loss && notice("loss", answer.loss),
        ...shifts,
        ...answer.notes.map((note) => notice("note", note)),
      );
    },
  );
  return card("Why", [], feed.status, prose, where, notes);
}
