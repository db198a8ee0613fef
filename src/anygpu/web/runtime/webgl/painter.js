// Turns a picture into an input, on the GPU: resized bilinearly, scaled, and in the input's layout.

/** @import { Drawing } from "../formats.js" */
/** @import { WebGl } from "./backend.js" */
/** @import { Texture } from "./texture.js" */

import { inputError, reasonOf } from "../errors.js";
import { fittingSize } from "../pictures.js";
import { texelsOf } from "./layout.js";
import { draw, nearestTexture } from "./texture.js";

// `sizes` has the drawing's settings, then the target's width and the input's columns.
// `kind` is 0 for float32, 1 for 32-bit integers, 2 for uint8 and 3 for int8.
export const PICTURE_SHADER = `// picture
precision highp float;
precision highp int;
uniform highp sampler2D input0;
uniform int sizes[18];
out uvec4 result;

uint element(int index) {
  ivec2 size = ivec2(sizes[8], sizes[9]), last = textureSize(input0, 0) - 1;
  int channels = sizes[10], kind = sizes[13], area = size.x * size.y;
  bool planar = sizes[11] == 1;
  int channel = (planar ? index / area : index) % channels, pixel = (planar ? index : index / channels) % area;
  vec2 at = clamp((vec2(pixel % size.x, pixel / size.x) + 0.5) * vec2(last + 1) / vec2(size) - 0.5, vec2(0), vec2(last));
  ivec2 a = ivec2(at), b = min(a + 1, last);
  vec2 f = fract(at);
  vec4 top = mix(texelFetch(input0, a, 0), texelFetch(input0, ivec2(b.x, a.y), 0), f.x);
  vec4 colour = mix(top, mix(texelFetch(input0, ivec2(a.x, b.y), 0), texelFetch(input0, b, 0), f.x), f.y);
  if (channels == 1) colour.r = dot(colour.rgb, vec3(0.299, 0.587, 0.114)); else if (sizes[12] == 1) colour = colour.bgra;
  float value = colour[channel] * intBitsToFloat(sizes[channel]) + intBitsToFloat(sizes[4 + channel]);
  float low = kind == 3 ? -128.0 : 0.0;
  return kind == 0 ? floatBitsToUint(value) : uint(int(roundEven(kind == 1 ? value : clamp(value, low, low + 255.0))));
}

void main() {
  int texel = int(gl_FragCoord.y) * sizes[16] + int(gl_FragCoord.x), across = (sizes[17] + 3) / 4;
  int first = texel / across * sizes[17] + texel % across * 4;
  result = uvec4(element(first), element(first + 1), element(first + 2), element(first + 3));
}`;

/** Draws one input. */
export class Painter {
  #gpu;
  #texture;

  /** @param {WebGl} gpu */
  constructor(gpu) {
    this.#gpu = gpu;
    this.#texture = nearestTexture(gpu, gpu.gl.TEXTURE_2D);
  }

  bind() {
    const { gl } = this.#gpu;
    gl.bindTexture(gl.TEXTURE_2D, this.#texture);
  }

  /**
   * @param {Drawing} drawing
   * @param {Texture} target
   * @param {number[]} folded
   */
  draw({ image, settings }, target, folded) {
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
