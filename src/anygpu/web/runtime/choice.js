// Chooses the backend, and fetches its code alone.

/** @import { Exported } from "./formats.js" */
/** @import { LoadOptions } from "./interface.js" */

import { inputError, modelError, quoted, reasonOf } from "./errors.js";

/**
 * @param {Exported} exported
 * @param {LoadOptions} options
 */
export async function loadHere(exported, options) {
  const impliesWebGpu = options.device || options.gpu;
  const name = options.backend ?? (impliesWebGpu ? "webgpu" : await bestOf(exported));
  const names = Object.keys(exported);
  if (!names.includes(name)) {
    throw inputError(`this export has no backend ${quoted(name)}. It has ${names.map(quoted).join(" and ")}.`);
  }
  if (impliesWebGpu && name !== "webgpu") throw inputError("the device and gpu options are for WebGPU only.");
  const files = exported[name];
  const { load } = await import(String(files.code)).catch((error) => {
    throw modelError(`the code for ${name} could not be fetched: ${reasonOf(error)}`);
  });
  return load(files, options);
}

/** @param {Exported} exported */
async function bestOf({ webgpu, webgl }) {
  if (!webgpu) return "webgl";
  // Where there is no canvas, as under Node, WebGPU's error gives the better advice.
  if (!webgl || !(globalThis.OffscreenCanvas || globalThis.document)) return "webgpu";
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" }).catch(() => null);
  return adapter ? "webgpu" : "webgl";
}
