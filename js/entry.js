// The entry point of a backend's file, which is also the script of its workers.

/** @import { Backend, Files } from "./formats.js" */
/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { inputError, reasonOf } from "./errors.js";
import { loadOn } from "./load.js";
import { checkedOptions, isRecord } from "./options.js";
import { WORKER_NAME, loadInWorker } from "./remote.js";

/** @typedef {(options: LoadOptions) => Backend | Promise<Backend>} Opener */

/**
 * Gives the function that loads a model, here or in a worker. In such a worker, it starts to serve the page.
 * @param {Opener} open
 */
export function loaderFor(open) {
  if (Reflect.get(globalThis, "name") === WORKER_NAME) serve(open);
  return (/** @type {Files} */ files, /** @type {unknown} */ given) => {
    const options = checkedOptions("load", given);
    if (!options.worker) return loadOn(files, open(options), options);
    if (options.device || options.gpu) throw inputError("a device cannot be passed to a worker.");
    return loadInWorker(files, options);
  };
}

/** @param {Opener} open */
function serve(open) {
  /** @type {any} */
  let model;
  globalThis.onmessage = async ({ data: { id, method, given, options } }) => {
    try {
      if (method === "load") {
        model = await loadOn(JSON.parse(given), open({}), {
          ...options,
          onProgress: (progress) => postMessage({ progress }),
        });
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
      for (const value of isRecord(given) ? Object.values(given) : []) value?.image?.close?.();
    }
  };
}
