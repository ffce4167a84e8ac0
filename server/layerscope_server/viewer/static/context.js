// What the pages of one recording share.

import { embedded, get, getAll } from "./api.js";
import { Feed } from "./feed.js";
import { current, lasting, link, named, setting } from "./route.js";

/** The one that the URL names, or else the first that ran. @param {About} about @returns {string | undefined} */
export function networkShown({ networks }) {
  const wanted = setting("network");
  const found = networks.find(({ id }) => id === wanted) ?? networks.find(({ name }) => name === wanted);
  return found?.id ?? (wanted || networks[0]?.id);
}

export class Context {
  /** @type {((ended: boolean) => void)[]} */
  #followers = [];

  /** @param {string} id @param {About} about @param {AbortSignal} signal is aborted when the page is left */
  constructor(id, about, signal) {
    this.id = id;
    this.about = about;
    this.signal = signal;
    this.warmup = embedded ? embedded.warmup : Math.max(0, parseInt(setting("warmup")) || 0);
    this.network = networkShown(about);
  }

  /** Which inferences the page is about, as parameters of the API. */
  get asked() {
    return {
      network: this.network,
      warmup: this.warmup,
      where: embedded && current().page === "inference" ? "" : setting("where"),
    };
  }

  /** The conditions on attributes. */
  get where() {
    return this.asked.where.split("\n").filter(Boolean);
  }

  get live() {
    return this.about.state === "live" && !embedded;
  }

  /** Several recordings together have no timeline. */
  get merged() {
    return this.about.recordings > 1;
  }

  get inferences() {
    return this.about.networks.find((network) => network.id === this.network)?.inferences ?? 0;
  }

  /** @param {About} about */
  update(about) {
    this.about = about;
    for (const follower of this.#followers) follower(!this.live);
  }

  /** @param {(ended: boolean) => void} follower is called whenever the recording has changed */
  follow(follower) {
    this.#followers.push(follower);
  }

  /**
   * A feed that follows the recording.
   * @template T @param {() => Promise<T>} load @param {(answer: T) => void} show
   */
  feed(load, show) {
    const feed = new Feed(this.signal, load, show);
    /** @type {number | undefined} */
    let last;
    this.follow((ended) => {
      if (ended) return void feed.refresh();
      feed.refreshGently();
      // That may have been put off, and the runtime may now fall silent.
      clearTimeout(last);
      last = setTimeout(() => feed.refresh(), 1500);
    });
    return feed;
  }

  /** @param {string} name @param {Query} query */
  get(name, query = {}) {
    return get(`recordings/${this.id}/${name}`, query);
  }

  /** @param {string} [by] @returns {Promise<Profile>} */
  profile(by = "layer") {
    const percentiles = setting("percentiles") || this.about.percentiles;
    return getAll(`recordings/${this.id}/report`, { ...this.asked, by, percentiles });
  }

  /** @returns {Promise<Paged<TreeRow>>} */
  tree() {
    return getAll(`recordings/${this.id}/tree`, this.asked);
  }

  /** @param {Query} query @returns {Promise<Slices>} */
  slices(query) {
    return getAll(`recordings/${this.id}/slices`, { ...this.asked, ...query });
  }

  /** @returns {Promise<Paged<Histogram & {id: string}>>} */
  distributions() {
    return getAll(`recordings/${this.id}/distributions`, this.asked);
  }

  /** @param {string} page @param {Query} settings */
  link(page, settings = {}) {
    return link(this.id, page, { ...named("network", "plot", "new", "part"), ...lasting(), ...settings });
  }

  /** The inferences that an offline report holds. Null means all. */
  get sample() {
    return embedded && (embedded.samples[`${this.id}/${this.network}`] ?? []);
  }
}
