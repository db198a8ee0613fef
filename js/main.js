// The end of model.js, whose start lists the files. It chooses the backend, and fetches that one's code alone.

/* global exported */

/** @import { LoadOptions } from "../src/anygpu/export/assets/interface.js" */

import { inputError, modelError } from "./errors.js";

/** @param {LoadOptions} [options] */
export async function load(options) {
  const name = options?.backend ?? (options?.device || options?.gpu ? "webgpu" : await bestBackend());
  const files = Object.hasOwn(exported, name) && exported[name];
  if (!files) throw inputError(`this export has no backend "${name}". It has ${Object.keys(exported).join(" and ")}.`);
  const backend = await import(String(files.code)).catch((error) => {
    throw modelError(error.message);
  });
  return backend.load(files, options);
}

async function bestBackend() {
  const { webgpu, webgl } = exported;
  // Outside a browser, WebGPU's error gives the better advice.
  const hasNoChoice = !webgl || globalThis.isSecureContext === undefined;
  return webgpu && (hasNoChoice || (await navigator.gpu?.requestAdapter())) ? "webgpu" : "webgl";
}
