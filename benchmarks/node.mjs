// Node as the host of the scripts that scripts.py starts. Each request and each answer is one line of JSON.
import fs from 'node:fs';
import { createRequire } from 'node:module';
import readline from 'node:readline';
import { pathToFileURL } from 'node:url';

// Unlike `import`, this also searches NODE_PATH.
const require = createRequire(import.meta.url);

export const parameters = process.argv.slice(2);
export const version = { Node: process.versions.node };

/**
 * @param {string[]} toggles
 * @returns {Promise<{gpu: GPU, globals: object}>}
 */
export async function startDawn(toggles = []) {
  const { create, globals } = await import(pathToFileURL(require.resolve('webgpu')).href);
  return { gpu: create([`enable-dawn-features=${['skip_validation', ...toggles]}`]), globals };
}

/** @param {string} url */
export const read = async (url) => new Uint8Array(fs.readFileSync(new URL(url))).buffer;

/** @param {string} backend */
export async function importTensorFlow(backend) {
  const tf = { ...require('@tensorflow/tfjs-core'), ...require('@tensorflow/tfjs-converter') };
  require('@tensorflow/tfjs-backend-cpu');
  if (backend === 'webgpu') {
    const { gpu, globals } = await startDawn();
    Object.defineProperty(globalThis, 'navigator', { value: { gpu, userAgent: '' } });
    // The backend registers itself only where it sees a page or a worker.
    Object.assign(globalThis, globals, { WorkerGlobalScope: class {} });
    require('@tensorflow/tfjs-backend-webgpu');
  }
  return tf;
}

/**
 * Answers requests until the input ends.
 * @param {import('./commands.mjs').Commands} commands
 */
export async function serve(commands) {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const request = JSON.parse(line);
    const answer = (await commands[request.command](request)) ?? null;
    // The prefix sets answers apart from whatever the libraries print.
    console.log(`answer ${JSON.stringify(answer)}`);
  }
  // Dawn would keep the event loop alive.
  process.exit(0);
}
