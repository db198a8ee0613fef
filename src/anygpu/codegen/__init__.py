"""Writes shaders. `wgsl` and `webgl` each have their printer and kernels, and share the files beside them."""
