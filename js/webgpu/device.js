// The device that models share, and one model's use of it.

/** @import { Command } from "../formats.js" */

import { deviceError, disposedError, reasonOf } from "../errors.js";

// Node has no GPUBufferUsage unless the user installs it.
export const USAGE = { read: 1 | 8, source: 4, uniform: 64 | 8, storage: 128 | 8 | 4, ticks: 512 | 4 };

const GRID_WIDTH = 32768;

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
  // Neither is needed: they serve profiles, and inputs much larger than the example.
  const requiredFeatures = /** @type {GPUFeatureName[]} */ (["timestamp-query"].filter((x) => adapter.features.has(x)));
  const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
  const requiredLimits = { maxBufferSize, maxStorageBufferBindingSize };
  return adapter.requestDevice({ requiredFeatures, requiredLimits }).catch((error) => {
    throw deviceError(`the WebGPU device could not be opened: ${reasonOf(error)}`);
  });
}

/** Owns everything that a model makes on the device. */
export class Gpu {
  /** @type {Set<GPUBuffer | GPUTexture | GPUQuerySet>} */
  #owned = new Set();
  /** @type {GPUBuffer[]} */
  #spare = [];
  /** @type {Map<string, Promise<GPUComputePipeline>>} */
  #pipelines = new Map();
  /** @type {[Command[], GPUCommandBuffer | null]} */
  #ahead = [[], null];

  /** @param {GPUDevice} device */
  constructor(device) {
    this.device = device;
    /** Why nothing more can run. It is an object of its own, so that a long-lived device does not keep the model. */
    this.end = { error: /** @type {Error | null} */ (null) };
    device.lost.then(lossHandler(this.end));
  }

  /**
   * @template {GPUBuffer | GPUTexture | GPUQuerySet} T
   * @param {T} resource
   */
  own(resource) {
    this.#owned.add(resource);
    return resource;
  }

  /** @param {GPUBuffer | GPUTexture | GPUQuerySet | undefined} resource */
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
    const fitting = this.#spare.filter((buffer) => buffer.usage === usage).sort((a, b) => a.size - b.size);
    const found = fitting.find((buffer) => buffer.size >= size) ?? fitting[0];
    this.#spare = this.#spare.filter((buffer) => buffer !== found);
    if (found?.size >= size) return found;
    this.free(found);
    return this.allocate(Math.ceil(Math.max(size, 1.5 * (found?.size ?? 0), 1) / 256) * 256, usage);
  }

  /** @param {GPUBuffer} buffer */
  giveBack(buffer) {
    if (this.#owned.has(buffer)) this.#spare.push(buffer);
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
        throw this.end.error ?? deviceError(`a shader did not compile (${code.split("\n")[0]}): ${reasonOf(error)}`);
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

  /**
   * Submits groups of commands. With `queries`, each group is timed, and must hold no copy.
   * @param {Command[][]} groups
   * @param {GPUQuerySet} [queries]
   * @param {GPUBuffer} [ticks]
   */
  submit(groups, queries, ticks) {
    this.device.queue.submit([this.#recorded(groups, queries, ticks)]);
  }

  /**
   * Submits a run's commands. Recording takes about as long as a small model's kernels, so where a run repeats the
   * last, the next one's are recorded while the GPU works.
   * @param {Command[]} commands
   */
  execute(commands) {
    const [last, ready] = this.#ahead;
    /** @type {(command: any, i: number) => boolean} */
    const isSame = ({ group, pipeline, x, y, from, to, offset, size }, i) => {
      /** @type {any} */
      const other = last[i];
      return group
        ? group === other.group && pipeline === other.pipeline && x === other.x && y === other.y
        : from === other.from && to === other.to && offset === other.offset && size === other.size;
    };
    const repeats = last.length === commands.length && commands.every(isSame);
    this.device.queue.submit([(repeats && ready) || this.#recorded([commands])]);
    this.#ahead = [commands, repeats ? this.#recorded([commands]) : null];
  }

  /**
   * @param {Command[][]} groups
   * @param {GPUQuerySet} [queries]
   * @param {GPUBuffer} [ticks]
   */
  #recorded(groups, queries, ticks) {
    const encoder = this.device.createCommandEncoder();
    groups.forEach((commands, i) => {
      let pass;
      const ends = { beginningOfPassWriteIndex: 2 * i, endOfPassWriteIndex: 2 * i + 1 };
      for (const command of commands) {
        if (command.step) {
          pass ??= encoder.beginComputePass(queries && { timestampWrites: { querySet: queries, ...ends } });
          pass.setPipeline(command.pipeline);
          pass.setBindGroup(0, command.group);
          pass.dispatchWorkgroups(command.x, command.y);
        } else {
          pass?.end();
          pass = undefined;
          encoder.copyBufferToBuffer(command.from, 0, command.to, command.offset, command.size);
        }
      }
      pass?.end();
    });
    if (queries && ticks) encoder.resolveQuerySet(queries, 0, 2 * groups.length, ticks, 0);
    return encoder.finish();
  }

  /**
   * Maps a borrowed buffer once the work is done, shows `read` its bytes, and gives it back.
   * @template T
   * @param {GPUBuffer} staging
   * @param {Promise<unknown>} work
   * @param {(bytes: ArrayBuffer) => T} read
   */
  async collect(staging, work, read) {
    const [mapped, done] = await Promise.allSettled([staging.mapAsync(1), work]);
    try {
      if (mapped.status === "rejected") {
        // A device's loss is announced a little after its buffers fail.
        await new Promise((wake) => setTimeout(wake, 20));
        throw this.end.error ?? deviceError(`the GPU did not finish a run: ${reasonOf(mapped.reason)}`);
      }
      if (this.end.error) throw this.end.error;
      if (done.status === "rejected") throw done.reason;
      return read(staging.getMappedRange());
    } finally {
      staging.unmap();
      this.giveBack(staging);
    }
  }

  dispose() {
    this.end.error = disposedError();
    for (const resource of this.#owned) this.free(resource);
    this.#spare = [];
    this.#pipelines.clear();
    this.#ahead = [[], null];
  }
}

/** @param {{error: Error | null}} end */
const lossHandler =
  (end) =>
  (/** @type {GPUDeviceLostInfo} */ { message, reason }) => {
    end.error ??= deviceError(`the GPU device was lost (${message || reason}). Load the model again.`);
  };
