"""Fragment shaders in GLSL ES 3.00."""
