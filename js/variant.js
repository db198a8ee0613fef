// The plans for one kind of adapter, and the bringing of their weights to the GPU. Variants share most weights.

/** @import { Backend, Description, Executor, Listing } from "./formats.js" */
/** @import { Downloads } from "./files.js" */

export class Variant {
  #gpu;
  #downloads;
  #uploaded;
  /** @type {Promise<void> | undefined} */
  #opening;
  /** @type {Executor[]} */
  executors = [];
  /** Whether the plans that it starts with can run at once. */
  isOpen = false;

  /**
   * @param {Listing} listing
   * @param {Backend} gpu
   * @param {Downloads} downloads
   * @param {Set<number>} uploaded The shards that are on the GPU.
   */
  constructor(listing, gpu, downloads, uploaded) {
    this.listing = listing;
    this.#gpu = gpu;
    this.#downloads = downloads;
    this.#uploaded = uploaded;
  }

  /** @param {number} [count] Of the first plans. Default: all. */
  async fetchPlans(count) {
    const known = this.executors.length;
    const plans = await Promise.all(this.listing.plans.slice(known, count).map((x) => this.#downloads.document(x)));
    if (this.executors.length === known) this.executors.push(...plans.map((plan) => this.#gpu.executor(plan)));
  }

  /**
   * The weights download while the shaders compile. After a failure, it may be called again.
   * @param {(begun: number, done: number) => void} [counted] Is told of shaders.
   * @param {() => void} [uploaded]
   * @returns {Promise<void>}
   */
  start(counted, uploaded) {
    return (this.#opening ??= this.#open(counted, uploaded).finally(() => (this.#opening = undefined)));
  }

  /** @type {Variant["start"]} */
  async #open(counted, uploaded) {
    const [gpu, downloads] = [this.#gpu, this.#downloads];
    const compile = (/** @type {Executor} */ executor) => executor.compile(counted);
    const ready = this.fetchPlans(this.listing.eager).then(async () => {
      Promise.allSettled(this.executors.map(compile));
      const { model } = this.executors[0].plan;
      await gpu.allocateWeights(model);
      return model;
    });
    let end = 0;
    const uploads = this.listing.shards.map(async (shard) => {
      const first = (end += downloads.sizeOf(shard)) - downloads.sizeOf(shard);
      if (this.#uploaded.has(shard)) return;
      const [bytes, model] = await Promise.all([downloads.download(shard), ready]);
      await gpu.writeWeights(partsOf(model, bytes, first));
      this.#uploaded.add(shard);
    });
    await Promise.all([ready, ...uploads]);
    uploaded?.();
    await Promise.all(this.executors.map(compile));
    this.isOpen = true;
  }
}

/**
 * What a shard holds of each weight.
 * @param {Description} model
 * @param {Uint8Array<ArrayBuffer>} bytes
 * @param {number} first Where the shard begins among the variant's.
 */
function partsOf({ weights, numbers }, bytes, first) {
  let at = -first;
  /** @type {[number, number, Uint8Array<ArrayBuffer>][]} */
  const parts = [];
  weights.forEach((size, i) => {
    const [from, to] = [Math.max(at, 0), Math.min(at + size, bytes.length)];
    if (from < to) parts.push([numbers[i], from - at, bytes.subarray(from, to)]);
    at += size;
  });
  return parts;
}
