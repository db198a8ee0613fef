// Takes a run's results out of the plan's buffers, which the next run overwrites.

/** @import { Plan, Run } from "../formats.js" */
/** @import { BufferPlayer } from "./player.js" */

import { USAGE } from "./device.js";
import { inputError } from "../errors.js";
import { arrayFor } from "../feeds.js";
import { mark } from "../player.js";
import { countOf, resolve } from "../sizes.js";

/**
 * Adds the copies of the results. Gives the buffer that they arrive in, and the function that reads it.
 * @param {BufferPlayer} player
 * @param {Run} run
 * @param {Plan["model"]["outputs"]} outputs
 * @param {string[]} kept Those that stay on the GPU.
 * @param {{name: string, buffer: GPUBuffer}[]} state
 * @returns {[GPUBuffer, (bytes: ArrayBuffer) => Record<string, any>]}
 */
export function collectOutputs(player, { symbols, commands, marks }, outputs, kept, state) {
  const { gpu } = player;
  const { checks, outputs: ports } = player.plan;
  /** @param {string} name */
  const resultOf = (name) => {
    const {
      dtype,
      shape: sizes,
      buffer,
    } = /** @type {Plan["outputs"][number]} */ (ports.find((port) => port.name === name));
    const shape = sizes.map((size) => resolve(size, symbols));
    return { dtype, shape, size: 4 * countOf(shape), from: buffer === null ? null : player.buffer(buffer, symbols) };
  };
  let end = 8 * checks.length;
  const results = outputs.map(({ name, port }) => {
    const result = resultOf(port);
    const own = kept.includes(name) ? gpu.borrow(result.size, USAGE.storage) : null;
    return { ...result, name, own, offset: own ? 0 : (end += result.size) - result.size };
  });
  const staging = gpu.borrow(end, USAGE.read);
  if (checks.length) commands.push({ from: player.status(), to: staging, offset: 0, size: 8 * checks.length });
  for (const { from, own, offset, size } of results)
    if (from) commands.push({ from, to: own ?? staging, offset, size });
  for (const { name, buffer } of state) {
    const { from, size } = resultOf(name);
    if (from) commands.push({ from, to: buffer, offset: 0, size });
  }
  /** @param {ArrayBuffer} bytes */
  const unpack = (bytes) => {
    mark(marks, "download");
    const status = new Int32Array(bytes, 0, 2 * checks.length);
    const failed = checks.findIndex((_, i) => status[2 * i]);
    if (failed >= 0) {
      results.forEach(({ own }) => own && gpu.giveBack(own));
      const { source, size } = checks[failed];
      throw inputError(
        `${source} got index ${status[2 * failed + 1]}, but its axis has ${resolve(size, symbols)} entries.`,
      );
    }
    const entries = results.map(({ name, dtype, shape, own, offset, size }) => {
      const Kind = arrayFor(dtype);
      if (!own) {
        const words = new (Kind.BYTES_PER_ELEMENT === 4 ? Kind : Int32Array)(bytes, offset, size / 4);
        return [name, { data: new Kind(words), shape, dtype }];
      }
      let isReleased = false;
      const release = () => {
        if (!isReleased) gpu.giveBack(own);
        isReleased = true;
      };
      return [name, { data: own, shape, dtype, release }];
    });
    return Object.fromEntries(entries);
  };
  return [staging, unpack];
}
