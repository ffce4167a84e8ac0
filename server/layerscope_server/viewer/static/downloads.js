// The Export dialog. The page fetches the file itself, because a link that fails tells the page nothing.

import { ApiError, download } from "./api.js";
import { fill, h } from "./dom.js";
import { dialog, notice } from "./widgets.js";

const KEPT_MS = 60_000; // nothing says when the browser has taken the file

/** @type {Record<string, string>} */
const FORMATS = {
  html: "This viewer's main pages, as one file that works offline",
  perfetto: "A trace for Perfetto",
  chrome: "Chrome's trace events, as JSON",
  otlp: "OpenTelemetry spans",
  "otlp-json": "OpenTelemetry spans, as lines of JSON",
  "armnn-json": "The JSON of Arm NN's own profiler",
  parquet: "Every span, as Parquet",
  csv: "Every span, as CSV",
};

/** @param {import("./context.js").Context} context */
export function offerExports({ id, about }) {
  const outcomes = h("div", { class: "notices", role: "status" });
  /** @type {Map<string, HTMLElement>} */
  const lines = new Map();
  const links = about.exports.map((format) => {
    const path = `recordings/${id}/export?format=${format}`;
    /** @param {MouseEvent} event */
    const onclick = (event) => {
      event.preventDefault();
      const line = lines.get(format) ?? outcomes.appendChild(h("div"));
      lines.set(format, line);
      if (line.ariaBusy !== "true") save(path, format, line);
    };
    return h("a", { href: `api/${path}`, onclick }, h("b", {}, format), h("span", { class: "muted" }, FORMATS[format]));
  });
  dialog("Export", h("div", { class: "downloads" }, ...links), outcomes);
}

/** @param {string} path @param {string} format @param {HTMLElement} line says how it goes */
async function save(path, format, line) {
  line.ariaBusy = "true";
  fill(line, h("p", { class: "muted" }, `Making the ${format} file…`));
  try {
    const file = await download(path);
    const href = URL.createObjectURL(file);
    h("a", { href, download: file.name }).click();
    setTimeout(() => URL.revokeObjectURL(href), KEPT_MS);
    fill(line, h("p", { class: "muted" }, `${file.name} is ready.`));
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    fill(line, notice("error", `The ${format} export failed: ${error.message}`));
    if (!line.isConnected) dialog("Export", line);
  } finally {
    line.ariaBusy = null;
  }
}
