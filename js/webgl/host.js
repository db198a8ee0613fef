// The primitives that a fragment shader cannot do, since it cannot choose where it writes.

import { countOf } from "../sizes.js";

/** @typedef {{data: any, shape: number[], dtype: string}} Operand */

const { fround, imul, max, min } = Math;

/**
 * Non-maximum suppression. Gives rows of index and score, and a last one that starts with the count.
 * Each operation is rounded to float32, so that a tie with a threshold falls as it does elsewhere.
 * @param {Operand[]} operands
 * @param {number[]} shape
 * @param {{suppress_equal: boolean}} settings
 */
function suppress([boxes, scores, ...thresholds], shape, { suppress_equal }) {
  const [mostOverlap, least, sigma] = thresholds.map(({ data }) => data[0]);
  const [length, rows] = /** @type {number[]} */ ([scores.shape.at(-1), shape.at(-2)]);
  const decay = fround(-0.5 / sigma);
  const table = new Float32Array(countOf(shape));
  for (let start = 0, first = 0; start < table.length; start += 2 * rows, first += length) {
    let alive = [];
    for (let index = 0; index < length; index++) {
      const score = scores.data[first + index];
      if (score > least) alive.push({ index, score, box: boxAt(boxes.data, 4 * (first + index)) });
    }
    let count = 0;
    for (; alive.length && count < rows - 1; count++) {
      const best = alive.reduce((a, b) => (b.score > a.score ? b : a));
      table.set([best.index, best.score], start + 2 * count);
      alive = alive.filter((other) => {
        const overlap = overlapOf(other.box, best.box);
        if (other === best || overlap > mostOverlap || (suppress_equal && overlap === mostOverlap)) return false;
        if (sigma > 0) other.score = fround(other.score * fround(Math.exp(fround(fround(decay * overlap) * overlap))));
        return other.score > least;
      });
    }
    table[start + 2 * rows - 2] = count;
  }
  return table;
}

/**
 * @param {Float32Array} data
 * @param {number} at
 */
function boxAt(data, at) {
  const [top, bottom] = [min(data[at], data[at + 2]), max(data[at], data[at + 2])];
  const [left, right] = [min(data[at + 1], data[at + 3]), max(data[at + 1], data[at + 3])];
  return { top, left, bottom, right, area: fround(fround(bottom - top) * fround(right - left)) };
}

/**
 * Intersection over union.
 * @param {ReturnType<typeof boxAt>} a
 * @param {ReturnType<typeof boxAt>} b
 */
function overlapOf(a, b) {
  const height = max(fround(min(a.bottom, b.bottom) - max(a.top, b.top)), 0);
  const common = fround(height * max(fround(min(a.right, b.right) - max(a.left, b.left)), 0));
  return common > 0 ? fround(common / fround(fround(a.area + b.area) - common)) : 0;
}

/**
 * A copy of the data, with the updates merged into it in their order.
 * @param {Operand[]} operands
 * @param {number[]} shape
 * @param {{follows: (number | null)[], kind: string}} settings An axis follows one of the updates', or an index.
 */
function scatter([{ data, dtype }, updates, ...indices], shape, { follows, kind }) {
  /** @type {Record<string, (old: number, update: number) => number>} */
  const merges = {
    set: (_, update) => update,
    sum: dtype === "bool" ? max : (old, update) => old + update,
    prod: data instanceof Float32Array ? (old, update) => old * update : imul,
    max,
    min,
  };
  const merge = merges[kind];
  const place = updates.shape.map(() => 0);
  for (const update of updates.data) {
    let [at, used] = [0, 0];
    follows.forEach((followed, axis) => {
      at = at * shape[axis] + (followed === null ? broadcastAt(indices[used++], place) : place[followed]);
    });
    data[at] = merge(data[at], update);
    for (let axis = place.length - 1; axis >= 0 && ++place[axis] === updates.shape[axis]; axis--) place[axis] = 0;
  }
  return data;
}

/**
 * @param {Operand} operand
 * @param {number[]} place
 * @returns {number}
 */
const broadcastAt = ({ data, shape }, place) =>
  data[shape.reduce((at, size, axis) => at * size + (size === 1 ? 0 : place[axis]), 0)];

/** @type {Record<string, (operands: Operand[], shape: number[], settings: any) => ArrayBufferView>} */
export const HOST_KERNELS = { suppress, scatter };
