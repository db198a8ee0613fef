// Gets an export's files from the cache or the server, and checks that each is what was exported.

/** @import { FileEntry } from "./formats.js" */
/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { modelError, quoted, reasonOf } from "./errors.js";
import { retrying } from "./patience.js";

/** @param {string} url */
const folderOf = (url) => url.replace(/(weights|plan|text)-[\da-f]{16}\.\w+$/, "");

export class Downloads {
  #files;
  #options;
  #changed;
  /** @type {Promise<Cache | undefined> | undefined} A page may be denied a cache, or room in it, and then goes without. */
  #cache;
  /** @type {number[]} For each file that is wanted, the most bytes that have come. */
  arrived = [];

  /**
   * @param {FileEntry[]} files
   * @param {LoadOptions} options
   * @param {() => void} changed
   */
  constructor(files, options, changed) {
    this.#files = files;
    this.#options = options;
    this.#changed = changed;
    if (options.cache !== false) this.#cache = (async () => caches.open("anygpu"))().catch(() => undefined);
  }

  /** @param {number} number */
  sizeOf(number) {
    return this.#files[number][1];
  }

  /** @param {number} number */
  async document(number) {
    return JSON.parse(new TextDecoder().decode(await this.download(number)));
  }

  /** @param {number} number */
  async download(number) {
    const [url] = this.#files[number];
    const { signal } = this.#options;
    const cache = await this.#cache;
    const fetched = (/** @type {number} */ attempt) =>
      this.#checked(number, async () => {
        // Node's fetch takes no file, and a bundler would try to follow an import.
        const files = url.startsWith("file:") && globalThis.process?.getBuiltinModule?.("node:fs/promises");
        if (files) return new Response(await files.readFile(new URL(url)));
        return fetch(url, { signal, cache: attempt ? "reload" : "default" });
      });
    return this.#checked(number, async () => cache?.match(url)).catch(async () => {
      const bytes = await retrying(fetched, this.#options);
      await cache?.put(url, new Response(bytes)).catch(() => {});
      return bytes;
    });
  }

  /** Drops what earlier exports to the same folder have left in the cache. */
  async prune() {
    const [cache, urls] = [await this.#cache, this.#files.map(([url]) => url)];
    for (const { url } of (await cache?.keys()) ?? []) {
      if (urls.map(folderOf).includes(folderOf(url)) && !urls.includes(url)) await cache?.delete(url);
    }
  }

  /**
   * @param {number} number
   * @param {() => Promise<Response | undefined>} request
   */
  async #checked(number, request) {
    const [, size, name] = this.#files[number];
    let [length, status] = [0, 0];
    let bytes;
    try {
      const response = /** @type {Response} */ (await request());
      ({ status } = response);
      if (!response.ok || !response.body) throw new Error(`the server answered ${status}`);
      bytes = new Uint8Array(size);
      const reader = response.body.getReader();
      for (let part; (part = (await reader.read()).value) && (length += part.length) <= size;) {
        bytes.set(part, length - part.length);
        this.arrived[number] = Math.max(this.arrived[number] ?? 0, length);
        this.#changed();
      }
    } catch (error) {
      const isFinal = status > 399 && status < 500 && status !== 408 && status !== 429;
      throw Object.assign(modelError(`${quoted(name)} could not be fetched: ${reasonOf(error)}`), { isFinal });
    }
    // Pages on plain http, where WebGL still runs, have no digests. There only the length is checked.
    const digest = await globalThis.crypto?.subtle?.digest("SHA-256", bytes);
    if (length !== size || (digest && new DataView(digest).getBigUint64(0) !== BigInt(`0x${name.split(/[-.]/)[1]}`))) {
      const how = length === size ? "its content has changed" : `it has ${length} bytes, not ${size}`;
      throw modelError(`${quoted(name)} is damaged, or the server sent something else: ${how}.`);
    }
    return bytes;
  }
}
