"""The reader of layers models, which Keras 2, Keras 3 and TensorFlow.js write."""

from anygpu.frontends.tfjs.layers.binding import STRUCTURAL
from anygpu.frontends.tfjs.layers.kinds import ACTIVATIONS, CELLS, LAYERS, OPERATIONS
from anygpu.frontends.tfjs.layers.reader import read_layers

__all__ = ["ACTIVATIONS", "CELLS", "LAYERS", "OPERATIONS", "STRUCTURAL", "read_layers"]
