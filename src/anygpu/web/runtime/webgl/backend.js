// The WebGL 2 backend's entry point, and a model's weights and state on it.

/** @import { Description, Plan } from "../formats.js" */
/** @import { Program } from "./context.js" */
/** @import { Staging } from "./reading.js" */
/** @import { Draw } from "./texture.js" */

import { loaderFor } from "../entry.js";
import { inputError } from "../errors.js";
import { Context } from "./context.js";
import { PICTURE_SHADER } from "./painter.js";
import { TexturePlayer } from "./player.js";
import { Texture, draw } from "./texture.js";
import { timeByClock, timeByQueries } from "./timing.js";

// The least that WebGL 2 allows.
const WEIGHT_WIDTH = 2048;

// `sizes` has the widths of the target and of the source.
const COPY_SHADER = `// copy
precision highp int;
uniform highp usampler2DArray input0;
uniform int sizes[2];
out uvec4 result;

void main() {
  int texel = int(gl_FragCoord.y) * sizes[0] + int(gl_FragCoord.x);
  result = texelFetch(input0, ivec3(texel % sizes[1], texel / sizes[1], 0), 0);
}`;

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

  adapter() {
    const { gl } = this;
    const asked = gl.getExtension("WEBGL_debug_renderer_info")?.UNMASKED_RENDERER_WEBGL ?? gl.RENDERER;
    return { name: String(gl.getParameter(asked)), backend: "WebGL 2" };
  }

  /** @param {Plan} plan */
  player(plan) {
    return new TexturePlayer(this, plan);
  }

  /** @param {Description} model */
  allocateWeights({ inputs, weights, state }) {
    this.requireAlive();
    // A picture must be drawn before `run` returns, so its shader cannot wait until the first one comes.
    const takesPictures = inputs.some(({ shape }) => shape.length === 3 || shape.length === 4);
    const own = Object.entries({ copy: COPY_SHADER, ...(takesPictures && { picture: PICTURE_SHADER }) });
    this.#compiling = Promise.all(own.map(async ([name, code]) => (this.programs[name] = await this.program(code, 1))));
    this.#compiling.catch(() => {});
    const allocate = (/** @type {number} */ size) => new Texture(this, "a weight", WEIGHT_WIDTH).reserve(size / 16);
    this.weights = weights.map(allocate);
    this.state = state.map(({ name, shape, weight }) => {
      const size = weights[weight];
      return { name, shape, texels: size / 16, first: this.weights[weight], texture: allocate(size) };
    });
  }

  /** @param {[number, number, Uint8Array][]} parts */
  writeWeights(parts) {
    this.requireAlive();
    for (const [weight, offset, { buffer, byteOffset, length }] of parts) {
      this.weights[weight].write(new Uint32Array(buffer, byteOffset, length / 4), offset / 16);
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
