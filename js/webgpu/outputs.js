// Takes a run's results out of the plan's buffers, which the next run overwrites.

/** @import { Plan, Run, Symbols } from "../formats.js" */
/** @import { BufferExecutor } from "./executor.js" */

import { elementsOf, widthOf } from "../feeds.js";
import { checkError, mark } from "../executor.js";
import { countOf, resolve } from "../sizes.js";
import { STORED } from "./buffers.js";
import { USAGE } from "./device.js";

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
 * Adds the copies of the results. Gives the buffer that they arrive in, and the function that reads it.
 * @param {BufferExecutor} executor
 * @param {Run} run
 * @param {Plan["model"]["outputs"]} outputs
 * @returns {[GPUBuffer, (bytes: ArrayBuffer) => Record<string, any>]}
 */
export function collectOutputs(executor, { symbols, commands, marks, kept }, outputs) {
  const { gpu } = executor;
  const { checks } = executor.plan;
  let end = 8 * checks.length;
  const results = outputs.map(({ name, port }) => {
    const result = resultOf(executor, port, symbols);
    const own = kept.includes(name) ? gpu.borrow(result.size, USAGE.storage) : null;
    return { ...result, name, own, offset: own ? 0 : (end += result.size) - result.size };
  });
  const staging = gpu.borrow(end, USAGE.read);
  if (checks.length) commands.push({ from: executor.status(), to: staging, offset: 0, size: 8 * checks.length });
  for (const { from, own, offset, size } of results)
    if (from) commands.push({ from, to: own ?? staging, offset, size });
  /** @param {ArrayBuffer} bytes */
  const unpack = (bytes) => {
    mark(marks, "download");
    const status = new Int32Array(bytes, 0, 2 * checks.length);
    const failed = checks.findIndex((_, i) => status[2 * i]);
    if (failed >= 0) {
      results.forEach(({ own }) => own && gpu.giveBack(own));
      throw checkError(checks[failed], status[2 * failed + 1], symbols);
    }
    const entries = results.map(({ name, port, shape, own, offset, size }) => {
      const { dtype, stored } = port;
      if (!own) return [name, { data: elementsOf(port, bytes.slice(offset, offset + size)), shape, dtype }];
      Reflect.set(own, STORED, stored);
      let isReleased = false;
      const release = () => {
        if (!isReleased) gpu.giveBack(own);
        isReleased = true;
      };
      return [name, { data: own, shape, dtype, stored, release }];
    });
    return Object.fromEntries(entries);
  };
  return [staging, unpack];
}
