"""Half precision gives float32's results to within its rounding, whatever the range of a model's tensors."""

import asyncio

import numpy as np
import pytest
from coroutines import awaited
from onnx import TensorProto
from onnx_models import build, floats, graph, node, run_onnxruntime
from random_graphs import RandomGraph

import anygpu
from anygpu import ops

WIDTH = 64
X = floats(48, WIDTH)
W, V = floats(WIDTH, WIDTH, seed=1) / 8, floats(WIDTH, WIDTH, seed=2) / 8


@pytest.fixture(params=["dawn", "wgpu"])
def gpu(request):
    """With matrix units, and with float16 storage alone."""
    return request.getfixturevalue(request.param)


def assert_near(got, wanted):
    assert got.dtype == wanted.dtype and np.isfinite(got).all()
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    assert np.linalg.norm(got - wanted) <= 3e-3 * np.linalg.norm(wanted)


def stack(count=1, gain=1.0, dtype=np.float32):
    """Each block's inner tensor is `gain` times its input's size."""
    nodes, last = [], "x"
    for n in range(count):
        nodes += [
            node("MatMul", [last, "w"], f"p{n}"),
            node("Relu", f"p{n}", f"r{n}"),
            node("Mul", f"r{n} up", f"u{n}"),
        ]
        nodes += [node("MatMul", f"u{n} v", f"q{n}"), node("Mul", f"q{n} down", f"d{n}")]
        nodes.append(node("Add", [f"d{n}", last], last := f"y{n}"))
    weights = {name: np.asarray(x, dtype) for name, x in {"w": W, "v": V, "up": gain, "down": 1 / gain}.items()}
    return build(nodes, {"x": (dtype, ["rows", WIDTH])}, [last], weights)


def wanted_of(model, x):
    return run_onnxruntime(model, {"x": x})[0]


def test_activations_are_stored_in_half(gpu):
    full, half = (anygpu.load(stack(2), gpu, precision=precision) for precision in ("f32", "f16"))
    assert_near(half(X), wanted_of(stack(2), X))
    assert half.statistics({"x": X}).activation_bytes < full.statistics({"x": X}).activation_bytes
    assert full.statistics({"x": X}).matrix_unit_dispatches == 0


def test_a_large_product_is_on_matrix_units_by_precision_or_by_its_file(dawn):
    x = floats(1024, 256)
    for dtype, precision in ((np.float32, "f16"), (np.float16, "f32")):
        feeds, w = {"x": x.astype(dtype)}, (floats(256, 512) / 16).astype(dtype)
        model = anygpu.load(build([node("MatMul", "x w", "y")], feeds, ["y"], {"w": w}), dawn, precision=precision)
        assert_near(model.run(feeds)["y"], (feeds["x"].astype(np.float32) @ w).astype(dtype))
        assert model.statistics(feeds).matrix_unit_dispatches == 1


@pytest.mark.parametrize("gain", [1e5, 1e20, 1e-5, 1e-20])
def test_a_tensor_outside_float16s_range(gpu, gain):
    assert_near(anygpu.load(stack(gain=gain), gpu, precision="f16")(X), wanted_of(stack(gain=gain), X))


@pytest.mark.parametrize("scale", [1e6, 1e-7])
def test_only_some_inputs_leave_the_range(gpu, scale):
    model = anygpu.load(stack(2), gpu, precision="f16")
    for x in (X, X * np.float32(scale), X):
        assert_near(model(x), wanted_of(stack(2), x))


def test_one_element_is_enough(gpu):
    x = X.copy()
    x[-1, -1] = 7e4
    assert_near(anygpu.load(stack(), gpu, precision="f16")(x), wanted_of(stack(), x))


def test_zeros_infinities_and_nan_cost_no_plan(gpu):
    model, x = anygpu.load(stack(), gpu, precision="f16"), X.copy()
    before = model.statistics({"x": X})
    x[0, 0], x[1, 0] = np.inf, np.nan
    assert not model(0 * X).any()
    got = model(x)
    assert not np.isfinite(got[:2]).any()
    assert_near(got[2:], wanted_of(stack(), X)[2:])
    assert model.statistics({"x": X}) == before


def test_the_other_products_stay_in_half(dawn):
    model = anygpu.load(stack(gain=1e6), dawn, precision="f16")
    before = model.statistics({"x": X}).matrix_unit_dispatches
    model(X)
    assert model.statistics({"x": X}).matrix_unit_dispatches == max(before - 1, 0)


def test_many_layers_that_overflow_take_few_plans(gpu, monkeypatch):
    from anygpu.runtime.engine import gpu_engine

    compiles, compile_graph = [], gpu_engine.compile_graph
    monkeypatch.setattr(gpu_engine, "compile_graph", lambda *given: compiles.append(1) or compile_graph(*given))
    assert_near(anygpu.load(stack(8, 1e6), gpu, precision="f16")(X), wanted_of(stack(8, 1e6), X))
    assert len(compiles) <= 3


def test_a_float16_file_does_not_overflow_between_its_nodes(gpu):
    x = (X * 400).astype(np.float16)
    got = anygpu.load(stack(gain=512, dtype=np.float16), gpu)(x)
    assert_near(got, wanted_of(stack(gain=512), x.astype(np.float32)).astype(np.float16))


def test_tiny_values_beside_ordinary_keys(gpu):
    """Q, K and V become one product, and so one tensor."""
    nodes = [node("MatMul", f"x w{name}", name) for name in "qkv"]
    nodes += [node("Transpose", "k", "t"), node("MatMul", "q t", "s"), node("Softmax", "s", "p")]
    weights = {"wq": W / 4, "wk": V / 4, "wv": W * np.float32(1e-7)}
    model = build([*nodes, node("MatMul", "p v", "y")], {"x": X}, ["y"], weights)
    assert_near(anygpu.load(model, gpu, precision="f16")(X), wanted_of(model, X))


def test_a_norm_reads_float32(gpu):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p offset", "h"), node("MatMul", "h v", "z")]
    nodes.append(node("LayerNormalization", "h ones", "y"))
    weights = {"w": W, "v": V, "offset": 3000.0, "ones": np.ones(WIDTH, np.float32)}
    model = build(nodes, {"x": X}, ["y", "z"], weights)
    assert_near(anygpu.load(model, gpu, precision="f16")(X)[0], wanted_of(model, X))


def test_mapped_and_awaited_runs_are_repeated_too(gpu):
    scales = [1e6 if number in (5, 37) else 1 for number in range(40)]

    def items(reused):
        for number, scale in enumerate(scales):
            reused[:] = np.roll(X, number) * scale
            yield {"x": reused}

    async def gathered(model):
        return await asyncio.gather(*map(model.run_async, items(X.copy())))

    for run in (lambda model: list(model.map(items(X.copy()))), lambda model: awaited(gathered(model))):
        for got, feeds in zip(run(anygpu.load(stack(), gpu, precision="f16")), items(X.copy()), strict=True):
            assert_near(got["y0"], wanted_of(stack(), feeds["x"]))


def test_tensors_and_jit_are_repeated_too(gpu):
    model, x = anygpu.load(stack(), gpu, precision="f16"), X * np.float32(1e6)
    assert_near(anygpu.jit(lambda x: ops.abs(model(x)))(x), np.abs(wanted_of(stack(), x)))
    assert_near(model(anygpu.tensor(x, gpu)).numpy(), wanted_of(stack(), x))


def test_an_overflow_decides_no_loop_and_no_index(gpu):
    """NaN is below no bound, so this loop would never end."""
    steps = [node("MatMul", "a w", "p"), node("MatMul", "p v", "q"), node("Mul", "q half", "b")]
    steps += [node("Abs", "b", "size"), node("ReduceMax", "size", "top", keepdims=0), node("Less", "top one", "done")]
    state = {"i": (np.int64, []), "go": (np.bool_, []), "a": X}
    body = graph([*steps, node("Not", "done", "again")], state, ["again", "b"])
    nodes = [node("Loop", ["", "yes", "x"], "y", body=body), node("Cast", "y", "at", to=TensorProto.INT64)]
    weights = {"w": np.eye(WIDTH, dtype=np.float32), "v": np.eye(WIDTH, dtype=np.float32)[::-1].copy()}
    weights |= {"half": 0.01, "one": 1.0, "yes": True, "table": floats(3)}
    model = build([*nodes, node("Gather", "table at", "z")], {"x": X}, ["y", "z"], weights)
    x = X * np.float32(1e7)
    assert_near(anygpu.load(model, gpu, precision="f16")(x)[0], wanted_of(model, x))


def test_profiles_and_verify_take_half_precision(gpu):
    model, feeds = anygpu.load(stack(gain=1e6), gpu, precision="f16", tuned=False), {"x": X}
    assert model.verify(feeds).ok
    assert model.profile(feeds, runs=2).to_dict()["gpu_ms"] > 0


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(dawn, seed):
    made = RandomGraph(seed)
    model, feeds = made.model(), {"x": floats(*made.shape)}
    results = anygpu.load(model, dawn, precision="f16").run(feeds).values()
    for got, wanted in zip(results, run_onnxruntime(model, feeds), strict=True):
        assert np.linalg.norm(got - wanted) <= 1e-2 * np.linalg.norm(wanted)
