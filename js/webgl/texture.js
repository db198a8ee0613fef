// A plan's buffer: an array texture with four 32-bit words a texel. Integer targets need no extension.

/** @import { Context, Program } from "./context.js" */

import { inputError } from "../errors.js";

/**
 * @typedef {object} Draw
 * @property {Program} program
 * @property {{bind(): void}[]} inputs
 * @property {Texture} target
 * @property {number} texels
 * @property {number[]} sizes
 */

export class Texture {
  #context;
  #name;
  #capacity = 0;
  /** @type {WebGLTexture | undefined} */
  texture;
  /** @type {WebGLFramebuffer | undefined} */
  #framebuffer;

  /**
   * @param {Context} context
   * @param {string} name
   * @param {number} width Texel t of a layer is at (t % width, t / width).
   */
  constructor(context, name, width, layers = 1) {
    this.#context = context;
    this.#name = name;
    this.width = width;
    this.layers = layers;
  }

  /**
   * The columns and rows that the first texels lie in.
   * @param {number} texels
   * @returns {[number, number]}
   */
  extent(texels) {
    return [Math.min(texels, this.width), Math.ceil(texels / this.width)];
  }

  /**
   * Growing loses the content.
   * @param {number} texels
   */
  reserve(texels) {
    if (this.texture && texels <= this.#capacity) return this;
    const context = this.#context;
    const { gl, longestSide } = context;
    const needed = this.extent(texels);
    if (Math.max(...needed) > longestSide) {
      throw inputError(
        `${this.#name} is too large: it takes ${needed.join(" by ")} texels, and this device allows ${longestSide} a side.`,
      );
    }
    const most = Math.min(this.width, longestSide) * (this.width > longestSide ? 1 : longestSide);
    const [columns, rows] = this.extent(Math.max(texels, Math.min(Math.ceil(1.5 * this.#capacity), most), 1));
    context.free(this.#framebuffer);
    context.free(this.texture);
    this.#framebuffer = undefined;
    this.texture = nearestTexture(context, gl.TEXTURE_2D_ARRAY);
    gl.texStorage3D(gl.TEXTURE_2D_ARRAY, 1, gl.RGBA32UI, columns, rows, this.layers);
    this.#capacity = columns * rows;
    return this;
  }

  bind() {
    const { gl } = this.#context;
    gl.bindTexture(gl.TEXTURE_2D_ARRAY, this.texture ?? null);
  }

  bindFramebuffer() {
    const { gl } = this.#context;
    if (this.#framebuffer) return gl.bindFramebuffer(gl.FRAMEBUFFER, this.#framebuffer);
    this.#framebuffer = this.#context.own(gl.createFramebuffer(), gl.deleteFramebuffer);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.#framebuffer);
    const points = Array.from({ length: this.layers }, (_, layer) => gl.COLOR_ATTACHMENT0 + layer);
    points.forEach((point, layer) => gl.framebufferTextureLayer(gl.FRAMEBUFFER, point, this.texture ?? null, 0, layer));
    gl.drawBuffers(points);
  }

  /**
   * Fills texels of the first layer: the rest of a row, whole rows, and the start of another.
   * @param {Uint32Array} words Four for each.
   */
  write(words, first = 0) {
    const { gl } = this.#context;
    const { width } = this;
    this.bind();
    for (let at = first, left = words.length / 4; left > 0;) {
      const x = at % width;
      const columns = Math.min(width - x, left);
      const rows = columns === width ? Math.floor(left / width) : 1;
      const [y, offset] = [(at - x) / width, 4 * (at - first)];
      gl.texSubImage3D(
        gl.TEXTURE_2D_ARRAY,
        0,
        x,
        y,
        0,
        columns,
        rows,
        1,
        gl.RGBA_INTEGER,
        gl.UNSIGNED_INT,
        words,
        offset,
      );
      at += columns * rows;
      left -= columns * rows;
    }
  }

  /**
   * Reads the first texels of each layer into the bound pixel pack buffer, in whole rows, layer after layer.
   * @param {number} texels
   */
  pack(texels) {
    const { gl } = this.#context;
    const [columns, rows] = this.extent(texels);
    this.bindFramebuffer();
    for (let layer = 0; layer < this.layers; layer++) {
      gl.readBuffer(gl.COLOR_ATTACHMENT0 + layer);
      gl.readPixels(0, 0, columns, rows, gl.RGBA_INTEGER, gl.UNSIGNED_INT, 16 * columns * rows * layer);
    }
  }
}

/**
 * A new texture, bound. Integer textures read as zero under any other filter.
 * @param {Context} context
 * @param {number} kind
 */
export function nearestTexture(context, kind) {
  const { gl } = context;
  const texture = context.own(gl.createTexture(), gl.deleteTexture);
  gl.bindTexture(kind, texture);
  gl.texParameteri(kind, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
  gl.texParameteri(kind, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
  return texture;
}

/**
 * Every unit that the program samples is bound anew, so none can still hold the target.
 * @param {WebGL2RenderingContext} gl
 * @param {Draw} draw
 */
export function draw(gl, { program, inputs, target, texels, sizes }) {
  if (!texels) return;
  gl.useProgram(program.program);
  if (program.sizes) gl.uniform1iv(program.sizes, sizes);
  for (let i = 0; i < inputs.length; i++) {
    gl.activeTexture(gl.TEXTURE0 + i);
    inputs[i].bind();
  }
  target.bindFramebuffer();
  gl.viewport(0, 0, ...target.extent(texels));
  gl.drawArrays(gl.TRIANGLES, 0, 3);
}
