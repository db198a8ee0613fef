"""Operators that sum, sort, move and convert 64-bit numbers, against NumPy and Python's own integers."""

# ruff: noqa: E501

import numpy as np
import pytest
from backends import on_webgpu, with_javascript
from onnx import TensorProto, helper
from onnx_models import Stored, build, floats, graph, integers, node, run, run_onnxruntime, single_operator

pytestmark = pytest.mark.slow

WIDE = ["int64", "uint64", "float64"]
each_dtype = pytest.mark.parametrize("dtype", WIDE)


def numbers(dtype, *shape, seed=0):
    """Many have the same high word, so the low one decides. Floats are whole, so that sums are exact in any order."""
    low, high = integers(0, 2**32, *shape, seed=seed), integers(-3, 3, *shape, seed=seed + 1)
    return (low + high * 2**32).astype(dtype) if dtype == "float64" else (low + high * 2**61).astype(dtype)


def assert_equal(results, *wanted):
    for got, array in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, array, strict=True)


@each_dtype
def test_reductions(backend, dtype):
    x = numbers(dtype, 3, 1301)
    nodes = [node(f"Reduce{kind}", "x axes", kind, keepdims=0) for kind in ("Sum", "Max", "Min")]
    nodes += [node(kind, "x", kind, axis=1, keepdims=0) for kind in ("ArgMax", "ArgMin")]
    nodes += [node("ReduceSum", "x first", "columns", keepdims=0), node("CumSum", "x one", "running")]
    outputs = [step.output[0] for step in nodes]
    results = backend(build(nodes, {"x": x}, outputs, {"axes": [1], "first": [0], "one": 1}), {"x": x})
    assert_equal(results, x.sum(1), x.max(1), x.min(1), x.argmax(1), x.argmin(1), x.sum(0), x.cumsum(1))


@each_dtype
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k(backend, dtype, largest):
    x = numbers(dtype, 2, 301)
    x[:, 200:] = x[:, :101]
    order = np.array([sorted(range(301), key=lambda at: row[at] * (-1) ** largest)[:40] for row in x.tolist()])
    results = backend(*single_operator("TopK", x, Stored([40]), outputs=2, largest=largest))
    assert_equal(results, np.take_along_axis(x, order, 1), order)


@each_dtype
@pytest.mark.parametrize("depth", [7, 1500])
def test_products(backend, dtype, depth):
    a, b = numbers(dtype, 2, 3, depth), integers(0, 30, depth, 5).astype(dtype)
    assert_equal(backend(*single_operator("MatMul", a, Stored(b))), a @ b)


@each_dtype
@with_javascript
@pytest.mark.parametrize(("reduction", "join"), [("none", None), ("add", np.add), ("max", np.maximum)])
def test_scatter(backend, dtype, reduction, join):
    data, updates = numbers(dtype, 9), numbers(dtype, 20 if join else 4, seed=3)
    at, wanted = integers(-9, 9, 20) if join else np.int64([7, -1, 0, 3]), data.copy()
    join.at(wanted, at, updates) if join else wanted.put(at, updates)
    assert_equal(backend(*single_operator("ScatterElements", data, at, updates, reduction=reduction)), wanted)


@each_dtype
def test_movement(backend, dtype):
    x, table = numbers(dtype, 3, 5), numbers(dtype, 4, 3, seed=5)
    nodes = [node("Transpose", "x", "t"), node("Gather", "table at", "g"), node("Concat", "t g", "c", axis=0)]
    nodes.append(node("Pad", "c pads fill", "y"))
    feeds, fill = {"x": x, "at": np.int64([3, 0])}, np.array(2**40 + 1, dtype)
    results = backend(build(nodes, feeds, ["y"], {"table": table, "pads": [1, 0, 0, 2], "fill": fill}), feeds)
    wanted = np.full((8, 5), fill)
    wanted[1:, :3] = np.concatenate([x.T, table[[3, 0]]])
    assert_equal(results, wanted)


@each_dtype
def test_casts_from_and_to(backend, dtype):
    others = ["bool", "int8", "uint16", "int32", "uint32", "float32", *WIDE]
    wide = np.abs(numbers(dtype, 64)) if dtype == "float64" else numbers(dtype, 64)
    feeds, nodes, wanted = {"x": wide}, [], []
    for other in others:
        # NumPy leaves open what a float outside an integer's range becomes.
        feeds[other] = (
            np.abs(floats(64) * 1e15).astype(other) if "float" in other else numbers("int64", 64).astype(other)
        )
        for name, to in (("x", other), (other, dtype)):
            if dtype != "float64" or name != "x" or other in ("bool", "float32", *WIDE):
                nodes.append(node("Cast", [name], f"y{len(nodes)}", to=helper.np_dtype_to_tensor_dtype(np.dtype(to))))
                wanted.append(feeds[name].astype(to))
    assert_equal(backend(build(nodes, feeds, [step.output[0] for step in nodes]), feeds), *wanted)


def test_a_loop_carries_64_bits(device):
    state = {"trip": np.array(0), "going": np.array(True), "h": np.array([1])}
    steps = [node("Mul", "h k", "p"), node("Add", "p trip", "next"), node("Identity", "going", "on")]
    body = graph(steps, state, ["on", "next"], {"k": 6364136223846793005})
    feeds = {"n": np.array(70), "x": np.array([2**50 + 1])}
    wanted = int(feeds["x"][0])
    for trip in range(70):
        wanted = (wanted * 6364136223846793005 + trip) % 2**64
    model = build([node("Loop", ["n", "", "x"], "y", body=body)], feeds, ["y"])
    assert_equal(run(model, feeds, device), np.uint64([wanted]).view(np.int64))


@each_dtype
def test_sets_and_masks(device, dtype):
    x = np.tile(numbers(dtype, 50), 2)
    x[::7], x[3] = 0, 2**32
    assert_equal(run(*single_operator("Unique", x), device), np.unique(x))
    assert_equal(run(*single_operator("NonZero", x), device), np.array(x.nonzero()))


def test_a_range_of_large_numbers(device):
    start, stop, step = (np.array(n) for n in (10**15, 10**15 + 5 * 10**10, 10**10))
    assert_equal(run(*single_operator("Range", start, stop, step), device), np.arange(start, stop, step))


def doubles(*shape, seed=0):
    return floats(*shape, seed=seed, dtype=np.float64)


def conv_by_numpy(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w)


X, W = doubles(1, 3, 6, 7), doubles(4, 3, 2, 3)
SUMS = {
    "Conv": ([X, Stored(W)], {}, conv_by_numpy(X, W)),
    "ConvTranspose": ([X, Stored(W[:3, :, :1, :1])], {}, np.einsum("nchw,co->nohw", X, W[:3, :, 0, 0])),
    "Gemm": ([X[0, 0], X[0, 1], X[0, 2, 0, :6]], {"transB": 1, "alpha": 0.5}, X[0, 0] @ X[0, 1].T / 2 + X[0, 2, 0, :6]),
    "Einsum": ([X, X], {"equation": "nchw,nchv->wv"}, np.einsum("nchw,nchv->wv", X, X)),
    "AveragePool": ([X], {"kernel_shape": [3, 1]}, (X[:, :, :-2] + X[:, :, 1:-1] + X[:, :, 2:]) / 3),
    "GlobalAveragePool": ([X], {}, X.mean((2, 3), keepdims=True)),
    "MaxPool": ([X], {"kernel_shape": [1, 2]}, np.maximum(X[..., 1:], X[..., :-1])),
    "ReduceMean": ([X + 1.7e9], {"keepdims": 0}, np.mean(X + 1.7e9)),
    "ReduceProd": ([X[0, 0, 0]], {"keepdims": 0}, np.prod(X[0, 0, 0])),
    "ReduceL2": ([X], {"keepdims": 0}, np.linalg.norm(X)),
    "Mean": ([X, X * 3, X[..., :1]], {}, (4 * X + X[..., :1]) / 3),
    "Clip": ([X, Stored(np.float64(-0.1)), Stored(np.float64(0.3))], {}, X.clip(-0.1, 0.3)),
    "Pow": ([X, Stored(np.float64(3))], {}, X**3),
    "Det": ([X[0, :, :3, :3]], {}, np.linalg.det(X[0, :, :3, :3])),
    "BatchNormalization": ([X, *(Stored(np.full(3, n)) for n in (0.7, 0.1, 0.3, 2.0))], {"epsilon": 0.25}, (X - 0.3) / 1.5 * 0.7 + 0.1),
    "Resize": ([X, None, None, Stored([1, 3, 6, 13])], {"mode": "linear", "coordinate_transformation_mode": "align_corners"}, np.apply_along_axis(lambda row: np.interp(np.arange(13) / 2, np.arange(7), row), 3, X)),
}  # fmt: skip


@pytest.mark.parametrize("op_type", SUMS)
def test_float64_keeps_44_bits(backend, op_type):
    inputs, attributes, wanted = SUMS[op_type]
    (got,) = backend(*single_operator(op_type, *inputs, **attributes))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2.0**-44 * np.abs(wanted).max(), strict=True)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "LayerNormalization"])
def test_float64_is_centred_before_it_is_rounded(op_type):
    inputs = [doubles(3, 9) + 1.7e9] + [Stored(np.ones(9))] * (op_type == "LayerNormalization")
    model, feeds = single_operator(op_type, *inputs)
    centred = {"x0": feeds["x0"] - 1.7e9}
    np.testing.assert_allclose(on_webgpu(model, feeds)[0], run_onnxruntime(model, centred)[0], rtol=1e-5, atol=1e-6)


def test_a_shape_beyond_32_bits_is_not_wrapped(device):
    nodes = [node("Size", "x", "n"), node("Mul", "n n", "square"), node("Cast", "square", "y", to=TensorProto.DOUBLE)]
    model = build(nodes, {"x": (np.float32, ["length"])}, ["square", "y"])
    for length in (70001, 5, 100003):
        assert_equal(run(model, {"x": floats(length)}, device), np.array(length**2), np.array(float(length**2)))
