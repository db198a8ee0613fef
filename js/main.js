// The end of model.js, whose start lists the files. It chooses the backend, and fetches that one's code alone.

/* global exported, listed */

/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { inputError, modelError } from "./errors.js";
import { abortable, imported } from "./patience.js";

/** @param {LoadOptions} [options] */
export const load = (options) => abortable(loaded(options ?? {}), options?.signal);

/** @param {LoadOptions} options */
async function loaded(options) {
  const { backend, device, gpu, baseUrl } = options;
  const name = backend ?? (device || gpu ? "webgpu" : await bestBackend(options));
  const own = Object.hasOwn(exported, name) && exported[name];
  if (!own) throw inputError(`this export has no backend "${name}". It has ${Object.keys(exported).join(" and ")}.`);
  let files, runtime;
  try {
    const base = baseUrl && new URL(`${baseUrl}`.replace(/\/?$/, "/"), globalThis.location?.href);
    files = listed.map(([file, size, address]) => [`${base ? new URL(file, base) : address()}`, size, file]);
    runtime = await imported(`${files[own.code[0]][0]}`, options);
  } catch (error) {
    throw modelError(`${/** @type {Error} */ (error).message}. Option "baseUrl" says where the export's folder is.`);
  }
  return runtime.load({ ...own, files }, options);
}

/** @param {LoadOptions} options */
async function bestBackend({ allowSoftware }) {
  // Outside a browser, WebGPU's error gives the better advice.
  if (!exported.webgl || !exported.webgpu || globalThis.isSecureContext === undefined) return Object.keys(exported)[0];
  const adapter = await navigator.gpu?.requestAdapter();
  return adapter && (allowSoftware !== false || !adapter.info?.isFallbackAdapter) ? "webgpu" : "webgl";
}
