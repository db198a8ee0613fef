"""Importing this registers every kind of layer."""

from anygpu.frontends.tfjs.layers.kinds import attention, core, merging, norms, operations, pictures, recurrent, windows
from anygpu.frontends.tfjs.layers.kinds.activations import ACTIVATIONS
from anygpu.frontends.tfjs.layers.registry import CELLS, LAYERS, OPERATIONS

__all__ = ["ACTIVATIONS", "CELLS", "LAYERS", "OPERATIONS"]
__all__ += ["attention", "core", "merging", "norms", "operations", "pictures", "recurrent", "windows"]
