"""`verify`, on kernels and passes with planted faults."""

import dataclasses

import numpy as np
import pytest
from onnx_models import build, floats, node
from random_graphs import RandomGraph

import anygpu
from anygpu import ops
from anygpu.codegen.wgsl.kernels import Task
from anygpu.compiler import passes
from anygpu.compiler.passes.rewrite import applies, rewrite
from anygpu.graph import ir
from anygpu.graph.expr import SCALARS, apply, const

IMAGE = {"x": floats(1, 8, 10, 10)}
NETWORK = build(
    [
        node("Conv", "x w", "a", name="conv 1", pads=[1] * 4),
        node("Relu", "a", "b", name="relu"),
        node("MaxPool", "b", "c", name="pool", kernel_shape=[2, 2]),
        node("Conv", "c w", "d", name="conv 2"),
        node("Tanh", "d", "e", name="tanh"),
        node("Neg", "e", "f", name="negate"),
        node("Softmax", "f", "g", name="softmax", axis=1),
        node("ArgMax", "g", "y", name="best", axis=1),
    ],
    IMAGE,
    ["y"],
    {"w": floats(8, 8, 3, 3) / 16},
)


def verified(model, feeds, **options):
    with anygpu.load(model, device="webgpu", **options) as loaded:
        return loaded.verify(feeds)


def plant(monkeypatch, is_wrong, factor):
    store = Task.store

    def wrong_store(task, index, value, when=None):
        return store(task, index, apply("multiply", value, const(factor, "f32")) if is_wrong(task) else value, when)

    monkeypatch.setattr(Task, "store", wrong_store)


def test_a_right_model_passes():
    verdict = verified(NETWORK, IMAGE)
    assert verdict.ok and verdict.node is None and verdict.tensors_compared >= 5 and verdict.outputs == {"y": 0}


@pytest.mark.parametrize("culprit", ["conv 1", "pool", "conv 2", "softmax"])
def test_a_wrong_kernel_is_named_even_where_the_output_hides_it(monkeypatch, culprit):
    plant(monkeypatch, lambda task: task.node.is_a(ir.Conv, ir.Pool, ir.Softmax) and culprit in task.node.sources, 1.01)
    verdict = verified(NETWORK, IMAGE)
    assert (verdict.ok, verdict.node, verdict.kind) == (False, culprit, "differs")
    assert f'"{culprit}" is the first that differs' in str(verdict)


def test_a_kernel_that_gives_nan_is_named(monkeypatch):
    plant(monkeypatch, lambda task: task.node.primitive.name == "pool", np.nan)
    verdict = verified(NETWORK, IMAGE)
    assert (verdict.node, verdict.kind) == ("pool", "nan")


def test_a_wrong_function_inside_a_fused_kernel_is_named(monkeypatch):
    monkeypatch.setitem(SCALARS, "tanh", dataclasses.replace(SCALARS["tanh"], floats=SCALARS["sigmoid"].floats))
    assert verified(NETWORK, IMAGE).node == "tanh"


def test_a_fault_that_needs_fusion_is_told_apart(monkeypatch):
    plant(monkeypatch, lambda task: any(x.primitive.label == "negative" for x in task._group.epilogue), 1.1)
    verdict = verified(NETWORK, IMAGE)
    assert verdict.node == "negate" and "right when it is not fused" in verdict.message


def test_a_wrong_pass_is_named(monkeypatch):
    def drop_relu(graph):
        return rewrite(graph, lambda x, readers: x.inputs[0] * 2 if applies(x, "relu") else None)

    monkeypatch.setattr(passes, "merge_products", drop_relu)
    assert verified(NETWORK, IMAGE).node == "relu"


@pytest.mark.parametrize(("op_type", "value", "kind"), [("Sqrt", -1, "nan"), ("Exp", 200, "infinite")])
def test_the_node_where_nan_or_infinity_begins_is_named(op_type, value, kind):
    feeds = {"x": np.array([[1, value, 2, 3]], np.float32)}
    nodes = [node("Identity", "x", "a"), node(op_type, "a", "b", name="origin"), node("MatMul", "b w", "y")]
    verdict = verified(build(nodes, feeds, ["y"], {"w": np.ones((4, 4), np.float32)}), feeds)
    assert (verdict.node, verdict.kind) == ("origin", kind) and "1 of 4 elements" in verdict.message


def test_nan_in_an_input_is_named():
    verdict = verified(NETWORK, {"x": np.full_like(IMAGE["x"], np.nan)})
    assert verdict.kind == "nan" and verdict.message.startswith('Input "x" holds 800 NaNs')


def test_an_infinite_mask_is_no_fault():
    feeds = {"x": floats(4, 6), "keep": np.tri(4, 6, dtype=bool)}
    nodes = [node("Where", "keep x low", "masked"), node("Softmax", "masked", "y")]
    assert verified(build(nodes, feeds, ["y"], {"low": -np.inf}), feeds).ok


def test_a_model_that_reads_back(monkeypatch):
    feeds = {"x": floats(300)}
    nodes = [node("Relu", "x", "r"), node("NonZero", "r", "i"), node("Gather", "x i", "g")]
    model = build([*nodes, node("Softmax", "g", "y", name="late")], feeds, ["y"])
    assert verified(model, feeds).ok
    plant(monkeypatch, lambda task: task.node.primitive.name == "softmax", 2)
    assert verified(model, feeds).node == "late"


def test_a_jit_function(monkeypatch):
    def function(x):
        return {"scores": ops.softmax(x @ x) + 1}

    verdict = anygpu.jit(function, device="webgpu").verify({"x": floats(8, 8)})
    assert verdict.ok and list(verdict.outputs) == ["scores"]
    plant(monkeypatch, lambda task: task.node.primitive.name == "matmul", 2)
    assert anygpu.jit(function, device="webgpu").verify({"x": floats(8, 8)}).node == "matmul"


@pytest.mark.parametrize("seed", range(6))
def test_no_false_alarm_on_random_graphs(seed):
    graph = RandomGraph(seed)
    verdict = verified(graph.model(), {"x": floats(*graph.shape)})
    assert verdict.ok, verdict


def test_numpy_has_nothing_to_compare_with():
    with pytest.raises(anygpu.DeviceError, match="no GPU to compare"):
        anygpu.load(NETWORK, device="numpy").verify(IMAGE)
