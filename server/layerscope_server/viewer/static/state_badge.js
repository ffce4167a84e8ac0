// A recording's state, as far as the page can vouch for it.

import { embedded } from "./api.js";
import { h } from "./dom.js";
import { isInDoubt } from "./health.js";

/** @param {Listed} recording */
export function shownState({ state, paused }) {
  if (state !== "live") return state;
  return embedded ? "unfinished" : isInDoubt() ? "unknown" : paused ? "paused" : state;
}

/** @param {Listed} recording */
export function badge(recording) {
  const state = shownState(recording);
  return h("span", { class: "badge", "data-state": state, "data-part": "state" }, state);
}
