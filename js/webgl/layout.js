// Moves a tensor's elements between row-major order and their places in a texture. See `Port.folded`.

/** @import { Port, Symbols } from "../formats.js" */

import { widthOf } from "../feeds.js";
import { countOf, resolve, roundedUp } from "../sizes.js";

/**
 * In words. A 64-bit tensor is flat, with two for each element.
 * @param {Port} port
 * @param {Symbols} symbols
 */
export function foldedOf(port, symbols) {
  const isWide = widthOf(port) === 8;
  const sizes = (isWide ? port.shape : port.folded).map((size) => resolve(size, symbols));
  return isWide ? [1, 1, 2 * countOf(sizes)] : sizes;
}

/**
 * The texels that each layer needs.
 * @param {number[]} folded
 * @param {number} layers
 */
export const texelsOf = ([outer, rows, columns], layers) => outer * Math.ceil(rows / layers) * Math.ceil(columns / 4);

/**
 * The words of a texture with one layer.
 * @param {any} data A typed array.
 * @param {number[]} folded
 */
export function toTexels(data, [outer, rows, columns]) {
  // Floats move as their bits, and narrow integers are widened by being copied.
  const isWide = data.BYTES_PER_ELEMENT >= 4;
  const elements = isWide ? new Uint32Array(data.buffer, data.byteOffset, data.byteLength / 4) : data;
  const [lines, pitch] = [outer * rows, roundedUp(columns, 4)];
  if (pitch === columns && isWide) return /** @type {Uint32Array} */ (elements);
  const words = new Uint32Array(lines * pitch);
  if (pitch === columns || lines === 1) {
    words.set(elements);
  } else {
    for (let from = 0, to = 0; to < words.length; to += pitch) {
      for (let column = 0; column < columns; column++) words[to + column] = elements[from++];
    }
  }
  return words;
}

/**
 * The elements' bytes.
 * @param {Int32Array<ArrayBuffer>} words The layers one after another, each with the same length. They may be reused.
 * @param {number[]} folded
 * @param {number} layers
 */
export function fromTexels(words, [outer, rows, columns], layers) {
  const [count, pitch] = [outer * rows * columns, roundedUp(columns, 4)];
  let elements;
  if (layers === 1 && (pitch === columns || count === columns)) {
    elements = count === words.length ? words : words.slice(0, count);
  } else {
    elements = new Int32Array(count);
    const [layerWords, lines] = [words.length / layers, Math.ceil(rows / layers)];
    for (let block = 0, to = 0; block < outer; block++) {
      for (let row = 0; row < rows; row++) {
        const from = (row % layers) * layerWords + (block * lines + Math.floor(row / layers)) * pitch;
        for (let column = 0; column < columns; column++) elements[to++] = words[from + column];
      }
    }
  }
  return elements.buffer;
}
