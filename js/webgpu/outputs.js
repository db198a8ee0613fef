// Takes a run's results out of the plan's buffers, which the next run overwrites.

/** @import { Run, Symbols } from "../formats.js" */
/** @import { BufferExecutor } from "./executor.js" */

import { drawingSettings } from "../drawing.js";
import { elementsOf, widthOf } from "../feeds.js";
import { OVERFLOW, checkError, keptOutput, mark } from "../executor.js";
import { nextTask } from "../patience.js";
import { countOf, resolve } from "../sizes.js";
import { STORED } from "./buffers.js";
import { USAGE } from "./device.js";

const PAGE = 1 << 12;
// The bytes that are touched in one task, and the most that are held for a run which may never come.
const [STEP, MOST_PREPARED] = [1 << 18, 1 << 25];

/** @typedef {(work?: Promise<unknown>) => Promise<any>} Collector Is called once the commands are submitted. */

/**
 * @param {BufferExecutor} executor
 * @param {string} name
 * @param {Symbols} symbols
 */
export function resultOf(executor, name, symbols) {
  const port = executor.outputPort(name);
  const shape = port.shape.map((size) => resolve(size, symbols));
  const from = port.buffer === null ? null : executor.buffer(port.buffer, symbols);
  return { port, shape, size: widthOf(port) * countOf(shape), from };
}

/**
 * Adds the copies of some buffers' first bytes, and of the checks. If there are none, nothing waits for the GPU.
 * @param {BufferExecutor} executor
 * @param {Run} run
 * @param {{from: GPUBuffer | null, size: number}[]} parts
 * @param {(parts: ArrayBuffer[]) => unknown} use
 * @returns {Collector}
 */
export function readBack(executor, run, parts, use) {
  const { commands, symbols } = run;
  const { gpu } = executor;
  const { checks } = executor.plan;
  const all = [{ from: checks.length ? executor.status() : null, size: 8 * checks.length }, ...parts];
  let end = 0;
  const offsets = all.map(({ size }) => (end += size) - size);
  if (!end) return async (work) => (await work, use(parts.map(() => new ArrayBuffer(0))));
  const to = gpu.borrow(end, USAGE.read);
  all.forEach(({ from, size }, i) => from && commands.push({ from, to, offset: offsets[i], size }));
  /** @type {(bytes: ArrayBuffer, copies: Uint8Array<ArrayBuffer>[]) => unknown} */
  const unpack = (bytes, copies) => {
    mark(run.marks, "download");
    const [status, ...rest] = copies.map((x, i) => (x.set(new Uint8Array(bytes, offsets[i], x.length)), x.buffer));
    const words = new Int32Array(status);
    // An overflow may be what made an index bad. A tensor with tiny values passes if it has others too.
    if (checks.some(({ range }, i) => range && words[2 * i] && !words[2 * i + 1])) throw OVERFLOW;
    const failed = checks.findIndex(({ range }, i) => range === undefined && words[2 * i]);
    if (failed >= 0) throw checkError(checks[failed], words[2 * failed + 1], symbols);
    return use(rest);
  };
  /** @type {ReturnType<typeof freshArrays> | undefined} */
  let ahead;
  const prepare = async () => {
    await nextTask();
    for (const [, touching] = (ahead ??= freshArrays(all)); !touching.next().done; ) await nextTask();
  };
  return (work) => {
    const collected = gpu.collect(to, work, (bytes) => unpack(bytes, copies), end, !run.isQueued);
    const [copies, touching] = ahead ?? freshArrays(all);
    ahead = undefined;
    // The rest is done while the GPU works. It must all be done here, or it would overwrite results.
    while (!touching.next().done);
    // Only a replay has no work to wait for, and another is likely to follow it.
    if (!work && end < MOST_PREPARED) collected.then(prepare).catch(() => {});
    return collected;
  };
}

/**
 * The system gives pages only when they are first written to, which in Chromium can take longer than a run. The
 * generator does that, a few pages at each step.
 * @param {{size: number}[]} parts
 * @returns {[Uint8Array<ArrayBuffer>[], Generator]}
 */
function freshArrays(parts) {
  const arrays = parts.map(({ size }) => new Uint8Array(size));
  function* touch() {
    for (const array of arrays) {
      for (let at = 0; at < array.length; at += PAGE) {
        array[at] = 1;
        if (at % STEP === STEP - PAGE) yield;
      }
    }
  }
  return [arrays, touch()];
}

/**
 * Adds the commands that read or keep the results.
 * @param {BufferExecutor} executor
 * @param {Run} run
 * @param {{name: string, port: string}[]} outputs
 * @returns {Collector}
 */
export function collectOutputs(executor, run, outputs) {
  const { gpu } = executor;
  const results = outputs.map(({ name, port }) => {
    const [result, drawing] = [resultOf(executor, port, run.symbols), run.drawn.get(name)];
    const settings = drawing && drawingSettings(name, result.port, result.shape, drawing);
    const own = run.kept.includes(name) && gpu.borrow(result.size, USAGE.storage);
    if (own && result.from) run.commands.push({ from: result.from, to: own, offset: 0, size: result.size });
    return { ...result, name, own, settings };
  });
  /** @type {({image: ImageBitmap} | undefined)[]} */
  let images = [];
  const parts = results.map((result) => (result.own || result.settings ? { from: null, size: 0 } : result));
  const collect = readBack(executor, run, parts, (bytes) => {
    gpu.latest = bytes;
    const entries = results.map(({ name, port, shape, own, settings }, i) => {
      const { dtype } = port;
      if (!own && !settings) return [name, { data: elementsOf(port, bytes[i]), shape: shape.slice(), dtype }];
      if (own) Reflect.set(own, STORED, port.stored);
      return [name, { ...(own && keptOutput(own, port, () => gpu.giveBack(own))), shape, dtype, ...images[i] }];
    });
    return Object.fromEntries(entries);
  });
  if (!run.drawn.size && !run.kept.length) return collect;
  return (work) => {
    const paint = () => results.map(({ from, settings }) => settings && { image: gpu.paint(from, settings) });
    let painting;
    [images, painting] = run.drawn.size ? gpu.checkedValue(paint) : [[]];
    return collect(Promise.all([work, painting])).catch((error) => {
      results.forEach(({ own }) => own && gpu.giveBack(own));
      throw error;
    });
  };
}
