"""The kernels of WebGL. Each is one draw, in which a fragment computes one texel of every layer of the result."""

from anygpu.kernels.draws.draw import DrawTask
from anygpu.kernels.draws.families import FAMILIES, draw

__all__ = ["FAMILIES", "DrawTask", "draw"]
