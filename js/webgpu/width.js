// Converts an input that is on the GPU between 32 and 64 bits an element.

/** @import { Conversion } from "../formats.js" */
/** @import { WebGpu } from "./gpu.js" */

import { inputError } from "../errors.js";
import { USAGE, gridOf } from "./device.js";

/**
 * Submits the work. Gives a borrowed buffer, and the function that waits for the verdict on values that do not fit.
 * @param {WebGpu} gpu
 * @param {GPUBuffer} from
 * @param {Conversion} conversion
 * @returns {[GPUBuffer, (work: Promise<void>) => Promise<void>]}
 */
export function convertWidth(gpu, from, { kind, count, problem }) {
  const { device } = gpu;
  const pipeline = gpu.ownPipeline("width");
  const [to, job] = [count * (kind < 3 ? 8 : 4), 12].map((size) => gpu.borrow(size, USAGE.storage));
  const staging = gpu.borrow(12, USAGE.read);
  const entries = [from, to, job].map((buffer, binding) => ({ binding, resource: { buffer } }));
  const group = device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries });
  device.queue.writeBuffer(job, 0, Uint32Array.of(kind, count, 0));
  const call = { step: /** @type {any} */ ({}), pipeline, group, ...gridOf(Math.ceil(count / 128)) };
  gpu.submit([call, { from: job, to: staging, offset: 0, size: 12 }]);
  [from, job].forEach((buffer) => gpu.giveBack(buffer));
  const verify = (/** @type {ArrayBuffer} */ bytes) => {
    if (new Uint32Array(bytes)[2]) throw inputError(problem);
  };
  return [to, (work) => gpu.collect(staging, work, verify, 12)];
}
