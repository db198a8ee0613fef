"""Times anygpu beside ONNX Runtime's WebGPU provider and PyTorch. The method is in docs/performance.md."""
