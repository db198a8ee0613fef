// A loaded model, which queues its runs and finds the plan for each.

/** @import { Drawing, Feed, Loaded, Marks, Executor, Run } from "./formats.js" */

import { checkedDrawings, shown } from "./drawing.js";
import { inputError, modelError, quoted, reasonOf } from "./errors.js";
import { OVERFLOW, mark } from "./executor.js";
import { checkedFeeds, detach } from "./feeds.js";
import { publicFields } from "./load.js";
import { checkedOptions, isName } from "./options.js";
import { imported } from "./patience.js";

// Enough to keep the GPU busy, while each holds memory for its results.
const MOST_IN_FLIGHT = 4;

/**
 * What a caller asks of a run. One that is `rehearsing` leaves the state as it is.
 * @typedef {Pick<Run, "kept" | "drawn" | "marks" | "checks" | "saved"> & {rehearsing: boolean, readsNothing: boolean}} Request
 */

/** @typedef {{outputs: Record<string, any>, executor: Executor, run: Run, feeds: Map<string, Feed>}} Finished */

export class LocalModel {
  #gpu;
  #model;
  #variant;
  #plain;
  #loading;
  #reseed;
  #profiler;
  /** @type {Marks | undefined} */
  #firstRun;
  /** @type {Promise<unknown>} Settles once every earlier run has been submitted. */
  #turn = Promise.resolve();
  #waiting = 0;
  /** @type {Set<Promise<unknown>>} */
  #inFlight = new Set();
  /** @type {Run["replay"]} Of the last run that succeeded. */
  #replay;

  /** @param {Loaded} loaded */
  constructor(loaded) {
    ({ gpu: this.#gpu, model: this.#model, variant: this.#variant, plain: this.#plain } = loaded);
    ({ marks: this.#loading, reseed: this.#reseed } = loaded);
    [this.#profiler] = loaded.files.files[loaded.files.code[1]];
    Object.assign(this, publicFields(loaded));
  }

  /**
   * @param {any} given
   * @param {unknown} [options]
   */
  async run(given, options) {
    if (options === undefined) return (await this.#run(given, [])).outputs;
    const { keep, draw } = checkedOptions("run", options);
    const [drawn, names] = [checkedDrawings(draw), this.#model.outputs.map(({ name }) => name)];
    const kept = keep === true ? names : [keep || []].flat();
    const unknown = [...kept, ...drawn.keys()].find((name) => !names.includes(name));
    if (unknown !== undefined) {
      throw inputError(`the model has no output ${quoted(unknown)}. Its outputs are ${names.map(quoted).join(", ")}.`);
    }
    return shown((await this.#run(given, [], false, kept, drawn)).outputs, drawn);
  }

  /**
   * @param {any} given
   * @param {{runs?: number}} [options]
   */
  async profile(given, options) {
    const { runs } = checkedOptions("profile", options);
    const { profile } = await imported(this.#profiler, {}).catch((error) => {
      throw modelError(reasonOf(error));
    });
    /** @type {import("./profile.js").Subject} */
    const subject = [
      this.#gpu,
      this.#model,
      (marks) => this.#run(given, marks, true),
      (work) => this.#inTurn(work),
      () => [this.#loading, this.#firstRun],
    ];
    return profile(subject, runs);
  }

  reset() {
    // If the device has failed, the next run says so.
    if (this.#gpu.state.length)
      this.#inTurn(async () => Promise.all([this.#reseed(), this.#gpu.reset()])).catch(() => {});
  }

  dispose() {
    this.#replay = undefined;
    this.#gpu.dispose();
  }

  /**
   * Starts `work` at once if nothing is ahead of it. The next one starts when it has settled.
   * @template T
   * @param {() => Promise<T>} work
   */
  #inTurn(work) {
    const result = this.#waiting++ ? this.#turn.then(work) : work();
    const done = () => this.#waiting--;
    this.#turn = result.then(done, done);
    return result;
  }

  /**
   * @param {any} given
   * @param {Marks} marks
   * @param {boolean} rehearsing
   * @param {string[]} kept
   * @param {Map<string, Drawing>} drawn
   */
  async #run(given, marks, rehearsing = false, kept = [], drawn = new Map()) {
    const gpu = this.#gpu;
    mark(marks, "checking inputs");
    if (gpu.end.error) throw gpu.end.error;
    const feeds = checkedFeeds(this.#model, given, gpu);
    const isAlone = !this.#waiting && !this.#inFlight.size;
    const replayed = isAlone && !kept.length && !drawn.size && this.#replay?.(feeds, marks);
    if (replayed) return await replayed;
    const readsNothing = this.#model.outputs.every(({ name }) => kept.includes(name) || drawn.has(name));
    /** @type {Request} */
    const request = { kept, drawn, marks, checks: [], saved: new Map(), rehearsing, readsNothing };
    const { checks } = request;
    const { isOpen, executors, listing } = this.#variantFor(request);
    const [first] = executors;
    /** @type {unknown[]} */
    const copies = [];
    const mayChangePlan =
      !isOpen || (listing.plans.length > 1 && (first.waits || isName(first.bind(this.#withState(feeds), this.#model))));
    if (
      this.#waiting ||
      this.#inFlight.size >= MOST_IN_FLIGHT ||
      mayChangePlan ||
      [...feeds.values()].some(gpu.needsCopy)
    ) {
      detach(feeds, (feed) => {
        const to = gpu.snapshot(feed, checks);
        copies.push(to);
        return to;
      });
    }
    const submitted = this.#inTurn(async () => {
      /** @type {ImageBitmap[]} */
      const bitmaps = [];
      try {
        while (this.#inFlight.size >= MOST_IN_FLIGHT) await Promise.race(this.#inFlight);
        for (const { fitted } of feeds.values()) {
          if (!(fitted?.image instanceof Promise)) continue;
          fitted.image = await fitted.image.catch((error) => {
            throw inputError(`a picture cannot be read: ${reasonOf(error)}`);
          });
          bitmaps.push(fitted.image);
        }
        return await this.#submit(feeds, request);
      } finally {
        copies.forEach((copy) => gpu.giveBack(copy));
        bitmaps.forEach((bitmap) => bitmap.close());
      }
    });
    const result = await submitted.then(({ finished }) => finished).finally(() => this.#giveBack(request));
    mark(marks, "");
    this.#firstRun ??= marks;
    return result;
  }

  /** @param {Request} request */
  #giveBack({ saved }) {
    saved?.forEach(({ buffer }) => this.#gpu.giveBack(buffer));
  }

  /** @param {Map<string, Feed>} feeds */
  #withState(feeds) {
    return new Map([...feeds, ...this.#gpu.state.map((state) => /** @type {[string, Feed]} */ ([state.name, state]))]);
  }

  /**
   * Only a read-back tells whether half precision was enough, so a run that draws and reads nothing goes without it.
   * @param {Request} request
   */
  #variantFor({ drawn, readsNothing }) {
    const rounds = this.#variant.executors.some((executor) => executor.rounds);
    return rounds && drawn.size && readsNothing ? this.#plain : this.#variant;
  }

  /**
   * Finds the plan for the inputs and for what is read back, and submits it. Unless it reads, that takes no wait.
   * @param {Map<string, Feed>} given
   * @param {Request} request
   * @returns {Promise<{finished: Promise<Finished>}>}
   */
  async #submit(given, request) {
    const [gpu, variant, { marks }] = [this.#gpu, this.#variantFor(request), request];
    if (!variant.isOpen) await variant.start();
    const feeds = this.#withState(given);
    /** @param {unknown} error */
    const repeat = (error) => {
      if (error !== OVERFLOW) throw error;
      this.#variant = this.#plain;
      this.#replay = undefined;
      return this.#submit(new Map([...given, ...(request.saved ?? [])]), request);
    };
    /** @type {Int32Array[]} */
    let observed = [];
    let problem = "";
    const tried = new Set();
    for (;;) {
      mark(marks, "choosing a plan");
      const { executors } = variant;
      const executor = executors.find((other) => !tried.has(other));
      if (!executor) {
        if (executors.length === variant.listing.plans.length) throw inputError(problem);
        await variant.fetchPlans();
        continue;
      }
      tried.add(executor);
      const symbols = executor.bind(feeds, this.#model);
      if (typeof symbols === "string") problem ||= symbols;
      if (typeof symbols === "string" || !executor.expects(observed, symbols)) continue;
      if (!executor.isCompiled) {
        mark(marks, "compiling shaders");
        await executor.compile();
      }
      const isAwaited = !request.readsNothing && !this.#inFlight.size;
      /** @type {Run} */
      const run = { ...request, symbols, isAwaited, commands: [], executed: [], observed: [] };
      let results;
      try {
        let refusal;
        ({ refusal, results } = await executor.run(feeds, run, this.#model.outputs));
        if (!results) {
          [observed, problem] = [run.observed, refusal];
          continue;
        }
        // A run that fails must not advance the state, and only its results tell. Nor may a repeated one share a plan
        // that waits with a later run.
        if (gpu.state.length || (executor.rounds && executor.waits)) await results;
      } catch (error) {
        return repeat(error);
      }
      if (gpu.state.length && !request.rehearsing) executor.advance(symbols);
      // The next run's data is likely to be like this one's. Plans that differ only in size keep their order.
      if (run.observed.length) executors.unshift(...executors.splice(executors.indexOf(executor), 1));
      const leave = () => this.#inFlight.delete(settled);
      /** @type {Promise<unknown>} */
      const settled = Promise.all([results, request.readsNothing && gpu.finish()]).then(leave, leave);
      this.#inFlight.add(settled);
      const repeated = async (/** @type {unknown} */ error) => (await repeat(error)).finished;
      const succeeded = (/** @type {Record<string, any>} */ outputs) => {
        if (variant === this.#variant && !gpu.state.length) this.#replay = replay;
        return { outputs, executor, run, feeds: given };
      };
      /** @type {NonNullable<Run["replay"]>} */
      const replay = (next, marks) => {
        request.marks = marks;
        const finished = run.replay?.(next, marks)?.then(succeeded, repeated);
        return executor.rounds ? finished?.finally(() => this.#giveBack(request)) : finished;
      };
      return { finished: results.then(succeeded, repeated) };
    }
  }
}
