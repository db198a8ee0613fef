// A model's weights and state on WebGPU.

/** @import { Description, Feed, Listing, Plan } from "../formats.js" */
/** @import { LoadOptions } from "../../src/anygpu/export/assets/interface.js" */

import { SOFTWARE } from "../executor.js";
import { bufferFeed } from "./buffers.js";
import { Gpu, INFO, USAGE, sharedDevice } from "./device.js";
import { BufferExecutor } from "./executor.js";
import { painter } from "./painter.js";
import { convertWidth } from "./width.js";
import { budgetFor } from "./pacing.js";

/** @param {LoadOptions} options */
export const openWebGpu = async ({ device, gpu }) =>
  new WebGpu(/** @type {GPUDevice} */ (device) ?? (await sharedDevice(/** @type {GPU} */ (gpu))));

export class WebGpu extends Gpu {
  name = "webgpu";
  /** @type {GPUBuffer[]} */
  weights = [];
  /** @type {{name: string, shape: number[], first: GPUBuffer, buffer: GPUBuffer}[]} */
  state = [];
  /** @type {Description["shaders"]} */
  #shaders = {};
  /** @type {Record<string, GPUComputePipeline>} */
  #ownPipelines = {};

  /** @type {any} */
  #info = Reflect.get(this.device, INFO) ?? this.device.adapterInfo ?? {};
  /** @type {ReturnType<typeof painter> | undefined} */
  #painter;

  isSoftware = !!this.#info.isFallbackAdapter || SOFTWARE.test(this.adapter().name + this.#info.device);

  budget = budgetFor(this.#info.vendor);
  bufferFeed = bufferFeed;
  needsCopy = (/** @type {Feed} */ { conversion }) => conversion;

  adapter() {
    const { description, vendor, architecture } = this.#info;
    return { name: description || [vendor, architecture].join(" ").trim() || "unknown", backend: "WebGPU" };
  }

  /** @param {Listing} listing */
  supports({ features, limits = [], units, subgroups = [0, 0] }) {
    const { subgroupMatrixConfigs = [], subgroupMinSize, subgroupMaxSize } = this.#info;
    /** @param {any} x */
    const fits = (x) => `${[x.componentType, x.resultComponentType, x.M, x.N, x.K]}` === units;
    return (
      features.every((name) => this.device.features.has(name)) &&
      limits.every(([name, least]) => Reflect.get(this.device.limits, name) >= least) &&
      (!units ||
        (subgroupMinSize >= subgroups[0] && subgroupMaxSize <= subgroups[1] && subgroupMatrixConfigs.some(fits)))
    );
  }

  /** @type {(buffer: any, settings: Int32Array<ArrayBuffer>) => ImageBitmap} */
  paint(buffer, settings) {
    return (this.#painter ??= painter(this, this.#shaders.draw))(buffer, settings);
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
  allocateWeights({ shaders, weights, numbers, state }) {
    this.#shaders = shaders;
    return this.checked(() => {
      weights.forEach((size, i) => (this.weights[numbers[i]] ??= this.allocate(size)));
      state.forEach(({ name, shape, weight }, i) => {
        const first = this.weights[weight];
        this.state[i] ??= { name, shape, first, buffer: this.allocate(first.size) };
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
    this.submit(this.state.map(({ first, buffer }) => ({ from: first, to: buffer, offset: 0, size: first.size })));
  }

  /**
   * @param {Feed} feed
   * @param {Promise<void>[]} checks
   */
  snapshot({ buffer, conversion }, checks) {
    const from = /** @type {GPUBuffer} */ (buffer);
    const [[to, verify], work] = this.checkedValue(() => {
      const copy = this.borrow(from.size, USAGE.storage);
      this.submit([{ from, to: copy, offset: 0, size: from.size }]);
      return conversion ? convertWidth(this, copy, conversion) : /** @type {const} */ ([copy, null]);
    });
    const copying = verify?.(work) ?? work;
    copying.catch(() => {});
    checks.push(copying);
    return to;
  }
}
