// Runs one of anygpu's exports for node.py.
import { pathToFileURL } from 'node:url';

import { adapterFacts, readFloats, serve, startDawn } from './node.mjs';

// The arguments are Dawn's toggles.
const { gpu } = await startDawn(process.argv.slice(2));

/** @type {{model: any, feeds: object, outputs: string[]}} */
let job;

async function infer() {
  const results = await job.model.run(job.feeds);
  return job.outputs.map((name) => results[name]);
}

await serve(infer, {
  async versions() {
    return { Node: process.versions.node };
  },

  // The model's adapter, or before there is one, the adapter that the runtime would take.
  async adapter() {
    if (job) return adapterFacts(job.model.device.adapterInfo);
    const adapter = await gpu.requestAdapter({ powerPreference: 'high-performance' });
    if (!adapter) throw new Error('Dawn found no adapter');
    return adapterFacts(adapter.info);
  },

  // Node keeps the module, so `load` does not pay for it again.
  async import({ file }) {
    await import(pathToFileURL(file).href);
  },

  async load({ file, input, shape, dtype, outputs }) {
    const { load } = await import(pathToFileURL(file).href);
    const model = await load({ gpu });
    const data = dtype === 'int64' ? new BigInt64Array(readFloats(input).buffer) : readFloats(input);
    const all = model.outputs.map((/** @type {{name: string}} */ { name }) => name);
    job = { model, feeds: { [model.inputs[0].name]: { data, shape } }, outputs: outputs.length ? outputs : all };
  },

  async profile() {
    const { wall_ms, gpu_ms, dispatches, phases } = await job.model.profile(job.feeds, { runs: 50 });
    return { features: job.model.features, wall_ms, gpu_ms, dispatches, phases };
  },

  async loadLanguage({ file }) {
    const { load } = await import(pathToFileURL(file).href);
    job = { model: await load({ gpu }), feeds: {}, outputs: [] };
    return job.model.features;
  },

  async generate({ prompt, count }) {
    const start = performance.now();
    const tokens = [];
    for await (const token of job.model.generate(prompt, { maxTokens: count, temperature: 0 })) tokens.push(token);
    return { tokens, seconds: (performance.now() - start) / 1000 };
  },
});
