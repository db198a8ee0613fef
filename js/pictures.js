// Checks a picture against its input, and works out how a backend is to resize, scale and lay it out.

/** @import { Description, Feed } from "./formats.js" */

import { inputError, quoted, shapeText } from "./errors.js";
import { FLAG, RANGE, checkedOptions, isCount, isList } from "./options.js";
import { countOf } from "./sizes.js";

const PICTURE_TYPES = /^(ImageBitmap|ImageData|HTML(Image|Canvas|Video)Element|OffscreenCanvas|VideoFrame)$/;

/**
 * One number serves for all.
 * @param {any} value
 * @param {number} count
 * @returns {number[]}
 */
const numbers = (value, count) => {
  const given = isList(value) ? Array.from(value) : [value];
  return given.length === 1 ? Array(count).fill(given[0]) : given;
};

/** @param {any} image */
export const straightBitmap = (image) => createImageBitmap(image, { premultiplyAlpha: "none" });

/** @param {any} value */
export const isPicture = (value) => PICTURE_TYPES.test(value?.[Symbol.toStringTag]);

/** @param {any} image */
const pictureSize = (image) => [
  image.videoHeight ?? image.naturalHeight ?? image.displayHeight ?? image.height,
  image.videoWidth ?? image.naturalWidth ?? image.displayWidth ?? image.width,
];

/**
 * Follows the command line's rules.
 * @param {Description["inputs"][number]} info
 * @param {any} given
 * @returns {Feed}
 */
export function pictureFeed({ name, dtype, shape: declared, picture }, given) {
  const subject = `input ${quoted(name)}`;
  const noPicture = `${subject} is ${dtype} of shape ${shapeText(declared)}, which does not hold a picture`;
  if (!picture) throw inputError(`${noPicture}.`);
  const { kind, limits } = picture;
  const layouts = Object.keys(picture.channels);
  const layout = given.layout ?? picture.layout;
  if (!layouts.includes(layout)) throw inputError(`${noPicture}, unless "layout" is ${layouts.join(" or ")}.`);
  const channels = picture.channels[layout];
  const [batch, ...sides] = Array.from("nhw", (axis) => {
    const size = declared[layout.indexOf(axis)];
    return typeof size === "number" ? size : 0;
  });
  /** @type {(count: number, test: (value: number, i: number) => unknown) => (value: any) => boolean} */
  const all = (count, test) => (value) => numbers(value, count).length === count && numbers(value, count).every(test);
  const options = checkedOptions(subject, given, {
    image: ["a picture", isPicture],
    range: RANGE,
    mean: [`1 or ${channels} numbers`, all(channels, Number.isFinite)],
    std: [`1 or ${channels} numbers, and not 0`, all(channels, (x) => x && Number.isFinite(x))],
    size: [`[height, width], and fit ${shapeText(declared)}`, all(2, (x, i) => isCount(x) && x === (sides[i] || x))],
    layout: null,
    crop: FLAG,
    bgr: FLAG,
  });
  const { image, range = picture.range, mean = 0, std = 1, size, crop, bgr } = options;
  const own = pictureSize(image ?? {});
  if (!own.every(isCount))
    throw inputError(`${subject} got no picture, or one that is empty, closed or not loaded yet.`);

  // Where the model fixes one side, the other keeps the proportions.
  const scale = sides[0] / own[0] || sides[1] / own[1] || 1;
  const [height, width] = size ? numbers(size, 2) : sides.map((side, i) => side || nearestEven(own[i] * scale) || 1);
  const shape = Array.from(layout, (axis) => [batch || 1, height, width, channels]["nhwc".indexOf(String(axis))]);
  const settings = new ArrayBuffer(64);
  const factors = new Float32Array(settings);
  numbers(mean, channels).forEach((middle, channel) => {
    const [black, white] = numbers(range, 2).map((end) => (end - middle) / numbers(std, channels)[channel]);
    if (![black, white].every((end) => end >= limits[0] && end < limits[1])) {
      throw inputError(`by range, mean and std, pixels run from ${black} to ${white}: too far for ${subject}.`);
    }
    factors[channel] = white - black;
    factors[4 + channel] = black;
  });
  const words = Math.ceil(countOf(shape) * picture.words);
  new Uint32Array(settings, 32).set([width, height, channels, layout.endsWith("hw"), bgr, kind, words, crop]);
  return { shape, fitted: { image, settings, words } };
}

/**
 * Rounds as Python does.
 * @param {number} value
 */
const nearestEven = (value) => Math.round(value) - +(value % 2 === 0.5);

/**
 * @param {unknown} image
 * @param {number} longest The side of the device's largest texture.
 */
export function fittingSize(image, longest) {
  const [height, width] = pictureSize(image);
  requireFitting(width, height, longest);
  return [height, width];
}

/** @type {(width: number, height: number, longest: number) => void} */
export const requireFitting = (width, height, longest) => {
  if (Math.max(height, width) > longest) {
    throw inputError(`a picture of ${width} by ${height} is more than this device takes. Shrink it first.`);
  }
};
