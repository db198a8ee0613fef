// Answers the requests of tfjs_oracle.py, one JSON line for each, with TensorFlow.js's cpu backend.
const readline = require("node:readline");
const tf = require("@tensorflow/tfjs-core");
const { loadGraphModel } = require("@tensorflow/tfjs-converter");
require("@tensorflow/tfjs-backend-cpu");

const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

/** @typedef {{bytes: string, dtype: keyof typeof ARRAYS, shape: number[]}} Packed */

/** @param {string} base64 */
function unpackBytes(base64) {
  return Uint8Array.from(Buffer.from(base64, "base64")).buffer;
}

/** @param {string} _ @param {any} value */
function unpack(_, value) {
  if (value?.bytes === undefined) return value;
  const { bytes, dtype, shape } = /** @type {Packed} */ (value);
  return tf.tensor(new ARRAYS[dtype](unpackBytes(bytes)), shape, dtype);
}

/** @param {string} _ @param {unknown} value */
function pack(_, value) {
  if (!(value instanceof tf.Tensor)) return value;
  const values = new ARRAYS[/** @type {Packed["dtype"]} */ (value.dtype)](value.dataSync());
  return { bytes: Buffer.from(values.buffer).toString("base64"), dtype: value.dtype, shape: value.shape };
}

/** @param {{model: any, weights: string, feeds: tf.NamedTensorMap, outputs: string[]}} request */
async function execute({ model, weights, feeds, outputs }) {
  const weightSpecs = model.weightsManifest.flatMap((/** @type {any} */ group) => group.weights);
  const graph = await loadGraphModel(tf.io.fromMemory({ ...model, weightSpecs, weightData: unpackBytes(weights) }));
  return [await graph.executeAsync(feeds, outputs)].flat();
}

/** @param {{name: string, parameters: unknown[]}} request */
function call({ name, parameters }) {
  return name.split(".").reduce((owner, part) => owner[part], /** @type {any} */ (tf))(...parameters);
}

/** @param {any} request */
const onLayers = (request) => require("./tfjs_layers.cjs").answer(request);

async function serve() {
  // Standard output carries the answers.
  console.log = console.error;
  tf.enableProdMode();
  await tf.setBackend("cpu");
  for await (const line of readline.createInterface({ input: process.stdin })) {
    let answer;
    try {
      const request = JSON.parse(line, unpack);
      answer = JSON.stringify({ result: await (request.runs ? onLayers : request.model ? execute : call)(request) }, pack);
    } catch (error) {
      answer = JSON.stringify({ error: error instanceof Error ? error.stack : String(error) });
    }
    process.stdout.write(`${answer}\n`);
  }
}

serve();
