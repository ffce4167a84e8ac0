// Asks the server, or in an offline report looks the answer up.

import { queryString } from "./route.js";

const data = document.getElementById("embedded")?.textContent;
/** @type {Embedded | null} */
export const embedded = data ? JSON.parse(data) : null;

/** What tells one embedded answer from another. viewer/offline.py has the same list. */
const DISTINGUISHING = ["network", "by", "number", "layered", "offset", "where"];
/** Past this many rows, a table or a graph says that it has only the first. */
const MOST_ROWS = 20_000;

export class ApiError extends Error {}

/** @param {string} path @param {RequestInit} options */
export async function request(path, options = {}) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new ApiError("layerscope does not answer. Is it still running?");
  });
  const answer = await response.json().catch(() => null);
  if (response.status === 401) dispatchEvent(new Event("signed-out"));
  if (!response.ok || !answer) throw new ApiError(answer?.error ?? `the server answered ${response.status}`);
  return answer;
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
