"""The operations on pictures and boxes, against TensorFlow.js's cpu backend on seeded random cases."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import tfjs_oracle as tfjs
from image_cases import ROUND_ANGLES, assert_same, numbered, pictures, seeds

import anygpu
from anygpu.codegen.target import Target
from anygpu.compiler import compile_graph
from anygpu.graph import ir
from anygpu.runtime import select
from anygpu.runtime.engine import GpuEngine, NumpyEngine
from anygpu.runtime.engine.tracing import examples_of, trace

pytestmark = pytest.mark.slow


class Program:
    """A function of tensors, run on a device with arrays for its arguments."""

    def __init__(self, function, device="numpy", results=1):
        self.names = tuple(map(str, range(results)))
        self.traces = 0

        def traced(inputs):
            self.traces += 1
            values = function(*inputs.values())
            return dict(zip(self.names, values if results > 1 else [values], strict=True))

        self.source = SimpleNamespace(trace=traced, state={}, inputs=(), format="")
        self.engine = NumpyEngine(self.source) if device == "numpy" else GpuEngine(self.source, select(device))

    def __call__(self, *arrays):
        values = list(self.engine.run(self._feeds(arrays), self.names).values())
        return values if len(values) > 1 else values[0]

    def plan(self, *arrays):
        traced = trace(self.source, examples_of(self._feeds(arrays)), self.names)
        return compile_graph(traced.graph, traced.signature, Target()).plan

    @staticmethod
    def _feeds(arrays):
        return {f"x{place}": np.asarray(array) for place, array in enumerate(arrays)}


def assert_close(actual, expected):
    """For values up to 255, of which float32 coordinates can misplace about a millionth a pixel."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-3)


@pytest.mark.parametrize(
    "arguments",
    [
        ([1, 0, 2], [3, 4, 5], [1, 2, 1], 0, 0, 0, 0, 0),
        ([-1, 3], [0, 0], [-1, -2], 0, 2, 0, 0, 0),
        ([2, 1], [9, 2], [1, 1], 1, 0, 0, 0, 2),
        ([0, 1], [0, 4], [1, 2], 0, 0, 1, 0, 0),
        ([0, -1, 1], [0, 0, 3], [1, 1, 1], 0, 0, 0, 1, 2),
    ],
)
def test_strided_slice(arguments):
    x = numbered(3, 4, 5)
    operands = (*map(ir.constant, arguments[:2]), *arguments[2:])
    assert_same(Program(lambda x: ir.strided_slice(x, *operands))(x), tfjs.call("stridedSlice", x, *arguments))


@seeds(8)
def test_blocks_go_to_the_batch_and_back(device, seed):
    random = np.random.default_rng(seed)
    x = numbered(2, 5, 4, 3)
    block = random.integers(1, 4, 2 - seed % 2).tolist()
    pads = [[1, -(size + 1) % step] for size, step in zip(x.shape[1:], block)]
    expected = tfjs.call("spaceToBatchND", x, block, pads)
    assert_same(Program(lambda x: ir.space_to_batch(x, block, pads), device)(x), expected)
    assert_same(Program(lambda x: ir.batch_to_space(x, block, pads), device)(expected), x)


@seeds(3)
def test_segments(device, seed):
    random = np.random.default_rng(seed)
    x, ids = random.integers(-4, 5, (20, 3)).astype(np.float32), random.choice([-1, 0, 1, 3, 7], 20).astype(np.int32)
    kinds = ("sum", "mean", "max")
    total, mean, most = Program(lambda *both: [ir.segment_reduce(kind, *both, 4) for kind in kinds], device, 3)(x, ids)
    assert_same(total, tfjs.call("unsortedSegmentSum", x, ids, 4))
    np.testing.assert_allclose(mean, total / np.maximum([[(ids == i).sum()] for i in range(4)], 1), rtol=1e-6)
    assert_same(most, [x[ids == i].max(0, initial=-np.inf) for i in range(4)])


@seeds(4)
def test_nonzero(device, seed):
    random = np.random.default_rng(seed)
    shape = [(7, 30, 5), (9,), (3, 1), (1, 1)][seed]
    program = Program(ir.nonzero, device, 2)
    for density in (0.4, 0, 1):
        mask = random.random(shape) < density
        positions, count = program(np.where(mask, -0.5, 0).astype(np.float32))
        assert positions.shape == (mask.size, mask.ndim)
        assert_same(positions[:count], tfjs.call("whereAsync", mask))
        assert not positions[count:].any()


@seeds(36, on_gpu=2)
def test_resize(device, seed):
    random = np.random.default_rng(seed)
    x = pictures(random, dtype=np.uint8)
    method, name = [("bilinear", "resizeBilinear"), ("nearest", "resizeNearestNeighbor")][seed % 2]
    flags = [(False, False), (True, False), (False, True)][seed % 3]
    size = random.integers(1, 20, 2).tolist() if seed < 24 else [2 * x.shape[1], 4 * x.shape[2]]
    result = Program(lambda x: ir.resize_image(x, size, method, *flags), device)(x)
    assert result.dtype == (np.float32 if method == "bilinear" else np.uint8)
    assert_close(result, tfjs.call(f"image.{name}", x, size, *flags))


@seeds(16, on_gpu=2)
def test_crop_and_resize(device, seed):
    random = np.random.default_rng(seed)
    x, method = pictures(random, dtype=np.uint8), ("bilinear", "nearest")[seed % 2]
    size = random.choice([1, 2, 3, 5, 9], 2).tolist()
    program = Program(lambda *inputs: ir.crop_and_resize(*inputs, size, method, -7.0), device)
    for _ in range(3):
        boxes = np.vstack([random.uniform(-0.3, 1.3, (5, 4)), [0, 0, 1, 1], [1, 1, 0, 0]]).astype(np.float32)
        which = np.array([2, *random.integers(0, 2, 6)], np.int32)
        expected = tfjs.call("image.cropAndResize", x.astype(np.float32), boxes, which, size, method, -7)
        assert_close(program(x, boxes, which), expected)
    assert program.traces == 1


@seeds(24, on_gpu=3)
def test_transform(device, seed):
    random = np.random.default_rng(seed)
    x = pictures(random)
    settings = (("bilinear", "nearest")[seed // 4 % 2], ("reflect", "wrap", "constant", "nearest")[seed % 4], 9.0)
    size = random.integers(1, 14, 2).tolist()
    spread = [1, 1, 12, 1, 1, 12, 0.01, 0.01]
    matrices = (random.normal(size=(2 - seed % 3 % 2, 8)) * spread).astype(np.float32)
    # TensorFlow.js's cpu backend stops after the first picture.
    rows = np.broadcast_to(matrices, (2, 8))
    expected = [tfjs.call("image.transform", x[i : i + 1], rows[i : i + 1], *settings, size) for i in range(2)]
    result = Program(lambda x, matrices: ir.transform_image(x, matrices, size, *settings), device)(x, matrices)
    assert_close(result, np.concatenate(expected))


def test_transform_fills_where_the_projection_vanishes(device):
    x, matrix = numbered(1, 3, 4, 1), np.array([[1, 0, 0, 0, 1, 0, -0.5, 0]], np.float32)
    result = Program(lambda x, matrix: ir.transform_image(x, matrix, None, "nearest", "nearest", -1), device)(x, matrix)
    assert_same(result, tfjs.call("image.transform", x, matrix, "nearest", "nearest", -1))


def test_one_plan_crops_and_enlarges_pictures_of_many_sizes(device):
    def both(x, boxes, which):
        doubled = ir.resize_image(x, (2 * x.shape[1], 2 * x.shape[2]), half_pixel_centers=True)
        return doubled, ir.crop_and_resize(x, boxes, which, (3, 5))

    random, program = np.random.default_rng(0), Program(both, device, 2)
    for batch, height, width, count in [(2, 20, 30, 3), (3, 7, 5, 4), (1, 9, 11, 2)]:
        x, which = numbered(batch, height, width, 4), random.integers(0, batch, count).astype(np.int32)
        boxes = random.random((count, 4), np.float32)
        doubled, crops = program(x, boxes, which)
        assert_close(doubled, tfjs.call("image.resizeBilinear", x, [2 * height, 2 * width], False, True))
        assert_close(crops, tfjs.call("image.cropAndResize", x, boxes, which, [3, 5]))
    assert device == "numpy" or program.traces == 2


PIVOTS = [
    ((41, 28), 0.5),
    ((33, 33), 0.5),
    ((12, 23), 0.3),
    ((6, 10), [0.25, 0.75]),
    ((200, 301), 0.5),
    ((3, 3), 0.5),
    ((4, 7), 0.5),
    ((1, 2), 0.5),
    ((9, 5), [0, 0.5]),
    ((15, 25), [0.1, 0.6]),
    ((8, 5), 1.5),
]


@seeds(len(PIVOTS), on_gpu=3)
def test_rotation_by_a_float32_angle_settles_ties_as_float64_does(device, seed):
    size, center = PIVOTS[seed]
    x = numbered(1, *size, 1)
    program = Program(lambda x, angle: ir.rotate_with_offset(x, angle, 0, center), device)
    for angle in ROUND_ANGLES:
        expected = tfjs.call("image.rotateWithOffset", x, angle, 0, center)
        np.testing.assert_array_equal(program(x, np.float32(angle)), expected, f"at {math.degrees(angle)} degrees")
    assert program.traces == 1


@seeds(8)
def test_rotation_by_any_angle(device, seed):
    random = np.random.default_rng(seed)
    x = random.integers(0, 256, (2, *random.integers(1, 30, 2), 4 - seed % 2)).astype(np.uint8)
    fill, center = [[10, 20, 30], 77][seed // 2 % 2], random.random(2).tolist()
    program = Program(lambda x, angle: ir.rotate_with_offset(x, angle, fill, center), device)
    for angle in random.uniform(-20, 20, 5).astype(np.float32):
        result = program(x, angle)
        assert result.dtype == np.uint8
        assert_same(result, tfjs.call("image.rotateWithOffset", x.astype(np.float32), angle, fill, center))
    assert (program(x, np.float32("nan"))[..., :3] == fill).all()


def test_the_terms_of_an_angle_keep_a_large_rotation_exact(device):
    x, program = numbered(1, 301, 400, 1), Program(ir.rotate_with_offset, device)
    for angle in [*np.random.default_rng(0).uniform(-7, 7, 4), math.pi / 2, math.pi / 4]:
        assert_same(program(x, ir.angle_terms(angle)), tfjs.call("image.rotateWithOffset", x, angle))


def detections(random, count, batch=()):
    """Boxes on a coarse grid, some flipped or empty, and scores with many ties."""
    corners = random.integers(0, 4 + int(count**0.5), (*batch, count, 2))
    boxes = np.concatenate([corners, corners + random.integers(-2, 8, corners.shape)], -1)
    return boxes.astype(np.float32), (random.integers(1, 200, (*batch, count)) / 200).astype(np.float32)


def assert_suppression(results, boxes, scores, *settings):
    indices, chosen, count = results
    expected = tfjs.call("image.nonMaxSuppressionWithScore", boxes, scores, *settings)
    assert_same(indices[:count], expected["selectedIndices"])
    np.testing.assert_allclose(chosen[:count], expected["selectedScores"], rtol=1e-5)
    assert len(indices) == settings[0]
    assert not indices[count:].any()
    assert not chosen[count:].any()


@seeds(8, on_gpu=2)
def test_suppression_with_thresholds_that_change(device, seed):
    random = np.random.default_rng(seed)
    length, most = [(300, 40), (13000, 100), (1, 3), (5, 20), (64, 64), (65, 1), (700, 700), (3000, 10)][seed]
    program = Program(lambda b, s, *limits: ir.non_max_suppression(b, s, most, *limits), device, 3)
    for limits in [(0.5, -1, 0), (0.25, 0.75, 0), (0, 0, 0), (1, 0.5, 0), (0.5, 2, 0), (0.2, 0, 0), (0.75, 0.25, 0.5)]:
        boxes, scores = detections(random, length, (2,))
        if limits[2]:
            # Scores that have decayed to the same value tie only up to rounding.
            scores = random.random(scores.shape, np.float32)
        results = program(boxes, scores, *np.float32(limits))
        for row in range(2):
            assert_suppression([result[row] for result in results], boxes[row], scores[row], most, *limits)
    assert program.traces == 1


def test_suppression_reaches_low_scores_when_the_high_ones_overlap(device):
    random = np.random.default_rng(0)
    boxes, scores = detections(random, 4000)
    boxes[scores > 0.1] = [0, 0, 5, 5]
    scores[:3] = np.nan, -np.inf, np.inf
    results = Program(lambda b, s: ir.non_max_suppression(b, s, 30, 0.5, -math.inf), device, 3)(boxes, scores)
    assert_suppression(results, boxes, scores, 30, 0.5, -1)


def test_suppression_of_100000_boxes_takes_several_launches(device):
    boxes, scores = detections(np.random.default_rng(0), 100_000)
    program = Program(lambda b, s: ir.non_max_suppression(b, s, 200, 0.5, 0.0), device, 3)
    assert_suppression(program(boxes, scores), boxes, scores, 200, 0.5, 0)
    assert sum(step.kernel.startswith("suppression") for step in program.plan(boxes, scores).steps) == 2


def test_suppression_shares_boxes_between_classes_and_a_plan_between_lengths(device):
    random = np.random.default_rng(0)
    program = Program(lambda b, s: ir.non_max_suppression(b, s, 10, 0.5, 0.25), device, 3)
    for length in (20, 50, 3, 130, 0):
        boxes, scores = detections(random, length, (3,))
        results = program(boxes[0], scores)
        for row in range(3):
            assert_suppression([result[row] for result in results], boxes[0], scores[row], 10, 0.5, 0.25)
    assert device == "numpy" or program.traces == 3


def test_an_overlap_at_the_threshold_may_be_kept(device):
    boxes, scores = np.float32([[0, 0, 3, 2], [0, 0, 3, 1]]), np.float32([0.9, 0.8])
    program = Program(lambda b, s: ir.non_max_suppression(b, s, 2, 0.5, 0.0, suppress_equal=False), device, 3)
    assert program(boxes, scores)[2] == 2


def warps():
    x, boxes = np.zeros((2, 9, 7, 4), np.uint8), np.zeros((2, 4), np.float32)
    matrices, which = np.zeros((2, 8), np.float32), np.zeros(2, np.int32)
    yield Program(ir.flip_left_right).plan(x)
    yield Program(lambda x: ir.resize_image(x, (50, 110))).plan(x)
    yield Program(lambda x: ir.rotate_with_offset(x, 0.3, [1, 2, 3])).plan(x)
    yield Program(ir.rotate_with_offset).plan(x, np.float32(1))
    yield Program(ir.rotate_with_offset).plan(x, ir.angle_terms(1))
    yield Program(lambda *inputs: ir.crop_and_resize(*inputs, (4, 1))).plan(x, boxes, which)
    for mode in ("constant", "reflect", "wrap"):
        yield Program(lambda x, m, mode=mode: ir.transform_image(x, m, (3, 5), "bilinear", mode)).plan(x, matrices)


def test_each_warp_is_one_dispatch():
    assert [len(plan.steps) for plan in warps()] == [1] * 9


def test_chromium_accepts_the_shaders(chromium):
    def suppression(most, *limits):
        return Program(lambda b, s, *given: ir.non_max_suppression(b, s, most, *limits, *given), results=3)

    random = np.random.default_rng(0)
    plans = [
        *warps(),
        Program(ir.nonzero, results=2).plan(np.zeros((5, 3), bool)),
        suppression(100).plan(*detections(random, 13000), *np.float32([0.5, 0, 0.5])),
        suppression(5, 0.5, -math.inf).plan(*detections(random, 9, (2,))),
        suppression(200, 0.0, 0.0, 0.5).plan(*detections(random, 100_000)),
    ]
    assert chromium.problems(shader for plan in plans for shader in plan.shaders) == []


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ir.flip_left_right(x[0]), "batch, height, width, channels"),
        (lambda x: ir.resize_image(x, (0, 2)), "positive height and width"),
        (lambda x: ir.resize_image(x, (2, 2), "cubic"), "one of bilinear, nearest"),
        (lambda x: ir.rotate_with_offset(x, 1.0, [1, 2]), "each of 3 channels"),
        (lambda x: ir.rotate_with_offset(x, x), "radians must be one number"),
        (lambda x: ir.rotate_with_offset(x, 1.0, 0, [1, 2, 3]), "center"),
        (lambda x: ir.crop_and_resize(x, x[0, 0], x[0, 0, 0], (2, 2)), r"boxes \(n, 4\)"),
        (lambda x: ir.transform_image(x, x[0, 0]), r"\(1, 8\)"),
        (lambda x: ir.non_max_suppression(x, x, 3, 0.5, 0.0), r"boxes \(..., n, 4\)"),
        (lambda x: ir.non_max_suppression(x[0, :, :4, 0], x[0, :, 0, 0], 2**31, 0.5, 0.0), "neither may exceed"),
        (lambda x: ir.space_to_batch(x, [3], [[0, 0]]), "not multiples"),
        (lambda x: ir.batch_to_space(x, [2], [[0, 0]]), "does not fill"),
        (lambda x: ir.strided_slice(x, ir.constant([0, 0]), ir.constant([1]), [1]), "differ in length"),
        (lambda x: ir.segment_reduce("sum", x, x, 2), "must be integers"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(anygpu.Error, match=message):
        Program(function)(numbered(1, 4, 5, 3))
