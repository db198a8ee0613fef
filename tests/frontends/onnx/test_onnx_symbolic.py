"""Sizes that change between runs: the results are right, and one trace serves them all."""

import numpy as np
import pytest
from onnx_models import assert_same, build, floats, node, run_onnxruntime

import anygpu
from anygpu.frontends import read
from anygpu.graph import expr, ir
from anygpu.graph.expr.index import OPERATIONS

WEIGHTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "first": [0],
    "second": [1],
    "third": [2],
    "any": [-1],
    "end": [np.iinfo(np.int64).max],
    "table": floats(1, 1, 64, 4),
    "filter": floats(4, 4, 3, 3),
    "channels": floats(4),
}
LENGTH = [node("Shape", "x", "shape"), node("Gather", "shape two", "n"), node("Unsqueeze", "n first", "ns")]


def constant(name, values):
    return node("Constant", "", name, **{"value_floats" if isinstance(values[0], float) else "value_ints": values})


# Each takes x of shape (batch, 4, length, 4).
GRAPHS = {
    "reshape": [node("Concat", "first ns any", "s", axis=0), node("Reshape", "x s", "y")],
    "flatten": [node("Flatten", "x", "y", axis=3)],
    "position table": [node("Slice", "table first ns third", "p"), node("Add", "x p", "y")],
    "last step": [node("Slice", "x any end third", "y")],
    "empty rest joined": [
        constant("four", [4]),
        node("Slice", "x four end any", "rest"),
        node("Concat", "x rest", "y", axis=3),
    ],
    "reversed": [constant("start", [-(2**63)]), node("Slice", "x any start third any", "y")],
    "expand as exported": [
        node("Concat", "any any any ns any any", "s", axis=0),
        node("Equal", "s any", "kept"),
        node("Where", "kept second s", "target"),
        node("Expand", "channels target", "y"),
    ],
    "range": [node("Range", "zero n one", "y")],
    "range of floats": [
        *(node("Cast", [name], [f"{name}_float"], to=1) for name in ("zero", "n", "one")),
        node("Range", "zero_float n_float one_float", "y"),
    ],
    "causal mask": [
        node("Concat", "ns ns", "s", axis=0),
        node("ConstantOfShape", "s", "zeros"),
        node("Exp", "zeros", "ones"),
        node("Trilu", "ones one", "y"),
    ],
    "sum of padded ones": [
        node("Expand", "one ns", "ones"),
        node("Concat", "second ns", "pads", axis=0),
        node("Pad", "ones pads", "padded"),
        node("ReduceSum", "padded", "y"),
    ],
    "tile": [node("Tile", "channels ns", "y")],
    "pad": [node("Concat", "second ns", "pads", axis=0), node("Pad", ["x", "pads", "", "third"], "y")],
    "split": [node("Concat", "x x", "c", axis=2), node("Split", "c", "z y", axis=2, num_outputs=2)],
    "resize": [constant("scales", [1.0, 1.0, 2.0, 3.0]), node("Resize", ["x", "", "scales"], "y", mode="linear")],
    "resize to sizes": [node("Mul", "ns two", "s"), node("Resize", ["x", "", "", "s"], "y", axes=[2])],
    "conv": [node("Conv", "x filter channels", "y", pads=[1] * 4, strides=[2, 2])],
    "conv transpose": [node("ConvTranspose", "x filter", "y", auto_pad="SAME_UPPER", strides=[2, 2])],
    "max pool": [node("MaxPool", "x", "y", kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER")],
    "average pool": [node("AveragePool", "x", "y", kernel_shape=[3, 3], pads=[1] * 4)],
    "global pool": [node("GlobalAveragePool", "x", "y")],
    "instance norm": [node("InstanceNormalization", "x channels channels", "y")],
    "last maximum": [node("ArgMax", "x", "y", axis=2, select_last_index=1)],
    "exclusive sum": [node("CumSum", "x two", "y", exclusive=1, reverse=1)],
    "einsum": [node("Einsum", "x x", "y", equation="bhqd,bhkd->bhqk")],
    "attention": [node("Attention", "x x x", "y", is_causal=1)],
}
SIZES = [(2, 5), (3, 8), (1, 1), (1, 13)]


def model_of(name):
    return build(LENGTH + GRAPHS[name], {"x": (np.float32, ["batch", 4, "length", 4])}, ["y"], WEIGHTS, opset=23)


@pytest.mark.parametrize("name", GRAPHS)
def test_one_model_runs_many_sizes(device, name):
    model = model_of(name)
    with anygpu.load(model, device=device) as loaded:
        for batch, length in SIZES:
            feeds = {"x": floats(batch, 4, length, 4)}
            assert_same([loaded.run(feeds)["y"]], run_onnxruntime(model, feeds))


def value_at(size, symbols):
    if size.op in ("const", "symbol"):
        return size.payload if size.op == "const" else symbols[size.payload.name]
    return OPERATIONS[size.op](*(value_at(part, symbols) for part in size.args))


@pytest.mark.parametrize("name", GRAPHS)
def test_a_trace_holds_for_other_sizes(name):
    guards = expr.Guards()
    batch, length = expr.symbol("batch", 2, 2, guards), expr.symbol("length", 6, 6, guards)
    x = ir.placeholder("x", (batch, 4, length, 4), np.dtype(np.float32), ir.Pin(None))
    assert read(model_of(name)).trace({"x": x})["y"].primitive.name != "constant"
    for size, relation in guards.assumed:
        for sizes in SIZES:
            value = value_at(size, dict(zip(("batch", "length"), sizes)))
            assert {"zero": value == 0, "nonzero": value != 0, "nonnegative": value >= 0}[relation], (sizes, relation)


def test_a_sum_of_ones_is_a_size_and_needs_no_read_back():
    nodes = [node("Expand", "one ns", "ones"), node("ReduceSum", "ones", "sum"), node("Tile", "channels sum", "y")]
    model = build(LENGTH + nodes, {"x": (np.float32, [1, 4, "length", 4])}, ["y"], WEIGHTS)
    with anygpu.load(model, device="webgpu") as loaded:
        for length in (3, 5, 8):
            feeds = {"x": floats(1, 4, length, 4)}
            assert_same([loaded.run(feeds)["y"]], run_onnxruntime(model, feeds))
        assert loaded.statistics(feeds).read_backs == 0


@pytest.mark.parametrize("axis", [0, 3])
def test_empty_slices_alone_join_to_an_empty_tensor(device, axis):
    nodes = [
        constant("four", [4]),
        node("Slice", "x four end any", "rest"),
        node("Concat", "rest rest", "y", axis=axis),
    ]
    feeds = {"x": floats(2, 4, 3, 4)}
    with anygpu.load(build(nodes, feeds, ["y"], WEIGHTS), device=device) as loaded:
        assert loaded.run(feeds)["y"].shape == (2 if axis else 4, 4, 3, 0)
