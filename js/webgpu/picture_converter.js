// Turns a picture into an input, on the GPU: resized bilinearly, scaled, and in the input's layout.

/** @import { FittedPicture } from "../formats.js" */
/** @import { WebGpu } from "./gpu.js" */

import { inputError, reasonOf } from "../errors.js";
import { fittingSize } from "../pictures.js";
import { USAGE } from "./device.js";

/** Converts the pictures of one input. It keeps its texture while the pictures' size stays the same. */
export class PictureConverter {
  /** @type {GPUTexture | undefined} */
  #texture;
  /** @type {{target: GPUBuffer, group: GPUBindGroup} | undefined} */
  #bound;

  /** @param {WebGpu} gpu */
  constructor(gpu) {
    this.gpu = gpu;
    this.uniform = gpu.allocate(64, USAGE.uniform);
    this.pipeline = gpu.ownPipeline("picture");
  }

  /**
   * Uploads the picture, and gives what a dispatch needs.
   * @param {FittedPicture} fitted
   * @param {GPUBuffer} target
   */
  convert({ image, settings, words }, target) {
    const { gpu, pipeline, uniform } = this;
    const { device } = gpu;
    const [height, width] = fittingSize(image, device.limits.maxTextureDimension2D);
    if (this.#texture?.width !== width || this.#texture?.height !== height) {
      gpu.free(this.#texture);
      this.#texture = gpu.own(device.createTexture({ size: [width, height], format: "rgba8unorm", usage: 2 | 4 | 16 }));
      this.#bound = undefined;
    }
    const texture = /** @type {GPUTexture} */ (this.#texture);
    if (this.#bound?.target !== target) {
      const resources = [texture.createView(), { buffer: target }, { buffer: uniform }];
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      this.#bound = { target, group: device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }) };
    }
    try {
      device.queue.copyExternalImageToTexture({ source: /** @type {any} */ (image) }, { texture }, [width, height]);
    } catch (error) {
      throw inputError(`a picture cannot be read: ${reasonOf(error)}`);
    }
    device.queue.writeBuffer(uniform, 0, settings);
    return { pipeline, group: this.#bound.group, workgroups: Math.ceil(words / 128) };
  }
}
