// Whether the server answers. One notice says so for the whole page, and nothing is called live meanwhile.

import { fill, h } from "./dom.js";
import { notice } from "./widgets.js";

const PATIENCE_MS = 5000;

/** The gravest comes first. `failing` is a page's question about what is live, which shows its own error. */
const TROUBLES = {
  away: "layerscope does not answer. Is it still running? This page will catch up when it is back.",
  slow: "layerscope has not answered for some seconds. It may be busy, or stuck.",
  collector: "The collector is stuck, so it may not be recording.",
  failing: "",
};

/** @type {Set<string>} */
const troubles = new Set();
export const healthNotice = h("div", { class: "status health" });

/** Whether a recording that was live may no longer be. The event `health` says when this has changed. */
export const isInDoubt = () => troubles.size > 0;
export const isAway = () => troubles.has("away");

/** @param {keyof TROUBLES} trouble @param {boolean} holds */
export function note(trouble, holds) {
  if (troubles.has(trouble) === holds) return;
  if (holds) troubles.add(trouble);
  else troubles.delete(trouble);
  const [name, text] = Object.entries(TROUBLES).find(([name]) => troubles.has(name)) ?? [];
  fill(healthNotice, text && notice(name === "slow" ? "waiting" : "error", text));
  dispatchEvent(new Event("health"));
  if (trouble === "away" && !holds) dispatchEvent(new Event("retry"));
}

let awaited = 0;
/** @type {number | undefined} */
let timer;

function waitAfresh() {
  clearTimeout(timer);
  note("slow", false);
  if (awaited) timer = setTimeout(() => note("slow", true), PATIENCE_MS);
}

/**
 * One slow answer is no trouble while others come. None is given up on, as asking again would only add to the work.
 * @template T @param {Promise<T>} answer
 */
export function watched(answer) {
  if (++awaited === 1) waitAfresh();
  return answer.finally(() => {
    awaited--;
    waitAfresh();
  });
}
