// The WebGPU backend's entry point, and a model's weights and state on it.

/** @import { Command, Description, Feed, Plan } from "../formats.js" */

import { loaderFor } from "../entry.js";
import { bufferFeed, keptOutputs } from "./buffers.js";
import { Gpu, USAGE, sharedDevice } from "./device.js";
import { BufferExecutor } from "./executor.js";
import { timeGroups } from "./timing.js";
import { convertWidth } from "./width.js";

export const load = loaderFor(({ device, gpu }) => {
  const opening = /** @type {GPUDevice} */ (device) ?? sharedDevice(/** @type {GPU} */ (gpu));
  return Promise.resolve(opening).then((opened) => new WebGpu(opened));
});

export class WebGpu extends Gpu {
  name = "webgpu";
  timer = this.device.features.has("timestamp-query") ? "timestamp queries" : "host clock";
  /** @type {GPUBuffer[]} */
  weights = [];
  /** @type {{name: string, shape: number[], first: GPUBuffer, buffer: GPUBuffer}[]} */
  state = [];
  /** @type {Description["shaders"]} */
  #shaders = {};
  /** @type {Record<string, GPUComputePipeline>} */
  #ownPipelines = {};

  bufferFeed = bufferFeed;
  keptOutputs = keptOutputs;
  needsCopy = (/** @type {Feed} */ { conversion }) => conversion;

  adapter() {
    const info = this.device.adapterInfo;
    const name = info?.description || [info?.vendor, info?.architecture].join(" ").trim() || "unknown";
    return { name, backend: "WebGPU", isFallback: info?.isFallbackAdapter || /llvmpipe/i.test(info?.device) };
  }

  /** @param {Plan} plan */
  executor(plan) {
    return new BufferExecutor(this, plan);
  }

  /** @param {string} name One of the model's shaders for inputs. */
  ownPipeline(name) {
    return (this.#ownPipelines[name] ??= this.device.createComputePipeline({
      layout: "auto",
      compute: { module: this.device.createShaderModule({ code: this.#shaders[name] }) },
    }));
  }

  /** @param {Description} model */
  allocateWeights({ shaders, weights, state }) {
    this.#shaders = shaders;
    return this.checked(() => {
      this.weights = weights.map((size) => this.allocate(size));
      this.state = state.map(({ name, shape, weight }) => {
        return { name, shape, first: this.weights[weight], buffer: this.allocate(weights[weight]) };
      });
    });
  }

  /** @param {[number, number, ArrayBufferView<ArrayBuffer>][]} parts */
  writeWeights(parts) {
    return this.checked(() => {
      for (const [weight, offset, bytes] of parts) this.device.queue.writeBuffer(this.weights[weight], offset, bytes);
    });
  }

  start() {
    // A device that is already lost takes all work without a word, so this is checked even with no state.
    return this.checked(() => this.reset());
  }

  reset() {
    this.submit([this.state.map(({ first, buffer }) => ({ from: first, to: buffer, offset: 0, size: first.size }))]);
  }

  /**
   * @param {Feed} feed
   * @param {Promise<void>[]} checks
   */
  snapshot({ buffer, conversion }, checks) {
    const from = /** @type {GPUBuffer} */ (buffer);
    const [[to, verify], work] = this.checkedValue(() => {
      const copy = this.borrow(from.size, USAGE.storage);
      this.submit([[{ from, to: copy, offset: 0, size: from.size }]]);
      return conversion ? convertWidth(this, copy, conversion) : /** @type {const} */ ([copy, null]);
    });
    const copying = verify?.(work) ?? work;
    copying.catch(() => {});
    checks.push(copying);
    return to;
  }

  /** @param {Command[][]} groups */
  timeGroups(groups) {
    return timeGroups(this, groups);
  }
}
