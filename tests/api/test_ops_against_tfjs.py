"""The public topk, split, flip_left_right and rotate_with_offset, against TensorFlow.js's cpu backend."""

import math

import numpy as np
import tfjs_oracle as tfjs
from image_cases import ROUND_ANGLES, assert_same, numbered, pictures, seeds

import anygpu
from anygpu import ops


@seeds(40, on_gpu=2)
def test_topk(device, seed):
    random = np.random.default_rng(seed)
    length = [2501, 37, 1, 2, 7, 129, 600, 1025][seed % 8]
    shape = (*random.integers(1, 4, seed % 3), length)
    # Few distinct values make most of them tie.
    x = random.integers(-3, 4, shape) if seed % 5 < 3 else random.normal(0, 100, shape)
    x = x.astype(np.int32 if seed % 4 == 1 else np.float32)
    k = length if seed % 7 == 1 else int(random.integers(1, min(length, 150) + 1))
    values, indices = ops.topk(anygpu.tensor(x, device), k)
    expected = tfjs.call("topk", x, k)
    assert_same(values.numpy(), expected["values"])
    assert_same(indices.numpy(), expected["indices"])


@seeds(24, on_gpu=2)
def test_split(device, seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 8, random.integers(1, 5)).tolist()
    axis, sizes = int(random.integers(-len(shape), len(shape))), random.integers(1, 6, random.integers(1, 4)).tolist()
    shape[axis] = sum(sizes) if seed % 3 else sizes[0] * len(sizes)
    if seed % 3 == 1 and len(sizes) > 1:
        # TensorFlow.js miscounts a -1 that comes first.
        sizes[random.integers(1, len(sizes))] = -1
    x, parts = numbered(*shape), sizes if seed % 3 else len(sizes)
    expected = tfjs.call("split", x, parts, axis)
    for part, wanted in zip(ops.split(anygpu.tensor(x, device), parts, axis), expected, strict=True):
        assert_same(part.numpy(), wanted)


@seeds(12, on_gpu=2)
def test_flip_left_right(device, seed):
    x = pictures(np.random.default_rng(seed), 1 + seed % 3, (np.uint8, np.float32)[seed % 2])
    result = ops.flip_left_right(anygpu.tensor(x, device)).numpy()
    assert result.dtype == x.dtype
    assert_same(result, tfjs.call("image.flipLeftRight", x.astype(np.float32)))


@seeds(24, on_gpu=3)
def test_rotate_with_offset(device, seed):
    random = np.random.default_rng(seed)
    x = pictures(random, 1 + seed % 2, (np.uint8, np.float32)[seed % 2], largest=40)
    fill = [10, 20, 30] if x.shape[3] >= 3 and seed % 4 else int(random.integers(256))
    center = [0.5, (random.integers(0, 11, 2) / 10).tolist(), random.random()][seed % 3]
    degrees = [math.radians(15 * step) for step in random.integers(-24, 25, 4)]
    images = anygpu.tensor(x, device)
    for angle in [*ROUND_ANGLES, *degrees, *random.uniform(-7, 7, 4).tolist()]:
        expected = tfjs.call("image.rotateWithOffset", x.astype(np.float32), angle, fill, center)
        result = ops.rotate_with_offset(images, angle, fill, center).numpy()
        np.testing.assert_array_equal(result, expected, f"at {math.degrees(angle)} degrees")


def test_an_angle_that_passes_through_jit_rounds_alike(device):
    x = numbered(1, 35, 52, 1)
    turn = anygpu.jit(ops.rotate_with_offset, device=device)
    for angle in [*ROUND_ANGLES, 0.3]:
        assert_same(np.asarray(turn(x, angle)), tfjs.call("image.rotateWithOffset", x, angle))
