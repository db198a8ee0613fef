"""Every operator against LiteRT."""

import numpy as np
import pytest
import tflite_cases
import tflite_graph_cases
import tflite_stored_cases
from tflite_models import assert_agree, build, invoke, litert, on_devices, packed

import anygpu
from anygpu.formats.tflite import OPERATORS


@on_devices(tflite_cases.CASES)
def test_plain_operators(entry, where):
    entry.check(where)


@on_devices(tflite_stored_cases.CASES)
def test_quantised_sparse_and_half_tensors(entry, where):
    entry.check(where)


@on_devices(tflite_graph_cases.CASES)
def test_state_subgraphs_and_boxes(entry, where):
    entry.check(where)


def test_every_operator_has_a_case():
    cases = [*tflite_cases.CASES, *tflite_stored_cases.CASES, *tflite_graph_cases.CASES]
    assert {name for entry in cases for name in entry.operators} == set(OPERATORS)


@pytest.mark.parametrize("classes", [1, 2])
def test_detections_past_the_count_are_zeros(classes):
    """LiteRT leaves those rows unwritten, so only the ones before are compared."""
    (graph,) = tflite_graph_cases.detection(nms_score_threshold=157 / 256, max_classes_per_detection=classes).graphs
    data, arrays = packed(build(graph)), [value.array for value in graph.parameters()]
    expected = invoke(litert(data), arrays)
    *rows, count = expected.values()
    assert 0 < count.item() < 6
    for values in rows:
        values[:, int(count.item()) * classes :] = 0
    with anygpu.load(data, device="numpy") as model:
        assert_agree(model.run({info.name: np.array(array) for info, array in zip(model.inputs, arrays)}), expected)
