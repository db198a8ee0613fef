// The device that models share, and one model's use of it.

/** @import { Command } from "../formats.js" */

import { deviceError, disposedError, reasonOf } from "../errors.js";
import { nextTask, sleep } from "../patience.js";
import { Poller } from "./polling.js";

// Node has no GPUBufferUsage unless the user installs it.
export const USAGE = { read: 1 | 8, write: 2 | 4, source: 4, uniform: 64 | 8, storage: 128 | 8 | 4 };

export const GRID_WIDTH = 32768;

// Dawn translates commands as they are submitted, so a run goes in parts, and the GPU works on one meanwhile.
const PART_LENGTH = 28;

// A device gets those that its adapter has. They serve profiles, variants, and inputs much larger than the example.
const FEATURES = /^(timestamp-query|shader-f16|subgroups|chromium-experimental-subgroup-matrix)$/;
const LIMITS = /^max(Buffer|StorageBuffer(Binding|sPerShader)|Compute(Invocations|Workgroup(Size|Storage)))/;

// On a device: its adapter's own description, since under Node the device's lacks the matrix units.
export const INFO = Symbol.for("anygpu.adapter");

/** @param {number} workgroups */
export const gridOf = (workgroups) => ({ x: Math.min(workgroups, GRID_WIDTH), y: Math.ceil(workgroups / GRID_WIDTH) });

/** @type {any} */
const globals = globalThis;

/**
 * Each export has its own copy of this module, so they meet in a global.
 * @type {WeakMap<object, Promise<GPUDevice>>}
 */
const sharedDevices = (globals[Symbol.for("anygpu.devices")] ??= new WeakMap());

/** @param {GPU | undefined} gpu */
export function sharedDevice(gpu = globalThis.navigator?.gpu) {
  if (!gpu) {
    const inPage = globalThis.isSecureContext
      ? "Use a browser that has it"
      : "Serve the page over https or from localhost";
    const advice = globalThis.isSecureContext === undefined ? "Pass the webgpu package's as load({ gpu })" : inPage;
    throw deviceError(`WebGPU is not available. ${advice}.`);
  }
  let device = sharedDevices.get(gpu);
  if (!device) {
    sharedDevices.set(gpu, (device = requestDevice(gpu)));
    const forget = () => sharedDevices.delete(gpu);
    device.then(({ lost }) => lost).then(forget, forget);
  }
  return device;
}

/** @param {GPU} gpu */
async function requestDevice(gpu) {
  const adapter = await gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw deviceError("WebGPU found no adapter. It may be switched off, or blocked for this GPU.");
  const requiredFeatures = /** @type {GPUFeatureName[]} */ ([...adapter.features].filter((x) => FEATURES.test(x)));
  /** @type {Record<string, number>} */
  const requiredLimits = {};
  for (const name in adapter.limits) if (LIMITS.test(name)) requiredLimits[name] = Reflect.get(adapter.limits, name);
  const device = await adapter.requestDevice({ requiredFeatures, requiredLimits }).catch((error) => {
    throw deviceError(`the WebGPU device could not be opened: ${reasonOf(error)}`);
  });
  return Object.assign(device, { [INFO]: adapter.info });
}

/** Owns everything that a model makes on the device. */
export class Gpu {
  /** @type {Set<GPUBuffer | GPUTexture>} */
  #owned = new Set();
  /** @type {Set<GPUBuffer>} */
  #spare = new Set();
  /** @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();
  /** @type {[Command[], GPUCommandBuffer?][]} The last run's parts, each with its recording for the next. */
  #ahead = [];
  /**
   * The last run's results. If all had been dropped when garbage is collected, glibc would give their pages back to the
   * system, and each run would wait for new ones. That takes three times as long as the copy.
   * @type {unknown}
   */
  latest;
  poller = new Poller(this);

  /** @param {GPUDevice} device */
  constructor(device) {
    this.device = device;
    const { maxStorageBufferBindingSize, maxBufferSize } = device.limits;
    this.longestBinding = Math.min(maxStorageBufferBindingSize, maxBufferSize, 2 ** 31 - 16) & ~15;
    /** Why nothing more can run. It is an object of its own, so that a long-lived device does not keep the model. */
    this.end = { error: /** @type {Error | null} */ (null) };
    device.lost.then(lossHandler(this.end));
  }

  /**
   * @template {GPUBuffer | GPUTexture} T
   * @param {T} resource
   */
  own(resource) {
    this.#owned.add(resource);
    return resource;
  }

  /** @param {GPUBuffer | GPUTexture | undefined} resource */
  free(resource) {
    if (resource && this.#owned.delete(resource)) resource.destroy();
  }

  /**
   * @param {number} size
   * @param {number} usage
   */
  allocate(size, usage = USAGE.storage) {
    return this.own(this.device.createBuffer({ size, usage }));
  }

  /**
   * A buffer of at least this size, until `giveBack`.
   * @param {number} size
   * @param {number} usage
   */
  borrow(size, usage) {
    const fitting = [...this.#spare].filter((buffer) => buffer.usage === usage).sort((a, b) => a.size - b.size);
    const found = fitting.find((buffer) => buffer.size >= size) ?? fitting[0];
    this.#spare.delete(found);
    if (found?.size >= size) return found;
    this.free(found);
    return this.allocate(Math.ceil(Math.max(size, 1.5 * (found?.size ?? 0), 1) / 256) * 256, usage);
  }

  /** @param {GPUBuffer} buffer */
  giveBack(buffer) {
    if (this.#owned.has(buffer)) this.#spare.add(buffer);
  }

  /**
   * Borrows these very buffers again, if all are free.
   * @param {GPUBuffer[]} buffers
   */
  reclaim(buffers) {
    return buffers.every((buffer) => this.#spare.has(buffer)) && buffers.every((buffer) => this.#spare.delete(buffer));
  }

  /**
   * @param {string} code
   * @param {() => GPUPipelineLayout | "auto"} layout
   */
  pipeline(code, layout) {
    let pipeline = this.#pipelines.get(code);
    if (!pipeline) {
      const module = this.device.createShaderModule({ code });
      pipeline = this.device.createComputePipelineAsync({ layout: layout(), compute: { module } }).catch((error) => {
        const failure = deviceError(`a shader did not compile (${code.split("\n")[0]}): ${reasonOf(error)}`);
        throw this.end.error ?? Object.assign(failure, { isShader: true });
      });
      this.#pipelines.set(code, pipeline);
    }
    return pipeline;
  }

  /**
   * WebGPU drops work that it objects to, and would leave the last run's results. So all work passes through here.
   * The promise rejects if it failed. Scopes belong to the device, so `work` must not wait.
   * @param {() => void} work
   */
  checked(work) {
    return this.checkedValue(work)[1];
  }

  /**
   * @template T
   * @param {() => T} work
   * @returns {[T, Promise<void>]}
   */
  checkedValue(work) {
    const { device } = this;
    if (this.end.error) throw this.end.error;
    device.pushErrorScope("out-of-memory");
    device.pushErrorScope("validation");
    let value, scopes;
    try {
      value = work();
    } finally {
      scopes = [device.popErrorScope(), device.popErrorScope()].map((scope) => scope.catch((error) => error));
    }
    const verdict = Promise.all(scopes).then(([invalid, full]) => {
      if (this.end.error) throw this.end.error;
      if (full) throw (this.end.error = deviceError(`the GPU is out of memory: ${full.message}`));
      if (invalid) throw deviceError(`WebGPU refused the work: ${invalid.message}`);
    });
    return [value, verdict];
  }

  /** @param {Command[]} commands */
  submit(commands) {
    this.device.queue.submit([this.recorded(commands)]);
  }

  /**
   * Submits a run's commands. Recording takes about as long as a small model's kernels, so where a run repeats the
   * last, the next one's are recorded while the GPU works.
   * @param {Command[]} commands
   * @param {boolean} [isQueued] The GPU is busy, so parts would gain nothing.
   */
  execute(commands, isQueued) {
    if (isQueued) return this.submit(commands);
    const count = Math.round(Math.min(commands.length / PART_LENGTH, 8)) || 1;
    const repeating = [];
    const before = this.#ahead;
    this.#ahead = [];
    for (let i = 0; i < count; i++) {
      const part = commands.slice((i * commands.length) / count, ((i + 1) * commands.length) / count);
      const [last = [], ready] = before[i] ?? [];
      const repeats = last.length === part.length && part.every((x, j) => x === last[j] || isSame(x, last[j]));
      this.device.queue.submit([(repeats && ready) || this.recorded(part)]);
      this.#ahead.push([part]);
      if (repeats) repeating.push(this.#ahead[i]);
    }
    this.#recordAhead(repeating);
  }

  /**
   * One part in each task, so that results which come meanwhile are not held up.
   * @param {[Command[], GPUCommandBuffer?][]} parts
   */
  async #recordAhead(parts) {
    for (const part of parts) {
      await nextTask();
      if (this.#ahead.includes(part)) part[1] = this.recorded(part[0]);
    }
  }

  /** Waits for all work so far. */
  finish() {
    return this.poller.hurried(this.device.queue.onSubmittedWorkDone());
  }

  /**
   * @param {Command[]} commands
   * @param {GPUComputePassDescriptor} [descriptor] For each run of dispatches.
   */
  recorded(commands, descriptor) {
    const encoder = this.device.createCommandEncoder();
    let pass, pipeline;
    for (const command of commands) {
      if (command.step) {
        pass ??= encoder.beginComputePass(descriptor);
        if (command.pipeline !== pipeline) pass.setPipeline((pipeline = command.pipeline));
        pass.setBindGroup(0, command.group);
        pass.dispatchWorkgroups(command.x, command.y);
      } else {
        pass?.end();
        pass = pipeline = undefined;
        encoder.copyBufferToBuffer(command.from, 0, command.to, command.offset, command.size);
      }
    }
    pass?.end();
    return encoder.finish();
  }

  /**
   * Maps a borrowed buffer once the work is done, shows `read` its bytes, and gives it back.
   * @template T
   * @param {GPUBuffer} staging
   * @param {Promise<unknown> | undefined} work
   * @param {(bytes: ArrayBuffer) => T} read
   * @param {number} size
   * @param {boolean} [isUrgent]
   */
  async collect(staging, work, read, size, isUrgent) {
    // It is awaited later, and must not count as unhandled meanwhile.
    work?.catch(() => {});
    try {
      try {
        await this.poller.hurried(staging.mapAsync(1, 0, size), isUrgent);
      } catch (error) {
        // A device's loss is announced a little after its buffers fail.
        await Promise.allSettled([work, sleep(20)]);
        throw this.end.error ?? deviceError(`the GPU did not finish a run: ${reasonOf(error)}`);
      }
      if (work) await work;
      if (this.end.error) throw this.end.error;
      return read(staging.getMappedRange(0, size));
    } finally {
      staging.unmap();
      this.giveBack(staging);
    }
  }

  dispose() {
    this.end.error = disposedError();
    for (const resource of this.#owned) this.free(resource);
    this.#spare.clear();
    this.#pipelines.clear();
    this.latest = null;
    this.#ahead = [];
  }
}

/** @type {(a: any, b: any) => boolean} */
const isSame = (a, b) =>
  a.group
    ? a.group === b.group && a.x === b.x && a.y === b.y
    : a.from === b.from && a.to === b.to && a.offset === b.offset && a.size === b.size;

/** @param {{error: Error | null}} end */
const lossHandler =
  (end) =>
  (/** @type {GPUDeviceLostInfo} */ { message, reason }) => {
    end.error ??= deviceError(`the GPU device was lost (${message || reason}). Load the model again.`);
  };
