// Loads an export on this thread. The weights download while the device opens and the shaders compile.

/** @import { Files, Marks } from "./formats.js" */
/** @import { LoadOptions } from "./interface.js" */

import { Gpu, sharedDevice } from "./device.js";
import { inputError } from "./errors.js";
import { download, downloadPlan } from "./files.js";
import { LocalModel } from "./model.js";
import { Player, mark } from "./player.js";

/**
 * @param {Files} files
 * @param {LoadOptions} options
 */
export async function loadHere(files, { device: own, gpu: adapters, onProgress }) {
  /** @type {Marks} */
  const marks = [["reading the model", performance.now()]];
  if (own && !("queue" in own)) throw inputError("the device option must be a GPUDevice.");
  const opening = /** @type {GPUDevice} */ (own) ?? sharedDevice(/** @type {GPU} */ (adapters));
  const totalBytes = [files.plans[0], ...files.shards].reduce((sum, [, size]) => sum + size, 0);
  const progress = { loadedBytes: 0, totalBytes, compiledShaders: 0, totalShaders: 0 };
  const stop = new AbortController();
  const report = (bytes = 0, shaders = 0) => {
    const loaded = (progress.loadedBytes += bytes) / totalBytes;
    const compiled = progress.totalShaders ? (progress.compiledShaders += shaders) / progress.totalShaders : 0;
    if (!stop.signal.aborted)
      onProgress?.({ ...progress, fraction: gpu && !progress.totalShaders ? loaded : (3 * loaded + compiled) / 4 });
  };
  /** @type {Gpu | undefined} */
  let gpu;
  const ready = Promise.all([opening, downloadPlan(files.plans[0], stop.signal, report)]).then(
    async ([device, plan]) => {
      if (stop.signal.aborted) throw stop.signal.reason;
      const used = (gpu = new Gpu(device));
      /** @type {GPUBuffer[]} */
      const weights = [];
      const player = new Player(used, plan, weights);
      progress.totalShaders = plan.shaders.length;
      mark(marks, "uploading weights");
      const compiling = player.compile(() => report(0, 1));
      compiling.catch(() => {});
      await used.checked(() => plan.model.weights.forEach((size) => weights.push(used.allocate(size))));
      return player;
    },
  );
  let start = 0;
  const uploads = files.shards.map(async (shard) => {
    const first = (start += shard[1]) - shard[1];
    const [bytes, player] = await Promise.all([download(shard, stop.signal, report), ready]);
    await player.gpu.checked(() => {
      let at = -first;
      for (const weight of player.weights) {
        const [from, to] = [Math.max(at, 0), Math.min(at + weight.size, bytes.length)];
        if (from < to) player.gpu.device.queue.writeBuffer(weight, from - at, bytes, from, to - from);
        at += weight.size;
      }
    });
  });
  try {
    const [player] = await Promise.all([ready, ...uploads]);
    mark(marks, "compiling shaders");
    await player.compile();
    // A device that is already lost takes all work without a word.
    await player.gpu.checked(() => {});
    mark(marks, "");
    return new LocalModel(files, player, marks);
  } catch (error) {
    stop.abort();
    gpu?.dispose();
    throw error;
  }
}
