"""A small file that asks for too much is refused by the name of the limit. One at the limit runs."""

import json
import re

import numpy as np
import pytest
import tflite_models as tflite
from folders import ROOT
from onnx import helper, numpy_helper
from onnx_models import Stored, build, floats, graph, model_proto, node, run, run_operator
from tfjs_graphs import FLOAT, Graph

import anygpu
from anygpu import limits

X = floats(2)
COUNTER = {"i": (np.int64, []), "go": (np.bool_, []), "a": (np.float32, None)}


def past(name):
    return pytest.raises(anygpu.UnsupportedError, match=rf"the limit is [\d,]+ \(anygpu\.limits\.{name}\)")


def run_tfjs(made, folder, device="numpy"):
    with anygpu.load(made.save(folder), device=device, outputs=made.outputs) as model:
        return list(model.run(made.feeds).values())


def test_the_page_lists_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    listed = {name: int(value.replace(",", "")) for name, value in re.findall(r"\| `(\w+)` \| ([\d,]+) \|", page)}
    assert listed == {name: value for name, value in vars(limits).items() if re.fullmatch("[A-Z][A-Z_]+", name)}


@pytest.mark.parametrize(
    ("name", "op_type", "inputs", "attributes"),
    [
        ("RANK", "Reshape", [X, Stored([2] + [1] * 32)], {}),
        ("RANK", "Add", [X, Stored(np.zeros([1] * 33, np.float32))], {}),
        ("RANK", "Relu", [np.zeros([1] * 33, np.float32)], {}),
        ("AXIS", "ConstantOfShape", [Stored([0, 2**31])], {}),
        ("MOST_ELEMENTS", "ConstantOfShape", [Stored([0, 2**30, 2**30, 2**30])], {}),
        ("ELEMENTS", "Expand", [X, Stored([2**26, 2])], {}),
        ("ELEMENTS", "Expand", [X, [2**26, 2]], {}),
        ("ELEMENTS", "Range", [Stored(0), Stored(2**30), Stored(1)], {}),
        ("ELEMENTS", "Resize", [X, None, Stored([1e8])], {}),
        ("ELEMENTS", "MaxPool", [floats(1, 1, 2, 2)], {"kernel_shape": [9000] * 2, "pads": [8999] * 4}),
        ("LARGEST_TENSORS", "Resize", [floats(2, 2), None, Stored([4000.0, 4000.0])], {"mode": "linear"}),
        ("WINDOW", "MaxPool", [floats(1, 1, 2)], {"kernel_shape": [20_000], "auto_pad": "SAME_UPPER"}),
        ("WINDOW", "ConvTranspose", [floats(1, 1, 1), floats(1, 1, 2)], {"strides": [2**30]}),
        ("AXIS", "Conv", [floats(1, 1, 2), floats(1, 1, 2)], {"strides": [2**40]}),
        ("FOLDED_ELEMENTS", "Pad", [Stored(X), Stored([0, 2**25])], {}),
        ("FOLDED_ELEMENTS", "Resize", [X, None, None, Stored([2**24 + 1])], {}),
        ("FOLDED_ELEMENTS", "DFT", [floats(1, 2, 1), Stored(2**24 + 43)], {}),
    ],
)
def test_sizes(name, op_type, inputs, attributes):
    with past(name):
        run_operator("numpy", op_type, *inputs, **attributes)


def test_a_tensor_may_be_the_square_of_what_the_model_is_given(monkeypatch):
    monkeypatch.setattr(limits, "ELEMENTS", 100)
    x = floats(50, 1)
    assert run_operator("numpy", "Expand", x, Stored([50, 50]))[0].shape == (50, 50)
    with past("ELEMENTS"):
        run_operator("numpy", "Expand", x, Stored([50, 5000]))


def test_huge_inputs_cost_nothing_until_they_are_fed():
    model = anygpu.load(build([node("Softmax", "x", "y")], {"x": ("f4", [2**31 - 1, 2**20])}, ["y"]), "webgpu")
    with pytest.raises(anygpu.InputError, match="has shape"):
        model(X)


def test_a_sparse_weight_is_not_made_dense_at_any_size():
    values, indices = numpy_helper.from_array(X, "w"), numpy_helper.from_array(np.int64([0, 1]))
    with past("FOLDED_ELEMENTS"):
        run_operator("numpy", "Constant", sparse_value=helper.make_sparse_tensor(values, indices, [2**15, 2**15]))


def calling(depth, calls):
    """Each function calls the one before it so many times."""
    model = model_proto([node(f"f{depth}", "x", "y", domain="local")], {"x": X}, ["y"])
    for level in range(1, depth + 1):
        op_type, domain = (f"f{level - 1}", "local") if level > 1 else ("Neg", "")
        nodes = [node(op_type, f"t{i}", f"t{i + 1}", domain=domain) for i in range(calls)]
        model.functions.append(helper.make_function("local", f"f{level}", ["t0"], [f"t{calls}"], nodes, []))
    return model.SerializeToString()


def test_onnx_functions():
    np.testing.assert_array_equal(run(calling(limits.NESTING, 1), {"x": X}, "numpy")[0], -X)
    with past("NESTING"):
        anygpu.load(calling(limits.NESTING + 1, 1), "numpy")
    with past("NODES"):
        anygpu.load(calling(30, 2), "numpy")


@pytest.mark.parametrize("depth", [33, 200])
def test_onnx_subgraphs(depth):
    model = model_proto([], {"x": X}, ["y0"], {"yes": True})
    inner = model.graph
    for level in range(depth):
        inner.node.append(node("If", "yes", f"y{level}", else_branch=graph([], {}, ["x"])))
        branch = inner.node[0].attribute.add(name="then_branch", type=5)
        inner = branch.g
        inner.output.add(name=f"y{level + 1}")
    inner.node.append(node("Neg", "x", f"y{depth}"))
    with past("NESTING"):
        anygpu.load(model.SerializeToString(), "numpy")


def test_tfjs_functions(tmp_path):
    def nested(depth):
        g = Graph()
        side = g.function(1, lambda f, x: [f.Neg(x)])
        for _ in range(depth - 1):
            side = g.function(1, lambda f, x, side=side: [f.If(True, x, then_branch=side, else_branch=side)])
        return g.giving(g.If(True, X, then_branch=side, else_branch=side))

    np.testing.assert_array_equal(run_tfjs(nested(limits.NESTING), tmp_path)[0], -X)
    with past("NESTING"):
        run_tfjs(nested(limits.NESTING + 1), tmp_path)


def test_tflite_subgraphs():
    graphs = [tflite.Graph() for _ in range(limits.NESTING + 2)]
    for number, caller in enumerate(graphs[:-1], 1):
        table = tflite.options("If", thenSubgraphIndex=number, elseSubgraphIndex=number)
        caller.add("IF", [True, tflite.fed(X)], table, "float32")
    graphs[-1].add("NEG", [tflite.fed(X)])
    with past("NESTING"):
        anygpu.load(tflite.packed(tflite.build(*graphs)), "numpy")


def test_json_that_nests_without_end():
    with pytest.raises(anygpu.ModelError, match="nests past Python's recursion limit"):
        anygpu.load(b'{"a":' + b"[" * 1_000_000, "numpy")


def test_nodes_of_each_format(tmp_path, monkeypatch):
    g, lite = Graph(), tflite.Graph()
    g.giving(g.Neg(g.Neg(X)))
    lite.add("NEG", [lite.add("NEG", [tflite.fed(X)])])
    onnx = build([node("Neg", "x", "t"), node("Neg", "t", "y")], {"x": X}, ["y"])
    monkeypatch.setattr(limits, "NODES", 1)
    for model in (onnx, json.dumps(g.document()).encode(), tflite.packed(tflite.build(lite))):
        with past("NODES"):
            anygpu.load(model, "numpy")


def test_tfjs_lists_and_splits(tmp_path):
    g = Graph()
    with past("ITEMS"):
        run_tfjs(g.giving(g.TensorListLength(g.TensorListReserve([2], 2**31 - 1, element_dtype=FLOAT))), tmp_path)
    with past("OPERATIONS"):
        run_tfjs(g.giving(g.Unpack(g.Fill([2**24], 1.0))), tmp_path)


def looping(steps, count=None):
    """`steps` make `again` and `b` of `go` and `a`."""
    body = graph(steps, COUNTER, ["again", "b"], {"one": 1.0})
    weights = {} if count is None else {"n": count}
    return build([node("Loop", ["n" * bool(weights), "", "x"], "y", body=body)], {"x": ("f4", [1])}, ["y"], weights)


COUNTING = [node("Identity", "go", "again"), node("Add", "a one", "b")]
ZERO = {"x": np.float32([0])}


def test_a_loop_that_never_ends(device, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_TRIPS", 200)
    steps = [node("Add", "a one", "b"), node("Less", "b one", "low"), node("Not", "low", "again")]
    with anygpu.load(looping(steps), device) as model:
        with past("OPEN_TRIPS"):
            model.run(ZERO)
        assert model(np.float32([-5])) == -4


def test_each_run_may_make_all_of_the_trips(device, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_TRIPS", 10)
    monkeypatch.setattr(limits, "TRIPS", 200)
    with anygpu.load(looping(COUNTING, 200), device) as model:
        assert [model(ZERO["x"]).item() for _ in range(2)] == [200, 200]


def test_nested_loops_share_the_trips(device, monkeypatch):
    monkeypatch.setattr(limits, "TRIPS", 200)
    inner = [node("Identity", "on", "still"), node("Add", "c one", "d")]
    body = graph(inner, dict(zip(("j", "on", "c"), COUNTER.values())), ["still", "d"])
    with past("TRIPS"):
        run(looping([COUNTING[0], node("Loop", ["n", "", "a"], "b", body=body)], 50), ZERO, device)


def test_a_loop_may_walk_through_a_long_input(device, monkeypatch):
    monkeypatch.setattr(limits, "TRIPS", 10)
    body = graph([node("Add", "a row", "b")], {"a": ("f4", []), "row": ("f4", [])}, ["b"])
    (total,) = run_operator(device, "Scan", np.float32(0), np.ones(200, np.float32), body=body, num_scan_inputs=1)
    assert total == 200


@pytest.mark.parametrize(("count", "name"), [(10_001, "TRIPS"), (10**9, "MOST_TRIPS")])
def test_a_stored_trip_count_is_refused_at_loading(count, name):
    with past(name):
        anygpu.load(looping(COUNTING, count), "numpy")


@pytest.mark.parametrize(("name", "value"), [("UNROLLED_TRIPS", 50), ("OPERATIONS", 50)])
def test_a_loop_that_must_be_unrolled(monkeypatch, name, value):
    monkeypatch.setattr(limits, name, value)
    with past(name):
        anygpu.load(looping([COUNTING[0], node("Concat", "a x", "b", axis=0)], 1000), "numpy")
