// Brings large inputs to the GPU. `writeBuffer` copies to other memory each time, while a staging buffer stays in the
// processor's cache. It is mapped again while the GPU works, so it serves a caller who waits for each run's results.

/** @import { Command } from "../formats.js" */
/** @import { Gpu } from "./device.js" */

import { USAGE } from "./device.js";
import { ENGINE } from "./polling.js";

// For fewer bytes, mapping costs more than it saves.
const FEWEST_STAGED = ENGINE ? 1 << 18 : Infinity;

export class Staging {
  /** @type {GPUBuffer[]} By the numbers of the inputs' buffers. */
  #buffers = [];

  /** @param {Gpu} gpu */
  constructor(gpu) {
    this.gpu = gpu;
  }

  /**
   * Gives the copy that completes the upload, or nothing if these bytes must go another way.
   * @param {number} number
   * @param {GPUBuffer} to
   * @param {Uint8Array} bytes Whole words.
   * @returns {Command | undefined}
   */
  stage(number, to, bytes) {
    const [from, size] = [this.#buffers[number], bytes.length];
    if (size < FEWEST_STAGED) return;
    if (from?.size !== to.size) {
      this.gpu.free(from);
      this.#buffers[number] = this.gpu.allocate(to.size, USAGE.write);
    } else if (from.mapState === "mapped") {
      if (ENGINE === "Chrom") this.gpu.poller.poll();
      new Uint8Array(from.getMappedRange(0, size)).set(bytes);
      from.unmap();
      return { from, to, offset: 0, size };
    }
  }

  /** Once the copies have been submitted. If mapping fails, the buffer is just not used. */
  renew() {
    this.#buffers.forEach((buffer) => buffer.mapState === "unmapped" && buffer.mapAsync(2).catch(() => {}));
  }
}
