// One sequence's caches on the GPU, and the steps that extend them. Each step takes its token from the one before on
// the GPU, so several are submitted before the first is read.

/** @import { Decoding, Feed, Loaded, Port, Run, Symbols } from "../formats.js" */
/** @import { BufferExecutor } from "../webgpu/executor.js" */
/** @import { WebGpu } from "../webgpu/gpu.js" */

import { inputError, quoted } from "../errors.js";
import { OVERFLOW } from "../executor.js";
import { countOf, resolve, roundedUp } from "../sizes.js";
import { ENGINE } from "../webgpu/polling.js";

/**
 * One call of `generate`. `tokens` grows as they are picked, and `left` more are wanted.
 * @typedef {object} Job
 * @property {number[]} tokens
 * @property {number} left
 * @property {Map<string, Feed>} picking The settings and the seed.
 * @property {Map<string, Feed>} lasting The inputs that hold for the whole sequence.
 * @property {AbortSignal} [signal]
 * @property {number} [reused]
 */

// A prompt makes room for this many tokens of its answer, so that no step has to move the caches.
const RESERVED = 1024;
// Chromium reports finished work about every 3 ms, so short steps need a longer queue. Steps that are queued past the
// end are wasted, so it is kept only while a step gets through it in this time.
const QUICK_MS = 20;

/** @type {(port: Port, symbols: Symbols) => number[]} */
const shapeOf = (port, symbols) => port.shape.map((size) => resolve(size, symbols));

/** @type {(port: Port, shape: number[]) => number} */
const bytesOf = ({ stored }, shape) => countOf(shape) * (WIDTHS[stored.at(-1) ?? ""] ?? 1);
/** @type {Record<string, number>} By a dtype's last character. */
const WIDTHS = { 6: 2, 2: 4, 4: 8 };

export class Sequence {
  #gpu;
  #loaded;
  #variant;
  /** @type {Decoding} */
  #facts;
  /** @type {Map<string, {shape: number[], buffer?: GPUBuffer}>} The picked token is here too. */
  #state = new Map();
  /** @type {number[]} The caches hold the first `#length` of these, once the pending picks have been added. */
  #known = [];
  #length = 0;
  #isLong = false;
  #isQuick = false;
  /** @type {Promise<number>[]} */
  #pending = [];
  /** @type {Job | undefined} Whose tokens those are. */
  #job;
  /** @type {Promise<unknown>} */
  #turn = Promise.resolve();

  /** @param {Loaded} loaded */
  constructor(loaded) {
    this.#loaded = loaded;
    this.#gpu = /** @type {WebGpu} */ (loaded.gpu);
    this.#variant = loaded.variant;
    this.#facts = /** @type {Decoding} */ (loaded.model.decoding);
  }

  /**
   * Adds the next token to the job's. Nothing is held between calls, so a job may be dropped, or take turns with others.
   * @param {Job} job
   */
  pick(job) {
    const result = this.#turn.then(() => this.#safely(job));
    this.#turn = result.catch(() => {});
    return result;
  }

  /**
   * @param {Job} job
   * @returns {Promise<number>}
   */
  async #safely(job) {
    job.signal?.throwIfAborted();
    try {
      if (!this.#variant.isOpen) await this.#variant.start();
      return await this.#next(job);
    } catch (error) {
      // The caches may hold anything now.
      [this.#job, this.#length, this.#pending] = [undefined, 0, []];
      if (error !== OVERFLOW) throw error;
      this.#variant = this.#loaded.plain;
      return this.#safely(job);
    }
  }

  /** @param {Job} job */
  async #next(job) {
    const { rewinds, shortContext } = this.#facts;
    /** @param {number} length */
    const isLong = (length) => length > (shortContext ?? Infinity);
    if (job !== this.#job || isLong(job.tokens.length) !== this.#isLong)
      await this.#read(job, isLong(job.tokens.length));
    // A state that cannot be rewound must not go on past the end token, or the next turn of a chat could not use it.
    const most = Math.min(job.left, rewinds ? (this.#isQuick ? 6 : 3) : 2);
    while (this.#pending.length < most && isLong(this.#length + 1) === this.#isLong) await this.#submit(job);
    const token = /** @type {number} */ (await this.#pending.shift());
    this.#known.push(token);
    job.tokens.push(token);
    job.left--;
    return token;
  }

  /**
   * Reads those of the job's tokens that the caches lack. The last is always read, as its logits are not kept.
   * @param {Job} job
   * @param {boolean} isLong
   */
  async #read(job, isLong) {
    const { tokens, lasting, signal } = job;
    const { chunk, growing, rewinds } = this.#facts;
    try {
      this.#known.push(...(await Promise.all(this.#pending.splice(0))));
    } catch {
      // That was another job's failure, which it will meet again.
      this.#length = 0;
    }
    let kept = 0;
    const most = lasting.size || isLong !== this.#isLong ? 0 : Math.min(this.#length, tokens.length - 1);
    while (kept < most && this.#known[kept] === tokens[kept]) kept++;
    const caches = growing.flatMap((name) => this.#state.get(name) ?? []);
    if (kept < this.#length && !(rewinds && caches.every(({ shape }) => shape[1] === this.#length))) kept = 0;
    if (kept && kept < this.#length) for (const { shape } of caches) shape[1] = kept;
    [this.#job, this.#known, this.#length, this.#isLong] = [job, [...tokens], kept, isLong];
    job.reused ??= kept;
    while (this.#length < tokens.length) {
      await this.#pending.shift();
      signal?.throwIfAborted();
      await this.#submit(job, tokens.slice(this.#length, this.#length + chunk));
    }
  }

  /**
   * @param {Job} job
   * @param {number[]} [tokens] Default: the one picked last.
   */
  async #submit(job, tokens) {
    const gpu = this.#gpu;
    const { names, state, context } = this.#facts;
    const count = tokens?.length ?? 1;
    /** @type {Map<string, Feed>} */
    const feeds = new Map(this.#length ? this.#state : state.map((name) => [name, { shape: [1, 0] }]));
    if (!this.#length) {
      gpu.reset();
      for (const first of gpu.state) feeds.set(first.name, first);
      for (const [name, feed] of job.lasting) feeds.set(name, feed);
    }
    for (const [name, feed] of job.picking) feeds.set(name, feed);
    feeds.set(names.isLong, { shape: [1], data: Int32Array.of(+this.#isLong) });
    const picked = /** @type {Feed} */ (this.#state.get(names.next));
    feeds.set(names.tokens, tokens ? { shape: [1, count], data: Int32Array.from(tokens) } : picked);
    const reserved = tokens ? Math.min(job.tokens.length + Math.min(job.left, RESERVED), context) : 0;
    let problem = "";
    for (const executor of /** @type {BufferExecutor[]} */ (this.#variant.executors)) {
      const symbols = executor.bind(feeds, this.#loaded.model);
      if (typeof symbols === "string") {
        problem = symbols;
        continue;
      }
      // A decoder's plans read nothing back that they could refuse.
      const { results } = await this.#run(executor, feeds, symbols, Math.max(reserved / (this.#length + count), 1));
      const due = performance.now() + QUICK_MS;
      const token = /** @type {Promise<any>} */ (results).then(({ next }) => {
        this.#isQuick = ENGINE === "Chrom" && performance.now() < due;
        return next.data[0];
      });
      // It is awaited later, if at all, and must not count as unhandled meanwhile.
      token.catch(() => {});
      this.#pending.push(token);
      this.#length += count;
      return;
    }
    const cause = job.lasting.size && !this.#length ? problem : "the model itself may end there.";
    throw inputError(`the export has no plan for ${count} tokens after ${this.#length}: ${cause}`);
  }

  /**
   * @param {BufferExecutor} executor
   * @param {Map<string, Feed>} feeds
   * @param {Symbols} symbols
   * @param {number} room How many times its new size a cache is to have room for.
   */
  async #run(executor, feeds, symbols, room) {
    const [gpu, state] = [this.#gpu, this.#state];
    const { inPlace, carried } = portsOf(executor);
    /** @type {(GPUBuffer | undefined)[]} They are destroyed once the commands that read them have been submitted. */
    const outgrown = [];
    /** @type {Run} */
    const run = {
      ...{ symbols, marks: [], kept: [], drawn: new Map(), commands: [], executed: [], checks: [], observed: [] },
      isQueued: true,
      ending() {
        for (const port of carried) {
          const shape = shapeOf(port, symbols);
          const size = roundedUp(bytesOf(port, shape), 4);
          let to = state.get(port.name)?.buffer;
          if (!to || to.size < size) {
            outgrown.push(to);
            to = gpu.allocate(roundedUp(to ? 1.5 * size : size + 1, 16));
          }
          if (port.buffer !== null)
            run.commands.push({ from: executor.buffer(port.buffer, symbols), to, offset: 0, size });
          state.set(port.name, { shape, buffer: to });
        }
      },
    };
    for (const alike of inPlace) {
      const shape = shapeOf(alike[0], symbols);
      const needed = roundedUp(bytesOf(alike[0], shape), 16);
      for (const port of alike) {
        const feed = /** @type {Feed} */ (feeds.get(port.name));
        const wanted = Math.min(shape[1] === feed.shape[1] ? needed : needed * room, gpu.longestBinding);
        if (needed > wanted)
          throw inputError(`${quoted(port.name)} grows to ${needed} bytes, but this device binds ${wanted}.`);
        let buffer = state.get(port.name)?.buffer;
        if (!buffer || buffer.size < wanted) buffer = this.#grown(buffer, wanted, run);
        state.set(port.name, { shape, buffer });
        executor.held[Number(port.buffer)] = buffer;
        // At the start, an input that lasts is copied there.
        if (this.#length) feeds.set(port.name, { shape: feed.shape });
      }
    }
    try {
      return await executor.run(feeds, run, [{ name: "next", port: this.#facts.names.next }]);
    } finally {
      for (const buffer of outgrown) gpu.free(buffer);
    }
  }

  /**
   * A buffer with the same content, and at least twice as large.
   * @param {GPUBuffer | undefined} from
   * @param {number} size
   * @param {Run} run
   */
  #grown(from, size, run) {
    const gpu = this.#gpu;
    const [buffer, work] = gpu.checkedValue(() => {
      const to = gpu.allocate(Math.min(roundedUp(Math.max(size, 2 * (from?.size ?? 0)), 16), gpu.longestBinding));
      if (from && this.#length) gpu.submit([{ from, to, offset: 0, size: from.size }]);
      gpu.free(from);
      return to;
    });
    work.catch(() => {});
    run.checks.push(work);
    return buffer;
  }
}

/** @type {WeakMap<BufferExecutor, {inPlace: Port[][], carried: Port[]}>} */
const sorted = new WeakMap();

/**
 * The outputs that are their inputs, as they are or with more appended, and those that must be copied. The first
 * are in groups of one size, which each step then works out only once.
 * @param {BufferExecutor} executor
 */
function portsOf(executor) {
  let ports = sorted.get(executor);
  if (!ports) {
    const { inputs, outputs } = executor.plan;
    /** @param {Port} port */
    const stays = ({ name, buffer }) => buffer !== null && inputs.some((x) => x.name === name && x.buffer === buffer);
    /** @type {Record<string, Port[]>} */
    const groups = {};
    for (const port of outputs.filter(stays)) (groups[JSON.stringify([port.stored, port.shape])] ??= []).push(port);
    sorted.set(executor, (ports = { inPlace: Object.values(groups), carried: outputs.filter((port) => !stays(port)) }));
  }
  return ports;
}
