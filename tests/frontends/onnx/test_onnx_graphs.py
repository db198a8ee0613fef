"""Graph structure: outputs, pruning, subgraphs, functions, and what is refused."""

import itertools

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper
from onnx_models import (
    assert_same,
    build,
    check_model,
    floats,
    graph,
    model_proto,
    node,
    run,
    run_onnxruntime,
    run_operator,
    single_operator,
)

import anygpu
from anygpu.frontends import TensorInfo, read
from anygpu.graph import ancestors, ir

X = floats(2, 3)
FLOAT32 = np.dtype(np.float32)


def traced(source, x=X, value=None):
    return source.trace({"x": ir.placeholder("x", x.shape, x.dtype, ir.Pin(value))})


def test_description_of_a_model():
    inputs = {"x": (np.float32, ["batch", None, -1, 3]), "spare": (np.int64, None), "w": (np.float32, [3])}
    model = model_proto([node("Add", "x w", "a"), node("Add", "a a", "y")], inputs, ["y"], {"w": floats(3)})
    model.producer_name = "maker"
    helper.set_model_props(model, {"labels": "cat dog"})
    source = read(model.SerializeToString())
    assert source.inputs == (TensorInfo("x", FLOAT32, ("batch", "?", "?", 3)),)
    assert source.unused_inputs == (TensorInfo("spare", np.dtype(np.int64), None),)
    assert source.optional_inputs == (TensorInfo("w", FLOAT32, (3,)),)
    assert source.outputs == (TensorInfo("y", None, None),)
    assert (source.operators, source.unsupported) == ({"Add": 2}, ())
    assert source.metadata["producer_name"] == "maker"
    assert source.metadata["custom_metadata_map"] == {"labels": "cat dog"}


def test_a_feed_replaces_a_stored_input(device):
    model = build([node("Add", "x w", "y")], {"x": X, "w": X}, ["y"], {"w": X})
    assert_same(run(model, {"x": X}, device), [2 * X])
    assert_same(run(model, {"x": X, "w": 2 * X}, device), [3 * X])


def test_inner_tensors_drop_the_rest_of_the_graph():
    model = build([node("Relu", "x", "features"), node("Mystery", "features z", "y")], {"x": X, "z": X}, ["y"])
    with anygpu.load(model, device="numpy", outputs=["features", "x"]) as loaded:
        assert_same(list(loaded.run({"x": X}).values()), [np.maximum(X, 0), X])
    with pytest.raises(anygpu.InputError, match=r'"feature"\. Did you mean "features"\? Its outputs are "y"'):
        read(model, ["feature"])


def test_weights_are_the_same_objects_in_every_trace():
    nodes = [node("Constant", "", "c", value_floats=[1.0, 2.0])]
    source = read(build(nodes, {"x": X}, ["c", "w"], {"w": X}))
    first, second = traced(source), traced(source)
    assert first["c"] is second["c"]
    assert first["w"] is second["w"]


def test_nodes_are_named_as_sources():
    source = read(build([node("Exp", "x", "e", name="first"), node("Softsign", "e", "y")], {"x": X}, ["y"]))
    names = {part.sources for part in ancestors(traced(source).values())}
    assert names == {(), ("first",), ("Softsign (y)",)}


def test_a_long_unsorted_graph():
    names = ["x", *(f"t{step}" for step in range(20_000))]
    nodes = [node("Neg", [before], [after]) for before, after in itertools.pairwise(names)]
    (result,) = traced(read(build(nodes[::-1], {"x": X}, names[-1:]))).values()
    assert len(ancestors([result])) == len(names)


def test_everything_unsupported_is_listed_at_once():
    nodes = [
        node("Mystery", "x", "a", name="one"),
        node("Mystery", "a", "b", name="two"),
        node("Gelu", "b", "c", domain="com.example"),
        node("Relu", "c", "d", colour=3),
        node("Pad", "d x", "e", mode="mirror"),
        node("Cast", "e", "f", to=TensorProto.COMPLEX128),
        node("Concat", "f words list w", "y", axis=0),
        node("Unneeded", "x", "z"),
    ]
    model = model_proto(nodes, {"x": X}, ["y"], {"w": np.complex64([1])})
    model.graph.input.append(helper.make_tensor_value_info("words", TensorProto.STRING, [1]))
    table = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.input.append(helper.make_value_info("list", helper.make_sequence_type_proto(table)))
    assert set(read(model.SerializeToString()).unsupported) == {
        'operator Mystery (2 nodes, such as "one")',
        'operator com.example.Gelu (1 node: "Gelu (c)")',
        'Relu with attribute "colour" (1 node: "Relu (d)")',
        'Pad with mode="mirror" (1 node: "Pad (e)")',
        'Cast with dtype complex128 (1 node: "Cast (f)")',
        'dtype complex64 (1 weight: "w")',
        'dtype string (1 input: "words")',
        'type nested map (1 input: "list")',
    }


def test_a_future_opset_is_refused():
    with pytest.raises(anygpu.UnsupportedError, match="opset 99"):
        run_operator("numpy", "Relu", X, opset=99)


def test_training_is_refused():
    with pytest.raises(anygpu.UnsupportedError, match="BatchNormalization with output_count=5"):
        run_operator("numpy", "BatchNormalization", X, *[floats(3)] * 4, outputs=5, opset=9)
    with pytest.raises(anygpu.UnsupportedError, match="training mode"):
        run_operator("numpy", "Dropout", X, 0.5, True)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", "x a", "y"), node("Neg", "y", "a")], 'cycle: tensor "y"'),
        ([node("Add", "x ghost", "y", name="sum")], 'node "sum" reads tensor "ghost", which nothing defines'),
        ([node("Neg", "x", "z")], 'outputs tensor "y", which nothing defines'),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], '"y" is defined twice'),
        ([node("Add", "x", "y")], r"\(Add\) has 1 input\(s\), but takes 2"),
        ([node("Neg", "x", "y z")], r"has 2 output\(s\), but takes 1"),
        ([node("Add", ["x", ""], "y")], "leaves out its input 1"),
        ([node("Concat", "x x", "y")], 'lacks its attribute "axis"'),
        ([node("Softmax", "x", "y", axis="last")], '"axis" of type STRING, where INT is expected'),
    ],
)
def test_inconsistent_graphs(nodes, message):
    with pytest.raises(anygpu.ModelError, match=message):
        read(build(nodes, {"x": X}, ["y"]))


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Add", [X, floats(4)], {}, "do not broadcast"),
        ("Reshape", [X, [4, -1]], {}, "cannot become"),
        ("Conv", [floats(1, 3, 5, 5), floats(2, 4, 3, 3)], {}, "has 3 channels"),
        ("Conv", [X, floats(2, 4, 3, 3)], {}, "needs an input of rank 4"),
        ("Split", [X], {"axis": 1, "outputs": 2, "opset": 13}, "do not add up to 3"),
        ("Resize", [X, None, [2.0]], {}, "must be 2 positive numbers"),
        ("Range", [0, 5, 0], {}, "delta is 0"),
        ("Softmax", [X], {"axis": 2}, "out of range"),
    ],
)
def test_a_misfit_names_its_node(op_type, inputs, attributes, message):
    model, feeds = single_operator(op_type, *inputs, name="culprit", **attributes)
    with pytest.raises(anygpu.InputError, match=rf'node "culprit" \({op_type}\): .*{message}'):
        read(model).trace({name: ir.constant(value) for name, value in feeds.items()})


def test_a_needed_value_keeps_its_error_class():
    source = read(build([node("ConstantOfShape", "x", "y")], {"x": np.int64([2])}, ["y"]))
    with pytest.raises(ir.ValueNeededError, match=r'ConstantOfShape.*input "x"'):
        traced(source, np.int64([2]))


def branch(*nodes, weights=None):
    return graph(nodes, {}, [inner.output[0] for inner in nodes], weights)


def test_nested_branches_capture_outer_tensors(device):
    inner = {"then_branch": branch(node("Neg", "e", "n")), "else_branch": branch(node("Add", "x w", "s"))}
    outer = {
        "then_branch": branch(node("If", "second", "i", **inner)),
        "else_branch": branch(node("Mul", "x own", "m"), weights={"own": floats(3, seed=1)}),
    }
    feeds = {"x": X, "first": np.array(True), "second": np.array([True])}
    model = build([node("Exp", "x", "e"), node("If", "first", "y", **outer)], feeds, ["y"], {"w": floats(3)})
    expected = {(True, True): -np.exp(X), (True, False): X + floats(3), (False, True): X * floats(3, seed=1)}
    with anygpu.load(model, device=device) as loaded:
        for (first, second), wanted in expected.items():
            assert_same([loaded.run({"x": X, "first": np.array(first), "second": np.array([second])})["y"]], [wanted])


def test_branches_are_pruned_to_the_wanted_outputs():
    body = branch(node("Mystery", "z", "odd"), node("Neg", "x", "plain"))
    nodes = [node("If", "flag", "a b", then_branch=body, else_branch=body)]
    model = build(nodes, {"x": X, "z": X}, ["a", "b"], {"flag": True})
    assert read(model).unsupported == ('operator Mystery (2 nodes, such as "Mystery (odd)")',)
    source = read(model, ["b"])
    assert (source.unsupported, [info.name for info in source.inputs]) == ((), ["x"])
    assert traced(source)["b"].primitive.function == "negative"


def function(name, inputs, outputs, nodes, opset=21, **options):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs.split(), outputs.split(), nodes, opsets, **options)


def with_functions(nodes, *functions):
    model = model_proto(nodes, {"x": X}, ["y"])
    model.functions.extend(functions)
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model.SerializeToString()


def test_local_functions_are_inlined(device):
    leaky = node("LeakyRelu", "a", "t")
    leaky.attribute.append(AttributeProto(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT))
    default = [helper.make_attribute("slope", 0.5)]
    inner = function("Inner", "a top", "b", [leaky, node("Clip", ["t", "", "top"], "b")], attribute_protos=default)
    calls = [node("Inner", "a", "t", domain="local"), node("Inner", "t", "b", domain="local", slope=3.0)]
    nodes = [node("Outer", "x", "t", domain="local"), node("Outer", "t", "y", domain="local")]
    model = with_functions(nodes, inner, function("Outer", "a", "b", calls))
    assert_same(run(model, {"x": X}, device), [np.where(X < 0, X * 2.25, X)])


def test_a_function_with_branches():
    branches = {"then_branch": branch(node("Neg", "a", "n")), "else_branch": branch(node("Abs", "a", "m"))}
    flag = node("Constant", "", "flag", value=helper.make_tensor("", TensorProto.BOOL, [], [True]))
    choose = function("Choose", "a", "b", [flag, node("If", "flag", "b", **branches)])
    model = with_functions([node("Choose", "x", "y", domain="local")], choose)
    assert_same(run(model, {"x": X}, "numpy"), [-X])


def test_a_function_that_calls_itself():
    call = [node("F", "x", "y", domain="local")]
    with pytest.raises(anygpu.ModelError, match='"F" calls itself'):
        read(with_functions(call, function("F", "x", "y", call)))


def test_a_function_keeps_its_own_opset(device):
    old = [node("Softmax", "a", "s", axis=0), node("Unsqueeze", "s", "b", axes=[0])]
    nodes = [node("Old", "x", "t", domain="local"), node("Softmax", "t", "y", axis=1)]
    inner = np.exp(np.exp(X) / np.exp(X).sum())
    model = with_functions(nodes, function("Old", "a", "b", old, opset=11))
    assert_same(run(model, {"x": X}, device), [(inner / inner.sum(0))[None]])


def test_an_operator_with_no_function_runs_as_onnx_defines_it(device):
    inputs = {"x": (np.float32, ["n", 5]), "labels": (np.int64, ["n"])}
    model = build([node("SoftmaxCrossEntropyLoss", "x labels", "y", name="loss", ignore_index=2)], inputs, ["y"])
    assert read(model).operators == {"SoftmaxCrossEntropyLoss": 1}
    with anygpu.load(model, device=device) as loaded:
        for count in (4, 9, 6):
            feeds = {"x": floats(count, 5), "labels": np.arange(count) % 5}
            assert_same([loaded.run(feeds)["y"]], run_onnxruntime(model, feeds))
        with pytest.raises(anygpu.InputError, match='node "loss"'):
            loaded.run({"x": floats(4, 5), "labels": np.arange(5)})


def test_a_definition_ignores_no_attribute():
    assert read(single_operator("CenterCropPad", X, [1, 1], colour=3)[0]).unsupported


def test_padding_with_a_value_that_the_model_computes(device):
    x = floats(20, 30)
    nodes = [node("ReduceMin", "x", "least", keepdims=0), node("Pad", "x pads least", "y")]
    check_model(build(nodes, {"x": x}, ["y"], {"pads": [1, 0, 0, 2]}), {"x": x}, device)
