// Times groups of dispatches. This is in the profiler's bundle, so it uses only members whose names are not shortened.

/** @import { Command } from "../formats.js" */
/** @import { Gpu } from "./device.js" */

// As GPUBufferUsage numbers them.
const [RESOLVED, READ] = [512 | 4, 1 | 8];

/**
 * @param {Gpu} gpu
 * @param {Command[][]} groups They hold no copies.
 * @returns {Promise<number[]>} Milliseconds for each.
 */
export async function timeGroups(gpu, groups) {
  const { device } = gpu;
  const times = [];
  if (!device.features.has("timestamp-query")) {
    for (const group of groups) {
      const start = performance.now();
      await Promise.all([gpu.checked(() => gpu.submit(group)), gpu.finish()]);
      times.push(performance.now() - start);
    }
    return times;
  }
  for (let first = 0; first < groups.length; first += 32) {
    const batch = groups.slice(first, first + 32);
    const size = 16 * batch.length;
    const queries = device.createQuerySet({ type: "timestamp", count: 2 * batch.length });
    const [ticks, staging] = [RESOLVED, READ].map((usage) => device.createBuffer({ size, usage }));
    try {
      const work = gpu.checked(() => {
        const timed = batch.map((group, i) => {
          const ends = { beginningOfPassWriteIndex: 2 * i, endOfPassWriteIndex: 2 * i + 1 };
          return gpu.recorded(group, { timestampWrites: { querySet: queries, ...ends } });
        });
        const encoder = device.createCommandEncoder();
        encoder.resolveQuerySet(queries, 0, 2 * batch.length, ticks, 0);
        device.queue.submit([...timed, encoder.finish()]);
        gpu.submit([{ from: ticks, to: staging, offset: 0, size }]);
      });
      const stamps = await gpu.collect(staging, work, (bytes) => new BigInt64Array(bytes.slice(0)), size);
      times.push(...batch.map((_, i) => Math.max(Number(stamps[2 * i + 1] - stamps[2 * i]), 0) / 1e6));
    } finally {
      for (const resource of [queries, ticks, staging]) resource.destroy();
    }
  }
  return times;
}
