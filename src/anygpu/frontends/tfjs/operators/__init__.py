"""One function for each operator. Importing a module registers them.

Where TensorFlow.js and TensorFlow give different results, these follow TensorFlow.js. Where it ignores an attribute
or refuses a valid one, they follow TensorFlow.
"""

from anygpu.frontends.tfjs.operators import (
    arithmetic,
    creation,
    images,
    indexing,
    linear,
    lists,
    movement,
    noise,
    reductions,
    sets,
    spectral,
    windows,
)

__all__ = [
    "arithmetic",
    "creation",
    "images",
    "indexing",
    "linear",
    "lists",
    "movement",
    "noise",
    "reductions",
    "sets",
    "spectral",
    "windows",
]
