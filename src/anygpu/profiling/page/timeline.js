// The steady run, the load and the first run, each on its own time axis.

import { colouredName, phaseTable } from "./breakdown.js";
import { kernelColour, phaseColour } from "./colours.js";
import { html, remark, section } from "./dom.js";
import { duration, percentage, percentOf } from "./format.js";
import { describeKernel, showOnHover } from "./tooltip.js";

/** @import { Profile, Span, Stage } from "./profile.js" */
/** @typedef {Span & { label: string, colour: string, describe: () => string[], open?: () => void }} Block */

const TICKS_IN_VIEW = 8;
const MOST_ZOOM_DOUBLINGS = 6;

/**
 * @param {Profile} profile
 * @param {(index: number) => void} openKernel
 */
export function timelineSection(profile, openKernel) {
  const kernels = kernelBlocks(profile, openKernel);
  const lanes = { Host: phaseBlocks(profile), ...(kernels.length > 0 && { GPU: kernels }) };
  const steady = laneChart("Steady run", profile, lanes);
  const phases = [...new Set(profile.timeline.map(({ phase }) => phase)), "unattributed"];
  steady.append(html("p", { class: "legend" }, ...phases.map((phase) => colouredName(phase, phaseColour(phase)))));
  if (kernels.length > 0) {
    steady.append(remark("The GPU lane lays separately timed kernels end to end. Click one to open its row."));
  }
  const startUp = [startUpChart("Load", profile.load), startUpChart("First run", profile.first_run)];
  return section("timeline", "Timeline", steady, html("div", { class: "columns" }, ...startUp));
}

/**
 * @param {string} title
 * @param {Stage | null} stage
 */
function startUpChart(title, stage) {
  if (stage === null) return null;
  const chart = laneChart(title, stage, { Host: phaseBlocks(stage) });
  chart.append(html("details", {}, html("summary", {}, "Phases"), phaseTable(stage)));
  return chart;
}

/**
 * @param {Stage} stage
 * @returns {Block[]}
 */
function phaseBlocks({ timeline, wall_ms }) {
  return timeline.map(({ phase, start_ms, ms }) => ({
    start_ms,
    ms,
    label: phase,
    colour: phaseColour(phase),
    describe: () => [phase, `${duration(ms)}, ${percentage(percentOf(ms, wall_ms))}`, `from ${duration(start_ms)}`],
  }));
}

/**
 * @param {Profile} profile
 * @param {(index: number) => void} openKernel
 * @returns {Block[]}
 */
function kernelBlocks(profile, openKernel) {
  return profile.gpu_timeline.map(({ kernel: index, start_ms, ms }) => {
    const kernel = profile.kernels[index];
    return {
      start_ms,
      ms,
      label: kernel.name,
      colour: kernelColour(profile, kernel.name),
      describe: () => describeKernel(kernel),
      open: () => openKernel(index),
    };
  });
}

/**
 * @param {string} title
 * @param {Stage} stage
 * @param {Record<string, Block[]>} lanes
 */
function laneChart(title, { wall_ms }, lanes) {
  // The GPU lane is reconstructed, and may outlast the run.
  const end = Object.values(lanes).flat().reduce((last, { start_ms, ms }) => Math.max(last, start_ms + ms), wall_ms);
  const axis = html("div", { class: "axis" }, ...timeTicks(end, 1));
  const rows = Object.entries(lanes).map(([name, blocks]) => lane(name, blocks, end));
  const sheet = html("div", { style: `--run-width: ${percentOf(wall_ms, end)}%` }, ...rows, axis);
  const view = html("div", { class: "view" }, sheet);

  const zoom = html("input", { type: "range", max: MOST_ZOOM_DOUBLINGS, step: 0.5, value: 0 });
  zoom.oninput = () => {
    const factor = 2 ** zoom.valueAsNumber;
    const centre = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
    sheet.style.width = `${100 * factor}%`;
    axis.replaceChildren(...timeTicks(end, factor));
    view.scrollLeft = centre * view.scrollWidth - view.clientWidth / 2;
  };

  const names = html("div", { class: "lane-names" }, ...Object.keys(lanes).map((name) => html("div", {}, name)));
  const caption = html("figcaption", {}, html("b", {}, title), duration(wall_ms), html("label", {}, "Zoom", zoom));
  return html("figure", { "aria-label": title }, caption, html("div", { class: "lanes" }, names, view));
}

/**
 * @param {string} name
 * @param {Block[]} blocks
 * @param {number} end
 */
function lane(name, blocks, end) {
  const element = html("div", { class: `lane ${name.toLowerCase()}` });
  for (const { start_ms, ms, label, colour, describe, open } of blocks) {
    const style = `left: ${percentOf(start_ms, end)}%; width: ${percentOf(ms, end)}%; background: ${colour}`;
    const block = html("div", { class: "block", style }, html("span", {}, label));
    showOnHover(block, describe);
    block.onclick = open ?? null;
    element.append(block);
  }
  return element;
}

/**
 * Ticks at multiples of 1, 2 or 5 times a power of ten.
 * @param {number} end
 * @param {number} zoom
 */
function timeTicks(end, zoom) {
  if (end <= 0) return [];
  const least = end / (TICKS_IN_VIEW * zoom);
  const decade = 10 ** Math.floor(Math.log10(least));
  const step = decade * ([1, 2, 5].find((multiple) => multiple * decade >= least) ?? 10);
  const [unit, unitsPerMs] = end < 1 ? ["µs", 1000] : end < 2000 ? ["ms", 1] : ["s", 0.001];
  // A label to the right of a tick at the very end would be cut off.
  return Array.from({ length: Math.ceil((end - 0.8 * least) / step) }, (_, index) => {
    const value = Number((index * step * unitsPerMs).toPrecision(6));
    return html("span", { style: `left: ${percentOf(index * step, end)}%` }, index === 0 ? "0" : `${value} ${unit}`);
  });
}
