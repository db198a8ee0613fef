// Waiting, trying again after a failure that may pass, and giving up when the caller does.

const RETRIES = 4;

/** @param {number} ms */
export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

/** @type {(() => void)[]} */
const sleepers = [];
/** @type {MessageChannel | undefined} */
let channel;

/** @returns {Promise<void>} Sooner than a timer. */
export const nextTask = () =>
  new Promise((wake) => {
    // A channel would keep Node from ending.
    if ("setImmediate" in globalThis) return void globalThis.setImmediate(wake);
    if (!channel) (channel = new MessageChannel()).port1.onmessage = () => sleepers.shift()?.();
    sleepers.push(wake);
    channel.port2.postMessage(0);
  });

/**
 * Each pause is about twice the last. An error that `isFinal` is not tried again.
 * @template T
 * @param {(attempt: number) => Promise<T>} work
 * @param {{retries?: number, signal?: AbortSignal}} options
 * @returns {Promise<T>}
 */
export async function retrying(work, { retries, signal }) {
  for (let attempt = 0; ; attempt++) {
    try {
      return await work(attempt);
    } catch (error) {
      if (/** @type {any} */ (error)?.isFinal || signal?.aborted || !(attempt < (retries ?? RETRIES))) throw error;
      // At random, so that the visitors of a server that has failed do not all come back at once.
      await sleep(2 ** Math.min(attempt, 6) * (150 + 100 * Math.random()));
    }
  }
}

/**
 * A browser remembers an import that has failed, by its address.
 * @param {string} url
 * @param {Parameters<typeof retrying>[1]} options
 */
export const imported = (url, options) => retrying((attempt) => import(attempt ? `${url}#${attempt}` : url), options);

/**
 * Rejects at once when the signal aborts. The work must stop by itself.
 * @template T
 * @param {Promise<T>} work
 * @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
export const abortable = (work, signal) =>
  new Promise((accept, reject) => {
    const abort = () => reject(signal?.reason);
    if (signal?.aborted) abort();
    signal?.addEventListener?.("abort", abort);
    work.then(accept, reject).then(() => signal?.removeEventListener?.("abort", abort));
  });
