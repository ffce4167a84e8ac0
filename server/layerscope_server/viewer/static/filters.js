// Choosing inferences by their attributes, and finding those of one request.

import { ApiError, embedded } from "./api.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { changed, go } from "./route.js";
import { button, dialog } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

/** @param {string[]} conditions */
export const narrowTo = (conditions) =>
  go(
    changed({ where: [...new Set(conditions)].join("\n"), number: null, from: null, to: null, span: null, part: null }),
  );

/** @param {string} label @param {string} placeholder @param {(text: string) => unknown} submit */
function field(label, placeholder, submit) {
  /** @param {{key: string, currentTarget: HTMLInputElement}} event */
  const onkeydown = ({ key, currentTarget: { value } }) => key === "Enter" && value.trim() && submit(value.trim());
  const about = { type: "text", placeholder, "aria-label": label, "data-key": label, class: "condition" };
  return h("input", { ...about, onkeydown });
}

/** Each condition is a button that takes it away. @param {Context} context */
export function filters({ where }) {
  const without = (/** @type {string} */ condition) => narrowTo(where.filter((other) => other !== condition));
  return [
    ...where.map((condition) => button(`${condition} ×`, () => without(condition), `Remove ${condition}`)),
    !embedded && field("Where", "Where, as in batch>1", (text) => narrowTo([...where, text])),
  ];
}

/** @param {Context} context */
export function requestFinder(context) {
  const names = new Map(context.about.networks.map(({ id, name }) => [id, name]));
  const link = (/** @type {Found} */ { network, number }) => context.link("inference", { network, number, where: "" });
  return field("Find a request", "Find a request by its id", async (q) => {
    try {
      /** @type {Paged<Found>} */
      const { rows, total } = await context.get("lookup", { q });
      if (total === 1) return go(link(rows[0]));
      const links = rows.map((row) => {
        const text = `${names.get(row.network) ?? "Network"}, inference ${count(row.number)}`;
        return h("a", { href: link(row) }, h("b", {}, duration(row.duration_ns)), text);
      });
      const remark = total ? `${count(total)} inferences` : "No inference has that request or trace id.";
      dialog(`Request ${q}`, h("p", { class: "muted" }, remark), h("div", { class: "downloads options" }, ...links));
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      dialog(`Request ${q}`, h("p", { class: "bad" }, error.message));
    }
  });
}
