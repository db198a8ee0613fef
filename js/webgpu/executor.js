// Replays one plan on WebGPU: one submission a run, and one more for each value that it reads back.

/** @import { Command, Dispatch, Feed, Loop, Plan, Run, Step, Symbols } from "../formats.js" */
/** @import { WebGpu } from "./gpu.js" */

import { inputError, quoted } from "../errors.js";
import { arrayFor } from "../feeds.js";
import { BaseExecutor, READ_BACK, dispatchesIn, mark, refusalOf } from "../executor.js";
import { accepts, countOf, resolve, roundedUp } from "../sizes.js";
import { USAGE, gridOf } from "./device.js";
import { collectOutputs, readBack, resultOf } from "./outputs.js";
import { addPaced } from "./pacing.js";
import { PictureConverter } from "./picture_converter.js";
import { Staging } from "./staging.js";

const WAITING = "waiting for the GPU";

export class BufferExecutor extends BaseExecutor {
  /** @type {GPUBuffer[]} By their numbers. A decoder puts its caches here. */
  held = [];
  /** @type {Map<Dispatch, {changing: [number, GPUBuffer][], group: GPUBindGroup, count?: number, command?: Command}>} */
  #groups = new Map();
  /** @type {Map<string, GPUBindGroupLayout>} */
  #layouts = new Map();
  /** @type {GPUComputePipeline[]} */
  #pipelines = [];
  /** @type {Map<string, PictureConverter>} */
  #converters = new Map();
  /** @type {Symbols[]} For each buffer, the last run's symbols that it was found large enough for. */
  #fitted = [];
  /** @type {GPUBuffer | undefined} */
  #uniform;
  /** @type {string | undefined} */
  #published;
  /** @type {[string, Command[], Run["executed"]] | undefined} The last run's symbols, and what its steps came to. */
  #last;
  /** Each list of symbols that a step takes has a slice of one uniform buffer. */
  #slices;
  #sliceWords;
  #words;
  #staging;

  /**
   * @param {WebGpu} gpu
   * @param {Plan} plan
   */
  constructor(gpu, plan) {
    super(plan);
    this.gpu = gpu;
    this.#staging = new Staging(gpu);
    const lists = dispatchesIn(plan.steps).map((step) => step.symbols);
    this.#slices = new Map(lists.filter(({ length }) => length).map((list) => [String(list), list]));
    // A slice starts at a multiple of 256 bytes.
    this.#sliceWords = lists.reduce((most, { length }) => Math.max(most, roundedUp(length, 64)), 0);
    this.#words = new Int32Array(this.#slices.size * this.#sliceWords);
  }

  /** @param {Dispatch} step */
  async compileStep(step) {
    const { gpu } = this;
    const layout = () => gpu.device.createPipelineLayout({ bindGroupLayouts: [this.#layout(step)] });
    this.#pipelines[step.shader] = await gpu.pipeline(this.plan.shaders[step.shader], layout);
  }

  /**
   * Buffers only grow, and are bound again only then.
   * @param {number} number
   * @param {Symbols} symbols
   */
  buffer(number, symbols) {
    if (this.#fitted[number] === symbols) return this.held[number];
    const { gpu } = this;
    const described = this.plan.buffers[number];
    if (described.role === "weight") return gpu.weights[described.weight];
    const needed = resolve(described.bytes, symbols);
    const present = this.held[number];
    if (present?.size >= needed) {
      this.#fitted[number] = symbols;
      return present;
    }
    const limit = gpu.longestBinding;
    if (needed > limit) {
      throw inputError(
        `the inputs are too large: ${described.name} takes ${needed} bytes, and this device binds ${limit}.`,
      );
    }
    gpu.free(present);
    this.#last = undefined;
    const size = Math.max(needed, Math.floor(Math.min(1.5 * (present?.size ?? 0), limit) / 16) * 16);
    return (this.held[number] = gpu.allocate(size));
  }

  /**
   * Submits a run. It gives the promise of the results, or else why the plan does not hold for what it read back.
   * @param {Map<string, Feed>} feeds
   * @param {Run} run
   * @param {{name: string, port: string}[]} outputs
   */
  async run(feeds, run, outputs) {
    const { gpu } = this;
    const { marks, checks } = run;
    const steps = this.#executeAll(run);
    /** @type {Int32Array | undefined} */
    let words;
    let source = "";
    for (;;) {
      const [stop, work] = gpu.checkedValue(() => {
        if (words) mark(marks, "recording");
        else this.#upload(feeds, run);
        const { done, value } = steps.next(/** @type {Int32Array} */ (words));
        if (done && !value) return null;
        if (done) run.ending?.();
        const collect = done
          ? collectOutputs(this, run, outputs)
          : readBack(this, run, [{ from: value.buffer, size: 4 * value.words }], ([bytes]) => new Int32Array(bytes));
        if (this.#last?.[2] === run.executed) run.replay = this.#replayOf(feeds, run, collect);
        this.#submit(run);
        return { collect, step: done ? null : value.step };
      });
      const allWork = Promise.all([work, ...checks]);
      if (!stop) {
        await allWork;
        return { refusal: refusalOf(source, words ?? []) };
      }
      mark(marks, stop.step ? READ_BACK + quoted((source = stop.step.source)) : WAITING);
      const collected = stop.collect(allWork);
      if (!stop.step) return { refusal: "", results: collected };
      words = /** @type {Int32Array} */ (await collected);
      if (stop.step.op === "read") run.observed.push(words);
    }
  }

  /**
   * A small model's run is bound by the host, and so by each line here. One from arrays to arrays can be repeated with
   * the same commands on the same buffers. WebGPU has accepted those once, so they need no error scope.
   * @param {Map<string, Feed>} first
   * @param {Run} run
   * @param {import("./outputs.js").Collector} collect
   * @returns {Run["replay"]}
   */
  #replayOf(first, run, collect) {
    const [last, all, saved] = [this.#last, run.commands, run.saved ?? []];
    if (run.isQueued || run.kept.length || run.drawn.size) return;
    /** @type {[Command[], any[]] | undefined} */
    let parts;
    return (feeds, marks) => {
      for (const [name, { data, shape }] of feeds) {
        const before = /** @type {Feed} */ (first.get(name));
        if (!data || !before.data || `${shape}` !== `${before.shape}`) return;
      }
      const [commands, borrowed] = (parts ??= [
        all.filter((command) => command.step || command.from.usage !== USAGE.write),
        [/** @type {any} */ (all.at(-1))?.to, ...Array.from(saved, ([, { buffer }]) => buffer)],
      ]);
      if (last !== this.#last || !this.gpu.reclaim(borrowed)) return;
      [run.marks, run.saved, run.isAwaited] = [marks, undefined, true];
      this.#upload(feeds, run);
      run.commands = run.commands.concat(commands);
      this.#submit(run);
      mark(marks, WAITING);
      return collect();
    };
  }

  /** @param {Symbols} symbols */
  advance(symbols) {
    const copies = this.gpu.state.flatMap(({ name, buffer }) => {
      const { from, size } = resultOf(this, name, symbols);
      return from ? [{ from, to: buffer, offset: 0, size }] : [];
    });
    this.gpu.submit(copies);
  }

  /**
   * @param {Map<string, Feed>} feeds
   * @param {Run} run
   */
  #upload(feeds, { symbols, commands, saved, isAwaited, marks }) {
    mark(marks, "upload");
    const { queue } = this.gpu.device;
    for (const port of this.plan.inputs) {
      if (port.buffer === null) continue;
      const { shape, data, buffer, fitted } = /** @type {Feed} */ (feeds.get(port.name));
      const to = this.buffer(port.buffer, symbols);
      if (data) {
        const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
        const whole = bytes.length - (bytes.length % 4);
        const copy = isAwaited && this.#staging.stage(port.buffer, to, bytes.subarray(0, whole));
        if (copy) commands.push(copy);
        else queue.writeBuffer(to, 0, data.buffer, data.byteOffset, whole);
        if (whole < bytes.length)
          queue.writeBuffer(
            to,
            whole,
            Uint8Array.from([0, 1, 2, 3], (i) => bytes[whole + i]),
          );
      } else if (buffer) {
        const width = arrayFor(port).BYTES_PER_ELEMENT;
        commands.push({ from: buffer, to, offset: 0, size: roundedUp(countOf(shape) * width, 4) });
      } else if (fitted) {
        if (!this.#converters.has(port.name)) this.#converters.set(port.name, new PictureConverter(this.gpu));
        const converter = /** @type {PictureConverter} */ (this.#converters.get(port.name));
        const { workgroups, ...bound } = converter.convert(fitted, to);
        commands.push({ step: /** @type {any} */ (port), ...bound, ...gridOf(workgroups) });
      }
      if (this.rounds && saved) {
        // The run may have to be repeated, when the caller's own inputs have changed.
        const copy = saved.get(port.name)?.buffer ?? this.gpu.borrow(to.size, USAGE.storage);
        if (!saved.has(port.name)) commands.push({ from: to, to: copy, offset: 0, size: to.size });
        saved.set(port.name, { shape, buffer: copy });
      }
    }
    if (this.plan.checks.length) queue.writeBuffer(this.status(), 0, new Int32Array(2 * this.plan.checks.length));
    mark(marks, "recording");
  }

  /** Where kernels report an index that is out of range. */
  status() {
    return this.buffer(
      this.plan.buffers.findIndex(({ role }) => role === "status"),
      {},
    );
  }

  /**
   * A run of the last one's sizes has its commands too, unless it reads back, is paced, or has a decoder's caches.
   * @param {Run} run
   */
  *#executeAll(run) {
    const { commands } = run;
    const [symbols, start] = [JSON.stringify(run.symbols), commands.length];
    if (this.#last?.[0] === symbols) {
      [run.commands, run.executed] = [commands.concat(this.#last[1]), this.#last[2]];
      return true;
    }
    const holds = yield* this.#execute(this.plan.steps, run);
    if (!this.waits && commands === run.commands && !run.isQueued)
      this.#last = [symbols, commands.slice(start), run.executed];
    return holds;
  }

  /**
   * Adds the steps' commands. It yields each buffer of which it needs words, and is given those.
   * Returns false if a value is one that the plan does not hold for.
   * @param {Step[]} steps
   * @param {Run} run
   * @param {number} row Where a copy goes, in multiples of its size.
   * @returns {Generator<{buffer: GPUBuffer, words: number, step: Step & {source: string}}, boolean, Int32Array>}
   */
  *#execute(steps, run, row = 0) {
    const { symbols } = run;
    const submit = () => this.#submit(run);
    for (const step of steps) {
      if (step.op === "dispatch" || step.op === "copy") {
        const command =
          step.op === "dispatch"
            ? this.#call(step, symbols)
            : {
                from: this.buffer(step.source, symbols),
                to: this.buffer(step.destination, symbols),
                offset: row * resolve(step.bytes, symbols),
                size: resolve(step.bytes, symbols),
              };
        if (step.op === "copy") run.commands.push(command);
        // Some dispatches have workgroups only for long inputs, and an empty one costs the host as much as any.
        else if (command.step && command.x) addPaced(command, step, run, this.gpu.budget, submit);
        run.executed.push(command);
      } else if (step.op === "read") {
        const words = yield { buffer: this.buffer(step.buffer, symbols), words: step.expected.length, step };
        if (!accepts(step, words, symbols)) return false;
      } else if (step.op === "if" || step.op === "loop") {
        const condition = () => ({ buffer: this.buffer(Number(step.condition), symbols), words: 1, step });
        if (step.op === "if") yield* this.#execute((yield condition())[0] ? step.then : step.otherwise, run);
        else if (step.trips !== null) yield* this.#repeat(step, resolve(step.trips, symbols), run);
        else for (let count; (count = (yield condition())[0]);) yield* this.#repeat(step, count, run);
      }
    }
    return true;
  }

  /**
   * A long loop is submitted in parts, so that the GPU works while the rest is recorded.
   * @param {Loop} loop
   * @param {number} count
   * @param {Run} run
   */
  *#repeat({ body, stacks }, count, run) {
    for (let row = 0; row < count; row++) {
      yield* this.#execute(body, run);
      yield* this.#execute(stacks, run, row);
      if (run.commands.length > 1024) this.#submit(run);
    }
  }

  /** @param {Run} run */
  #submit(run) {
    const { gpu } = this;
    const symbols = this.#uniform && JSON.stringify(run.symbols);
    if (this.#uniform && symbols !== this.#published) {
      let at = 0;
      for (const list of this.#slices.values()) {
        // A number stands for itself.
        list.forEach((x, i) => (this.#words[at + i] = typeof x === "number" ? x : (run.symbols[x] ?? 1)));
        at += this.#sliceWords;
      }
      gpu.device.queue.writeBuffer(this.#uniform, 0, this.#words);
      this.#published = symbols;
    }
    gpu.execute(run.commands, run.isQueued);
    this.#staging.renew();
    run.commands = [];
    run.spent = 0;
  }

  /**
   * @param {Dispatch} step
   * @param {Symbols} symbols
   * @returns {Command}
   */
  #call(step, symbols) {
    let bound = this.#groups.get(step);
    if (!bound || bound.changing.some(([number, buffer]) => this.buffer(number, symbols) !== buffer)) {
      /** @type {[number, GPUBuffer][]} */
      const buffers = [...step.reads, ...step.writes].map((number) => [number, this.buffer(number, symbols)]);
      /** @type {GPUBufferBinding[]} */
      const resources = buffers.map(([, buffer]) => ({ buffer }));
      if (step.symbols.length) {
        const [size, place] = [4 * this.#sliceWords, [...this.#slices.keys()].indexOf(String(step.symbols))];
        this.#uniform ??= this.gpu.allocate(this.#words.byteLength, USAGE.uniform);
        resources.push({ buffer: this.#uniform, offset: size * place, size });
      }
      const entries = resources.map((resource, binding) => ({ binding, resource }));
      // Only an input, or a buffer of symbolic size, is ever replaced.
      const changing = buffers.filter(([number]) => {
        const { role, bytes = 0 } = /** @type {any} */ (this.plan.buffers[number]);
        return role === "input" || typeof bytes !== "number";
      });
      bound = { changing, group: this.gpu.device.createBindGroup({ layout: this.#layout(step), entries }) };
      this.#groups.set(step, bound);
    }
    const count = resolve(step.workgroups, symbols);
    if (count !== bound.count) {
      bound.command = {
        step,
        pipeline: this.#pipelines[step.shader],
        group: bound.group,
        ...gridOf((bound.count = count)),
      };
    }
    return /** @type {Command} */ (bound.command);
  }

  /** @param {Dispatch} step */
  #layout({ reads, writes, symbols }) {
    const types = [...reads.map(() => "read-only-storage"), ...writes.map(() => "storage")];
    if (symbols.length) types.push("uniform");
    let layout = this.#layouts.get(types.join());
    if (!layout) {
      const entries = /** @type {any} */ (types.map((type, binding) => ({ binding, visibility: 4, buffer: { type } })));
      this.#layouts.set(types.join(), (layout = this.gpu.device.createBindGroupLayout({ entries })));
    }
    return layout;
  }
}
