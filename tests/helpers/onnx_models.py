"""Builds small ONNX models, and compares anygpu's results with those of ONNX Runtime's CPU provider."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import anygpu


@dataclass
class Stored:
    """An operator's input that is a weight in the file, and not fed at run time."""

    value: object


def floats(*shape, seed=0, dtype=np.float32):
    """Normal values, which differ between shapes as well as seeds."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def integers(low, high, *shape, seed=0, dtype=np.int64):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape), dtype)


def as_array(value):
    """Python's floats become float32, and its integers int64."""
    array = np.asarray(value)
    typed = isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if array.dtype == np.float64 and not typed else array


def node(op_type, inputs, outputs, **attributes):
    """Names are a list, or one string with spaces between them."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def graph(nodes, inputs, outputs, weights=None):
    """`inputs` maps each name to an example array, or to (dtype, shape), where a size may be a name."""
    declared = []
    for name, spec in inputs.items():
        dtype, shape = spec if isinstance(spec, tuple) else (spec.dtype, spec.shape)
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
    stored = [numpy_helper.from_array(as_array(value), name) for name, value in (weights or {}).items()]
    return helper.make_graph(nodes, "test", declared, list(map(helper.make_empty_tensor_value_info, outputs)), stored)


def model_proto(nodes, inputs, outputs, weights=None, opset=21):
    body = graph(nodes, inputs, outputs, weights)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def build(nodes, inputs, outputs, weights=None, opset=21):
    """A model's bytes."""
    return model_proto(nodes, inputs, outputs, weights, opset).SerializeToString()


def single_operator(op_type, *inputs, opset=21, outputs=1, **attributes):
    """A model of one node, and its feeds. An input is an array or list to feed, Stored, or None if left out."""
    feeds, weights, names = {}, {}, []
    for position, value in enumerate(inputs):
        names.append("" if value is None else f"x{position}")
        if isinstance(value, Stored):
            weights[names[-1]] = value.value
        elif value is not None:
            feeds[names[-1]] = as_array(value)
    results = [f"y{position}" for position in range(outputs)]
    return build([node(op_type, names, results, **attributes)], feeds, results, weights, opset), feeds


def run(model, feeds, device):
    with anygpu.load(model, device=device) as loaded:
        return list(loaded.run(feeds).values())


def run_operator(device, op_type, *inputs, **options):
    return run(*single_operator(op_type, *inputs, **options), device)


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def assert_same(actual, expected):
    """Equal dtypes and shapes; integers exactly, and floats to within rounding."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, map(as_array, expected)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            tolerance = 2e-3 if wanted.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


def check_model(model, feeds, device):
    assert_same(run(model, feeds, device), run_onnxruntime(model, feeds))


def check_operator(device, op_type, *inputs, **options):
    check_model(*single_operator(op_type, *inputs, **options), device)
