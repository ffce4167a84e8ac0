// Asks for the token, and trades it for a cookie.

import { ApiError, request } from "./api.js";
import { fill, h } from "./dom.js";
import { card, notice } from "./widgets.js";

/** @param {() => void} done */
export function signInPage(done) {
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "current-password" });
  const outcome = h("div");
  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    try {
      const answer = await request("session", {
        method: "POST",
        headers: { Authorization: `Bearer ${input.value.trim()}` },
      });
      if (answer.signed_in) done();
      else fill(outcome, notice("error", "That is not the token."));
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      fill(outcome, notice("error", error.message));
    }
  }
  const advice = h(
    "p",
    { class: "muted" },
    "It is the one that layerscope was started with, from --token, --token-file or LAYERSCOPE_TOKEN.",
  );
  const account = h("input", { hidden: true, autocomplete: "username", value: "layerscope" }); // for password managers
  const form = h(
    "form",
    { onsubmit },
    account,
    h("label", {}, "Token", input),
    h("button", { class: "primary" }, "Sign in"),
  );
  queueMicrotask(() => input.focus());
  return [h("div", { class: "sign-in" }, card("This viewer needs a token", [], form, advice, outcome))];
}
