"""Results that drivers, 32-bit words and fast algorithms are known to spoil, on every backend."""

# ruff: noqa: E501

import numpy as np
import pytest
from backends import on_webgpu
from onnx import TensorProto
from onnx_models import Stored, build, floats, integers, node, single_operator
from plans import plan_of

import anygpu

INF, NAN = np.inf, np.nan
LARGE = 12582912.0


def chain(x, *steps):
    """Each step is an operator and its operands: "x" is the input, "_" the last result, and a number a constant."""
    nodes, weights, last = [], {}, "x"
    for place, (op_type, *operands) in enumerate(steps):
        attributes = operands.pop() if operands and isinstance(operands[-1], dict) else {}
        names = []
        for operand in operands or ["_"]:
            if not isinstance(operand, str):
                weights[operand := f"c{len(weights)}"] = np.asarray(operands[len(names)], x.dtype)
            names.append(last if operand == "_" else operand)
        nodes.append(node(op_type, names, last := f"y{place}", name=f"step{place}", **attributes))
    return build(nodes, {"x": x}, [last], weights), {"x": x}


WHOLE = np.arange(1, 201, dtype=np.float32)
TO_INT = ("Cast", {"to": TensorProto.INT32})
CHAINS = {
    "a rounding constant": (np.float32([1.7, -2.4]), [("Add", "x", LARGE), ("Sub", "_", LARGE)], np.float32([2, -2])),
    "a difference from itself": (np.float32([INF, 1, NAN]), [("Sub", "x", "x"), ("Equal", "_", 0)], [False, True, False]),
    "a quotient by itself": (np.float32([0, INF, 3]), [("Div", "x", "x")], np.float32([NAN, NAN, 1])),
    "a product with zero": (np.float32([INF, NAN, 3]), [("Mul", "x", 0)], np.float32([NAN, NAN, 0])),
    "an overflow on the way": (np.float32([1e30, 1]), [("Mul", "x", 2.0**60), ("Mul", "_", 2.0**-60)], np.float32([INF, 1])),
    "a lost addend": (np.float32([1e9, 1]), [("Add", "x", 1), ("Sub", "_", "x")], np.float32([0, 1])),
    "a quotient rounded up": (15 * WHOLE, [("Div", "x", 15), ("Ceil",)], WHOLE),
    "a quotient rounded down": (41 * WHOLE, [("Div", "x", 41), ("Floor",)], WHOLE),
    "a quotient as an integer": (WHOLE * WHOLE, [("Sqrt",), ("Div", "x", "_"), TO_INT], WHOLE.astype(np.int32)),
    "a remainder of a multiple": (0.75 * WHOLE, [("Mod", "x", 0.75, {"fmod": 1})], 0 * WHOLE),
    "a power as an integer": (np.float32([0, 1, 2, 3, 4, 5, 6]), [("Pow", 10, "x"), TO_INT], 10 ** np.arange(7, dtype=np.int32)),
    "a hash": (np.int64([50256]), [("Mul", "x", 92821), ("Mod", "_", 10007)], [9098]),
    "a large constant": (np.int64([3]), [("Add", "x", 10**10), ("Mod", "_", 1000)], [3]),
    "a cast of a large word": (np.uint32([2980400257, 2**32 - 1, 7]), [("Cast", {"to": TensorProto.FLOAT})], np.float32([2980400384, 2**32, 7])),
    "a cast of a large float": (np.float32([1e18, -3e9]), [("Cast", {"to": TensorProto.INT64})], [999999984306749440, -3 * 10**9]),
    "seconds since 1970": (np.float64([1.7e9 + 10]), [("Sub", "x", 1.7e9)], [10.0]),
    "milliseconds as an integer": (np.float64([1.7e9 + 0.125]), [("Mul", "x", 1000), ("Cast", {"to": TensorProto.INT64})], [1700000000125]),
}  # fmt: skip


@pytest.mark.parametrize("case", CHAINS)
def test_chains(backend, case):
    x, steps, wanted = CHAINS[case]
    np.testing.assert_array_equal(backend(*chain(x, *steps))[0], wanted, strict=True)


def test_an_epsilon_does_not_vanish(backend):
    (got,) = backend(*chain(np.float32([1]), ("Sub", 1, "x"), ("Add", "_", 1e-8), ("Log",)))
    np.testing.assert_allclose(got, [np.log(1e-8)], rtol=1e-6)


def test_an_epilogue_keeps_its_steps(backend):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p large", "s"), node("Sub", "s large", "y")]
    feeds = {"x": floats(5, 8) * 9}
    (got,) = backend(build(nodes, feeds, ["y"], {"w": np.eye(8, dtype=np.float32), "large": LARGE}), feeds)
    np.testing.assert_array_equal(got, np.round(feeds["x"]))


def test_a_mean_of_equal_numbers_is_that_number(backend):
    x = np.repeat(WHOLE[:, None], 41, 1)
    np.testing.assert_array_equal(backend(*single_operator("ReduceMean", x, Stored([1]), keepdims=0))[0], WHOLE)


def test_the_holes_of_a_mask(backend):
    mask = np.ones((1, 1, 64, 64), np.float32)
    mask[..., 13:34, 22:47] = 0
    nodes = [
        node("Tile", "mask repeats", "x"),
        node("Conv", "x w", "sums", pads=[1] * 4),
        node("Equal", "sums zero", "y"),
    ]
    weights = {"repeats": [1, 128, 1, 1], "w": np.ones((128, 128, 3, 3), np.float32), "zero": 0.0}
    (holes,) = backend(build(nodes, {"mask": mask}, ["y"], weights), {"mask": mask})
    assert holes.sum() == holes[..., 14:33, 23:46].size == 55936


def test_a_convolution_copies_exactly_and_keeps_infinity_in_its_window():
    """At a size where Winograd's algorithm would be the fastest."""
    x, copying = floats(1, 128, 64, 64), np.zeros((128, 128, 3, 3), np.float32)
    copying[..., 1, 1] = np.eye(128)
    np.testing.assert_array_equal(on_webgpu(*single_operator("Conv", x, Stored(copying), pads=[1] * 4))[0], x)
    x[0, 5, 20, 31] = INF
    (got,) = on_webgpu(*single_operator("Conv", x, Stored(np.ones_like(copying)), pads=[1] * 4))
    assert (got[..., 19:22, 30:33] == INF).all() and (~np.isfinite(got)).sum() == 128 * 9


def test_the_sum_of_a_frame(device):
    assert anygpu.tensor(np.full((2160, 3840, 3), 128, np.uint8), device=device).sum().item() == 3185049600


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_floor_division_of_the_extremes(device, dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.min + 1, -7, 0, 7, limits.max], dtype)[:, None]
    y = np.array([10, -10, 3, 1, limits.min, limits.max], dtype)
    got = anygpu.tensor(x, device=device) // anygpu.tensor(y, device=device)
    np.testing.assert_array_equal(got.numpy(), x // y, strict=True)


def test_floor_division_in_a_page(page):
    x = np.int16([-32768, 32767, -1])
    (results,) = page.run(page.export(anygpu.jit(lambda x: x // 10, device="numpy"), {"x": x}), {"x": x})
    np.testing.assert_array_equal(*results.values(), [-3277, 3276, -1])


def test_the_middle_row_of_a_resize(backend):
    rows = np.arange(22, dtype=np.float32).reshape(1, 1, 22, 1)
    options = {"mode": "nearest", "coordinate_transformation_mode": "pytorch_half_pixel"}
    assert backend(*single_operator("Resize", rows, None, None, Stored([1, 1, 13, 1]), **options))[0].flat[6] == 10


def test_float64_beyond_float32s_range_is_an_error(backend):
    with pytest.raises(anygpu.InputError, match=r"step1.*float32's range"):
        backend(*chain(np.float64([1, 1e30]), ("Add", "x", 1), ("Mul", "_", "x"), ("Sqrt",)))


def test_indices_and_sizes_are_computed_in_32_bits():
    nodes = [node("ArgMax", "x", "at", axis=1), node("Mul", "at two", "twice"), node("Add", "twice one", "odd")]
    nodes += [node("Gather", "table odd", "y"), node("TopK", "x k", "top places"), node("Mod", "places two", "parity")]
    feeds = {"x": floats(3, 50)}
    model = build(nodes, feeds, ["y", "parity"], {"one": 1, "two": 2, "k": [4], "table": floats(100, 4)})
    plan = plan_of(model, feeds)
    assert not [code for code in plan.shaders if "_long(" in code or "i64" in code]
    assert [(port.dtype, port.stored) for port in plan.outputs][1] == ("int64", "int32")


def test_token_numbers_cost_no_dispatch():
    counts = [
        len(plan_of(*single_operator("Gather", Stored(floats(99, 8)), integers(0, 99, 2, 7, dtype=dtype))).steps)
        for dtype in (np.int32, np.int64)
    ]
    assert counts == [1, 1]
