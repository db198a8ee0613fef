// The commands that all scripts have, in either host.

/** @typedef {() => Promise<{shape: number[], data: Float32Array}[]>} Infer One run, from host arrays to host arrays. */
/** @typedef {Record<string, (request: any) => Promise<unknown>>} Commands */

/** @param {GPUAdapterInfo} info */
export function adapterFacts({ vendor, architecture, device, description, isFallbackAdapter }) {
  return { vendor, architecture, device, description, isFallbackAdapter };
}

/** @param {Float32Array} data */
function base64({ buffer, byteOffset, byteLength }) {
  return btoa(Array.from(new Uint8Array(buffer, byteOffset, byteLength), (x) => String.fromCharCode(x)).join(''));
}

/**
 * @param {Infer} infer
 * @returns {Commands}
 */
export const commandsFor = (infer) => ({
  // The mean of so many runs, back to back.
  async time({ count = 1 }) {
    const start = performance.now();
    for (let run = 0; run < count; run++) await infer();
    return (performance.now() - start) / 1000 / count;
  },

  async outputs() {
    return (await infer()).map(({ shape, data }) => [shape, base64(data)]);
  },
});
