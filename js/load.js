// Loads an export on this thread. The weights download while the device opens and the shaders compile.

/** @import { Backend, Files, Marks } from "./formats.js" */
/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { download, downloadPlan } from "./files.js";
import { LocalModel } from "./model.js";
import { mark } from "./executor.js";
import { total } from "./profile.js";

/**
 * @param {Files} files
 * @param {Backend | Promise<Backend>} opening
 * @param {LoadOptions} options
 */
export async function loadOn(files, opening, { onProgress, repeatable }) {
  /** @type {Marks} */
  const marks = [["reading the model", performance.now()]];
  const totalBytes = total([files.plans[0], ...files.shards].map(([, size]) => size));
  const progress = { loadedBytes: 0, totalBytes, compiledShaders: 0, totalShaders: 0 };
  const stop = new AbortController();
  const report = (bytes = 0, shaders = 0) => {
    const loaded = (progress.loadedBytes += bytes) / totalBytes;
    const compiled = progress.totalShaders ? (progress.compiledShaders += shaders) / progress.totalShaders : 0;
    if (!stop.signal.aborted)
      onProgress?.({ ...progress, fraction: gpu && !progress.totalShaders ? loaded : (3 * loaded + compiled) / 4 });
  };
  /** @type {Backend | undefined} */
  let gpu;
  const ready = Promise.all([opening, downloadPlan(files.plans[0], stop.signal, report)]).then(async ([used, plan]) => {
    if (stop.signal.aborted) throw stop.signal.reason;
    const executor = (gpu = used).executor(plan);
    progress.totalShaders = plan.shaders.length;
    mark(marks, "uploading weights");
    executor.compile(() => report(0, 1)).catch(() => {});
    await used.allocateWeights(plan.model);
    return { used, executor };
  });
  let start = 0;
  const uploads = files.shards.map(async (shard) => {
    const first = (start += shard[1]) - shard[1];
    const [bytes, { used, executor }] = await Promise.all([download(shard, stop.signal, report), ready]);
    let at = -first;
    /** @type {[number, number, Uint8Array<ArrayBuffer>][]} */
    const parts = [];
    executor.plan.model.weights.forEach((size, weight) => {
      const [from, to] = [Math.max(at, 0), Math.min(at + size, bytes.length)];
      if (from < to) parts.push([weight, from - at, bytes.subarray(from, to)]);
      at += size;
    });
    await used.writeWeights(parts);
  });
  try {
    const [{ used, executor }] = await Promise.all([ready, ...uploads]);
    mark(marks, "compiling shaders");
    await executor.compile();
    // Random operators without a seed read the last two of their state's words.
    const noise = executor.plan.model.state.filter(({ count }) => !repeatable && count !== undefined);
    const random = () => Math.random() * 2 ** 32;
    const reseed = () =>
      used.writeWeights(
        noise.map(({ weight, count = 0 }) => [weight, 0, new Uint32Array([count, random(), random(), 0])]),
      );
    await reseed();
    await used.start();
    const model = new LocalModel(files, used, executor, marks, reseed);
    // With declared sizes, no run may have to compile.
    if (executor.plan.model.declared) await Promise.all((await model.fetchOthers()).map((other) => other.compile()));
    mark(marks, "");
    return model;
  } catch (error) {
    stop.abort();
    gpu?.dispose();
    throw error;
  }
}
