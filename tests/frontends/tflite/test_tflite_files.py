"""Signatures, chosen outputs, state, and files that are damaged or need what anygpu lacks."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from tflite_graph_cases import detection, running_sum
from tflite_models import TANH, Graph, Random, Value, build, case, fed, litert, options, packed, result, stored
from tflite_stored_cases import added, sparse

import anygpu
from anygpu.frontends.tflite import read_tflite
from anygpu.graph import ancestors, ir

X = Random(4).floats(2, 3)


def load(model, **keywords):
    return anygpu.load(model if isinstance(model, bytes) else packed(model), device="numpy", **keywords)


def chain():
    graph = Graph()
    inner = graph.add(
        "ADD", [fed(X, name="x"), stored(X, name="w")], options("Add"), result(shape=(2, 3), name="inner")
    )
    graph.add("MUL", [inner, fed(X, name="y")], options("Mul"), result(shape=(2, 3), name="out"))
    return graph


def signed():
    graphs = []
    for name in ("NEG", "ABS"):
        graphs.append(Graph())
        graphs[-1].add(name, [fed(X, name=f"{name}_in:0")], out=result(name=f"{name}_out:0"))
    signatures = [
        (key, number, {"image": graph.parameters()[0]}, {output: graph.results()[0]})
        for number, (graph, key, output) in enumerate(zip(graphs, ("flip", "serving_default"), ("negated", "size")))
    ]
    return packed(build(*graphs, signatures=signatures))


def test_the_default_signature_runs_under_either_names():
    model = load(signed())
    assert [info.name for info in (*model.inputs, *model.outputs)] == ["ABS_in:0", "ABS_out:0"]
    expected = litert(signed()).get_signature_runner("serving_default")(image=X)["size"]
    for name in ("image", "ABS_in:0"):
        np.testing.assert_array_equal(model.run({name: X})["ABS_out:0"], expected)


@pytest.mark.parametrize("name", ["negated", "flip/negated", "NEG_out:0"])
def test_outputs_choose_another_signature(name):
    (got,) = load(signed(), outputs=[name]).run({"image": X}).values()
    np.testing.assert_array_equal(got, litert(signed()).get_signature_runner("flip")(image=X)["negated"])


def test_outputs_of_two_signatures_are_refused():
    with pytest.raises(anygpu.InputError, match="no one signature"):
        load(signed(), outputs=["negated", "size"])


def test_an_inner_output_drops_the_rest():
    source = read_tflite(packed(build(chain())), ["inner"])
    assert (source.operators, [info.name for info in source.unused_inputs]) == ({"ADD": 1}, ["y"])
    np.testing.assert_array_equal(load(build(chain()), outputs=["inner"])(X), X + X)
    with pytest.raises(anygpu.InputError, match='Did you mean "inner"'):
        load(build(chain()), outputs=["iner"])


def test_sizes_that_may_change():
    graph = Graph()
    x = fed(X, extra={"shapeSignature": [-1, 3]})
    rows = graph.add("SLICE", [graph.add("SHAPE", [x], options("Shape", outType=2), "int32"), [0], [1]])
    graph.add("RESHAPE", [x, graph.add("CONCATENATION", [[3], rows], options("Concatenation"))])
    model = load(build(graph))
    assert model.inputs[0].shape == ("?", 3)
    for count in (1, 4, 7):
        values = Random(count).floats(count, 3)
        np.testing.assert_array_equal(model(values), values.reshape(3, count))


def test_weights_are_the_same_tensors_in_every_trace():
    source = read_tflite(packed(build(chain())))

    def weights():
        inputs = {name: ir.placeholder(name, X.shape, X.dtype, ir.Pin(None)) for name in "xy"}
        return [node for node in ancestors(source.trace(inputs).values()) if node.primitive.name == "constant"]

    (first,), (second,) = weights(), weights()
    assert first is second


def test_only_variables_that_change_are_state():
    source = read_tflite(packed(build(*running_sum())))
    assert list(source.state) == ["variable /total"]
    assert [info.name for info in source.inputs] == ["x"]


def test_repeated_names_old_operator_codes_and_trailing_metadata():
    model = build(chain())
    for tensor in model.subgraphs[0].tensors:
        tensor.name = "same"
    model.operatorCodes[1].builtinCode = 0
    np.testing.assert_allclose(load(packed(model) + b"PK\x03\x04 metadata")(X, X + 1), (X + X) * (X + 1))


def test_weights_after_the_flatbuffer():
    model = build(chain())
    model.buffers[1] = schema.BufferT(offset=4096, size=X.nbytes)
    np.testing.assert_allclose(load(packed(model).ljust(4096, b"\0") + X.tobytes())(X, X), (X + X) * X)


def test_everything_unsupported_is_listed_at_once():
    graph = Graph()
    x = graph.add("MyOperator", [fed(X)], b"", result(name="first"))
    x = graph.add("ADD", [graph.add("LSH_PROJECTION", [x]), X], options("Add", activation=TANH))
    x = graph.add("TANH", [x], options("LeakyRelu", alpha=0.5))
    x = graph.add("FULLY_CONNECTED", [x, X], options("FullyConnected", quantSpec=[1]))
    graph.add("CAST", [x], out="string")
    with pytest.raises(anygpu.UnsupportedError) as caught:
        load(build(graph))
    for lack in (
        'custom operator "MyOperator" (at "first")',
        "LSH_PROJECTION",
        "activation TANH",
        "alpha",
        "newer schema",
        "string",
    ):
        assert lack in str(caught.value)


def damaged(change):
    model = build(chain())
    change(model, model.subgraphs[0])
    return model


def calling_itself():
    graph = Graph()
    graph.add("IF", [fed(np.True_), fed(X)], options("If"), "float32")
    return build(graph)


def detector(table):
    (graph,) = detection().graphs
    graph.calls[0] = (*graph.calls[0][:3], table)
    return build(graph)


DAMAGED = {
    "no subgraph": damaged(lambda model, graph: model.subgraphs.clear()),
    "schema version is 2": damaged(lambda model, graph: setattr(model, "version", 2)),
    "tensor 99": damaged(lambda model, graph: graph.operators[0].inputs.append(99)),
    "buffer 7": damaged(lambda model, graph: setattr(graph.tensors[1], "buffer", 7)),
    "operator code 5": damaged(lambda model, graph: setattr(graph.operators[0], "opcodeIndex", 5)),
    '"w" holds 24 bytes': damaged(lambda model, graph: graph.tensors[1].shape.append(2)),
    '"w" has no data': damaged(lambda model, graph: setattr(graph.tensors[1], "buffer", 0)),
    '"inner" has no data': damaged(lambda model, graph: graph.operators.reverse()),
    'lacks its input "b"': damaged(lambda model, graph: graph.operators[0].inputs.pop()),
    "takes at most 2": damaged(lambda model, graph: graph.operators[0].inputs.append(0)),
    "calls itself": calling_itself(),
    'lacks the option "padding"': build(*case("MAX_POOL_2D", [fed(X)]).graphs),
    "has 2 scales": build(*added("DEQUANTIZE", Value("constant", "int8", (3,), np.int8([1, 2, 3]), [0.1, 0.2])).graphs),
    "indices that do not fit": build(
        *added("DENSIFY", sparse((1, 2), X[0, :1], [0, 1], [], [1, ([0, 1], [2])])).graphs
    ),
    "not a FlexBuffer": detector(b"\x01"),
    '"max_detections" is not a number': detector(bytes(flexbuffers.Dumps({"max_detections": "six"}))),
    "need 12": build(*case("Convolution2DTransposeBias", [fed(X), X, X], b"\x01").graphs),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_named_with_its_cause(cause, tmp_path):
    path = tmp_path / "broken.tflite"
    path.write_bytes(packed(DAMAGED[cause]))
    with pytest.raises(anygpu.ModelError, match=f"broken.tflite.*{cause}"):
        anygpu.load(path, device="numpy")


def test_a_truncated_file_is_named(tmp_path):
    data, path = packed(build(chain())), tmp_path / "short.tflite"
    for length in range(0, len(data) - 16, 7):
        path.write_bytes(data[:length])
        with pytest.raises(anygpu.ModelError, match=r"short\.tflite"):
            read_tflite(path)


def test_changed_bytes_raise_only_anygpus_errors():
    data, generator, refused = packed(build(*running_sum())), np.random.default_rng(5), 0
    for _ in range(300):
        changed = bytearray(data)
        changed[generator.integers(8, len(data))] = generator.integers(256)
        try:
            load(bytes(changed))(np.ones(4, np.float32))
        except anygpu.Error:
            refused += 1
    assert refused > 50


def test_shapes_that_do_not_fit_name_the_node():
    graph = Graph()
    graph.add("RESHAPE", [fed(X), [4, 2]], out=result(name="folded"))
    with pytest.raises(anygpu.ModelError, match=r'node "folded" \(RESHAPE\)'):
        load(build(graph))(X)
