// WebGL has no callbacks, and its fences change only between tasks, so waiting means asking again and again.

// A timer would add up to a millisecond, which matters to a short run. A long one is not worth a busy core.
const EAGER_MS = 4;

/** @type {(() => void)[]} */
const sleepers = [];
/** @type {MessageChannel | undefined} */
let channel;

/** @returns {Promise<void>} */
export const nextTask = () =>
  new Promise((wake) => {
    if (!channel) (channel = new MessageChannel()).port1.onmessage = () => sleepers.shift()?.();
    sleepers.push(wake);
    channel.port2.postMessage(0);
  });

/** @param {() => unknown} isDone */
export async function until(isDone) {
  const start = performance.now();
  for (;;) {
    // A message between timers also keeps them from nesting, which browsers slow to 4 ms each.
    await nextTask();
    if (isDone()) return;
    // In a hidden tab a timer takes a second.
    if (performance.now() - start > EAGER_MS && !globalThis.document?.hidden) {
      await new Promise((wake) => setTimeout(wake, 1));
    }
  }
}
