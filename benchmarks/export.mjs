// Runs one of anygpu's exports for node.py.
import { pathToFileURL } from 'node:url';

import { adapterFacts, readFloats, serve, startDawn } from './node.mjs';

const { gpu } = await startDawn();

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

  async load({ file, input, shape, outputs }) {
    const { load } = await import(pathToFileURL(file).href);
    const model = await load({ gpu });
    job = { model, feeds: { [model.inputs[0].name]: { data: readFloats(input), shape } }, outputs };
  },
});
