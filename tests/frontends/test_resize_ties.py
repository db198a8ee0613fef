"""Nearest pixels, against each format's formula in exact fractions, and against its runtime away from ties."""

import math
from fractions import Fraction

import numpy as np
import pytest
import tfjs_oracle
from onnx_models import Stored, build, check_operator, node, run_onnxruntime, run_operator, single_operator

import anygpu
from anygpu import ops

pytestmark = pytest.mark.slow

HALF = Fraction(1, 2)
ROUNDINGS = {
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}
# As the specification writes them, for output x of m, from n inputs at scale s.
TRANSFORMS = {
    "half_pixel": lambda x, n, m, s: (x + HALF) / s - HALF,
    "half_pixel_symmetric": lambda x, n, m, s: n * HALF * (1 - m / (s * n)) + (x + HALF) / s - HALF,
    "pytorch_half_pixel": lambda x, n, m, s: (x + HALF) / s - HALF if m > 1 else 0,
    "align_corners": lambda x, n, m, s: Fraction(x * (n - 1), max(m - 1, 1)),
    "asymmetric": lambda x, n, m, s: x / s,
    "tf_half_pixel_for_nn": lambda x, n, m, s: (x + HALF) / s,
    "tf_crop_and_resize": lambda x, n, m, s: Fraction(x * (n - 1), m - 1) if m > 1 else HALF * (n - 1),
}
# Floats of 32 or 64 bits miss a tie in each of these.
HARD = [(22, 13), (14, 2), (14, 46), (26, 22), (7, 1), (36, 21), (38, 12), (30, 9), (2, 98), (2, 49), (2, 99), (12, 24)]


def size_pairs(seed, count):
    return HARD + [(n, m) for n, m in np.random.default_rng(seed).integers(1, 300, (count, 2)).tolist() if n != m]


def rows(count):
    return np.arange(count, dtype=np.float32)


def picked(coordinates, rounding, size):
    return np.clip([ROUNDINGS[rounding](x) for x in coordinates], 0, size - 1)


def assert_picks(got, coordinates, rounding, size, runtime):
    np.testing.assert_array_equal(got, picked(coordinates, rounding, size))
    is_clear = [(2 * x) % 1 != 0 for x in coordinates]
    np.testing.assert_array_equal(got[is_clear], runtime[is_clear])


def resizes(inputs, targets, by, transform, rounding):
    """One model with a Resize for each input."""
    attributes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    nodes, weights = [], {"roi": [0.0, 1.0], "none": rows(0)}
    for i, target in enumerate(targets):
        weights[f"to{i}"] = [target]
        operands = [f"to{i}"] if by == "scales" else ["none", f"to{i}"]
        nodes.append(node("Resize", [f"x{i}", "roi", *operands], f"y{i}", **attributes))
    feeds = {f"x{i}": rows(size) for i, size in enumerate(inputs)}
    opset = 11 if transform == "tf_half_pixel_for_nn" else 21
    return build(nodes, feeds, [f"y{i}" for i in range(len(nodes))], weights, opset), feeds


def test_the_middle_of_22_rows(device):
    options = {"coordinate_transformation_mode": "pytorch_half_pixel"}
    assert run_operator(device, "Resize", rows(22), None, None, [13], **options)[0][6] == 10
    check_operator(device, "Resize", rows(22), None, None, [13], **options)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_onnx_by_sizes(device, transform, rounding):
    pairs = size_pairs(0, 60 if device == "numpy" else 0)
    model, feeds = resizes(*zip(*pairs), "sizes", transform, rounding)
    results = anygpu.load(model, device).run(feeds).values()
    for (n, m), got, runtime in zip(pairs, results, run_onnxruntime(model, feeds), strict=True):
        coordinates = [TRANSFORMS[transform](x, n, m, Fraction(m, n)) for x in range(m)]
        assert_picks(got, coordinates, rounding, n, runtime)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_onnx_by_scales(device, transform, rounding):
    """A scale may be read as it is stored or as it was written. Where those differ, ONNX Runtime decides."""
    written = [Fraction(text) for text in ("3/10", "3/5", "7/10", "1/3", "13/22", "3/4", "6/5", "7/3", "3")]
    sizes = [22, *np.random.default_rng(1).integers(10, 200, 5 if device == "numpy" else 0).tolist()]
    cases = [(n, scale) for n in sizes for scale in written]
    model, feeds = resizes([n for n, _ in cases], [float(scale) for _, scale in cases], "scales", transform, rounding)
    results = anygpu.load(model, device).run(feeds).values()
    for (n, scale), got, runtime in zip(cases, results, run_onnxruntime(model, feeds), strict=True):
        m = len(runtime)
        stored, meant = (
            picked([TRANSFORMS[transform](x, n, m, s) for x in range(m)], rounding, n)
            for s in (Fraction(float(np.float32(float(scale)))), scale)
        )
        np.testing.assert_array_equal(got, np.where(stored == meant, stored, runtime))


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_onnx_with_changing_sizes(device, rounding):
    resize = node("Resize", ["x", "", "", "size"], "y", nearest_mode=rounding)
    model = anygpu.load(build([resize], {"x": (np.float32, ["n"]), "size": (np.int64, [1])}, ["y"]), device)
    for n, m in [(3, 6), (5, 10), (7, 14), (5, 15), *HARD]:
        coordinates = [TRANSFORMS["half_pixel"](x, n, m, Fraction(m, n)) for x in range(m)]
        np.testing.assert_array_equal(model(rows(n), [m]), picked(coordinates, rounding, n))


def test_a_kept_aspect_ratio_rounds_halves_up(device):
    for height, width, wanted in [(22, 11, 13), (14, 7, 23), (50, 25, 21), (26, 13, 7)]:
        x = rows(height * width).reshape(height, width)
        [y] = run_operator(device, "Resize", x, None, None, [wanted, 999], keep_aspect_ratio_policy="not_larger")
        assert y.shape == (wanted, (wanted + 1) // 2)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_crop_that_ends_on_the_edge_is_inside(device, mode):
    options = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": -1.0}
    for start in (-0.1, -0.3, -0.7, -1.1):
        for n, m in HARD[:4]:
            model, feeds = single_operator("Resize", rows(n), Stored([start, 1.0]), None, [m], **options)
            y = anygpu.load(model, device).run(feeds)["y0"]
            assert y[0] == -1 and y[-1] == pytest.approx(n - 1)


@pytest.mark.parametrize(("corners", "centres"), [(False, False), (True, False), (False, True)])
def test_ops_resize(device, corners, centres):
    for n, m in size_pairs(2, 60 if device == "numpy" else 0):
        x = rows(n).reshape(1, n, 1, 1)
        got = np.asarray(ops.resize(anygpu.tensor(x, device), (m, 1), "nearest", corners, centres))
        runtime = tfjs_oracle.call("image.resizeNearestNeighbor", x, [m, 1], corners, centres)
        transform = TRANSFORMS["align_corners" if corners else "tf_half_pixel_for_nn" if centres else "asymmetric"]
        coordinates = [transform(i, n, m, Fraction(m, n)) for i in range(m)]
        assert_picks(got.ravel(), coordinates, "round_prefer_ceil" if corners else "floor", n, runtime.ravel())
