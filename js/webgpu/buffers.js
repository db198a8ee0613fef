// Checks what a caller asks of GPUBuffers: inputs that are in one, and outputs that are to stay in one.

/** @import { Description, Feed } from "../formats.js" */

import { inputError, quoted, shapeText } from "../errors.js";
import { countOf } from "../sizes.js";
import { USAGE } from "./device.js";

// On a kept output's buffer: what it holds. Each export has its own copy of this module, so they meet in a symbol.
export const STORED = Symbol.for("anygpu.stored");

// As width.wgsl numbers them. Each lies three places from its other width.
const CONVERTIBLE = ["int32", "uint32", "float32", "int64", "uint64", "float64"];

/** @param {string} dtype */
const storedAs = (dtype) => ({ bool: "uint8", float16: "float32" })[dtype] ?? dtype;

/**
 * @param {Description["inputs"][number]} info
 * @param {any} value
 * @returns {Feed}
 */
export function bufferFeed({ name, dtype, shape: declared }, value) {
  const subject = `input ${quoted(name)}`;
  const buffer = value.data;
  if (buffer.gl) throw inputError(`${subject} is kept on WebGL, but this model runs on WebGPU.`);
  if (!value.shape && declared.some((size) => typeof size !== "number")) {
    throw inputError(`${subject} needs { data, shape }, since the model takes ${shapeText(declared)}.`);
  }
  /** @type {number[]} */
  const shape = Array.from(value.shape ?? declared);
  const count = countOf(shape);
  const narrow = dtype.replace("64", "32");
  const said = value.stored ?? buffer[STORED] ?? value.dtype;
  if (!said && narrow !== dtype && count && buffer.size >= 8 * count) {
    throw inputError(`${subject} needs stored: "${dtype}" or "${narrow}", to say what its GPUBuffer holds.`);
  }
  const [stored, wanted] = [said ?? narrow, dtype].map(storedAs);
  const length = (8 * buffer.size) / Number(stored.replace(/\D+/, ""));
  if (!shape.every((size) => Number.isInteger(size) && size >= 0) || length < count) {
    throw inputError(`${subject} has ${length} elements, which do not fit shape ${shapeText(shape)}.`);
  }
  if (!(buffer.usage & USAGE.source) || buffer.size % 4 || buffer.mapState !== "unmapped") {
    throw inputError(`${subject} is a GPUBuffer, which must have COPY_SRC usage, hold whole words, and be unmapped.`);
  }
  if (stored === wanted) return { shape, buffer };
  const kind = CONVERTIBLE.indexOf(stored);
  if (kind < 0 || CONVERTIBLE[(kind + 3) % 6] !== wanted) {
    throw inputError(`${subject} takes ${dtype}, but its GPUBuffer holds ${stored}.`);
  }
  return { shape, buffer, conversion: { kind, count, problem: `${subject} holds a value that is no ${dtype}.` } };
}
