// The page's side of the worker, which all its models share so that their kept outputs can pass between them.

/** @import { Files } from "./formats.js" */
/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { checkedDrawings, shown } from "./drawing.js";
import { deviceError, disposedError, inputError, modelError, quoted, reasonOf } from "./errors.js";
import { isGpuBuffer } from "./feeds.js";
import { checkedOptions, isRecord } from "./options.js";
import { retrying } from "./patience.js";
import { isPicture, straightBitmap } from "./pictures.js";

export const WORKER_NAME = "anygpu runtime";

// Each export has its own copy of this module, so they meet in a global. Its number is the version of the messages.
const SHARED = Symbol.for("anygpu.worker.3");
/** @type {any} */
const globals = globalThis;

/** @typedef {(method: string, given?: unknown, options?: any, owner?: unknown) => Promise<any>} Ask */

/**
 * Gives the model's public fields, and a function that calls one of its methods, or one of another object there.
 * @param {Files} files
 * @param {LoadOptions} options
 * @returns {Promise<[object, Ask]>}
 */
export async function connect(files, { onProgress, signal, ...options }) {
  if (!globalThis.Worker) throw deviceError("there are no Web Workers here. Load the model without worker: true.");
  /** @type {Link} */
  const link = await retrying(
    async () => {
      const shared = (globals[SHARED] ??= new Link(files.files[files.code[0]][0]));
      await shared.enter();
      return shared;
    },
    { ...options, signal },
  );
  const id = link.reserved();
  let isDisposed = false;
  /** @type {Ask} */
  const ask = async (method, given, settings, owner = id) => {
    if (isDisposed) throw disposedError();
    return link.ask([link.reserved(), owner, method, given, settings]);
  };
  const tell = (/** @type {string} */ method, owner = id) => void ask(method, undefined, null, owner).catch(() => {});
  const dispose = () => isDisposed || (tell("dispose"), (isDisposed = true), link.leave());
  const abort = () => (tell("abort", -id), dispose());
  try {
    signal?.throwIfAborted();
    signal?.addEventListener("abort", abort);
    const fields = await link.ask(
      [id, 0, "load", files, { ...options, baseUrl: null, worker: false, signal: true }],
      onProgress,
    );
    delete fields.id;
    return [{ ...fields, dispose: () => void dispose() }, ask];
  } catch (error) {
    dispose();
    throw error;
  } finally {
    signal?.removeEventListener("abort", abort);
  }
}

/**
 * @param {Files} files
 * @param {LoadOptions} options
 */
export async function loadInWorker(files, options) {
  const [fields, ask] = await connect(files, options);
  return {
    ...fields,
    /** @type {(given: unknown, options: unknown) => Promise<unknown>} */
    async run(given, options) {
      const { keep, draw } = checkedOptions("run", options);
      const drawn = checkedDrawings(draw);
      // A canvas stays here, and is given the worker's bitmap.
      const without = Object.fromEntries(Array.from(drawn, ([name, drawing]) => [name, { ...drawing, canvas: null }]));
      const outputs = await ask("run", sendable(given), { keep, draw: without });
      for (const output of Object.values(outputs)) {
        output.release &&= () => void ask("release", null, null, output.data.handle).catch(() => {});
      }
      return shown(outputs, drawn);
    },
    /** @type {(given: unknown, options: unknown) => Promise<unknown>} */
    profile: async (given, options) => ask("profile", sendable(given), checkedOptions("profile", options)),
    reset: () => void ask("reset").catch(() => {}),
  };
}

/**
 * Kept outputs go without their functions.
 * @param {any} feeds
 */
export function sendable(feeds) {
  if (!isRecord(feeds)) return feeds;
  const entries = Object.entries(feeds).map(([name, value]) => {
    if (isGpuBuffer(value?.data ?? value)) throw inputError("tensors on this thread's GPU cannot go to a worker.");
    return [name, value?.data?.handle ? { ...value, release: null, image: null } : value];
  });
  return Object.fromEntries(entries);
}

/** @param {() => any} copy */
function copied(copy) {
  try {
    return copy();
  } catch (error) {
    throw inputError(`the inputs cannot be sent to the worker: ${reasonOf(error)}`);
  }
}

class Link {
  /** @type {Map<number, ((value: any) => void)[]>} For each call: what takes its result, its error, and its progress. */
  #pending = new Map();
  #calls = 0;
  #users = 0;
  #worker;
  #started = new Promise((accept, reject) => this.#pending.set(0, [accept, reject]));
  /** @type {Error | undefined} */
  #end;
  /** @type {Promise<unknown> | undefined} While pictures are being captured, later calls wait behind them. */
  #capturing;

  /** @param {string} script */
  constructor(script) {
    const failure = (/** @type {string} */ reason) => modelError(`the worker failed: ${reason}`);
    // A worker must have the page's origin, but it may import from another.
    if (/^http/.test(script) && !script.startsWith(`${origin}/`)) {
      script = URL.createObjectURL(new Blob([`import${quoted(script)}`], { type: "text/javascript" }));
    }
    try {
      this.#worker = new Worker(script, { type: "module", name: WORKER_NAME });
    } catch (error) {
      throw failure(reasonOf(error));
    }
    this.#worker.onerror = ({ message }) => this.#close(failure(message ?? "the page's policy may forbid it."));
    this.#worker.onmessage = ({ data: [id, kind = 0, value] }) => {
      const takers = this.#pending.get(id);
      if (kind < 2) this.#pending.delete(id);
      takers?.[kind]?.(kind === 1 ? Object.assign(new Error(), value) : value);
    };
  }

  enter() {
    this.#users++;
    return this.#started;
  }

  leave() {
    if (!--this.#users) this.#close(disposedError());
  }

  reserved() {
    return ++this.#calls;
  }

  /**
   * A canvas or a video cannot be sent, so each picture goes as a bitmap.
   * @param {any[]} message
   * @param {(progress: any) => void} [onProgress]
   * @returns {Promise<any>}
   */
  async ask(message, onProgress) {
    const post = (/** @type {Transferable[]} */ transfer = []) =>
      new Promise((accept, reject) => {
        if (this.#end) throw this.#end;
        copied(() => this.#worker.postMessage(message, transfer));
        this.#pending.set(message[0], [accept, reject, /** @type {any} */ (onProgress)]);
      });
    const entries = isRecord(message[3]) ? Object.entries(message[3]) : [];
    const pictures = entries.filter(([, value]) => isPicture(value?.image ?? value));
    if (!pictures.length && !this.#capturing) return post();
    // All else is copied now, since the caller may change it while the pictures are captured.
    const rest = pictures.map(([name, value]) => [name, { ...(value.image && value), image: null }]);
    if (pictures.length) message[3] = Object.fromEntries([...entries, ...rest]);
    message = copied(() => structuredClone(message));
    const captures = pictures.map(async ([name, value]) => {
      return (message[3][name].image = await straightBitmap(value.image ?? value).catch((error) => {
        throw inputError(`the picture for input ${quoted(name)} cannot be read: ${reasonOf(error)}`);
      }));
    });
    const sent = Promise.allSettled([this.#capturing, ...captures]).then(async () => [
      post(await Promise.all(captures)),
    ]);
    const done = () => this.#capturing === turn && (this.#capturing = undefined);
    /** @type {Promise<unknown>} */
    const turn = (this.#capturing = sent.then(done, done));
    return (await sent)[0];
  }

  /** @param {Error} error */
  #close(error) {
    if (globals[SHARED] === this) delete globals[SHARED];
    this.#end ??= error;
    this.#worker.terminate();
    for (const [, reject] of this.#pending.values()) reject(this.#end);
    this.#pending.clear();
  }
}
