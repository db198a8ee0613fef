"""Seeds, pictures and angles for the operations that are compared with TensorFlow.js."""

import math
import os

import numpy as np
import pytest

ROUND_ANGLES = [math.pi * top / bottom for top, bottom in [(0, 1), (1, 2), (1, 1), (3, 2), (2, 1), (5, 2)]]
ROUND_ANGLES += [math.pi * top / bottom for top, bottom in [(1, 4), (3, 4), (5, 4), (1, 6), (1, 3), (2, 3), (7, 6)]]
ROUND_ANGLES += [-angle for angle in ROUND_ANGLES]


def seeds(count, on_gpu=1):
    """Every seed on NumPy, and the first few on the GPU, where each shader takes a while to compile."""
    on_gpu = count if os.environ.get("ANYGPU_ALL_ON_GPU") else on_gpu
    cases = [("numpy", seed) for seed in range(count)] + [("webgpu", seed) for seed in range(on_gpu)]
    return pytest.mark.parametrize(("device", "seed"), cases)


def pictures(random, batch=2, dtype=np.float32, largest=12):
    shape = (batch, *random.integers(1, largest, 2), random.integers(1, 5))
    return random.integers(0, 256, shape).astype(dtype)


def numbered(*shape):
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def assert_same(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual, expected)
