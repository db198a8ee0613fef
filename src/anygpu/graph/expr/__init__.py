"""One scalar expression type, for dimensions, indices and fused arithmetic."""

# ruff: noqa: F403

from anygpu.graph.expr.core import *
from anygpu.graph.expr.index import *
from anygpu.graph.expr.scalar import *
