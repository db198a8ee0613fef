// Runs a graph model in TensorFlow.js for node.py.
import fs from 'node:fs';
import path from 'node:path';

import { adapterFacts, readFloats, require, serve, startDawn } from './node.mjs';

const tf = require('@tensorflow/tfjs-core');
const { loadGraphModel } = require('@tensorflow/tfjs-converter');
require('@tensorflow/tfjs-backend-cpu');
tf.enableProdMode();

const backend = process.argv[2];
if (backend === 'webgpu') {
  const { gpu, globals } = await startDawn();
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
  return tensors.map((tensor, index) => ({ shape: tensor.shape, data: values[index] }));
}

await serve(infer, {
  async versions() {
    return { 'TensorFlow.js': tf.version_core, Node: process.versions.node };
  },

  async open() {
    if (!(await tf.setBackend(backend))) throw new Error(`TensorFlow.js cannot start its ${backend} backend`);
    return backend === 'webgpu' ? adapterFacts(/** @type {any} */ (tf.backend()).device.adapterInfo) : null;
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
    job = { model, values: readFloats(input), shape, outputs };
  },

  async set({ flag, value }) {
    tf.env().set(flag, value);
  },
});
