// The keys that work on every page, the list of all keys, and the theme.

import { h } from "./dom.js";
import { go, lasting, link } from "./route.js";
import { dialog } from "./widgets.js";

const KEYS = [
  ["1 … 6", "The pages of a recording"],
  ["r", "The list of recordings"],
  ["/", "Search or filter. Enter goes to the next match"],
  ["Esc", "End the search"],
  ["j k ↓ ↑", "Move through a table. Enter opens a row"],
  ["← →", "Close or open a block, in a tree or the graph"],
  ["w s", "Zoom the chart that has the focus"],
  ["a d ← →", "Pan it. Home and End go to its ends"],
  ["0", "Show all of it"],
  ["Enter", "Open the slowest inference in view, or the selected span's"],
  ["[ ]", "Select the previous or next span"],
  ["f", "Zoom to the selected span"],
  ["t", "Switch between light and dark"],
  ["?", "This list"],
];

export function showKeys() {
  const rows = KEYS.flatMap(([keys, meaning]) => [h("dt", {}, h("kbd", {}, keys)), h("dd", {}, meaning)]);
  dialog("Keys", h("dl", { class: "keys" }, ...rows));
}

const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;

/** @param {string | null} theme */
function setTheme(theme) {
  root.dataset.theme = theme ?? (system.matches ? "dark" : "light");
  dispatchEvent(new Event("theme"));
}

/** Storage is refused in a sandboxed frame, and by some settings. @param {(storage: Storage) => any} use */
function stored(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

export function switchTheme() {
  const theme = root.dataset.theme === "dark" ? "light" : "dark";
  setTheme(theme);
  const usual = (theme === "dark") === system.matches;
  stored((storage) => (usual ? storage.removeItem("theme") : storage.setItem("theme", theme)));
}

export function start() {
  system.onchange = () => setTheme(stored((storage) => storage.getItem("theme")));
  setTheme(stored((storage) => storage.getItem("theme")));
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    const typing = target instanceof HTMLElement && target.matches("input:not([type=checkbox]), select");
    if (typing && key === "Escape") target.blur();
    if (
      typing ||
      event.defaultPrevented ||
      event.ctrlKey ||
      event.metaKey ||
      event.altKey ||
      document.querySelector("dialog")
    )
      return;
    const find = (/** @type {string} */ selector) =>
      /** @type {HTMLElement | null} */ (document.querySelector(selector));
    if (/^[1-9]$/.test(key)) find(`.tabs nav a:nth-child(${key})`)?.click();
    else if (key === "/") find("input[type=search]")?.focus();
    else if (key === "j") find("tbody tr")?.focus();
    else if (key === "r") go(link("", "", lasting()));
    else if (key === "t") switchTheme();
    else if (key === "?") showKeys();
    else return;
    event.preventDefault();
  });
}
