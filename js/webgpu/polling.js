// Browsers look for finished work on a timer, and at each submission. The timer takes 100 ms in Firefox and about 3 in
// Chromium, which is many times a small model's run. So empty submissions are made while a result is due.

/** @import { Gpu } from "./device.js" */

import { nextTask, sleep } from "../patience.js";

/** The engine, if it is one that these timings are known for. Node had no `navigator` before version 21. */
export const ENGINE = /Firefox|Chrom|Node/.exec(globalThis.navigator?.userAgent ?? "Node")?.[0];

// Chromium is polled from this many milliseconds before the last wait's length, for twice as long.
const MARGIN = 3;
// More often would take the browser's GPU process from its work.
const INTERVAL = 0.09;

const now = () => performance.now();

export class Poller {
  /** @type {unknown} */
  #newest;
  #expected = 0;

  /** @param {Gpu} gpu */
  constructor(gpu) {
    this.gpu = gpu;
  }

  /** It also wakes the browser's GPU process, which takes about as long as copying a picture. */
  poll() {
    this.gpu.device.queue.submit([]);
  }

  /**
   * @param {Promise<unknown>} waiting
   * @param {boolean} [isUrgent] The caller waits for the result, and has not queued the work that follows.
   */
  hurried(waiting, isUrgent) {
    if (ENGINE !== "Firefox" && !(ENGINE === "Chrom" && isUrgent)) return waiting;
    let isDone = false;
    const start = now();
    // A scope's round trip keeps the submissions from flooding it, which would be slower still.
    const inFirefox = async () => {
      for (; !isDone; now() - start > 4 && (await sleep(1))) await this.gpu.checked(() => this.poll());
    };
    // Round trips are slower here. This keeps the thread awake, though free for other tasks.
    const inChromium = async () => {
      if (this.#expected > MARGIN + 1) await sleep(this.#expected - MARGIN);
      for (let last = now(), end = last + 2 * MARGIN; !isDone && last < end && this.#newest === waiting; ) {
        if (now() - last > INTERVAL) {
          this.poll();
          last = now();
        }
        await nextTask();
      }
    };
    this.#newest = waiting;
    (ENGINE === "Firefox" ? inFirefox : inChromium)().catch(() => {});
    return waiting.finally(() => {
      isDone = true;
      this.#expected = now() - start;
    });
  }
}
