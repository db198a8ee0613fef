// One run's read-backs. Each goes to a pixel pack buffer without a wait, and all are collected behind one fence.

/** @import { WebGl } from "./backend.js" */
/** @import { Texture } from "./texture.js" */

/** @typedef {{buffer: WebGLBuffer, size: number}} Staging */

export class Reader {
  #gpu;
  #verify;
  /** @type {{staging: Staging, length: number, use: (words: Int32Array<ArrayBuffer>) => void}[]} */
  #queued = [];

  /** @param {WebGl} gpu */
  constructor(gpu) {
    this.#gpu = gpu;
    this.#verify = gpu.watch();
  }

  /**
   * Takes the texels as they are at this point of the run. `collect` shows them to `use`.
   * @param {Texture} texture
   * @param {number} texels
   * @param {(words: Int32Array<ArrayBuffer>) => void} use
   */
  enqueue(texture, texels, use) {
    const [columns, rows] = texture.extent(texels);
    const length = 4 * columns * rows * texture.layers;
    this.#queued.push({ staging: this.#borrow(4 * length), length, use });
    texture.pack(texels);
  }

  /** @param {() => void} [arrived] Is called when the GPU is done, before the copying. */
  async collect(arrived) {
    const { gl } = this.#gpu;
    try {
      if (this.#queued.length) await this.#gpu.finish();
      arrived?.();
      const arrays = this.#queued.map(({ staging, length }) => {
        const words = new Int32Array(length);
        gl.bindBuffer(gl.PIXEL_PACK_BUFFER, staging.buffer);
        gl.getBufferSubData(gl.PIXEL_PACK_BUFFER, 0, words);
        return words;
      });
      // Only now, since a context that is lost while copying leaves zeros.
      this.#verify();
      this.#queued.forEach(({ use }, i) => use(arrays[i]));
    } finally {
      this.release();
    }
  }

  release() {
    for (const { staging } of this.#queued.splice(0)) this.#gpu.spare.push(staging);
  }

  /**
   * A buffer of this size, bound.
   * @param {number} size
   */
  #borrow(size) {
    const gpu = this.#gpu;
    const { gl, spare } = gpu;
    // The browser copies a whole buffer out, so a larger one would cost time.
    const [staging = { buffer: gpu.own(gl.createBuffer(), gl.deleteBuffer), size: 0 }] = spare.splice(
      Math.max(
        spare.findIndex((other) => other.size === size),
        0,
      ),
      1,
    );
    gl.bindBuffer(gl.PIXEL_PACK_BUFFER, staging.buffer);
    // Even at the same size: otherwise Chromium warns on each reuse, and drops the copy that makes reading quick.
    gl.bufferData(gl.PIXEL_PACK_BUFFER, (staging.size = size), gl.STREAM_READ);
    return staging;
  }
}
