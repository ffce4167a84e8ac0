// Shows the page that the URL names.

import { embedded, request } from "./api.js";
import { fill, h, svg } from "./dom.js";
import { healthNotice } from "./health.js";
import { showKeys, start, switchTheme } from "./keys.js";
import { recordingsPage } from "./page_recordings.js";
import { recordingPage } from "./recording.js";
import { current, lasting, link } from "./route.js";
import { signInPage } from "./sign_in.js";
import { button, hideTip } from "./widgets.js";

const [main, toList] = [h("main"), h("a", {}, "Recordings")];
let life = new AbortController();

function leave() {
  life.abort();
  life = new AbortController();
  hideTip();
  document.querySelector("dialog")?.close();
}

function show() {
  leave();
  const { recording, page } = current();
  toList.href = link("", "", lasting());
  document.title = "Recordings · layerscope";
  fill(
    main,
    ...(recording ? recordingPage(encodeURIComponent(recording), page, life.signal) : recordingsPage(life.signal)),
  );
}

function signIn() {
  leave();
  fill(main, ...signInPage(show));
}

start();
const logo = svg(
  "svg",
  { viewBox: "0 0 16 16", "aria-hidden": "true" },
  svg("path", { d: "M1 2h14v3H1zM1 6.5h9v3H1zM1 11h5v3H1z" }),
);
document.body.append(
  h(
    "header",
    { class: "top" },
    h("a", { class: "brand", href: link("") }, logo, "layerscope"),
    toList,
    h("span", { class: "spacer" }),
    embedded && h("span", { class: "muted" }, "Offline report"),
    button("Theme", switchTheme),
    button("Keys", showKeys),
  ),
  healthNotice,
  main,
);
addEventListener("hashchange", show);
addEventListener("signed-out", signIn);
if (embedded?.recordings.length === 1 && !location.hash)
  history.replaceState(null, "", link(embedded.recordings[0].id));
// If the server is away, the page says so.
const session = embedded ? null : await request("session").catch(() => null);
if (session && !session.signed_in) signIn();
else show();
