"""Times anygpu beside ONNX Runtime's WebGPU provider, PyTorch and TensorFlow.js. See docs/performance.md."""
