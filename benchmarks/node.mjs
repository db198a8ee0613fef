// What the scripts that node.py starts have in common. Each request and each answer is one line of JSON.
import fs from 'node:fs';
import { createRequire } from 'node:module';
import path from 'node:path';
import readline from 'node:readline';
import { pathToFileURL } from 'node:url';

// Unlike `import`, this also searches NODE_PATH.
export const require = createRequire(import.meta.url);

/**
 * @param {string[]} toggles
 * @returns {Promise<{gpu: GPU, globals: object}>}
 */
export async function startDawn(toggles = []) {
  const { create, globals } = await import(pathToFileURL(require.resolve('webgpu')).href);
  return { gpu: create([`enable-dawn-features=${['skip_validation', ...toggles]}`]), globals };
}

/** @param {GPUAdapterInfo} info */
export function adapterFacts({ vendor, architecture, device, description, isFallbackAdapter }) {
  return { vendor, architecture, device, description, isFallbackAdapter };
}

/** @param {string} file */
export const readFloats = (file) => new Float32Array(new Uint8Array(fs.readFileSync(file)).buffer);

/**
 * Answers requests until the input ends.
 * @param {() => Promise<{shape: number[], data: Float32Array}[]>} infer One run, from host arrays to host arrays.
 * @param {Record<string, (request: any) => Promise<unknown>>} own The engine's other commands.
 */
export async function serve(infer, own) {
  /** @type {typeof own} */
  const commands = {
    ...own,

    // The mean of so many runs, back to back.
    async time({ count = 1 }) {
      const start = performance.now();
      for (let run = 0; run < count; run++) await infer();
      return (performance.now() - start) / 1000 / count;
    },

    async save({ folder }) {
      return (await infer()).map(({ shape, data }, index) => {
        const file = path.join(folder, `output-${index}`);
        fs.writeFileSync(file, data);
        return { file, shape };
      });
    },
  };
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const request = JSON.parse(line);
    const answer = (await commands[request.command](request)) ?? null;
    // The prefix sets answers apart from whatever the libraries print.
    console.log(`answer ${JSON.stringify(answer)}`);
  }
  // Dawn would keep the event loop alive.
  process.exit(0);
}
