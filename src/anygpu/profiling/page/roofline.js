// Each kernel's speed against its arithmetic intensity, under the device's two ceilings.

import { kernelColour } from "./colours.js";
import { remark, section, svg } from "./dom.js";
import { quantity, rounded } from "./format.js";
import { describeKernel, showOnHover } from "./tooltip.js";

/** @import { Ceilings, Profile } from "./profile.js" */
/** @typedef {ReturnType<typeof logScale>} Scale */

const PLOT = { width: 640, height: 400, left: 62, right: 622, top: 12, bottom: 356 };
const DOT_RADIUS = { least: 2.5, most: 12 };

/**
 * @param {Profile} profile
 * @param {(index: number) => void} openKernel
 */
export function rooflineSection(profile, openKernel) {
  const { ceilings } = profile;
  const points = profile.kernels
    .map((kernel, index) => ({ kernel, index, intensity: kernel.flops / kernel.bytes }))
    .filter(({ kernel }) => kernel.flops > 0 && kernel.bytes > 0 && kernel.flops_per_s > 0)
    // Small dots are drawn last, so that large ones do not hide them.
    .sort((a, b) => b.kernel.gpu_ms - a.kernel.gpu_ms);
  if (ceilings === null || points.length === 0) return null;

  const ridge = ceilings.flops_per_s / ceilings.bytes_per_s;
  const x = logScale([ridge / 10, ridge * 5, ...points.map(({ intensity }) => intensity)], PLOT.left, PLOT.right);
  const speeds = points.map(({ kernel }) => kernel.flops_per_s);
  const y = logScale([ceilings.flops_per_s, ceilings.bytes_per_s * x.least, ...speeds], PLOT.bottom, PLOT.top);

  const dots = points.map(({ kernel, index, intensity }) => {
    const dot = svg("circle", {
      cx: x.at(intensity),
      cy: y.at(kernel.flops_per_s),
      r: Math.max(DOT_RADIUS.least, DOT_RADIUS.most * Math.sqrt(kernel.gpu_ms / points[0].kernel.gpu_ms)),
      fill: kernelColour(profile, kernel.name),
    });
    showOnHover(dot, () => describeKernel(kernel));
    dot.onclick = () => openKernel(index);
    return dot;
  });
  const frame = { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "img", "aria-label": "Roofline plot" };
  return section(
    "roofline",
    "Roofline",
    svg("svg", frame, ...logGrid(x, y), ...roof(ceilings, x, y), ...dots),
    remark(
      "A dot's area is its kernel's time. Memory limits kernels under the slope, and arithmetic those under the flat " +
        "part. Data in cache can lift a dot above the roof. Kernels without arithmetic are left out.",
    ),
  );
}

/**
 * A scale that holds all the values, with a margin.
 * @param {number[]} values
 * @param {number} from
 * @param {number} to
 */
function logScale(values, from, to) {
  const low = Math.log10(Math.min(...values) / 2);
  const high = Math.log10(Math.max(...values) * 2.5);
  return {
    least: 10 ** low,
    decades: Array.from({ length: Math.floor(high) - Math.ceil(low) + 1 }, (_, step) => 10 ** (Math.ceil(low) + step)),
    at: (/** @type {number} */ value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low),
  };
}

/**
 * @param {Scale} x
 * @param {Scale} y
 */
function logGrid(x, y) {
  const { left, right, top, bottom } = PLOT;
  return [
    svg("rect", { x: left, y: top, width: right - left, height: bottom - top }),
    ...x.decades.flatMap((value) => [
      svg("line", { x1: x.at(value), x2: x.at(value), y1: top, y2: bottom }),
      svg("text", { x: x.at(value), y: bottom + 17 }, rounded(value)),
    ]),
    ...y.decades.flatMap((value) => [
      svg("line", { x1: left, x2: right, y1: y.at(value), y2: y.at(value) }),
      svg("text", { class: "end", x: left - 6, y: y.at(value) + 4 }, quantity(value, "")),
    ]),
    svg("text", { x: (left + right) / 2, y: PLOT.height - 6 }, "FLOP/byte"),
    svg("text", { transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)` }, "FLOP/s"),
  ];
}

/**
 * @param {Ceilings} ceilings
 * @param {Scale} x
 * @param {Scale} y
 */
function roof({ flops_per_s, bytes_per_s }, x, y) {
  const foot = { x: PLOT.left, y: y.at(bytes_per_s * x.least) };
  const ridge = { x: x.at(flops_per_s / bytes_per_s), y: y.at(flops_per_s) };
  const slope = (Math.atan2(ridge.y - foot.y, ridge.x - foot.x) * 180) / Math.PI;
  const alongSlope = `translate(${(foot.x + ridge.x) / 2} ${(foot.y + ridge.y) / 2}) rotate(${slope})`;
  return [
    svg("polyline", { points: `${foot.x},${foot.y} ${ridge.x},${ridge.y} ${PLOT.right},${ridge.y}` }),
    svg("text", { class: "ceiling", transform: alongSlope, y: -7 }, quantity(bytes_per_s, "B/s")),
    svg("text", { class: "ceiling start", x: ridge.x, y: ridge.y - 7 }, quantity(flops_per_s, "FLOP/s")),
  ];
}
