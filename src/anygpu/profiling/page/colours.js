// A phase or a kind of kernel has one colour throughout the page. The values are in page.css.

/** @import { Profile } from "./profile.js" */

const KERNEL_COLOURS = 8;
const PHASE_COLOURS = new Map([
  ["reading the model", "teal"],
  ["opening the device", "slate"],
  ["checking inputs", "sand"],
  ["choosing a plan", "pink"],
  ["reading a stored plan", "green"],
  ["tracing", "green"],
  ["compiling", "violet"],
  ["compiling shaders", "orange"],
  ["uploading weights", "blue"],
  ["upload", "teal"],
  ["recording", "violet"],
  ["submitting", "orange"],
  ["recording the next run", "blue"],
  ["waiting for the GPU", "slate"],
  ["download", "green"],
  ["computing on NumPy", "blue"],
]);

/** @param {string} phase */
export function phaseColour(phase) {
  if (phase === "unattributed") return "var(--hatching)";
  return `var(--phase-${PHASE_COLOURS.get(phase) ?? (phase.startsWith("read-back") ? "red" : "sand")})`;
}

/**
 * Only the costliest kinds get a colour of their own, since more could not be told apart.
 * @param {Profile} profile
 * @param {string} name
 */
export function kernelColour(profile, name) {
  const rank = profile.totals.slice(0, KERNEL_COLOURS).findIndex((total) => total.name === name);
  return `var(--kernel-${rank < 0 ? "other" : rank})`;
}
