// Runs a graph model in TensorFlow.js for scripts.py.
import { adapterFacts, commandsFor } from './commands.mjs';
import { importTensorFlow, parameters, read, serve, version } from './node.mjs';

const [backend] = parameters;
/** @type {typeof import('@tensorflow/tfjs-core') & typeof import('@tensorflow/tfjs-converter')} */
const tf = await importTensorFlow(backend);
tf.enableProdMode();

/** @type {{model: any, values: Float32Array, shape: number[], outputs: string[]}} */
let job;

async function infer() {
  const input = tf.tensor(job.values, job.shape);
  const tensors = [job.model.execute(input, job.outputs)].flat();
  const values = await Promise.all(tensors.map((tensor) => tensor.data()));
  tf.dispose([input, ...tensors]);
  return tensors.map((tensor, index) => ({ shape: tensor.shape, data: values[index] }));
}

await serve({
  ...commandsFor(infer),

  async versions() {
    return { 'TensorFlow.js': tf.version_core, ...version };
  },

  async open() {
    if (!(await tf.setBackend(backend))) throw new Error(`TensorFlow.js cannot start its ${backend} backend`);
    return backend === 'webgpu' ? adapterFacts(/** @type {any} */ (tf.backend()).device.adapterInfo) : null;
  },

  async load({ file, input, shape, outputs }) {
    const json = JSON.parse(new TextDecoder().decode(await read(file)));
    /** @type {{paths: string[], weights: object[]}[]} */
    const groups = json.weightsManifest;
    const shards = groups.flatMap((group) => group.paths);
    const weightData = await Promise.all(shards.map((shard) => read(file.replace(/[^/]*$/, shard))));
    const weightSpecs = groups.flatMap((group) => group.weights);
    const model = await tf.loadGraphModel(tf.io.fromMemory({ ...json, weightSpecs, weightData }));
    job = { model, values: new Float32Array(await read(input)), shape, outputs };
  },

  async set({ flag, value }) {
    tf.env().set(flag, value);
  },
});
