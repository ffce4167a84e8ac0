// Keeps a part of a page up to date, and shows when it is loading or has failed.

import { ApiError, AwayError } from "./api.js";
import { fill, h } from "./dom.js";
import { note } from "./health.js";
import { patch } from "./patch.js";
import { button, notice } from "./widgets.js";

const POLL_MS = 600;
const RETRY_MS = 2000;

/** @param {number} ms */
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

// A click is lost if its element is replaced between the press and the release, so answers wait for the release.
/** @type {Promise<unknown>} */
let released = Promise.resolve();
addEventListener("pointerdown", ({ target }) => {
  if (target instanceof HTMLCanvasElement) return;
  const release = new Promise((done) => addEventListener("pointerup", () => setTimeout(done), { once: true }));
  released = Promise.race([release, sleep(1000)]);
});

/**
 * One request is in flight at a time, and refreshes that are asked for meanwhile become one more.
 * @template T
 */
export class Feed {
  /** Says that it is loading, or what went wrong. */
  status = h("div", { class: "status" }, h("p", { class: "loading", role: "status" }, "Loading…"));
  #running = false;
  #wanted = false;
  #failed = false;
  #restUntil = 0;
  #shown = "";
  #signal;
  #load;
  #show;

  /** @param {AbortSignal} signal @param {() => Promise<T>} load @param {(answer: T) => void} show */
  constructor(signal, load, show) {
    this.#signal = signal;
    this.#load = load;
    this.#show = show;
    addEventListener("retry", () => this.#failed && this.refresh(), { signal });
    queueMicrotask(() => this.refresh());
  }

  async refresh() {
    this.#wanted = true;
    if (this.#running) return;
    this.#running = true;
    this.status.setAttribute("aria-busy", "true");
    try {
      while (this.#wanted && !this.#signal.aborted) {
        this.#wanted = false;
        await this.#once();
      }
    } finally {
      this.#running = false;
      this.status.removeAttribute("aria-busy");
    }
  }

  /** A refresh that can wait: after a slow answer, the server gets as long again to itself. */
  async refreshGently() {
    if (!this.#running && performance.now() >= this.#restUntil) await this.refresh();
  }

  /** Refreshes for as long as `wanted` says so and the tab can be seen. @param {() => boolean} wanted */
  async poll(wanted) {
    this.#signal.addEventListener("abort", () => note("failing", false));
    for (await sleep(POLL_MS); !this.#signal.aborted; await sleep(POLL_MS)) {
      if (wanted() && !document.hidden) await this.refreshGently();
      if (!this.#signal.aborted) note("failing", this.#failed);
    }
  }

  async #once() {
    const began = performance.now();
    try {
      const answer = await this.#load();
      await released;
      if (this.#signal.aborted) return;
      this.#failed = false;
      fill(this.status);
      const text = JSON.stringify(answer);
      if (text !== this.#shown) this.#show(answer);
      this.#shown = text;
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      this.#fail(error);
    }
    this.#restUntil = 2 * performance.now() - began;
  }

  /** @param {ApiError} error */
  #fail(error) {
    // The server may just be stopping, or have lost its query process. More tries could each cost it another.
    if (error.status >= 500 && !this.#failed) setTimeout(() => this.#failed && this.refresh(), RETRY_MS);
    this.#failed = true;
    if (error instanceof AwayError) return fill(this.status);
    const text = error.message.replace(/^(?!layerscope)./, (first) => first.toUpperCase());
    const again = button("Try again", () => dispatchEvent(new Event("retry")));
    patch(this.status, notice("error", `${text} `, again));
  }
}
