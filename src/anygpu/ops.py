"""Operations on tensors. Each takes arrays or Tensors, and returns Tensors. docs/tensors.md lists them."""

# ruff: noqa: F403

from anygpu.api.tensors.images import *
from anygpu.api.tensors.indexing import *
from anygpu.api.tensors.maths import *
from anygpu.api.tensors.reductions import *
from anygpu.api.tensors.shapes import *
from anygpu.api.tensors.windows import *

__all__ = [name for name in dir() if not name.startswith("_")]
