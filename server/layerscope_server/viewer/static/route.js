// The URL's fragment holds the whole view: `#/r/RECORDING/PAGE?setting=value`.

/** A notebook holds the page in a frame with no address, where a bare fragment would lead to the notebook's own. */
const PAGE = location.protocol === "about:" ? "about:srcdoc" : "";
const SETTLE_MS = 150;

export function current() {
  const [, path, query] = /** @type {string[]} */ (location.hash.match(/^#?([^?]*)\??(.*)$/));
  const [, section, recording, page] = path.split("/");
  return { recording: section === "r" ? recording : "", page: page ?? "", settings: new URLSearchParams(query) };
}

/** @param {string} name */
export const setting = (name) => current().settings.get(name) ?? "";

/** @param {string[]} names */
export const named = (...names) => Object.fromEntries(names.map((name) => [name, setting(name)]));

/** @param {Query} query */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const text = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
  return text && `?${text}`;
}

/** @param {string} recording @param {string} page @param {Query} settings */
export function link(recording, page = "", settings = {}) {
  return PAGE + (recording ? `#/r/${recording}${page && `/${page}`}` : "#/") + queryString(settings);
}

/** The settings that hold for every recording and page, and so go along with each link. */
export const lasting = () => named("warmup", "by", "percentiles", "where", "split", "base", "relative", "fail_above");

/** @param {Query} changes */
export function changed(changes) {
  const { recording, page, settings } = current();
  return link(recording, page, { ...Object.fromEntries(settings), ...changes });
}

/** Notes a change that the page has made itself, without a step in the history. @param {Query} changes */
export function remember(changes) {
  history.replaceState(null, "", changed(changes));
}

/**
 * Gives a `remember` for changes that come in quick succession, as browsers limit how often the URL may change.
 * @param {AbortSignal} signal
 */
export function rememberer(signal) {
  /** @type {number | undefined} */
  let timer;
  signal.addEventListener("abort", () => clearTimeout(timer));
  return (/** @type {Query} */ changes) => {
    clearTimeout(timer);
    timer = setTimeout(() => remember(changes), SETTLE_MS);
  };
}

/** Puts a recording's id in place of a name such as `latest`, which will come to mean another. @param {string} id */
export function rememberRecording(id) {
  const { page, settings } = current();
  history.replaceState(null, "", link(id, page, Object.fromEntries(settings)));
}

/** @param {string} target */
export function go(target) {
  location.hash = target.slice(PAGE.length);
}
