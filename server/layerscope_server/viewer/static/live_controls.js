// Commands for a live runtime.

import { ApiError, request } from "./api.js";
import { counterName } from "./counters.js";
import { fill, h } from "./dom.js";
import { Feed } from "./feed.js";
import { button, dialog, empty } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

/** @param {Context} context */
export function liveControls(context) {
  const outcome = h("span", { role: "status", class: "muted" });
  /** @param {object} command @param {string} done */
  async function send(command, done) {
    fill(outcome, "Sending…");
    try {
      await request(`recordings/${context.id}/control`, { method: "POST", body: JSON.stringify(command) });
      fill(outcome, done);
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      fill(outcome, h("span", { class: "bad" }, error.message));
    }
  }
  // Nothing in the stream says whether the timeline is on, and another viewer may have switched it: so two buttons.
  return h(
    "span",
    { class: "controls" },
    outcome,
    button("Pause timeline", () => send({ action: "deactivate" }, "Asked to pause")),
    button("Resume", () => send({ action: "activate" }, "Asked to resume")),
    button("Counters…", () => chooseCounters(context, send)),
  );
}

/** @param {Context} context @param {(command: object, done: string) => void} send */
function chooseCounters(context, send) {
  const form = h("form");
  const period = h("input", { type: "number", min: 1, max: 60000, value: 100, required: true });
  /** @type {HTMLInputElement[]} */
  let boxes = [];
  const load = async () => {
    const all = (await context.profile()).counters.rows;
    // Those with a sample in the last moments are taken to be selected now.
    const start_ns = Math.max(0, context.about.length_ns - 2e9);
    const groups = Array.from({ length: Math.ceil(all.length / 12) }, (_, n) => all.slice(12 * n, 12 * n + 12));
    const asked = groups.map((group) =>
      context.get("counters", { ids: group.map(({ id }) => id).join(), start_ns, columns: 1 }),
    );
    /** @type {Series[]} */
    const recent = (await Promise.all(asked)).flatMap((answer) => answer.series);
    return { all, sampled: recent.map(({ id }) => id) };
  };
  const feed = new Feed(context.signal, load, ({ all, sampled }) => {
    if (!all.length) return fill(form, empty("This runtime has no counters"));
    boxes = all.map(({ id }) => h("input", { type: "checkbox", value: id, checked: sampled.includes(id) }));
    fill(
      form,
      h(
        "div",
        { class: "options" },
        ...all.map((counter, place) => h("label", {}, boxes[place], counterName(counter))),
      ),
      h("footer", {}, h("label", {}, "Sample every", period, "ms"), h("button", { class: "primary" }, "Apply")),
    );
  });
  const element = dialog("Counters to sample", feed.status, form);
  form.onsubmit = (event) => {
    event.preventDefault();
    const ids = boxes.filter((box) => box.checked).map((box) => box.value);
    send(
      { action: "select", ids, period_ms: period.valueAsNumber },
      ids.length ? "Asked for those counters" : "Asked to stop sampling",
    );
    element.close();
  };
}
