// Sizes that depend on symbols, and the conditions under which a plan holds.

/** @import { Guard, Read, Size, Symbols } from "./formats.js" */

/** @type {Record<string, (a: number, b: number) => number>} */
const OPERATIONS = {
  sum: (a, b) => a + b,
  product: (a, b) => a * b,
  quotient: (a, b) => Math.floor(a / b),
  remainder: (a, b) => a - Math.floor(a / b) * b,
  min: Math.min,
  max: Math.max,
};

/**
 * @param {Size} size
 * @param {Symbols} symbols
 * @returns {number}
 */
export function resolve(size, symbols) {
  if (typeof size === "number") return size;
  if (typeof size === "string") return symbols[size];
  let value = resolve(size[1], symbols);
  for (let i = 2; i < size.length; i++) value = OPERATIONS[size[0]](value, resolve(size[i], symbols));
  return value;
}

/** @param {number[]} values */
export const total = (values) => values.reduce((a, b) => a + b, 0);

/** @param {readonly number[]} shape */
export const countOf = (shape) => shape.reduce((a, b) => a * b, 1);

/**
 * @param {number} size
 * @param {number} multiple
 */
export const roundedUp = (size, multiple) => Math.ceil(size / multiple) * multiple;

/**
 * Adds to the symbols. Each is at least 1, and has one value throughout.
 * @param {Size[]} sizes
 * @param {ArrayLike<number>} given
 * @param {Symbols} symbols
 */
export const unify = (sizes, given, symbols) =>
  sizes.length === given.length &&
  sizes.every((size, i) => (typeof size === "string" ? (symbols[size] ??= Math.max(given[i], 1)) : size) === given[i]);

/**
 * @param {Guard[]} guards
 * @param {Symbols} symbols
 */
export const brokenGuard = (guards, symbols) =>
  guards.find(({ size, relation }) => {
    const value = resolve(size, symbols);
    return relation === "nonnegative" ? value < 0 : (value === 0) !== (relation === "zero");
  });

/**
 * @param {Read} read
 * @param {ArrayLike<number>} words
 * @param {Symbols} symbols
 */
export const accepts = (read, words, symbols) =>
  unify(read.expected, words, symbols) && !brokenGuard(read.guards, symbols);
