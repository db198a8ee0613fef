// Turns a picture into an input, on the GPU: resized bilinearly, scaled, and in the input's layout.

/** @import { FittedPicture } from "../formats.js" */
/** @import { WebGl } from "./backend.js" */
/** @import { Texture } from "./texture.js" */

import { inputError, reasonOf } from "../errors.js";
import { fittingSize } from "../pictures.js";
import { texelsOf } from "./layout.js";
import { draw, nearestTexture } from "./texture.js";

/** Converts the pictures of one input. */
export class PictureConverter {
  #gpu;
  #texture;

  /** @param {WebGl} gpu */
  constructor(gpu) {
    this.#gpu = gpu;
    this.#texture = nearestTexture(gpu, gpu.gl.TEXTURE_2D);
  }

  bind() {
    this.#gpu.gl.bindTexture(this.#gpu.gl.TEXTURE_2D, this.#texture);
  }

  /**
   * @param {FittedPicture} fitted
   * @param {Texture} target
   * @param {number[]} folded
   */
  convert({ image, settings }, target, folded) {
    const { gl, longestSide, programs } = this.#gpu;
    fittingSize(image, longestSide);
    this.bind();
    try {
      gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, /** @type {TexImageSource} */ (image));
    } catch (error) {
      throw inputError(`a picture cannot be read: ${reasonOf(error)}`);
    }
    const sizes = [...new Int32Array(settings), target.width, folded[2]];
    draw(gl, { program: programs.picture, inputs: [this], target, texels: texelsOf(folded, 1), sizes });
  }
}
