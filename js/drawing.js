// Checks how outputs are to be drawn. A backend makes a bitmap of each on the GPU, which is put on the caller's canvas.

/** @import { Drawing, Port } from "./formats.js" */

import { inputError, quoted, shapeText } from "./errors.js";
import { FLAG, RANGE, checkedOptions } from "./options.js";
import { requireFitting } from "./pictures.js";

/** @type {Record<string, import("./options.js").Rule>} */
const RULES = {
  canvas: ["a canvas with a 2D context or none", (value) => value.getContext?.("2d")],
  range: RANGE,
  layout: ["nchw, nhwc, chw or hwc", (value) => /^n?(chw|hwc)$/.test(value)],
  channel: ["a whole number", Number.isInteger],
  alpha: FLAG,
};

/**
 * @param {Record<string, any>} draw
 * @returns {Map<string, Drawing>}
 */
export const checkedDrawings = (draw = {}) =>
  new Map(
    Object.entries(draw).map(([name, given]) => {
      if (!globalThis.OffscreenCanvas) throw inputError("draw needs OffscreenCanvas.");
      const options = given === true ? {} : given?.getContext ? { canvas: given } : (given ?? 0);
      return [name, checkedOptions(`the drawing of ${quoted(name)}`, options, RULES)];
    }),
  );

/**
 * The words that draw.wgsl calls Settings.
 * @param {string} name
 * @param {Port} port
 * @param {number[]} shape
 * @param {Drawing} drawing
 */
export function drawingSettings(name, { dtype, stored }, shape, { range, layout, channel, alpha }) {
  const isPlanar = layout ? layout.endsWith("hw") : (shape.at(-3) ?? 0) <= Number(shape.at(-1));
  const [a, b, c] = [1, ...shape].slice(-3);
  const [channels, height, width] = isPlanar || shape.length < 3 ? [a, b, c] : [c, a, b];
  const isOne = channel !== undefined || channels === 1;
  const fits = isOne ? (channel ??= 0) >= 0 && channel < channels : channels > 2 && channels < 5 && !alpha;
  if (
    !fits ||
    shape.length < 2 ||
    shape.slice(0, -3).some((size) => size !== 1) ||
    !(a * b * c) ||
    stored === "float64"
  ) {
    throw inputError(`output ${quoted(name)} is ${dtype} of shape ${shapeText(shape)}, which cannot be drawn so.`);
  }
  const words = stored.endsWith("64") ? 2 : 1;
  const [pixelStride, channelStride] = isPlanar ? [words, words * b * c] : [words * channels, words];
  const kind = dtype[0] === "f" ? 0 : dtype[0] === "i" ? 1 : 2;
  const first = (channel ?? 0) * channelStride;
  const settings = new Int32Array(12);
  settings.set([width, height, first, pixelStride, channelStride, isOne ? 1 : channels, kind, Number(alpha)]);
  range ??= !kind || dtype === "bool" ? [0, 1] : dtype === "int8" ? [-128, 127] : [0, 255];
  new Float32Array(settings.buffer).set(range, 8);
  return settings;
}

/**
 * @param {{width: number, height: number}} canvas
 * @param {Iterable<number>} size
 * @param {number} longest The side of the device's largest texture.
 */
export function fitCanvas(canvas, [width, height], longest = Infinity) {
  requireFitting(width, height, longest);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
}

/**
 * Moves each bitmap to its canvas, if it has one.
 * @param {Record<string, any>} outputs
 * @param {Map<string, Drawing>} drawn
 */
export function shown(outputs, drawn) {
  for (const [name, { canvas }] of drawn) {
    if (!canvas) continue;
    const { image } = outputs[name];
    fitCanvas(canvas, [image.width, image.height]);
    const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    // Whatever the caller has set, such as a transform, must not apply.
    pen.reset();
    pen.drawImage(image, 0, 0);
    image.close();
    delete outputs[name].image;
  }
  return outputs;
}
