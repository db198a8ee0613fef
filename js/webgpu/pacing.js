// Keeps each submission short of the system's watchdog. A plan's times are a phone's, as plan/pacing.py explains.

/** @import { Command, Dispatch, Run } from "../formats.js" */

import { resolve } from "../sizes.js";
import { GRID_WIDTH, gridOf } from "./device.js";

const FIRST_WORKGROUP = "first workgroup";
// A narrower slice would be no shorter.
const PHONE_UNITS = 4;

/** @type {Record<string, number>} How many times faster than a phone a vendor's slowest GPUs are, roughly. */
const SPEEDS = { nvidia: 16, amd: 4, apple: 4 };

/**
 * The estimated microseconds that a submission may take.
 * @param {string} vendor
 */
export const budgetFor = (vendor) => 100_000 * (SPEEDS[vendor] ?? 1);

/**
 * Adds a dispatch to a run. One that exceeds the budget by itself is submitted in slices of its workgroups.
 * @param {Command} command
 * @param {Dispatch} step
 * @param {Run} run
 * @param {number} budget
 * @param {() => void} submit
 */
export function addPaced(command, step, run, budget, submit) {
  const { symbols } = run;
  const share = resolve(step.microseconds, symbols) / budget;
  if (run.spent && run.spent + share > 1) submit();
  if (!(share > 1)) {
    run.spent = (run.spent ?? 0) + share;
    run.commands.push(command);
    return;
  }
  const count = resolve(step.workgroups, symbols);
  const length = Math.min(Math.max(Math.floor(count / share), PHONE_UNITS), GRID_WIDTH);
  try {
    for (let first = 0; first < count; first += length) {
      symbols[FIRST_WORKGROUP] = first + 1;
      run.commands.push({ ...command, ...gridOf(Math.min(length, count - first)) });
      submit();
    }
  } finally {
    delete symbols[FIRST_WORKGROUP];
  }
}
