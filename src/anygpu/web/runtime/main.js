// The entry points: `open` loads a model here or in a worker, and `serve` is that worker's side.

/** @import { Exported } from "./formats.js" */
/** @import { LoadOptions } from "./interface.js" */

import { loadHere } from "./choice.js";
import { deviceError, disposedError, inputError, quoted, reasonOf } from "./errors.js";
import { Remote } from "./remote.js";

/**
 * @param {Exported} exported
 * @param {() => Worker} startWorker
 * @param {LoadOptions} [options]
 */
export async function open(exported, startWorker, options = {}) {
  const { backend, worker, device, gpu, onProgress, ...unknown } = options;
  const [stray] = Object.keys(unknown);
  if (stray)
    throw inputError(`load has no option ${quoted(stray)}. It takes backend, worker, device, gpu and onProgress.`);
  if (!worker) return loadHere(exported, options);
  if (device || gpu) throw inputError("a device cannot be passed to a worker.");
  if (!globalThis.Worker) throw deviceError("there are no Web Workers here. Load the model without worker: true.");
  const remote = new Remote(startWorker, onProgress);
  try {
    // A URL cannot be sent, but JSON turns it into text.
    return {
      ...(await remote.call("load", JSON.stringify(exported), { backend })),
      device: null,
      run: remote.send.bind(remote, "run"),
      profile: remote.send.bind(remote, "profile"),
      reset: () => void remote.send("reset", {}).catch(() => {}),
      dispose: () => remote.close(disposedError()),
    };
  } catch (error) {
    remote.close(/** @type {Error} */ (error));
    throw error;
  }
}

export function serve() {
  /** @type {any} */
  let model;
  globalThis.onmessage = async ({ data: { id, method, given, options } }) => {
    try {
      if (method === "load") {
        model = await loadHere(JSON.parse(given), { ...options, onProgress: (progress) => postMessage({ progress }) });
        const { backend, title, inputs, outputs } = model;
        postMessage({ id, result: { backend, title, inputs, outputs } });
      } else {
        const result = await model[method](given, options);
        const transfer = method === "run" ? Object.values(result).map(({ data }) => data.buffer) : [];
        postMessage({ id, result }, { transfer });
      }
    } catch (error) {
      postMessage({ id, error: { name: /** @type {Error} */ (error).name, message: reasonOf(error) } });
    } finally {
      for (const value of Object.values(ArrayBuffer.isView(given) || method === "load" ? {} : (given ?? {})))
        value?.image?.close?.();
    }
  };
}
