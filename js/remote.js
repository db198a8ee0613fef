// The page's side of a model that runs in a worker.

/** @import { Files } from "./formats.js" */
/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { deviceError, disposedError, inputError, modelError, quoted, reasonOf } from "./errors.js";
import { isGpuBuffer } from "./feeds.js";
import { checkedOptions, isRecord } from "./options.js";
import { isPicture, straightBitmap } from "./pictures.js";

export const WORKER_NAME = "anygpu runtime";

/**
 * @param {Files} files
 * @param {LoadOptions} options
 */
export async function loadInWorker(files, { onProgress, repeatable }) {
  if (!globalThis.Worker) throw deviceError("there are no Web Workers here. Load the model without worker: true.");
  const remote = new Remote(files.code, onProgress);
  try {
    return {
      // A URL cannot be sent, but JSON turns it into text.
      ...(await remote.call("load", JSON.stringify(files), { repeatable })),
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

/** @param {() => any} copy */
function sendable(copy) {
  try {
    return copy();
  } catch (error) {
    throw inputError(`the inputs cannot be sent to the worker: ${reasonOf(error)}`);
  }
}

class Remote {
  /** @type {Map<number, {accept: (value: any) => void, reject: (error: Error) => void}>} */
  #pending = new Map();
  #calls = 0;
  #worker;
  /** @type {Error | undefined} */
  #end;
  /** @type {Promise<unknown> | undefined} While pictures are being captured, later calls wait behind them. */
  #capturing;

  /**
   * @param {Files["code"]} script
   * @param {LoadOptions["onProgress"]} onProgress
   */
  constructor(script, onProgress) {
    const failure = (/** @type {string} */ reason) => modelError(`the worker failed: ${reason}`);
    try {
      this.#worker = new Worker(script, { type: "module", name: WORKER_NAME });
    } catch (error) {
      throw failure(reasonOf(error));
    }
    this.#worker.onerror = ({ message }) => this.close(failure(message ?? "the page's policy may forbid it."));
    this.#worker.onmessage = ({ data: { id, result, error, progress } }) => {
      if (progress) return onProgress?.(progress);
      const call = this.#pending.get(id);
      this.#pending.delete(id);
      return error ? call?.reject(Object.assign(new Error(), error)) : call?.accept(result);
    };
  }

  /**
   * @param {string} method
   * @param {unknown} given
   * @param {unknown} [options]
   * @param {Transferable[]} [transfer]
   * @returns {Promise<any>}
   */
  call(method, given, options, transfer = []) {
    return new Promise((accept, reject) => {
      if (this.#end) throw this.#end;
      sendable(() => this.#worker.postMessage({ id: ++this.#calls, method, given, options }, transfer));
      this.#pending.set(this.#calls, { accept, reject });
    });
  }

  /**
   * A canvas or a video cannot be sent, so each picture goes as a bitmap.
   * @param {string} method
   * @param {any} given
   * @param {any} [options]
   */
  async send(method, given, options) {
    const entries = isRecord(given) ? Object.entries(given) : [];
    if (method !== "reset") options = checkedOptions(method, options);
    if (options?.keep || entries.some(([, value]) => isGpuBuffer(value?.data ?? value))) {
      throw inputError("keep and GPUBuffers need WebGPU. Load the model without worker: true.");
    }
    const pictures = entries.filter(([, value]) => isPicture(value?.image ?? value));
    if (!pictures.length && !this.#capturing) return this.call(method, given, options);
    // All else is copied now, since the caller may change it while the pictures are captured.
    const rest = pictures.map(([name, value]) => [name, { ...(value.image && value), image: null }]);
    const copy = sendable(() => structuredClone(pictures.length ? Object.fromEntries([...entries, ...rest]) : given));
    const captures = pictures.map(async ([name, value]) => {
      return (copy[name].image = await straightBitmap(value.image ?? value).catch((error) => {
        throw inputError(`the picture for input ${quoted(name)} cannot be read: ${reasonOf(error)}`);
      }));
    });
    const sent = Promise.allSettled([this.#capturing, ...captures]).then(async () => [
      this.call(method, copy, options, await Promise.all(captures)),
    ]);
    const done = () => this.#capturing === turn && (this.#capturing = undefined);
    /** @type {Promise<unknown>} */
    const turn = (this.#capturing = sent.then(done, done));
    return (await sent)[0];
  }

  /** @param {Error} error */
  close(error) {
    this.#end ??= error;
    this.#worker.terminate();
    for (const { reject } of this.#pending.values()) reject(this.#end);
    this.#pending.clear();
  }
}
