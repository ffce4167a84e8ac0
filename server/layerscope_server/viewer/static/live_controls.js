// Commands for a live runtime.

import { ApiError, request } from "./api.js";
import { counterName } from "./counters.js";
import { fill, h } from "./dom.js";
import { Feed } from "./feed.js";
import { button, dialog, empty } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

/** They outlast a page that is made again. @param {() => Context} context gives the current page's */
export function liveControls(context) {
  const outcome = h("span", { role: "status", class: "muted" });
  /** @param {object} command @param {string} done */
  async function send(command, done) {
    fill(outcome, "Sending…");
    try {
      await request(`recordings/${context().id}/control`, { method: "POST", body: JSON.stringify(command) });
      fill(outcome, done);
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      fill(outcome, h("span", { class: "bad" }, error.message));
    }
  }
  // A runtime may have started with its timeline off, which nothing tells the collector: so two buttons.
  return h(
    "span",
    { class: "controls", "data-part": "controls" },
    outcome,
    button("Pause timeline", () => send({ action: "deactivate" }, "Asked to pause")),
    button("Resume", () => send({ action: "activate" }, "Asked to resume")),
    button("Counters…", () => chooseCounters(context(), send)),
  );
}

/** @param {Context} context @param {(command: object, done: string) => void} send */
function chooseCounters(context, send) {
  const form = h("form");
  const period = h("input", { type: "number", min: 1, max: 60000, value: 100, required: true });
  /** @type {HTMLInputElement[]} */
  let boxes = [];
  /** Those beyond the list go on being sampled. @type {string[]} */
  let unlisted = [];
  /** @returns {Promise<[Profile, Sampling]>} */
  const load = () => Promise.all([context.profile(), context.get("sampling")]);
  const feed = new Feed(context.signal, load, ([{ counters }, { ids: sampled, period_ms }]) => {
    const all = counters.rows;
    unlisted = sampled.filter((id) => !all.some((counter) => counter.id === id));
    period.valueAsNumber = period_ms ?? period.valueAsNumber;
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
    const ids = [...boxes.filter((box) => box.checked).map((box) => box.value), ...unlisted];
    send(
      { action: "select", ids, period_ms: period.valueAsNumber },
      ids.length ? "Asked for those counters" : "Asked to stop sampling",
    );
    element.close();
  };
}
