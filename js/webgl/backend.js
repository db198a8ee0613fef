// The WebGL 2 backend's entry point, and a model's weights and state on it.

/** @import { Description, Feed, Plan } from "../formats.js" */
/** @import { Program } from "./context.js" */
/** @import { Staging } from "./reading.js" */
/** @import { Draw } from "./texture.js" */

import { loaderFor } from "../entry.js";
import { inputError } from "../errors.js";
import { Context } from "./context.js";
import { TextureExecutor } from "./executor.js";
import { Texture, draw } from "./texture.js";
import { timeByClock, timeByQueries } from "./timing.js";

// The least that WebGL 2 allows.
const WEIGHT_WIDTH = 2048;

/** @param {string} subject */
const refusing = (subject) => () => {
  throw inputError(`${subject} need WebGPU, but this model runs on WebGL.`);
};

export const load = loaderFor(({ device, gpu }) => (device || gpu ? refusing("device and gpu")() : new WebGl()));

export class WebGl extends Context {
  name = "webgl";
  device = null;
  #queries = this.gl.getExtension("EXT_disjoint_timer_query_webgl2");
  timer = "host clock";
  /** @type {Texture[]} */
  weights = [];
  /** @type {{name: string, shape: number[], texels: number, first: Texture, texture: Texture}[]} */
  state = [];
  /** @type {Staging[]} */
  spare = [];
  /** @type {Record<string, Program>} The runtime's own. */
  programs = {};
  /** @type {Promise<unknown> | undefined} */
  #compiling;
  #verifyLoading = this.watch();

  bufferFeed = refusing("GPUBuffers");
  keptOutputs = refusing("keep and GPUBuffers");
  // WebGL takes a bitmap's colours as they are stored, which may be multiplied by alpha.
  needsCopy = (/** @type {Feed} */ { fitted }) => fitted?.image instanceof ImageBitmap;

  adapter() {
    return { name: this.renderer, backend: "WebGL 2" };
  }

  /** @param {Plan} plan */
  executor(plan) {
    return new TextureExecutor(this, plan);
  }

  /** @param {Description} model */
  allocateWeights({ shaders, weights, state }) {
    this.requireAlive();
    // A picture must be converted before `run` returns, so its shader cannot wait until the first one comes.
    const own = Object.entries(shaders);
    this.#compiling = Promise.all(own.map(async ([name, code]) => (this.programs[name] = await this.program(code, 1))));
    this.#compiling.catch(() => {});
    const allocate = (/** @type {number} */ size) => new Texture(this, "a weight", WEIGHT_WIDTH).reserve(size / 16);
    this.weights = weights.map(allocate);
    this.state = state.map(({ name, shape, weight }) => {
      const size = weights[weight];
      return { name, shape, texels: size / 16, first: this.weights[weight], texture: allocate(size) };
    });
  }

  /** @param {[number, number, ArrayBufferView][]} parts */
  writeWeights(parts) {
    this.requireAlive();
    for (const [weight, offset, { buffer, byteOffset, byteLength }] of parts) {
      this.weights[weight].write(new Uint32Array(buffer, byteOffset, byteLength / 4), offset / 16);
    }
  }

  async start() {
    await this.#compiling;
    this.reset();
    await this.finish();
    this.#verifyLoading();
  }

  reset() {
    this.requireAlive();
    for (const { first, texture, texels } of this.state) this.copy(first, texture, texels);
  }

  /**
   * Copies between textures of one layer, whatever their widths.
   * @param {Texture} source
   * @param {Texture} target
   * @param {number} texels
   */
  copy(source, target, texels) {
    draw(this.gl, {
      program: this.programs.copy,
      inputs: [source],
      target,
      texels,
      sizes: [target.width, source.width],
    });
  }

  /** @param {Draw[][]} groups */
  async timeGroups(groups) {
    this.requireAlive();
    const verify = this.watch();
    const queried = this.#queries && (await timeByQueries(this, groups, this.#queries));
    this.timer = queried ? "timer queries" : "host clock";
    const times = queried ?? (await timeByClock(this, groups));
    verify();
    return times;
  }
}
