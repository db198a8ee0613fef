"""RNN, GRU and LSTM against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import (
    Stored,
    assert_same,
    build,
    check_operator,
    floats,
    node,
    run_onnxruntime,
    run_operator,
    single_operator,
)
from plans import Runner, kernels_of

import anygpu
from anygpu import plan

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, times=5, batch=3, units=7, direction="bidirectional", lengths=None, dtype=np.float32):
    """Every operand, and the attributes that go with them."""
    sides, rows = 1 + (direction == "bidirectional"), GATES[op_type] * units
    weights = [floats(sides, rows, 4) / 2, floats(sides, rows, units) / (1 + units) ** 0.5 / 2, floats(sides, 2 * rows)]
    state = [floats(sides, batch, units, dtype=dtype)]
    if op_type == "LSTM":
        state += [floats(sides, batch, units, seed=1, dtype=dtype), Stored(floats(sides, 3 * units, dtype=dtype) / 2)]
    lengths = None if lengths is None else np.int32(lengths)
    operands = [floats(times, batch, 4, dtype=dtype), *(Stored(w.astype(dtype)) for w in weights), lengths, *state]
    return operands, {"outputs": 2 + (op_type == "LSTM"), "hidden_size": units, "direction": direction}


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize(("direction", "lengths"), [("reverse", None), ("bidirectional", [5, 0, 2])])
def test_directions_and_lengths(op_type, direction, lengths, device):
    operands, attributes = layer(op_type, direction=direction, lengths=lengths)
    check_operator(device, op_type, *operands, **attributes)


@pytest.mark.parametrize(
    ("op_type", "more"),
    [
        ("LSTM", {"clip": 0.7, "input_forget": 1}),
        ("GRU", {"clip": 0.7, "linear_before_reset": 1}),
        ("RNN", {"clip": 0.7, "activations": ["Relu", "Softsign"]}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Elu", "Tanh", "Sigmoid", "ScaledTanh", "LeakyRelu"],
                "activation_alpha": [0.3, 0.8, 1.2, 0.1],
                "activation_beta": [0.4, 0.6],
            },
        ),
        (
            "GRU",
            {
                "activations": ["Sigmoid", "Affine", "Sigmoid", "ThresholdedRelu"],
                "activation_alpha": [0.3, 0.5],
                "activation_beta": [0.1],
            },
        ),
    ],
)
def test_attributes(op_type, more, device):
    operands, attributes = layer(op_type)
    check_operator(device, op_type, *operands, **attributes, **more)


def test_batch_first_layout(device):
    """ONNX Runtime lacks it, so the oracle is the same layer with time first."""
    operands, attributes = layer("LSTM")
    y, h, c = run_onnxruntime(*single_operator("LSTM", *operands, **attributes))
    turned = [x.swapaxes(0, 1) if isinstance(x, np.ndarray) else x for x in operands]
    expected = [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)]
    assert_same(run_operator(device, "LSTM", *turned, **attributes, layout=1), expected)


def test_float16(device):
    operands, attributes = layer("LSTM", dtype=np.float16)
    check_operator(device, "LSTM", *operands, **attributes)


@pytest.mark.parametrize(("op_type", "times", "units"), [("GRU", 25000, 3), ("RNN", 2500, 250), ("LSTM", 3, 1101)])
def test_long_sequences_and_large_layers(op_type, times, units, browser_limits):
    operands, attributes = layer(op_type, times, 1, units, "reverse")
    check_operator(browser_limits, op_type, *operands, **attributes)


@pytest.mark.parametrize("family", ["recurrent in a workgroup", "recurrent by steps"])
def test_one_plan_serves_many_lengths_without_reading_back(family):
    (_, w, r, b, *_), attributes = layer("GRU")
    del attributes["outputs"]
    nodes = [node("GRU", "x w r b", "y h", **attributes)]
    weights = {"w": w.value, "r": r.value, "b": b.value}
    model = build(nodes, {"x": (np.float32, ("time", "batch", 4))}, ["y", "h"], weights)
    runner = Runner(model, choose=lambda _, found: next((c for c in found if c.name.startswith(family)), found[0]))
    plans = []
    for times, batch in [(4, 3), (9, 2), (17, 5), (6, 4)]:
        feeds = {"x": floats(times, batch, 4)}
        assert_same(runner.run(feeds), run_onnxruntime(model, feeds))
        plans.append(runner.plan(feeds))
    assert plans[1] is plans[2] is plans[3]
    assert all(isinstance(step, plan.Dispatch) for step in plans[1].steps)


def test_time_is_not_unrolled():
    operands, attributes = layer("LSTM", times=300)
    assert kernels_of(*single_operator("LSTM", *operands, **attributes)).count("recurrent in a workgroup") == 1


@pytest.mark.parametrize("lengths", [[5, 6, 1], [5, -1, 1]])
def test_a_length_out_of_range_is_an_error(lengths, device):
    operands, attributes = layer("RNN", lengths=lengths)
    with pytest.raises(anygpu.InputError):
        run_operator(device, "RNN", *operands, **attributes)


def test_weights_of_another_size_are_an_error():
    operands, attributes = layer("GRU")
    with pytest.raises(anygpu.Error, match="W has shape"):
        run_operator("numpy", "GRU", *operands, **attributes | {"hidden_size": 6})
