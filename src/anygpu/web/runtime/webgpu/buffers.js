// Checks what a caller asks of GPUBuffers: inputs that are in one, and outputs that are to stay in one.

/** @import { Description, Feed } from "../formats.js" */

import { inputError, quoted, shapeText } from "../errors.js";
import { arrayFor } from "../feeds.js";
import { countOf } from "../sizes.js";
import { USAGE } from "./device.js";

/**
 * @param {Description["inputs"][number]} info
 * @param {any} value
 * @returns {Feed}
 */
export function bufferFeed(info, value) {
  const subject = `input ${quoted(info.name)}`;
  const [buffer, Kind] = [value.data ?? value, arrayFor(info.dtype)];
  const length = buffer.size / Kind.BYTES_PER_ELEMENT;
  if (!value.shape && info.shape.some((size) => typeof size !== "number")) {
    throw inputError(`${subject} needs { data, shape }, since the model takes ${shapeText(info.shape)}.`);
  }
  /** @type {number[]} */
  const shape = Array.from(value.shape ?? info.shape);
  if (!shape.every((size) => Number.isInteger(size) && size >= 0) || length < countOf(shape)) {
    throw inputError(`${subject} has ${length} elements, which do not fit shape ${shapeText(shape)}.`);
  }
  if (!(buffer.usage & USAGE.source) || buffer.size % 4 || buffer.mapState !== "unmapped") {
    throw inputError(`${subject} is a GPUBuffer, which must have COPY_SRC usage, hold whole words, and be unmapped.`);
  }
  if (value.release && (arrayFor(value.dtype) !== Kind || Kind.BYTES_PER_ELEMENT < 4)) {
    throw inputError(`${subject} takes ${info.dtype}, but got ${value.dtype} that was kept in 32 bits on the GPU.`);
  }
  return { shape, buffer };
}

/**
 * @param {Description} model
 * @param {true | string[]} keep
 */
export function keptOutputs(model, keep) {
  const names = model.outputs.map(({ name }) => name);
  const kept = keep === true ? names : [keep].flat();
  const unknown = kept.find((name) => !names.includes(name));
  if (unknown !== undefined) {
    throw inputError(`the model has no output ${quoted(unknown)}. Its outputs are ${names.map(quoted).join(", ")}.`);
  }
  return kept;
}
