// Runs an ONNX file in onnxruntime-web for scripts.py. It needs Chromium.
import { commandsFor } from './commands.mjs';
import { parameters, read, serve, version } from './node.mjs';

// Of its builds with WebGPU, this one has the least overhead.
const BUILD = '/packages/onnxruntime-web/dist/ort.jspi.bundle.min.mjs';
const ort = await import(BUILD);
const isCaptured = parameters[0] === 'captured';

/** @type {import('./commands.mjs').Infer} */
let infer;

/**
 * A captured graph has fixed buffers on the GPU.
 * @param {any} session
 * @param {any} x
 * @param {number[][]} shapes The outputs'.
 * @returns {Promise<typeof infer>}
 */
async function captured(session, x, shapes) {
  /** @type {GPUDevice} */
  const device = await ort.env.webgpu.device;
  /** @type {(size: number, usage: number) => GPUBuffer} */
  const allocate = (size, usage) => device.createBuffer({ size: Math.ceil(size / 16) * 16, usage });
  /** @type {(size: number, dataType: string, dims: number[]) => any} */
  const onGpu = (size, dataType, dims) => ort.Tensor.fromGpuBuffer(allocate(size, 128 | 8 | 4), { dataType, dims });
  const input = onGpu(x.data.byteLength, x.type, x.dims);
  const sizes = shapes.map((shape) => shape.reduce((a, b) => a * b, 4));
  const outputs = shapes.map((shape, i) => onGpu(sizes[i], 'float32', shape));
  const staging = sizes.map((size) => allocate(size, 1 | 8));
  const fetches = Object.fromEntries(outputs.map((output, i) => [session.outputNames[i], output]));
  const run = () => session.run({ [session.inputNames[0]]: input }, fetches);
  // Captured on zeros, so that a replay that ignored its input would fail the check.
  for (let i = 0; i < 3; i++) await run();
  return async () => {
    device.queue.writeBuffer(input.gpuBuffer, 0, x.data);
    await run();
    const encoder = device.createCommandEncoder();
    outputs.forEach(({ gpuBuffer }, i) => encoder.copyBufferToBuffer(gpuBuffer, 0, staging[i], 0, sizes[i]));
    device.queue.submit([encoder.finish()]);
    await Promise.all(staging.map((buffer) => buffer.mapAsync(1)));
    return staging.map((buffer, i) => {
      const data = new Float32Array(buffer.getMappedRange().slice(0, sizes[i]));
      buffer.unmap();
      return { shape: shapes[i], data };
    });
  };
}

await serve({
  ...commandsFor(() => infer()),

  async versions() {
    return { 'onnxruntime-web': ort.env.versions.web, ...version };
  },

  async load({ file, input, shape, dtype, outputs }) {
    const executionProviders = [{ name: 'webgpu', validationMode: 'disabled' }];
    const capture = { enableGraphCapture: true, preferredOutputLocation: 'gpu-buffer' };
    const options = { executionProviders, ...(isCaptured && capture) };
    const session = await ort.InferenceSession.create(await read(file), options);
    const x = new ort.Tensor(dtype, new (dtype === 'int64' ? BigInt64Array : Float32Array)(await read(input)), shape);
    const onHost = async () => {
      const results = await session.run({ [session.inputNames[0]]: x });
      return Object.values(results).map(({ dims, data }) => ({ shape: dims, data }));
    };
    infer = isCaptured ? await captured(session, x, outputs) : onHost;
  },
});
