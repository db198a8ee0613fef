// The WebGL 2 backend's entry point, and a model's weights and state on it.

/** @import { Description, Feed, Plan } from "../formats.js" */
/** @import { Program } from "./context.js" */
/** @import { Staging } from "./reading.js" */
/** @import { Draw } from "./texture.js" */

import { fitCanvas } from "../drawing.js";
import { loaderFor } from "../entry.js";
import { inputError } from "../errors.js";
import { SOFTWARE } from "../executor.js";
import { loadOn } from "../load.js";
import { LocalModel } from "../model.js";
import { loadInWorker } from "../remote.js";
import { countOf } from "../sizes.js";
import { Context } from "./context.js";
import { TextureExecutor } from "./executor.js";
import { keptFeed } from "./kept.js";
import { texelsOf } from "./layout.js";
import { Texture, draw } from "./texture.js";
import { timeByClock, timeByQueries } from "./timing.js";

// The least that WebGL 2 allows.
const WEIGHT_WIDTH = 2048;

export const load = loaderFor((files, options) => {
  if (options.device || options.gpu) throw inputError("device and gpu need WebGPU, but this model runs on WebGL.");
  return loadOn(files, new WebGl(), options, (loaded) => new LocalModel(loaded));
}, loadInWorker);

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

  /** @type {Texture[]} Those of kept outputs that have been released. */
  #unused = [];

  isSoftware = SOFTWARE.test(this.renderer);
  supports = () => true;
  bufferFeed = keptFeed.bind(null, this.gl);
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
  allocateWeights({ shaders, weights, numbers, state }) {
    this.requireAlive();
    // A picture must be converted before `run` returns, so its shader cannot wait until the first one comes.
    const own = Object.entries(shaders);
    this.#compiling = Promise.all(own.map(async ([name, code]) => (this.programs[name] = await this.program(code, 1))));
    this.#compiling.catch(() => {});
    const allocate = (/** @type {number} */ size) => new Texture(this, "a weight", WEIGHT_WIDTH).reserve(size / 16);
    weights.forEach((size, i) => (this.weights[numbers[i]] = allocate(size)));
    this.state = state.map(({ name, shape, weight }) => {
      const size = weights[numbers.indexOf(weight)];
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

  /**
   * Copies a tensor into a texture of one layer, with other rows.
   * @param {Texture} source
   * @param {number[]} from How it is folded.
   * @param {Texture} target
   * @param {number[]} to
   * @param {number} widening As move.glsl numbers it.
   */
  move(source, [, ...from], target, to, widening = 0) {
    const sizes = [source.width, source.layers, ...from, target.width, to[2], widening];
    draw(this.gl, { program: this.programs.move, inputs: [source], target, texels: texelsOf(to, 1), sizes });
  }

  /**
   * A flat copy of a tensor, until `giveBack`.
   * @param {Texture} source
   * @param {number[]} folded
   */
  flatCopy(source, folded) {
    const flat = [1, 1, countOf(folded)];
    const copy = (this.#unused.pop() ?? new Texture(this, "a kept output", WEIGHT_WIDTH)).reserve(texelsOf(flat, 1));
    this.move(source, folded, copy, flat);
    return copy;
  }

  /** @param {Feed} feed */
  snapshot({ buffer, words = 0 }) {
    return this.flatCopy(/** @type {any} */ (buffer), [1, 1, words]);
  }

  /** @param {Texture} texture */
  giveBack(texture) {
    this.#unused.push(texture);
  }

  /**
   * @param {Texture} source
   * @param {number[]} folded
   * @param {Int32Array} settings
   */
  paint(source, [, ...from], settings) {
    const { gl } = this;
    const canvas = /** @type {OffscreenCanvas} */ (gl.canvas);
    fitCanvas(canvas, settings, this.longestSide);
    /** @type {any} */
    const target = {
      bindFramebuffer: () => gl.bindFramebuffer(gl.FRAMEBUFFER, null),
      extent: () => settings.slice(0, 2),
    };
    const sizes = [source.width, source.layers, ...from, ...settings.slice(0, 10)];
    draw(gl, { program: this.programs.draw, inputs: [source], target, texels: 1, sizes });
    return canvas.transferToImageBitmap();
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
