// Checks a caller's inputs against the model's, and converts them.

/** @import { Backend, Description, Feed, Port } from "./formats.js" */

import { inputError, quoted, shapeText } from "./errors.js";
import { FUNCTION, checkedOptions, isList, isRecord } from "./options.js";
import { isPicture, pictureFeed, straightBitmap } from "./pictures.js";
import { countOf } from "./sizes.js";

/** @type {any} */
const globals = globalThis;

/** @param {{array: string}} tensor */
export const arrayFor = ({ array }) => globals[array];

/**
 * An output's elements, each of which takes at least a word on the GPU.
 * @param {Port} port
 * @param {ArrayBuffer} bytes They may be reused.
 */
export function elementsOf(port, bytes) {
  const Kind = arrayFor(port);
  const data = new Kind(Kind.BYTES_PER_ELEMENT < 4 ? new Int32Array(bytes) : bytes);
  return port.wider ? globals[port.wider].from(data, BigInt) : data;
}

/** @param {Port} port */
export const widthOf = (port) => Math.max(arrayFor(port).BYTES_PER_ELEMENT, 4);

/** @type {import("./options.js").Rule} */
const DTYPE = ["a dtype", (name) => /^(bool|u?int8|(u?int|float)(16|32|64))$/.test(name)];
/** @type {Parameters<typeof checkedOptions>[2]} An output may be fed as it is, so its members are all here. */
const TENSOR = { data: null, shape: ["a list", isList], dtype: DTYPE, stored: DTYPE, release: FUNCTION, image: null };

/** @param {unknown} value */
const isNumber = (value) => ["number", "bigint", "boolean"].includes(typeof value);

/** @param {any} value A GPUBuffer, or what a kept output has in its place on WebGL. */
export const isGpuBuffer = (value) => value?.mapAsync || value?.gl;

/**
 * @param {Description} model
 * @param {any} given
 * @param {Backend} gpu
 */
export function checkedFeeds(model, given, gpu) {
  const names = model.inputs.map(({ name }) => name);
  const listing = () => `Its inputs are ${names.map(quoted).join(", ") || "none"}.`;
  if (!isRecord(given)) {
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
  if (isRecord(value) && "image" in value && !value.release) return pictureFeed(info, value);
  value = isRecord(value) && !isGpuBuffer(value) ? checkedOptions(subject, value, TENSOR) : { data: value };
  const source = value.data;
  const data = isNumber(source) ? [source] : source;
  if (isGpuBuffer(data)) return gpu.bufferFeed(info, value);
  if (data?.handle) throw inputError(`${subject} is kept in a worker, and this model does not run there.`);
  if (!isList(data)) {
    throw inputError(`${subject} must be { data, shape } with a typed array, an array or a GPUBuffer, or a picture.`);
  }
  if (value.stored) throw inputError(`option "stored" of ${subject} is for a GPUBuffer.`);
  const { length } = data;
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
  return { shape, data: converted(subject, info, data) };
}

/**
 * @param {string} subject
 * @param {Description["inputs"][number]} info
 * @param {any} data
 */
function converted(subject, info, data) {
  const { dtype } = info;
  const Kind = arrayFor(info);
  if (data instanceof Kind && dtype !== "bool") return data;
  const floats = dtype.startsWith("float");
  if (floats && /Int|Uint/.test(data[Symbol.toStringTag])) {
    throw inputError(`${subject} holds integers, but the model takes ${dtype}. Scale them into a Float32Array.`);
  }
  const result = new Kind(data.length);
  const isBig = !floats && Kind.BYTES_PER_ELEMENT === 8;
  for (let i = 0; i < data.length; i++) {
    const given = data[i];
    if (!isNumber(given)) throw inputError(`${subject} holds a ${typeof given}, which is no ${dtype}.`);
    const isUnsafe = isBig && typeof given === "number" && !Number.isSafeInteger(given);
    const number = (result[i] = isBig ? BigInt(isUnsafe ? 0 : given) : Number(given));
    if (!floats && (isUnsafe || result[i] !== number || (dtype === "bool" && number > 1))) {
      throw inputError(`${subject} holds ${given}, which is no ${isUnsafe ? "safe integer" : dtype}.`);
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
 * @param {(feed: Feed) => any} copyBuffer
 */
export function detach(feeds, copyBuffer) {
  for (const feed of feeds.values()) {
    // Node's Buffer has a `slice` of its own, which does not copy.
    feed.data &&= Uint8Array.prototype.slice.call(feed.data);
    feed.buffer &&= copyBuffer(feed);
    if (feed.fitted) {
      feed.fitted.image = straightBitmap(feed.fitted.image);
      // It is awaited later, and must not count as unhandled meanwhile.
      feed.fitted.image.catch(() => {});
    }
  }
}
