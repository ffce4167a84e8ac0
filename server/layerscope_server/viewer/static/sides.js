// Choosing the two sides of a comparison, and its flags.

import { fill, h } from "./dom.js";
import { plural } from "./format.js";
import { recordingList } from "./page_recordings.js";
import { patch } from "./patch.js";
import { changed, go, lasting, link, named, remember, setting } from "./route.js";
import { empty } from "./widgets.js";

/** @typedef {import("./context.js").Context} Context */

const HINT = "Ids with commas between, or terms such as model=v3";
/** Of the list's columns, so that the tags have room. */
const LEFT_OUT = ["State", "Networks", "Software", "Rate", "Spans"];
/** What belongs to one comparison, and means nothing in the next. */
const AFRESH = Object.fromEntries(
  ["part", "q", "sort", "rows", "offset", "root", "layer", "open"].map((name) => [name, null]),
);

/** The terms for a side of the paired run that a recording is of. @param {Listed} recording */
function pairedSide({ tags }, side = tags["paired.side"]) {
  return tags["paired.check"] && side ? `paired.check=${tags["paired.check"]},paired.side=${side}` : null;
}

export class Sides {
  #context;
  #base = this.#field("Base", "base", HINT);
  #new;
  #about = [h("span", { class: "muted" }), h("span", { class: "muted" })];
  #links = h("span", { class: "links" });

  /** @param {Context} context */
  constructor(context) {
    this.#context = context;
    this.#new = this.#field("New", "new", `This recording, or ${HINT.toLowerCase()}`);
    /** @param {string} label @param {string} name @param {Record<string, string | number>} about */
    const number = (label, name, about) => {
      const attributes = { type: "number", min: 0, name, "data-key": label, value: setting(name), ...about };
      return h("label", { class: "muted" }, label, h("input", attributes));
    };
    const relative = h("input", { type: "checkbox", name: "relative", value: 1, checked: setting("relative") === "1" });
    relative.dataset.key = "Relative";
    relative.onchange = () => setting("base") && this.element.requestSubmit();
    const flags = [
      number("Warm-up", "warmup", { max: 999_999, placeholder: "default" }),
      number("Fail above, %", "fail_above", { step: "any", placeholder: "none" }),
      h("label", { class: "muted" }, relative, "Relative to the median layer"),
      h("button", { class: "primary", "data-key": "Compare the sides" }, "Compare"),
      h("span", { class: "spacer" }),
      this.#links,
    ];
    this.element = h(
      "form",
      { class: "sides", onsubmit: (/** @type {Event} */ event) => this.#submit(event) },
      ...[h("b", {}, "Base"), this.#base, this.#about[0]],
      ...[h("b", {}, "New"), this.#new, this.#about[1]],
      h("span", { class: "controls" }, ...flags),
    );
    this.#base.required = true;
    this.#offer(null);
  }

  /** @param {string} label @param {string} name @param {string} placeholder */
  #field(label, name, placeholder) {
    const about = { type: "text", name, placeholder, spellcheck: "false", autocomplete: "off" };
    return h("input", { ...about, "aria-label": label, "data-key": label, value: setting(name) });
  }

  /** @param {Event} event */
  #submit(event) {
    event.preventDefault();
    const given = Object.fromEntries([...new FormData(this.element)].map(([name, text]) => [name, `${text}`.trim()]));
    const isSame = given.base === setting("base") && given.new === setting("new");
    go(changed({ ...(isSame ? {} : AFRESH), relative: null, ...given }));
  }

  /** @param {string | null} swapped */
  #offer(swapped) {
    const { about } = this.#context;
    const other = about.tags["paired.side"] === "1" ? "2" : about.tags["paired.side"];
    const run = { base: pairedSide(about, "1"), new: pairedSide(about, other) };
    /** @param {string} text @param {string} href */
    const to = (text, href) => h("a", { href, "data-key": text }, text);
    const isShown = [setting("base"), setting("new")].sort().join() === [run.base, run.new].sort().join();
    patch(
      this.#links,
      run.new && !isShown && to(`Compare sides 1 and ${other} of this paired run`, changed({ ...AFRESH, ...run })),
      swapped && to("Swap", swapped),
      setting("base") && to("Choose another base", changed({ ...AFRESH, base: null })),
    );
  }

  /** Names such as `latest` give way to ids, so that the URL goes on meaning the same. @param {Comparison} found */
  show(found) {
    const [base, next] = /** @type {const} */ (["base", "new"]).map((name, place) => {
      const { ids, by_terms, process } = found[name];
      const text = setting(name) && (by_terms || setting(name) === "all" ? setting(name) : ids.join());
      const field = place ? this.#new : this.#base;
      if (field.value === setting(name)) field.value = text;
      remember({ [name]: text });
      const who = h("a", { href: link(ids[0], "", lasting()) }, process || "unnamed process");
      fill(this.#about[place], who, `, ${plural(ids.length, found.paired ? "round" : "recording")}`);
      return text;
    });
    const [home] = found.base.ids;
    const sides = { base: next || this.#context.id, new: base === home ? null : base };
    this.#offer(link(home, "compare", { ...lasting(), ...named("part"), ...sides }));
  }

  /** A row is the base, or stands for its side of a paired run. Its boxes add it to either side. */
  list() {
    const { id, about, signal } = this.#context;
    /** @param {string} title @param {HTMLInputElement} field @returns {import("./table.js").Column<Listed>} */
    const boxes = (title, field) => {
      const typed = () => (field.value.includes("=") ? [] : field.value.split(",").filter(Boolean));
      const chosen = () => (field === this.#new && !field.value ? [id] : typed());
      /** @param {Listed} row */
      const cell = (row) => {
        /** @param {{currentTarget: HTMLInputElement}} event */
        const onchange = ({ currentTarget: { checked } }) =>
          (field.value = [...chosen().filter((other) => other !== row.id), ...(checked ? [row.id] : [])].join());
        const box = { type: "checkbox", "aria-label": `${row.id} in ${title}`, checked: typed().includes(row.id) };
        return h("label", {}, h("input", { ...box, onchange }));
      };
      return { title, value: () => null, cell };
    };
    /** @param {Listed} row */
    const target = (row) => {
      const [base, own] = [pairedSide(row) ?? row.id, pairedSide(about)];
      return changed({ ...AFRESH, base, new: setting("new") || (own === base ? null : own) });
    };
    const none = () =>
      empty(
        "There is nothing to compare with",
        "It takes a second recording in the same store. ",
        h("code", {}, "layerscope import FILE"),
        " adds one.",
      );
    /** @param {import("./table.js").Column<Listed>[]} usual */
    const adapt = (usual) => [
      boxes("Base", this.#base),
      boxes("New", this.#new),
      ...usual.filter(({ title }) => !LEFT_OUT.includes(title)),
    ];
    return recordingList(signal, { title: "Choose the base", target, without: id, none, adapt });
  }
}
