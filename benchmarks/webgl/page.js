// One engine on one case, in a page of its own. browser.py calls these functions.

/** @type {() => Promise<{shape: number[], data: Float32Array}[]>} One run, from host arrays to host arrays. */
let infer;
/** @type {Awaited<ReturnType<typeof infer>>} */
let latest;
let draws = 0;

for (const name of ["drawArrays", "drawElements"]) {
  const prototype = /** @type {any} */ (WebGL2RenderingContext.prototype);
  const draw = prototype[name];
  prototype[name] = function (/** @type {unknown[]} */ ...given) {
    draws++;
    draw.apply(this, given);
  };
}

/** @param {string} address */
const floatsAt = async (address) => new Float32Array(await (await fetch(address)).arrayBuffer());

/** @param {string} src */
const script = (src) =>
  new Promise((onload, onerror) =>
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror })),
  );

/** @param {() => Promise<unknown>} work */
async function secondsOf(work) {
  const start = performance.now();
  await work();
  return (performance.now() - start) / 1000;
}

/** @param {() => Promise<typeof infer>} open */
const firstResult = (open) =>
  secondsOf(async () => {
    infer = await open();
    latest = await infer();
  });

export async function renderer() {
  if (await navigator.gpu?.requestAdapter()) throw new Error("WebGPU is on");
  const gl = new OffscreenCanvas(1, 1).getContext("webgl2");
  if (!gl) throw new Error("this Chromium has no WebGL 2");
  return gl.getParameter(gl.getExtension("WEBGL_debug_renderer_info")?.UNMASKED_RENDERER_WEBGL ?? gl.RENDERER);
}

/**
 * Gives the time to the first result.
 * @param {{module: string, input: string, shape: number[], outputs: string[] | null}} job
 */
export async function openExport({ module, input, shape, outputs }) {
  const [{ load }, data] = await Promise.all([import(module), floatsAt(input)]);
  return firstResult(async () => {
    const model = await load({ backend: "webgl" });
    return async () => {
      const results = await model.run({ [model.inputs[0].name]: { data, shape } });
      return outputs?.map((name) => results[name]) ?? Object.values(results);
    };
  });
}

/**
 * Gives the time to the first result. A job has a graph model, or else a convolution.
 * @param {{scripts: string[], mode: Record<string, boolean>, input: string, shape: number[], [more: string]: any}} job
 */
export async function openTensorFlow({ scripts, mode: { dataSync, ...flags }, input, shape, ...job }) {
  for (const src of scripts) await script(src);
  const { tf } = /** @type {any} */ (globalThis);
  const values = await floatsAt(input);
  tf.enableProdMode();
  for (const [flag, value] of Object.entries(flags)) tf.env().set(flag, value);

  /** @returns {Promise<(x: unknown) => unknown>} */
  async function computation() {
    if (job.graph) {
      const model = await tf.loadGraphModel(job.graph);
      return (x) => model.execute(x, job.outputs);
    }
    const filter = tf.tensor(await floatsAt(job.filter), job.filterShape);
    return job.transposed
      ? (x) => tf.conv2dTranspose(x, filter, job.outputShape, job.stride, job.padding, "floor")
      : (x) => tf.conv2d(x, filter, job.stride, job.padding);
  }

  return firstResult(async () => {
    if (!(await tf.setBackend("webgl"))) throw new Error("TensorFlow.js cannot start its WebGL backend");
    const compute = await computation();
    return async () => {
      const x = tf.tensor(values, shape);
      const tensors = /** @type {any[]} */ ([compute(x)].flat());
      const data = await Promise.all(tensors.map((tensor) => (dataSync ? tensor.dataSync() : tensor.data())));
      tf.dispose([x, ...tensors]);
      return tensors.map((tensor, index) => ({ shape: tensor.shape, data: data[index] }));
    };
  });
}

/**
 * At least one run, and as many more as start within the time.
 * @param {number} seconds
 */
export async function time(seconds) {
  const end = performance.now() + 1000 * seconds;
  const times = [];
  do {
    draws = 0;
    times.push(await secondsOf(async () => (latest = await infer())));
  } while (performance.now() < end);
  return { times, draws };
}

/** The last run's outputs, as data addresses. */
export const outputs = () =>
  Promise.all(
    latest.map(
      ({ shape, data }) =>
        new Promise((resolve) => {
          const reader = new FileReader();
          reader.onload = () => resolve([shape, reader.result]);
          reader.readAsDataURL(new Blob([data.slice()]));
        }),
    ),
  );
