"""InferenceSession answers as ONNX Runtime's class does."""

from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import anygpu

TEXT = """
<ir_version: 9, opset_import: ["": 17], producer_name: "tests", domain: "org.example", model_version: 7,
 doc_string: "Scales and counts", metadata_props: ["licence": "MIT"]>
scaling (float[batch, 3] x, int64[?] counts, float[3] scale)
    => (float[batch, 3] scaled, int64[?] doubled, float total)
<float[3] scale = {1, 2, 3}>
{
    scaled = Mul(x, scale)
    doubled = Add(counts, counts)
    total = ReduceSum<keepdims = 0>(scaled)
}
"""
MODEL = onnx.parser.parse_model(TEXT).SerializeToString()
FEEDS = {"x": np.arange(6, dtype=np.float32).reshape(2, 3), "counts": np.array([4, 5])}


@pytest.fixture(scope="module")
def theirs():
    return onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module", params=["numpy", "webgpu"])
def ours(request):
    return anygpu.InferenceSession(MODEL, device=request.param)


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


@pytest.mark.parametrize("getter", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_tensors_are_described_alike(ours, theirs, getter):
    assert described(getattr(ours, getter)()) == described(getattr(theirs, getter)())


@pytest.mark.parametrize("element", ["FLOAT16", "DOUBLE", "INT8", "UINT8", "INT16", "INT32", "UINT32", "BOOL"])
@pytest.mark.filterwarnings("ignore::anygpu.AnygpuWarning")
def test_types_are_named_alike(element):
    x, y = (helper.make_tensor_value_info(name, getattr(onnx.TensorProto, element), [2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", [x], [y])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    expected = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]).get_inputs()
    assert described(anygpu.InferenceSession(model, device="numpy").get_inputs()) == described(expected)


@pytest.mark.parametrize(
    "field",
    ["producer_name", "graph_name", "graph_description", "domain", "description", "version", "custom_metadata_map"],
)
def test_metadata_is_alike(ours, theirs, field):
    assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)


@pytest.mark.parametrize("names", [None, [], ["doubled"], ["total", "scaled"], ["total", "total"]], ids=str)
@pytest.mark.parametrize("overrides", [{}, {"scale": np.array([5, 6, 7], np.float32)}], ids=["stored", "overridden"])
def test_results_are_alike(ours, theirs, names, overrides):
    results, expected = ours.run(names, FEEDS | overrides), theirs.run(names, FEEDS | overrides)
    assert isinstance(results, list)
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_an_unused_input_may_be_fed_or_left_out():
    text = '<ir_version: 9, opset_import: ["": 17]> negate (float[1] x, bool[1] spare) => (float[1] y) { y = Neg(x) }'
    session = anygpu.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), device="numpy")
    assert session.run(None, {"x": [2], "spare": [True]})[0].tolist() == [-2]
    assert session.run(None, {"x": [2]})[0].tolist() == [-2]


def test_the_model_is_asked_for_no_more_than_the_caller_wants(ours):
    with mock.patch.object(ours.model, "run", wraps=ours.model.run) as run:
        ours.run(["doubled"], FEEDS)
    run.assert_called_once_with(FEEDS, outputs=["doubled"])


def test_the_options_of_onnxruntime_are_accepted(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(MODEL)
    options = onnxruntime.SessionOptions()
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    session = anygpu.InferenceSession(path, options, providers, device="webgpu")
    session.set_providers(["CPUExecutionProvider"], [{}])
    session.disable_fallback()
    (total,) = session.run(output_names=["total"], input_feed=FEEDS, run_options=onnxruntime.RunOptions())
    assert total == 34
    assert session.get_session_options() is options
    assert session.get_provider_options() == {"WebGpuExecutionProvider": {}}


def test_the_provider_says_where_the_model_runs():
    session = anygpu.InferenceSession(MODEL, providers=["CUDAExecutionProvider"], device="numpy")
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["absent"], FEEDS, "absent"),
        (None, {"x": FEEDS["x"]}, "counts"),
        (None, FEEDS | {"extra": 1}, "extra"),
        ("total", FEEDS, "list of output names"),
        (FEEDS, None, "list of output names"),
    ],
)
def test_bad_calls_are_explained(ours, names, feeds, message):
    with pytest.raises(anygpu.InputError, match=message):
        ours.run(names, feeds)
