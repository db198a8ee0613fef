// Runs one of anygpu's exports for scripts.py.
import { adapterFacts, commandsFor } from './commands.mjs';
import { parameters, read, serve, startDawn, version } from './node.mjs';

// The parameters are Dawn's toggles.
const { gpu } = await startDawn(parameters);
/** @param {string} file */
const loaded = async (file) => (await import(file)).load({ gpu, cache: false });

/** @type {{model: any, feeds: object, outputs: string[]}} */
let job;

async function infer() {
  const results = await job.model.run(job.feeds);
  return job.outputs.map((name) => results[name]);
}

await serve({
  ...commandsFor(infer),

  async versions() {
    return version;
  },

  // The model's adapter, or before there is one, the adapter that the runtime would take.
  async adapter() {
    if (job) return adapterFacts(job.model.device.adapterInfo);
    const adapter = await gpu.requestAdapter({ powerPreference: 'high-performance' });
    if (!adapter) throw new Error('Dawn found no adapter');
    return adapterFacts(adapter.info);
  },

  // The host keeps the module, so `load` does not pay for it again.
  async import({ file }) {
    await import(file);
  },

  async load({ file, input, shape, dtype, outputs }) {
    const model = await loaded(file);
    const data = new (dtype === 'int64' ? BigInt64Array : Float32Array)(await read(input));
    const all = model.outputs.map((/** @type {{name: string}} */ { name }) => name);
    job = { model, feeds: { [model.inputs[0].name]: { data, shape } }, outputs: outputs.length ? outputs : all };
  },

  async profile() {
    const { wall_ms, gpu_ms, dispatches, phases } = await job.model.profile(job.feeds, { runs: 50 });
    return { features: job.model.features, wall_ms, gpu_ms, dispatches, phases };
  },

  async loadLanguage({ file }) {
    job = { model: await loaded(file), feeds: {}, outputs: [] };
    return job.model.features;
  },

  async generate({ prompt, count }) {
    const start = performance.now();
    const tokens = [];
    for await (const token of job.model.generate(prompt, { maxTokens: count, temperature: 0 })) tokens.push(token);
    return { tokens, seconds: (performance.now() - start) / 1000 };
  },
});
