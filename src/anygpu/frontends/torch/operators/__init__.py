"""ATen's operators, one family a file. Importing this fills the registry."""

from anygpu.frontends.torch.operators import (  # noqa: F401
    activations,
    arithmetic,
    control,
    creation,
    indexing,
    linear,
    movement,
    norms,
    recurrent,
    reductions,
    resize,
    spectral,
    transformer,
    windows,
)
from anygpu.frontends.torch.registry import OPERATORS

__all__ = ["OPERATORS"]
