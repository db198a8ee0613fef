// Builds, saves and runs layers models with TensorFlow.js, for tfjs_oracle.cjs.
//
// A layer is {kind, config}, where `kind` is a function of `tf.layers`. "sequential" has `layers`. "model" has the
// configs of its `inputs`, then `calls` of [number of a layer, ...numbers of tensors], and the numbers of its `outputs`.
// Tensors are numbered as they are made.
const tf = require("@tensorflow/tfjs-core");
const tfl = require("@tensorflow/tfjs-layers");

/**
 * @param {any} value
 * @returns {any}
 */
function built(value) {
  if (Array.isArray(value)) return value.map(built);
  if (!value?.kind) return value;
  const config = Object.fromEntries(Object.entries(value.config).map(([key, x]) => [key, built(x)]));
  if (value.kind === "sequential") return tfl.sequential(config);
  // The usual one needs methods that only the whole of TensorFlow.js gives its tensors.
  config.recurrentInitializer = "zeros";
  if (value.kind !== "model") return /** @type {any} */ (tfl.layers)[value.kind](config);
  const inputs = config.inputs.map(tfl.input);
  const tensors = [...inputs];
  for (const [layer, ...sources] of config.calls) {
    const given = sources.map((/** @type {number} */ number) => tensors[number]);
    tensors.push(...[config.layers[layer].apply(given.length > 1 ? given : given[0])].flat());
  }
  const outputs = config.outputs?.map((/** @type {number} */ number) => tensors.at(number));
  return tfl.model({ inputs, outputs: outputs ?? tensors.slice(inputs.length), name: config.name });
}

/** @param {any} description */
async function saved(description) {
  const model = built(description);
  model.weights.forEach((/** @type {any} */ weight, /** @type {number} */ seed) => {
    weight.write(tf.randomUniform(weight.shape, weight.name.includes("variance") ? 0.1 : -0.8, 0.8, "float32", seed));
  });
  /** @type {any} */
  let artifacts;
  await model.save({ save: (/** @type {any} */ given) => (artifacts = given) });
  const { weightSpecs, weightData, ...rest } = artifacts;
  const document = { ...rest, weightsManifest: [{ paths: ["./weights.bin"], weights: weightSpecs }] };
  return { model, document, weights: Buffer.from(weightData).toString("base64") };
}

/** @param {{document: any, weights: string}} request */
async function loaded({ document, weights }) {
  const weightSpecs = document.weightsManifest.flatMap((/** @type {any} */ group) => group.weights);
  const weightData = Uint8Array.from(Buffer.from(weights, "base64")).buffer;
  return { model: await tfl.loadLayersModel(tf.io.fromMemory({ ...document, weightSpecs, weightData })) };
}

/** @param {any} request */
exports.answer = async (request) => {
  const { model, ...files } = await (request.description ? saved(request.description) : loaded(request));
  // Resizing fails inside any model, but works when it is called directly.
  const [first] = model.layers;
  const run = (/** @type {tf.Tensor[]} */ x) => (first.getClassName() === "Resizing" ? first.apply(x[0]) : model.predict(x));
  return { ...files, results: request.runs.map(run).map((/** @type {any} */ results) => [results].flat()) };
};
