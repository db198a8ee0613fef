// WebGL has no callbacks, and its fences change only between tasks, so waiting means asking again and again.

import { nextTask, sleep } from "../patience.js";

// A timer would add up to a millisecond, which matters to a short run. A long one is not worth a busy core.
const EAGER_MS = 4;

/** @param {() => unknown} isDone */
export async function until(isDone) {
  const start = performance.now();
  for (;;) {
    // A message between timers also keeps them from nesting, which browsers slow to 4 ms each.
    await nextTask();
    if (isDone()) return;
    // In a hidden tab a timer takes a second.
    if (performance.now() - start > EAGER_MS && !globalThis.document?.hidden) {
      await sleep(1);
    }
  }
}
