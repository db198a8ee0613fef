// Checks a picture against its input, and works out how a backend's painter is to resize, scale and lay it out.

/** @import { Description, Feed } from "./formats.js" */
/** @import { PictureInput } from "./interface.js" */

import { inputError, quoted, shapeText } from "./errors.js";

const PICTURE_TYPES = /^(ImageBitmap|ImageData|HTML(Image|Canvas|Video)Element|OffscreenCanvas|VideoFrame)$/;
/** @type {Record<string, number>} */
const PICTURE_KINDS = { float16: 0, float32: 0, float64: 0, int32: 1, int64: 1, uint8: 2, int8: 3 };

/** @param {any} value */
export const isPicture = (value) => PICTURE_TYPES.test(value?.[Symbol.toStringTag]);

/** @param {any} image */
const pictureSize = (image) => [
  image.videoHeight ?? image.naturalHeight ?? image.displayHeight ?? image.height,
  image.videoWidth ?? image.naturalWidth ?? image.displayWidth ?? image.width,
];

/**
 * @param {Description["inputs"][number]} info
 * @param {PictureInput} given
 * @returns {Feed}
 */
export function pictureFeed({ name, dtype, shape: declared }, { image, range, mean = 0, std = 1, bgr, size }) {
  const subject = `input ${quoted(name)}`;
  const kind = PICTURE_KINDS[dtype];
  const sizes = declared.length === 3 ? declared : declared.slice(1);
  const channels = [3, 1, 4].find((count) => sizes[2] === count || sizes[0] === count);
  if (kind === undefined || sizes.length !== 3 || !channels) {
    throw inputError(`${subject} is ${dtype} of shape ${shapeText(declared)}, which does not hold a picture.`);
  }
  if (!isPicture(image) || !pictureSize(image).every((side) => side > 0)) {
    throw inputError(`${subject} got no picture, or one that is empty, closed or not loaded yet.`);
  }
  const planar = sizes[2] !== channels;
  const open = size ?? pictureSize(image);
  const [height, width] = sizes
    .slice(+planar, +planar + 2)
    .map((side, i) => (typeof side === "number" ? side : open[i]));
  const batch = declared.slice(0, -3).map((count) => (typeof count === "number" ? count : 1));
  const shape = [...batch, ...(planar ? [channels, height, width] : [height, width, channels])];
  const [low, high] = range ?? (kind === 0 ? [0, 1] : kind === 3 ? [-128, 127] : [0, 255]);
  const settings = new ArrayBuffer(64);
  const factors = new Float32Array(settings, 0, 8);
  for (let channel = 0; channel < channels; channel++) {
    const [middle, spread] = [mean, std].map((values) => (typeof values === "number" ? values : values[channel]));
    factors[channel] = (high - low) / spread;
    factors[4 + channel] = (low - middle) / spread;
  }
  if (!factors.every(Number.isFinite) || !shape.every((side) => Number.isInteger(side) && side > 0)) {
    throw inputError(`${subject} needs two numbers for range and for size, and 1 or ${channels} for mean and for std.`);
  }
  const words = Math.ceil(((batch[0] ?? 1) * height * width * channels) / (kind < 2 ? 1 : 4));
  new Uint32Array(settings, 32).set([width, height, channels, +planar, +Boolean(bgr), kind, words]);
  return { shape, drawing: { image, settings, words } };
}

/**
 * @param {unknown} image
 * @param {number} longest The side of the device's largest texture.
 */
export function fittingSize(image, longest) {
  const [height, width] = pictureSize(image);
  if (Math.max(height, width) > longest) {
    throw inputError(`a picture of ${width} by ${height} is more than this device takes. Shrink it first.`);
  }
  return [height, width];
}
