// Figures as text, to about three digits.

const PREFIXES = ["", "k", "M", "G", "T", "P"];
const THREE_DIGITS = new Intl.NumberFormat("en-US", { maximumSignificantDigits: 3 });

/** @param {number} value */
export function rounded(value) {
  return THREE_DIGITS.format(value);
}

/** @param {number} ms */
export function duration(ms) {
  const size = Math.abs(ms);
  if (size === 0) return "0";
  if (size < 0.9995) return `${(ms * 1000).toFixed(size < 0.01 ? 1 : 0)} µs`;
  return size < 999.5 ? `${ms.toPrecision(3)} ms` : `${(ms / 1000).toFixed(2)} s`;
}

/**
 * @param {number} value
 * @param {string} unit
 */
export function quantity(value, unit) {
  const power = Math.max(0, Math.min(PREFIXES.length - 1, Math.floor(Math.log10(value / 0.9995) / 3)));
  return `${rounded(value / 1000 ** power)} ${PREFIXES[power]}${unit}`;
}

/** @param {number} percent */
export function percentage(percent) {
  return `${percent.toFixed(1)}%`;
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function percentOf(part, whole) {
  return whole > 0 ? (100 * part) / whole : 0;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number[][]} shapes */
export function shapeList(shapes) {
  return shapes.map((shape) => shape.join("×") || "scalar").join(", ");
}
