// Turns a picture into an input, on the GPU: resized bilinearly, scaled, and in the input's layout.

/** @import { Drawing } from "../formats.js" */
/** @import { Gpu } from "./device.js" */

import { inputError, reasonOf } from "../errors.js";
import { fittingSize } from "../pictures.js";
import { USAGE } from "./device.js";

// A thread makes one word. `kind` is 0 for float32, 1 for 32-bit integers, 2 for uint8 and 3 for int8.
const PICTURE_SHADER = `
struct Settings { scale: vec4f, shift: vec4f, size: vec2u, channels: u32, planar: u32, bgr: u32, kind: u32, words: u32 }
@group(0) @binding(0) var picture: texture_2d<f32>;
@group(0) @binding(1) var<storage, read_write> result: array<u32>;
@group(0) @binding(2) var<uniform> s: Settings;

fn element(index: u32) -> f32 {
  let area = s.size.x * s.size.y;
  let channel = select(index % s.channels, index / area % s.channels, s.planar == 1);
  let pixel = select(index / s.channels, index, s.planar == 1) % area;
  let full = vec2f(textureDimensions(picture));
  let at = clamp((vec2f(vec2u(pixel % s.size.x, pixel / s.size.x)) + 0.5) * full / vec2f(s.size) - 0.5, vec2f(), full - 1);
  let a = vec2u(at);
  let b = min(a + 1, vec2u(full) - 1);
  let f = fract(at);
  let top = mix(textureLoad(picture, a, 0), textureLoad(picture, vec2u(b.x, a.y), 0), f.x);
  var colour = mix(top, mix(textureLoad(picture, vec2u(a.x, b.y), 0), textureLoad(picture, b, 0), f.x), f.y);
  if (s.channels == 1) { colour.r = dot(colour.rgb, vec3f(0.299, 0.587, 0.114)); } else if (s.bgr == 1) { colour = colour.bgra; }
  return colour[channel] * s.scale[channel] + s.shift[channel];
}

@compute @workgroup_size(128)
fn main(@builtin(global_invocation_id) id: vec3u) {
  let i = id.y * 32768 * 128 + id.x;
  if (i >= s.words) { return; }
  var word = 0u;
  if (s.kind < 2) {
    let value = element(i);
    word = select(bitcast<u32>(value), bitcast<u32>(i32(round(value))), s.kind == 1);
  } else {
    let low = select(0.0, -128.0, s.kind == 3);
    for (var lane = 0u; lane < 4; lane++) {
      word = insertBits(word, bitcast<u32>(i32(round(clamp(element(4 * i + lane), low, low + 255)))), 8 * lane, 8);
    }
  }
  result[i] = word;
}`;

/** Draws one input. It keeps its texture while the pictures' size stays the same. */
export class Painter {
  /** @type {GPUTexture | undefined} */
  #texture;
  /** @type {{target: GPUBuffer, group: GPUBindGroup} | undefined} */
  #bound;

  /** @param {Gpu} gpu */
  constructor(gpu) {
    this.gpu = gpu;
    this.uniform = gpu.allocate(64, USAGE.uniform);
    const module = gpu.device.createShaderModule({ code: PICTURE_SHADER });
    this.pipeline = gpu.device.createComputePipeline({ layout: "auto", compute: { module } });
  }

  /**
   * Uploads the picture, and gives what a dispatch needs.
   * @param {Drawing} drawing
   * @param {GPUBuffer} target
   */
  draw({ image, settings, words }, target) {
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
