// Checks a caller's inputs against the model's, and converts them.

/** @import { Backend, Description, Feed } from "./formats.js" */

import { inputError, quoted, shapeText } from "./errors.js";
import { isPicture, pictureFeed } from "./pictures.js";
import { countOf } from "./sizes.js";

/** @type {Record<string, any>} */
const INTEGER_ARRAYS = {
  bool: Uint8Array,
  uint8: Uint8Array,
  int8: Int8Array,
  uint16: Uint16Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: Int32Array,
  uint32: Uint32Array,
  uint64: Uint32Array,
};

/** @param {string} dtype */
export const arrayFor = (dtype) => INTEGER_ARRAYS[dtype] ?? Float32Array;

/** @param {any} value */
export const isGpuBuffer = (value) => typeof value?.mapAsync === "function";

/**
 * @param {Description} model
 * @param {any} given
 * @param {Backend} gpu
 */
export function checkedFeeds(model, given, gpu) {
  const names = model.inputs.map(({ name }) => name);
  const listing = () => `Its inputs are ${names.map(quoted).join(", ") || "none"}.`;
  if (given?.[Symbol.toStringTag] !== undefined || Array.isArray(given) || Object(given) !== given) {
    throw inputError(`the model takes an object with its inputs by name. ${listing()}`);
  }
  const values = new Map();
  for (const [spelling, value] of Object.entries(given)) {
    const name = names.includes(spelling) ? spelling : (model.aliases.find(([x]) => x === spelling)?.[1] ?? spelling);
    if (values.has(name)) throw inputError(`input ${quoted(name)} is given twice.`);
    if (!names.includes(name) && !model.unused.includes(name)) {
      throw inputError(`the model has no input ${quoted(spelling)}. ${listing()}`);
    }
    values.set(name, value);
  }
  /** @type {Map<string, Feed>} */
  const feeds = new Map(model.inputs.map((info) => [info.name, checkedFeed(info, values.get(info.name), gpu)]));
  for (const [name, source] of model.angles) {
    const value = values.get(source);
    if (!feeds.get(source)?.data) throw inputError(`input ${quoted(source)} is an angle, and must be a number.`);
    // From the caller's own number, which has more digits than the input.
    const [radians] = [value.data ?? value].flatMap((x) => (typeof x === "object" ? Array.from(x) : x));
    feeds.set(name, { shape: [2, 4], data: angleTerms(Number(radians)) });
  }
  return feeds;
}

/**
 * @param {Description["inputs"][number]} info
 * @param {any} value
 * @param {Backend} gpu
 * @returns {Feed}
 */
function checkedFeed(info, value, gpu) {
  const subject = `input ${quoted(info.name)}`;
  if (value === undefined || value === null) {
    throw inputError(`the model needs a value for ${subject} (${info.dtype}, shape ${shapeText(info.shape)}).`);
  }
  if (isPicture(value)) return pictureFeed(info, { image: value });
  if (value.image) return pictureFeed(info, value);
  const source = value.data ?? value;
  const data = ["number", "bigint", "boolean"].includes(typeof source) ? [source] : source;
  if (isGpuBuffer(data)) return gpu.bufferFeed(info, value);
  if (!Array.isArray(data) && !(ArrayBuffer.isView(data) && "length" in data)) {
    throw inputError(`${subject} must be { data, shape } with a typed array, an array or a GPUBuffer, or a picture.`);
  }
  const length = Number(data.length);
  const fixed = info.shape.filter((size) => typeof size === "number");
  if (!value.shape && info.shape.length > fixed.length + 1) {
    throw inputError(`${subject} needs { data, shape }, since the model takes ${shapeText(info.shape)}.`);
  }
  const shape = Array.from(
    value.shape ?? info.shape.map((size) => (typeof size === "number" ? size : length / countOf(fixed))),
  );
  if (!shape.every((size) => Number.isInteger(size) && size >= 0) || length !== countOf(shape)) {
    throw inputError(
      `${subject} has ${length} elements, which do not fit shape ${shapeText(value.shape ?? info.shape)}.`,
    );
  }
  return { shape, data: converted(subject, info.dtype, data) };
}

/**
 * @param {string} subject
 * @param {string} dtype
 * @param {any} data
 */
function converted(subject, dtype, data) {
  const Kind = arrayFor(dtype);
  if (data instanceof Kind && dtype !== "bool") return data;
  const floats = Kind === Float32Array;
  if (floats && /Int|Uint/.test(data[Symbol.toStringTag])) {
    throw inputError(`${subject} holds integers, but the model takes ${dtype}. Scale them into a Float32Array.`);
  }
  const result = new Kind(data.length);
  for (let i = 0; i < data.length; i++) {
    const number = Number(data[i]);
    result[i] = number;
    const isNumber = ["number", "bigint", "boolean"].includes(typeof data[i]);
    if (!isNumber || (!floats && (result[i] !== number || (dtype === "bool" && number > 1)))) {
      const limit = dtype.endsWith("64") && isNumber ? " in 32 bits" : "";
      throw inputError(`${subject} holds ${isNumber ? data[i] : `a ${typeof data[i]}`}, which is no ${dtype}${limit}.`);
    }
  }
  return result;
}

/**
 * The cosine and the sine, each as four float32 that add up to it, from coarse to fine.
 * @param {number} radians
 */
function angleTerms(radians) {
  const terms = [Math.cos(radians), Math.sin(radians)].flatMap((exact) => {
    const steps = [0, ...[11, 35, 40].map((bits) => Math.round(exact * 2 ** bits) / 2 ** bits), exact];
    return steps.slice(1).map((step, i) => step - steps[i]);
  });
  return Float32Array.from(terms);
}

/**
 * Copies what the caller may change while a run waits for its turn.
 * @param {Map<string, Feed>} feeds
 * @param {(buffer: GPUBuffer) => GPUBuffer} copyBuffer
 */
export function detach(feeds, copyBuffer) {
  for (const feed of feeds.values()) {
    // Node's Buffer has a `slice` of its own, which does not copy.
    feed.data &&= Uint8Array.prototype.slice.call(feed.data);
    feed.buffer &&= copyBuffer(feed.buffer);
    if (feed.drawing) {
      feed.drawing.image = createImageBitmap(/** @type {any} */ (feed.drawing.image), { premultiplyAlpha: "none" });
      // It is awaited later, and must not count as unhandled meanwhile.
      feed.drawing.image.catch(() => {});
    }
  }
}
