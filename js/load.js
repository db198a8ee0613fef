// Loads an export on this thread, in the best variant that the device can run.

/** @import { Backend, Files, Loaded, Marks } from "./formats.js" */
/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { deviceError } from "./errors.js";
import { mark } from "./executor.js";
import { Downloads } from "./files.js";
import { total } from "./sizes.js";
import { Variant } from "./variant.js";

/**
 * @template T
 * @param {Files} files
 * @param {Backend | Promise<Backend>} opening
 * @param {LoadOptions} options
 * @param {(loaded: Loaded, extras: any) => T} create
 * @param {(downloads: Downloads) => Promise<unknown>} [fetchExtras] Runs meanwhile.
 */
export async function loadOn(files, opening, options, create, fetchExtras) {
  const { onProgress, repeatable, signal, features } = options;
  /** @type {Marks} */
  const marks = [["reading the model", performance.now()]];
  const gpu = await opening;
  const stop = new AbortController();
  const abort = () => (stop.abort(), gpu.dispose());
  let [fraction, totalShaders, compiledShaders] = [0, 0, 0];
  const report = (isDone = false) => {
    if (fraction === 1 || stop.signal.aborted) return;
    const { arrived } = downloads;
    const [loadedBytes, totalBytes] = [total(arrived), total(arrived.map((_, number) => downloads.sizeOf(number)))];
    const share = ((3 * loadedBytes) / totalBytes + (totalShaders && compiledShaders / totalShaders)) / 4;
    // Any more would be shown as 100%.
    fraction = isDone ? 1 : Math.max(fraction, Math.min(share, 0.99));
    onProgress?.({ fraction, loadedBytes, totalBytes, compiledShaders, totalShaders });
  };
  /** @type {(begun: number, done: number) => void} */
  const counted = (begun, done) => ((totalShaders += begun), (compiledShaders += done), report());
  const downloads = new Downloads(files.files, { ...options, signal: stop.signal }, report);
  try {
    signal?.throwIfAborted();
    signal?.addEventListener("abort", abort);
    if (gpu.isSoftware && options.allowSoftware === false) {
      throw deviceError(`${gpu.adapter().name} is a software adapter, and allowSoftware is false.`);
    }
    const uploaded = new Set();
    const variants = files.variants
      .filter((listing) => listing.features.every((name) => features?.includes(name) ?? true) && gpu.supports(listing))
      .map((listing) => new Variant(listing, gpu, downloads, uploaded));
    /** @type {() => Promise<void>} */
    const open = async () => {
      const { plans, eager, shards } = variants[0].listing;
      for (const number of [...plans.slice(0, eager), ...shards, ...(files.data ?? [])])
        downloads.arrived[number] ??= 0;
      mark(marks, "uploading weights");
      try {
        await variants[0].start(counted, () => mark(marks, "compiling shaders"));
      } catch (error) {
        // An export outlives the experimental features that it was made for.
        if (variants.length < 2 || !(/** @type {any} */ (error).isShader)) throw error;
        console.warn(`anygpu goes without ${variants.shift()?.listing.features}: ${error}`);
        await open();
      }
    };
    const [extras] = await Promise.all([fetchExtras?.(downloads), open()]);
    const { model } = variants[0].executors[0].plan;
    // Random operators without a seed read the last two of their state's words.
    const noise = model.state.filter(({ count }) => !repeatable && count !== undefined);
    const random = () => Math.random() * 2 ** 32;
    const reseed = () =>
      gpu.writeWeights(
        noise.map(({ weight, count = 0 }) => [weight, 0, new Uint32Array([count, random(), random(), 0])]),
      );
    await reseed();
    await gpu.start();
    downloads.prune().catch(() => {});
    const loaded = create(
      { files, gpu, model, variant: variants[0], plain: variants[variants.length - 1], marks, reseed },
      extras,
    );
    mark(marks, "");
    report(true);
    signal?.throwIfAborted();
    return loaded;
  } catch (error) {
    abort();
    throw error;
  } finally {
    signal?.removeEventListener("abort", abort);
  }
}

/**
 * What every kind of model shows of itself.
 * @param {Loaded} loaded
 */
export function publicFields({ gpu, model, variant }) {
  const [inputs, outputs] = [model.inputs, model.outputs].map((tensors) =>
    tensors.map(({ name, dtype, shape }) => ({ name, dtype, shape: [...shape] })),
  );
  const { device, isSoftware } = gpu;
  return {
    backend: gpu.name,
    device,
    isSoftware,
    features: [...variant.listing.features],
    title: model.title,
    inputs,
    outputs,
  };
}
