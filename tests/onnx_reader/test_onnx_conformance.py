"""ONNX's own node tests: each case of a registered operator passes, or is refused with an anygpu error."""

import warnings
from collections import defaultdict

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx_models import check_model, run

import anygpu
from anygpu.formats.onnx import OPERATORS

# ONNX Runtime disagrees with what these cases expect, and anygpu is held to its results instead.
DISPUTED = (
    # Divides by the cells that ceil_mode adds beyond the padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Expects log(1 + x) to full precision where 1 + x rounds to 1.
    "test_logsoftmax_small_log_probability_float32",
    "test_logsoftmax_small_log_probability_float64",
)


@pytest.fixture(scope="module")
def cases():
    """The cases of one node, by operator. The others spell out an operator's definition."""
    with warnings.catch_warnings(action="ignore"):
        loaded = load_model_tests(kind="node")
    by_operator = defaultdict(list)
    for case in loaded:
        if len(case.model.graph.node) == 1:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def arrays(values):
    return [numpy_helper.to_array(value) if isinstance(value, TensorProto) else value for value in values]


@pytest.mark.parametrize("op_type", sorted(OPERATORS))
def test_node_cases(cases, op_type):
    passed = 0
    for case in cases[op_type]:
        model, (inputs, outputs) = case.model.SerializeToString(), case.data_sets[0]
        feeds = {value.name: array for value, array in zip(case.model.graph.input, arrays(inputs))}
        try:
            results = run(model, feeds, "numpy")
        except anygpu.UnsupportedError:
            continue
        passed += 1
        if case.name.startswith(DISPUTED):
            check_model(model, feeds, "numpy")
            continue
        for got, wanted in zip(results, arrays(outputs), strict=True):
            np.testing.assert_allclose(got, wanted, case.rtol, case.atol, err_msg=case.name, strict=True)
    assert passed or not cases[op_type]
