"""A model that adds random numbers to its input."""

import numpy as np
from onnx_models import build, node

ZEROS = np.zeros((1, 16), np.float32)


def noisy(**seed):
    nodes = [node("RandomNormalLike", "x", "r", **seed), node("Add", "x r", "y")]
    return build(nodes, {"x": (np.float32, ["batch", 16])}, ["y"])


def assert_all_differ(draws):
    draws = [np.asarray(draw).tobytes() for draw in draws]
    assert len(set(draws)) == len(draws) > 1
