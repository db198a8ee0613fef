// Tables that divide a whole: wall time by phase, GPU time by operator and kernel, and memory by use.

import { kernelColour, phaseColour } from "./colours.js";
import { figureTable, html, remark, section, swatch } from "./dom.js";
import { duration, percentage, percentOf, quantity } from "./format.js";

/** @import { Profile, Stage } from "./profile.js" */

/**
 * @param {number} percent
 * @param {string} colour
 */
function shareBar(percent, colour) {
  const bar = html("span", { style: `width: ${Math.max(0, Math.min(100, percent))}%; background: ${colour}` });
  return html("span", { class: "share" }, html("span", { class: "bar" }, bar), percentage(percent));
}

/**
 * @param {string} name
 * @param {string} colour
 */
export function colouredName(name, colour) {
  return html("span", {}, swatch(colour), name);
}

/** @param {Stage} stage */
export function phaseTable({ phases, wall_ms }) {
  const rows = Object.entries(phases)
    .filter(([phase, ms]) => ms !== 0 || phase === "unattributed")
    .map(([phase, ms]) => {
      const colour = phaseColour(phase);
      return [colouredName(phase, colour), duration(ms), shareBar(percentOf(ms, wall_ms), colour)];
    });
  return figureTable(["Phase", "Time", "Share"], rows);
}

/** @param {Profile} profile */
export function phasesSection(profile) {
  const idle = Object.keys(profile.phases).filter((phase) => profile.phases[phase] === 0 && phase !== "unattributed");
  const idleRemark = idle.length > 0 ? remark(`No time went to: ${idle.join(", ")}.`) : null;
  return section("phases", "Wall time by phase", phaseTable(profile), idleRemark);
}

/** @param {Profile} profile */
export function totalsSection(profile) {
  if (profile.totals.length === 0) return null;
  const rows = profile.totals.map(({ name, dispatches, gpu_ms, percent }) => {
    const colour = kernelColour(profile, name);
    return [colouredName(name, colour), String(dispatches), duration(gpu_ms), shareBar(percent, colour)];
  });
  const table = figureTable(["Operator | kernel", "Dispatches", "Time", "Share"], rows);
  return section("totals", "GPU time by operator and kernel", table);
}

/** @param {Profile} profile */
export function readBacksSection({ read_backs }) {
  if (read_backs.length === 0) return null;
  const rows = read_backs.map(({ node, count, ms }) => [node, String(count), duration(ms)]);
  return section("read-backs", "Read-backs", figureTable(["Node", "Count", "Time"], rows));
}

/** @param {Profile} profile */
export function memorySection({ memory }) {
  const uses = Object.entries({
    Weights: memory.weight_bytes,
    Activations: memory.activation_bytes,
    Inputs: memory.input_bytes,
    Staging: memory.staging_bytes,
  });
  const total = uses.reduce((sum, [, bytes]) => sum + bytes, 0);
  if (total === 0) return null;
  const colour = "var(--phase-slate)";
  const rows = uses.map(([use, bytes]) => [use, quantity(bytes, "B"), shareBar(percentOf(bytes, total), colour)]);
  return section("memory", `Memory: ${quantity(total, "B")}`, figureTable(["Use", "Size", "Share"], rows));
}
