"""Every operator against LiteRT."""

import numpy as np
import pytest
import tflite_cases
import tflite_graph_cases
import tflite_stored_cases
from tflite_models import (
    TANH,
    Random,
    assert_agree,
    build,
    case,
    fed,
    invoke,
    litert,
    on_devices,
    options,
    packed,
    result,
    stored,
    variable,
)

import anygpu
from anygpu.frontends.tflite import OPERATORS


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


@pytest.mark.parametrize("time_major", [False, True])
def test_an_integer_lstm_stays_within_a_step(time_major):
    random = Random(6)

    def gates(columns):
        return [stored(random.quantised(4, columns), scale=0.005) for _ in range(4)]

    x = fed(random.quantised(3, 3, 5), scale=0.02, zero=-3)
    biases = [stored(random.integers(4, low=-5000, high=5000), scale=0.02 * 0.005) for _ in range(4)]
    hidden = {"type": "int8", "scale": 1 / 127, "zero": 2}
    states = [variable(3, 4, **hidden), variable(3, 4, type="int16", scale=2**-12)]
    inputs = [x, *gates(5), *gates(4), *[None] * 3, *biases, None, None, *states, *[None] * 4]
    table = options("UnidirectionalSequenceLSTM", activation=TANH, timeMajor=time_major)
    model = build(*case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table, result(**hidden)).graphs)
    # LiteRT reads the scale of the hidden state from the last of five intermediates.
    (lstm,) = model.subgraphs[0].operators
    lstm.intermediates = [lstm.outputs[0]] * 5
    data = packed(model)
    interpreter = litert(data)
    with anygpu.load(data, device="numpy") as loaded:
        for _ in range(3):
            assert_agree(loaded.run({loaded.inputs[0].name: x.array}), invoke(interpreter, [x.array]), steps=1)
