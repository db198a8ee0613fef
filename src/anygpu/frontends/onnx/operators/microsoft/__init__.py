"""ONNX Runtime's own operators, most of which are in the domain com.microsoft."""
