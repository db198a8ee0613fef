"""What users call: models, tensors and `jit`, decoding, and the stand-in for ONNX Runtime."""
