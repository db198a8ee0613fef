// A loaded model, which queues its runs and finds the plan for each.

/** @import { Backend, Feed, Files, Marks, Executor, Run } from "./formats.js" */

import { inputError, reasonOf } from "./errors.js";
import { checkedFeeds, detach } from "./feeds.js";
import { downloadPlan } from "./files.js";
import { checkedOptions } from "./options.js";
import { mark } from "./executor.js";
import { account, profileKernels, profileRuns, total } from "./profile.js";
import { countOf, resolve } from "./sizes.js";

// Enough to keep the GPU busy, while each holds memory for its results.
const MOST_IN_FLIGHT = 4;

/** @param {import("../src/anygpu/export/assets/interface.js").TensorInfo} tensor */
const shown = ({ name, dtype, shape }) => ({ name, dtype, shape: [...shape] });

export class LocalModel {
  #gpu;
  #model;
  #executors;
  #otherPlans;
  /** @type {Promise<unknown> | undefined} */
  #fetchingOthers;
  #loading;
  #reseed;
  /** @type {Marks | undefined} */
  #firstRun;
  /** @type {Promise<unknown>} Settles once every earlier run has been submitted. */
  #turn = Promise.resolve();
  #waiting = 0;
  /** @type {Set<Promise<unknown>>} */
  #inFlight = new Set();

  /**
   * @param {Files} files
   * @param {Backend} gpu
   * @param {Executor} executor
   * @param {Marks} loading
   * @param {() => Promise<void> | void} reseed Changes the first state of random operators.
   */
  constructor(files, gpu, executor, loading, reseed) {
    const { plan } = executor;
    this.#gpu = gpu;
    this.#model = plan.model;
    this.#executors = [executor];
    this.#otherPlans = files.plans.slice(1);
    this.#loading = loading;
    this.#reseed = reseed;
    this.backend = gpu.name;
    this.device = gpu.device;
    this.title = plan.model.title;
    this.inputs = plan.model.inputs.map(shown);
    this.outputs = plan.model.outputs.map(shown);
  }

  /**
   * @param {any} given
   * @param {{keep?: boolean | string[]}} [options]
   */
  async run(given, options) {
    return (await this.#run(given, checkedOptions("run", options).keep, false, [])).outputs;
  }

  /**
   * @param {any} given
   * @param {{runs?: number}} [options]
   */
  async profile(given, options) {
    const { runs } = checkedOptions("profile", options);
    const timed = async (/** @type {number} */ ms, /** @type {number} */ fewest) => {
      const taken = [];
      for (const end = performance.now() + ms; taken.length < fewest || performance.now() < end;) {
        /** @type {Marks} */
        const marks = [["", performance.now()]];
        const result = await this.#run(given, false, true, marks);
        mark(marks, "");
        taken.push({ ...result, marks, outputs: taken.length ? {} : result.outputs });
      }
      return taken;
    };
    const [{ executor, run, outputs, feeds }] = await timed(100, 1);
    const steady = await timed(runs ? 0 : 500, runs ?? 3);
    // No other run may change the buffers meanwhile.
    const kernels = await this.#inTurn(() => profileKernels(this.#gpu, run.executed, run.symbols));
    /** @param {string} role */
    const bytesOf = (role) =>
      total(
        executor.plan.buffers.map((x) =>
          "bytes" in x && x.role === role ? resolve(x.bytes, run.symbols) * (x.layers ?? 1) : 0,
        ),
      );
    const sizes = Object.entries(outputs).map(([name, { data, dtype, shape }]) => ({
      name,
      dtype,
      shape,
      bytes: Math.max(data.BYTES_PER_ELEMENT, 4) * countOf(shape),
    }));
    return {
      ...profileRuns(
        this.#gpu,
        steady.map(({ marks }) => marks),
      ),
      ...kernels,
      anygpu: this.#model.anygpu,
      title: this.title,
      inputs: this.#model.inputs.map(({ name, dtype }) => ({ name, dtype, shape: feeds.get(name)?.shape })),
      outputs: sizes,
      load: account([this.#loading]),
      first_run: this.#firstRun ? account([this.#firstRun]) : null,
      shaders: executor.plan.shaders,
      memory: {
        weight_bytes: total(this.#model.weights),
        activation_bytes: bytesOf("activation"),
        input_bytes: bytesOf("input"),
        staging_bytes: total(sizes.map(({ bytes }) => bytes)),
      },
    };
  }

  reset() {
    // If the device has failed, the next run says so.
    if (this.#gpu.state.length)
      this.#inTurn(async () => Promise.all([this.#reseed(), this.#gpu.reset()])).catch(() => {});
  }

  dispose() {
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
   * @param {boolean | string[] | undefined} keep
   * @param {boolean} rehearsing Leaves the state as it is.
   * @param {Marks} marks
   */
  async #run(given, keep, rehearsing, marks) {
    const gpu = this.#gpu;
    mark(marks, "checking inputs");
    if (gpu.end.error) throw gpu.end.error;
    const kept = keep ? gpu.keptOutputs(this.#model, keep) : [];
    const feeds = checkedFeeds(this.#model, given, gpu);
    const [first] = this.#executors;
    /** @type {GPUBuffer[]} */
    const copies = [];
    /** @type {Promise<void>[]} */
    const checks = [];
    const mayChangePlan =
      this.#otherPlans.length && (first.waits || typeof first.bind(this.#withState(feeds), this.#model) === "string");
    if (
      this.#waiting ||
      this.#inFlight.size >= MOST_IN_FLIGHT ||
      mayChangePlan ||
      [...feeds.values()].some(gpu.needsCopy)
    ) {
      detach(feeds, (feed) => {
        const to = /** @type {GPUBuffer} */ (gpu.snapshot?.(feed, checks));
        copies.push(to);
        return to;
      });
    }
    const { finished } = await this.#inTurn(async () => {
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
        return await this.#submit(this.#withState(feeds), kept, rehearsing, marks, checks);
      } finally {
        copies.forEach((copy) => gpu.giveBack?.(copy));
        bitmaps.forEach((bitmap) => bitmap.close());
      }
    });
    const result = await finished;
    mark(marks, "");
    this.#firstRun ??= marks;
    return { ...result, feeds };
  }

  /** @param {Map<string, Feed>} feeds */
  #withState(feeds) {
    return new Map([...feeds, ...this.#gpu.state.map((state) => /** @type {[string, Feed]} */ ([state.name, state]))]);
  }

  /**
   * Finds the plan for the inputs and for what is read back, and submits it. Unless it reads, that takes no wait.
   * @param {Map<string, Feed>} feeds
   * @param {string[]} kept
   * @param {boolean} rehearsing
   * @param {Marks} marks
   * @param {Promise<void>[]} checks
   */
  async #submit(feeds, kept, rehearsing, marks, checks) {
    /** @type {Int32Array[]} */
    let observed = [];
    let problem = "";
    const tried = new Set();
    for (;;) {
      mark(marks, "choosing a plan");
      const executor = this.#executors.find((other) => !tried.has(other));
      if (!executor) {
        if (this.#executors.length > this.#otherPlans.length) throw inputError(problem);
        await (this.#fetchingOthers ??= this.fetchOthers().finally(() => (this.#fetchingOthers = undefined)));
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
      /** @type {Run} */
      const run = { symbols, marks, kept, commands: [], executed: [], checks, observed: [] };
      const { refusal, results } = await executor.run(feeds, run, this.#model.outputs);
      if (!results) {
        [observed, problem] = [run.observed, refusal];
        continue;
      }
      if (this.#gpu.state.length && !rehearsing) {
        // A run that fails must not advance the state, and only its results tell.
        await results;
        executor.advance(symbols);
      }
      // The next run's data is likely to be like this one's. Plans that differ only in size keep their order.
      if (run.observed.length) this.#executors = [executor, ...this.#executors.filter((other) => other !== executor)];
      const leave = () => this.#inFlight.delete(settled);
      /** @type {Promise<unknown>} */
      const settled = results.then(leave, leave);
      this.#inFlight.add(settled);
      return { finished: results.then((outputs) => ({ outputs, executor, run })) };
    }
  }

  /** Gives the executors of all plans. The bundle shortens this name, so it is not public. */
  async fetchOthers() {
    for (const plan of await Promise.all(this.#otherPlans.map((file) => downloadPlan(file))))
      this.#executors.push(this.#gpu.executor(plan));
    return this.#executors;
  }
}
