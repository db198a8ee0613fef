// The entry point of a runtime's file, which is also the script of its workers.

/** @import { Files } from "./formats.js" */
/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { inputError } from "./errors.js";
import { checkedOptions } from "./options.js";
import { WORKER_NAME } from "./remote.js";
import { serve } from "./worker.js";

/** @typedef {(files: Files, options: LoadOptions) => Promise<unknown>} Loader */

/**
 * Gives the function that loads a model. In the runtime's own worker, it starts to serve the page.
 * @param {Loader} here
 * @param {Loader} inWorker
 */
export function loaderFor(here, inWorker) {
  if (Reflect.get(globalThis, "name") === WORKER_NAME) globalThis.onmessage ??= serve();
  return (/** @type {Files} */ files, /** @type {unknown} */ given) => {
    const options = checkedOptions("load", given);
    if (!options.worker) return here(files, options);
    if (options.device || options.gpu) throw inputError("a device cannot be passed to a worker.");
    return inWorker(files, options);
  };
}
