// The WebGPU backend's entry point.

import { loaderFor } from "../entry.js";
import { loadOn } from "../load.js";
import { LocalModel } from "../model.js";
import { loadInWorker } from "../remote.js";
import { openWebGpu } from "./gpu.js";

export const load = loaderFor(
  (files, options) => loadOn(files, openWebGpu(options), options, (loaded) => new LocalModel(loaded)),
  loadInWorker,
);
