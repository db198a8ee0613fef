// The entry point for a language model or a decoder. Only WebGPU can append to a cache in place.

/** @import { Downloads } from "../files.js" */
/** @import { Files } from "../formats.js" */
/** @import { LoadOptions } from "../../src/anygpu/export/assets/interface.js" */

import { loaderFor } from "../entry.js";
import { modelError, reasonOf } from "../errors.js";
import { loadOn } from "../load.js";
import { checkedOptions } from "../options.js";
import { abortable, imported } from "../patience.js";
import { connect, sendable } from "../remote.js";
import { openWebGpu } from "../webgpu/gpu.js";
import { GENERATE, generator } from "./model.js";

export const load = loaderFor(
  (files, options) =>
    loadOn(files, openWebGpu(options), options, generator, (downloads) => textFor(files, downloads, options)),
  loadInWorker,
);

/**
 * @param {Files} files
 * @param {Downloads} downloads
 * @param {LoadOptions} options
 */
async function textFor({ files, code, data }, downloads, options) {
  if (!data) return undefined;
  const importing = imported(files[code[1]][0], options).catch((error) => {
    throw modelError(reasonOf(error));
  });
  const [{ Text }, document] = await Promise.all([importing, downloads.document(data[0])]);
  return new Text(document);
}

/**
 * @param {Files} files
 * @param {LoadOptions} options
 */
async function loadInWorker(files, options) {
  const [fields, ask] = await connect(files, options);
  return {
    ...fields,
    /** @type {(prompt: unknown, given: unknown) => AsyncGenerator<unknown, unknown>} */
    async *generate(prompt, given) {
      const { signal, feeds, ...rest } = checkedOptions("generate", given, GENERATE);
      signal?.throwIfAborted();
      const { id } = await ask("generate", prompt, { ...rest, feeds: sendable(feeds), signal: true });
      try {
        for (;;) {
          const { done, value } = await abortable(ask("next", null, null, id), signal);
          if (done) return value;
          yield value;
        }
      } finally {
        Promise.allSettled([ask("abort", undefined, null, -id), ask("return", null, null, id)]);
      }
    },
    /** @type {(prompt: unknown, variables: unknown) => Promise<number[]>} */
    encode: (prompt, variables) => ask("encode", prompt, variables),
    decode: (/** @type {unknown} */ tokens) => ask("decode", tokens),
  };
}
