// Checks a caller's options, so that none is ignored.

import { inputError, quoted } from "./errors.js";

/** @typedef {[string, (value: any) => unknown]} Rule What an option must be, and the test of that. */

/** @type {Rule} */
export const FLAG = ["true or false", (value) => typeof value === "boolean"];
/** @type {Rule} */
export const FUNCTION = ["a function", (value) => typeof value === "function"];

/** @type {Rule} */
export const RANGE = [
  "2 numbers",
  (value) => isList(value) && value.length === 2 && Array.from(value).every(Number.isFinite),
];
/** @type {Rule} */
export const WHOLE = ["a whole number, 0 or more", (value) => Number.isInteger(value) && value >= 0];
/** @type {Rule} */
export const SIGNAL = ["an AbortSignal", (value) => value.throwIfAborted];

/**
 * @param {any} value
 * @returns {value is ArrayLike<any>}
 */
export const isList = (value) => Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);

/** @param {any} value */
export const isRecord = (value) => typeof value === "object" && value && !value[Symbol.toStringTag] && !isList(value);

/** @param {any} value */
export const isCount = (value) => Number.isInteger(value) && value > 0;

/** @param {unknown} value */
export const isName = (value) => typeof value === "string";

/** @type {Record<string, Record<string, Rule>>} */
const METHODS = {
  load: {
    backend: ["a name", isName],
    worker: FLAG,
    device: ["a GPUDevice", (value) => value.queue],
    gpu: ["like navigator.gpu", (value) => value.requestAdapter],
    onProgress: FUNCTION,
    repeatable: FLAG,
    signal: SIGNAL,
    retries: WHOLE,
    baseUrl: ["a URL", (value) => isName(value) || value instanceof URL],
    cache: FLAG,
    allowSoftware: FLAG,
    features: ["a list of names", (value) => Array.isArray(value) && value.every(isName)],
  },
  run: {
    keep: ["true, false or names", (value) => FLAG[1](value) || [value].flat().every(isName)],
    draw: ["an object", isRecord],
  },
  profile: { runs: ["a whole number of at least 1", isCount] },
};

/**
 * Gives the options that are set. Null and undefined mean the default.
 * @param {string} subject
 * @param {any} given
 * @param {Record<string, Rule | null>} rules Those of the method `subject`, by default. Null allows any value.
 * @returns {Record<string, any>}
 */
export function checkedOptions(subject, given, rules = METHODS[subject]) {
  if (!isRecord((given ??= {}))) throw inputError(`${subject} takes its options in an object.`);
  const names = Object.keys(rules);
  const stray = Object.keys(given).find((name) => !names.includes(name));
  if (stray !== undefined) throw inputError(`${subject} has no option ${quoted(stray)}. It takes ${names.join(", ")}.`);
  /** @type {Record<string, any>} */
  const options = {};
  for (const name of names) {
    const [value, rule] = [given[name], rules[name]];
    if (value === undefined || value === null) continue;
    if (rule && !rule[1](value)) throw inputError(`option ${quoted(name)} of ${subject} must be ${rule[0]}.`);
    options[name] = value;
  }
  return options;
}
