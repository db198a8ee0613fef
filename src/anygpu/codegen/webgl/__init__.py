"""Fragment shaders in GLSL ES 3.00."""

from anygpu.codegen.webgl import recurrent as recurrent
