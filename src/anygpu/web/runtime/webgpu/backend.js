// The WebGPU backend's entry point, and a model's weights and state on it.

/** @import { Command, Description, Plan } from "../formats.js" */

import { loaderFor } from "../entry.js";
import { inputError } from "../errors.js";
import { bufferFeed, keptOutputs } from "./buffers.js";
import { Gpu, USAGE, sharedDevice } from "./device.js";
import { BufferPlayer } from "./player.js";
import { timeGroups } from "./timing.js";

export const load = loaderFor(({ device, gpu }) => {
  if (device && !("queue" in device)) throw inputError("the device option must be a GPUDevice.");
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

  bufferFeed = bufferFeed;
  keptOutputs = keptOutputs;

  adapter() {
    const info = this.device.adapterInfo;
    const name = info?.description || [info?.vendor, info?.architecture].join(" ").trim() || "unknown";
    return { name, backend: "WebGPU", isFallback: info?.isFallbackAdapter || /llvmpipe/i.test(info?.device) };
  }

  /** @param {Plan} plan */
  player(plan) {
    return new BufferPlayer(this, plan);
  }

  /** @param {Description} model */
  allocateWeights({ weights, state }) {
    return this.checked(() => {
      this.weights = weights.map((size) => this.allocate(size));
      this.state = state.map(({ name, shape, weight }) => {
        return { name, shape, first: this.weights[weight], buffer: this.allocate(weights[weight]) };
      });
    });
  }

  /** @param {[number, number, Uint8Array<ArrayBuffer>][]} parts */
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
   * @param {GPUBuffer} from
   * @param {Promise<void>[]} checks
   */
  snapshot(from, checks) {
    const to = this.borrow(from.size, USAGE.storage);
    const copying = this.checked(() => this.submit([[{ from, to, offset: 0, size: from.size }]]));
    copying.catch(() => {});
    checks.push(copying);
    return to;
  }

  /** @param {Command[][]} groups */
  timeGroups(groups) {
    return timeGroups(this, groups);
  }
}
