// What was run, the headline figures, the findings, and how far to trust them.

import { figureTable, html, remark, section } from "./dom.js";
import { counted, duration, quantity, shapeList } from "./format.js";

/** @import { Profile } from "./profile.js" */

/** @param {Profile} profile */
export function pageHeader({ title, anygpu, device, inputs, notes }) {
  const deviceFacts = [device.name, device.backend, device.driver, device.is_hardware ? "" : "runs on the CPU"];
  const feeds = inputs.map(({ name, dtype, shape }) => `${name}: ${dtype} ${shapeList([shape])}`);
  return html(
    "header",
    {},
    remark(`anygpu ${anygpu} profile`),
    html("h1", {}, title),
    html("p", {}, [...new Set(deviceFacts.filter(Boolean))].join(" · ")),
    html("p", { class: "chips" }, ...feeds.map((feed) => html("code", {}, feed))),
    ...notes.map(remark),
  );
}

/** @param {Profile} profile */
export function headlineFigures(profile) {
  const range = `${duration(profile.fastest_ms)} to ${duration(profile.slowest_ms)}`;
  const timing = profile.gpu_timing;
  const figures = [
    ["Wall time", duration(profile.wall_ms), `${counted(profile.runs, "run")}, ${range}`],
    ["GPU time", timing ? duration(profile.gpu_ms) : "–", timing ? `by ${timing.method}` : "nothing ran on a GPU"],
    ["Dispatches", profile.dispatches.toLocaleString("en-US"), `of ${counted(profile.shaders.length, "shader")}`],
    ["Read-backs", String(profile.syncs), "in the middle of a run"],
  ];
  const cards = figures.map(([name, value, context]) =>
    html("div", {}, html("dt", {}, name), html("dd", { class: "value" }, value), html("dd", {}, context)),
  );
  return html("dl", { id: "headline" }, ...cards);
}

/** @param {Profile} profile */
export function findingsSection({ findings }) {
  if (findings.length === 0) return null;
  const items = findings.map(({ text }) => html("li", {}, ...withCode(text)));
  return section("findings", "Findings", html("ul", {}, ...items));
}

/**
 * Findings put commands between backticks.
 * @param {string} text
 */
function withCode(text) {
  return text.split(/`([^`]+)`/).map((part, position) => (position % 2 === 1 ? html("code", {}, part) : part));
}

/** @param {Profile} profile */
export function methodSection({ gpu_timing: timing, ceilings }) {
  if (timing === null) return null;
  const rows = [
    ["Kernels timed together", duration(timing.one_pass_ms)],
    ["Kernels timed separately, summed", duration(timing.separate_ms)],
  ];
  if (ceilings !== null) {
    rows.push(["Arithmetic ceiling", quantity(ceilings.flops_per_s, "FLOP/s")]);
    rows.push(["Memory ceiling", quantity(ceilings.bytes_per_s, "B/s")]);
  }
  const table = figureTable(["Measurement", "Result"], rows);
  return section("method", "How GPU time was measured", html("p", {}, timing.summary), table);
}
