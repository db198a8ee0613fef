// Turns an output into a bitmap, on the GPU.

/** @import { Gpu } from "./device.js" */

import { fitCanvas } from "../drawing.js";
import { USAGE } from "./device.js";

/**
 * @param {Gpu} gpu
 * @param {string} code
 * @returns {(buffer: GPUBuffer, settings: Int32Array<ArrayBuffer>) => ImageBitmap}
 */
export function painter(gpu, code) {
  const { device } = gpu;
  const [format, module] = [/** @type {const} */ ("rgba8unorm"), device.createShaderModule({ code })];
  const pipeline = device.createRenderPipeline({
    layout: "auto",
    vertex: { module },
    fragment: { module, targets: [{ format }] },
  });
  const [canvas, uniform] = [new OffscreenCanvas(1, 1), gpu.allocate(48, USAGE.uniform)];
  const context = /** @type {GPUCanvasContext} */ (canvas.getContext("webgpu"));
  context.configure({ device, format, alphaMode: "premultiplied" });
  return (buffer, settings) => {
    fitCanvas(canvas, settings, device.limits.maxTextureDimension2D);
    device.queue.writeBuffer(uniform, 0, settings);
    const entries = [buffer, uniform].map((buffer, binding) => ({ binding, resource: { buffer } }));
    const [encoder, view] = [device.createCommandEncoder(), context.getCurrentTexture().createView()];
    const pass = encoder.beginRenderPass({ colorAttachments: [{ view, loadOp: "clear", storeOp: "store" }] });
    pass.setPipeline(pipeline);
    pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
    pass.draw(3);
    pass.end();
    device.queue.submit([encoder.finish()]);
    return canvas.transferToImageBitmap();
  };
}
