// Asks the server, or in an offline report looks the answer up.

import { isAway, note, watched } from "./health.js";
import { queryString } from "./route.js";

const data = document.getElementById("embedded")?.textContent;
/** @type {Embedded | null} */
export const embedded = data ? JSON.parse(data) : null;

/** What tells one embedded answer from another. viewer/offline.py has the same list. */
const DISTINGUISHING = ["network", "by", "number", "layered", "offset", "where"];
/** Past this many rows, a table or a graph says that it has only the first. */
const MOST_ROWS = 20_000;
const PROBE_MS = 1000;
/** With these, and no error of the API's own, a proxy says that it cannot reach the server. */
const BAD_GATEWAY = [502, 503];

export class ApiError extends Error {
  /** @param {string} message @param {number} [status] */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** The server could not be reached. health.js says so, once for the whole page. */
export class AwayError extends ApiError {}

/** @type {number | undefined} */
let probe;

/** A finished recording's page asks nothing by itself, so this looks out for the server's return. @returns {never} */
function away() {
  note("away", true);
  clearTimeout(probe);
  probe = setTimeout(() => isAway() && request("session").catch(() => null), PROBE_MS);
  throw new AwayError("layerscope does not answer. Is it still running?");
}

/** Gives only a response that is good. @param {string} path @param {RequestInit} options */
async function respond(path, options) {
  const response = await fetch(`api/${path}`, options).catch(away);
  const cause = response.ok ? null : (await response.json().catch(() => null))?.error;
  if (!cause && BAD_GATEWAY.includes(response.status)) away();
  note("away", false);
  note("collector", response.headers.get("Layerscope-Collector") === "silent");
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  if (!response.ok) throw new ApiError(cause ?? `the server answered ${response.status}`, response.status);
  return response;
}

/** @param {string} path @param {RequestInit} options @returns {Promise<any>} */
export function request(path, options = {}) {
  return watched(respond(path, options).then((response) => response.json().catch(away)));
}

/** @param {string} path */
export async function download(path) {
  const response = await respond(path, {});
  const name = response.headers.get("Content-Disposition")?.match(/filename="(.+)"/)?.[1] ?? "layerscope";
  const whole = await response.blob().catch(() => {
    throw new ApiError("the download broke off, or the browser has no room for it. `layerscope export` makes it too");
  });
  return new File([whole], name, { type: whole.type });
}

/** Parts of a page that ask the same thing at once share the answer. @type {Map<string, Promise<any>>} */
const underWay = new Map();

/** @param {string} path @param {Query} query @returns {Promise<any>} */
export async function get(path, query = {}) {
  if (!embedded) {
    const url = path + queryString(query);
    if (!underWay.has(url))
      underWay.set(
        url,
        request(url).finally(() => underWay.delete(url)),
      );
    return underWay.get(url);
  }
  const names = DISTINGUISHING.filter((name) => name !== "where" || !/\/(inference|explain)$/.test(path));
  const answer = embedded.answers[path + queryString(Object.fromEntries(names.map((name) => [name, query[name]])))];
  if (!answer) throw new ApiError("This file does not hold that. `layerscope view` shows the whole recording.");
  return answer;
}

/** A paged answer, with its pages joined. @param {string} path @param {Query} query @returns {Promise<any>} */
export async function getAll(path, query) {
  const answer = { ...(await get(path, query)) };
  while (answer.next !== null && answer.rows.length < MOST_ROWS) {
    const { rows, next } = await get(path, { ...query, offset: answer.next });
    // A live ranking can shift between two pages.
    const seen = new Set(answer.rows.map((/** @type {Ranked} */ row) => row.id).filter(Boolean));
    answer.rows = answer.rows.concat(rows.filter((/** @type {Ranked} */ row) => !seen.has(row.id)));
    answer.next = next;
  }
  return answer;
}
