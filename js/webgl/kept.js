// Outputs that stay on the GPU, in flat textures of their own, and the inputs that they become.

/** @import { Description, Feed } from "../formats.js" */

import { inputError, quoted, shapeText } from "../errors.js";
import { countOf } from "../sizes.js";

/**
 * What a kept output's `data` is. Another export's copy of this module may read it.
 * @typedef {{gl: WebGL2RenderingContext, dtype: string, stored: string, count: number, texture?: import("./texture.js").Texture}} Kept
 */

/**
 * @param {WebGL2RenderingContext} gl
 * @param {Description["inputs"][number]} info
 * @param {{data: Kept, shape?: number[]}} value
 * @returns {Feed}
 */
export function keptFeed(gl, { name, dtype }, { data, shape = [] }) {
  const subject = `input ${quoted(name)}`;
  if (!data.gl) throw inputError("GPUBuffers need WebGPU, but this model runs on WebGL.");
  if (data.gl !== gl || !gl.isTexture(data.texture?.texture ?? null)) {
    throw inputError(`${subject} is a kept output that has been released.`);
  }
  if (countOf(shape) !== data.count) {
    throw inputError(`${subject} has ${data.count} elements, which do not fit shape ${shapeText(shape)}.`);
  }
  const [from, to] = [data.dtype, dtype].map((name) => name.replace("float16", "float32"));
  const widens = /int32/.test(data.stored) && to === data.stored.replace("32", "64");
  if (from !== to && data.stored !== to && !widens) {
    throw inputError(`${subject} takes ${dtype}, but its kept output holds ${data.dtype}.`);
  }
  const words = data.count * (data.stored.endsWith("64") ? 2 : 1);
  return {
    shape: [...shape],
    buffer: /** @type {any} */ (data.texture),
    words,
    widening: widens ? (to[0] === "i" ? 1 : 2) : 0,
  };
}
