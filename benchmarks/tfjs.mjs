// Runs a graph model in TensorFlow.js for tfjs.py. Each request and each answer is one line of JSON.
import fs from 'node:fs';
import { createRequire } from 'node:module';
import path from 'node:path';
import readline from 'node:readline';
import { pathToFileURL } from 'node:url';

// Unlike `import`, this also searches NODE_PATH.
const require = createRequire(import.meta.url);
const tf = require('@tensorflow/tfjs-core');
const { loadGraphModel } = require('@tensorflow/tfjs-converter');
require('@tensorflow/tfjs-backend-cpu');
tf.enableProdMode();

const backend = process.argv[2];
if (backend === 'webgpu') {
  const { create, globals } = await import(pathToFileURL(require.resolve('webgpu')).href);
  const gpu = create(['enable-dawn-features=skip_validation']);
  Object.defineProperty(globalThis, 'navigator', { value: { gpu, userAgent: '' } });
  // The backend registers itself only where it sees a page or a worker.
  Object.assign(globalThis, globals, { WorkerGlobalScope: class {} });
  require('@tensorflow/tfjs-backend-webgpu');
}

/** @type {{model: any, values: Float32Array, shape: number[], outputs: string[]}} */
let job;

async function infer() {
  const input = tf.tensor(job.values, job.shape);
  const tensors = [job.model.execute(input, job.outputs)].flat();
  const values = await Promise.all(tensors.map((tensor) => tensor.data()));
  tf.dispose([input, ...tensors]);
  return tensors.map((tensor, index) => ({ shape: tensor.shape, values: values[index] }));
}

/** @type {Record<string, (request: any) => Promise<unknown>>} */
const commands = {
  async versions() {
    return { 'TensorFlow.js': tf.version_core, Node: process.versions.node };
  },

  async open() {
    if (!(await tf.setBackend(backend))) throw new Error(`TensorFlow.js cannot start its ${backend} backend`);
    if (backend !== 'webgpu') return null;
    const { adapterInfo } = /** @type {any} */ (tf.backend()).device;
    const { vendor, architecture, device, description, isFallbackAdapter } = adapterInfo;
    return { vendor, architecture, device, description, isFallbackAdapter };
  },

  async load({ file, input, shape, outputs }) {
    const json = JSON.parse(fs.readFileSync(file, 'utf8'));
    /** @type {{paths: string[], weights: object[]}[]} */
    const groups = json.weightsManifest;
    const shards = groups.flatMap((group) => group.paths);
    const weights = Buffer.concat(shards.map((shard) => fs.readFileSync(path.join(path.dirname(file), shard))));
    const weightSpecs = groups.flatMap((group) => group.weights);
    const model = await loadGraphModel(
      tf.io.fromMemory({ ...json, weightSpecs, weightData: new Uint8Array(weights).buffer }),
    );
    job = { model, values: new Float32Array(new Uint8Array(fs.readFileSync(input)).buffer), shape, outputs };
  },

  async set({ flag, value }) {
    tf.env().set(flag, value);
  },

  async time() {
    const start = performance.now();
    await infer();
    return (performance.now() - start) / 1000;
  },

  async save({ folder }) {
    return (await infer()).map(({ shape, values }, index) => {
      const file = path.join(folder, `output-${index}`);
      fs.writeFileSync(file, values);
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
