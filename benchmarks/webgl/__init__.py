"""The WebGL 2 target: in Chromium beside TensorFlow.js, and its shaders alone through EGL."""
