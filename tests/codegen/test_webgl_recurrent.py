"""Recurrent layers of each format as WebGL plans, against that format's own runtime."""

import numpy as np
import pytest
import tflite_graph_cases
import tflite_models
from export_cases import check
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from tfjs_graph_cases import FLOATS, as_frame
from tfjs_graphs import Graph, Stored

import anygpu
from benchmarks.egl import exported

pytestmark = pytest.mark.slow

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, units=5, direction="bidirectional", sizes=("time", "batch"), **attributes):
    sides, rows = 1 + (direction == "bidirectional"), GATES[op_type] * units
    weights = {"w": floats(sides, rows, 3) / 2, "r": floats(sides, rows, units) / units, "b": floats(sides, 2 * rows)}
    inputs = {"x": (np.float32, [*sizes, 3]), "n": (np.int32, [sizes[1]]), "h": (np.float32, [sides, sizes[1], units])}
    outputs = ["y", "last", "cell"][: 2 + (op_type == "LSTM")]
    nodes = [node(op_type, "x w r b n h", outputs, hidden_size=units, direction=direction, **attributes)]

    def feeds(times, batch):
        lengths = np.int32([times, *np.random.default_rng(times).integers(0, times + 1, batch - 1)])
        return {"x": floats(times, batch, 3), "n": lengths, "h": floats(sides, batch, units)}

    return build(nodes, inputs, outputs, weights), feeds


@pytest.mark.parametrize(
    ("op_type", "settings"),
    [
        ("RNN", {"activations": ["Relu", "Softsign"], "clip": 0.7}),
        ("RNN", {"units": 1, "direction": "reverse"}),
        ("GRU", {}),
        ("GRU", {"units": 8, "direction": "forward", "linear_before_reset": 1}),
        ("LSTM", {"units": 70}),
    ],
)
def test_one_plan_serves_every_length(op_type, settings):
    model, feeds = layer(op_type, **settings)
    with exported(model, feeds(6, 3), dynamic=True) as player:
        for sizes in [(6, 3), (1, 1), (4, 2), (41, 17), (3, 5)]:
            assert_same(list(player.run(feeds(*sizes)).values()), run_onnxruntime(model, feeds(*sizes)))


def test_a_step_is_one_draw_and_a_longer_sequence_needs_no_more_shaders():
    counts = {}
    for times in (7, 400):
        model, feeds = layer("LSTM", sizes=(times, 2))
        with exported(model, feeds(times, 2)) as player:
            assert_same(list(player.run(feeds(times, 2)).values()), run_onnxruntime(model, feeds(times, 2)))
            counts[times] = len(player.document["shaders"]), len(player.draws)
    assert counts[400][0] == counts[7][0]
    assert counts[400][1] - counts[7][1] == (400 - 8) * 5 // 4


def tflite_lstm(times, is_open=False, **kind):
    tensors, states = tflite_graph_cases.lstm_cell(**kind)
    x = floats(tflite_graph_cases.BATCH, times, tflite_graph_cases.FEATURES)
    table = tflite_models.options("UnidirectionalSequenceLSTM", activation=tflite_models.TANH)
    case = tflite_models.case("UNIDIRECTIONAL_SEQUENCE_LSTM", [tflite_models.fed(x), *tensors, *states], table)
    model = tflite_models.build(*case.graphs)
    if is_open:
        model.subgraphs[0].tensors[model.subgraphs[0].inputs[0]].shapeSignature = [x.shape[0], -1, x.shape[2]]
    data = tflite_models.packed(model)
    interpreter = tflite_models.litert(data)
    return data, {interpreter.get_input_details()[0]["name"]: x}, tflite_models.invoke(interpreter, [x])


def tfjs_loop(times, folder, is_open=False):
    """As the converter writes a Keras layer with a mask: a loop over lists, which keeps the state past a length."""
    graph = Graph()
    x = graph.input(floats(times, 2, 4), "x", [-1 if is_open else times, 2, 4])
    count = graph.StridedSlice(graph.Shape(x), [0], [1], [1], shrink_axis_mask=1)

    def body(g, i, h, source, target, w, length, count):
        new = g.Tanh(g.Add(g.TensorListGetItem(source, i, [2, 4], **FLOATS), g.MatMul(h, w)))
        h = g.SelectV2(g.Less(i, length), new, h)
        return [g.Add(i, 1), h, source, g.TensorListSetItem(target, i, h, **FLOATS), w, length, count]

    lists = (
        graph.TensorListFromTensor(x, [2, 4], **FLOATS),
        graph.TensorListReserve([2, 4], count, **FLOATS),
    )
    state = [0, floats(2, 4, seed=1), *lists, Stored(floats(4, 4) / 3), np.int32([[times], [times // 2]]), count]
    target = as_frame(graph, state, lambda g, i, *rest: g.Less(i, rest[-1]), body)[3]
    graph.giving(graph.TensorListStack(target, [2, 4], num_elements=-1, **FLOATS))
    return graph.save(folder), graph.feeds, graph.expected()


@pytest.mark.parametrize("kind", ["plain", "coupled", "peepholes", "projected", "diagonal", "loop"])
def test_other_formats_need_no_more_shaders_for_a_longer_sequence(kind, tmp_path):
    counts = []
    for times in (24, 64):
        if kind == "loop":
            model, feeds, expected = tfjs_loop(times, tmp_path)
        else:
            model, feeds, expected = tflite_lstm(times, **({} if kind == "plain" else {kind: True}))
        with exported(model, feeds, outputs=list(expected) if kind == "loop" else None) as player:
            state = {port["name"]: np.zeros(port["shape"], np.float32) for port in player.document["inputs"]}
            got = next(iter(player.run(state | feeds).values()))
            counts.append(len(player.document["shaders"]))
        (wanted,) = expected.values()
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)
    assert counts[1] <= counts[0] < 20


@pytest.mark.parametrize("op_type", ["GRU", "LSTM"])
def test_in_a_page(webgl_site, op_type):
    model, feeds = layer(op_type)
    check(webgl_site, model, feeds(6, 3), feeds(1, 1), feeds(33, 2))


def test_a_loop_over_lists_takes_any_length(page, tmp_path):
    cases = [tfjs_loop(times, tmp_path, is_open=True) for times in (5, 1, 18)]
    path, example, names = cases[0]
    export = page.export(anygpu.load(path, "numpy", list(names)), example)
    for got, (_, _, expected) in zip(page.run(export, *(feeds for _, feeds, _ in cases)), cases):
        assert not isinstance(got, str), got
        assert_same(list(got.values()), list(expected.values()))


@pytest.mark.parametrize("kind", [{}, {"projected": True}])
def test_a_tflite_layer_takes_any_length(kind):
    data, feeds, _ = tflite_lstm(4, is_open=True, **kind)
    with exported(data, feeds, dynamic=True) as player:
        ports = [port for port in player.document["inputs"] if port["name"] not in feeds]
        for times in (4, 1, 11):
            (name,), x = feeds, floats(tflite_graph_cases.BATCH, times, tflite_graph_cases.FEATURES)
            interpreter = tflite_models.litert(data)
            interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
            interpreter.allocate_tensors()
            got = player.run({port["name"]: np.zeros(port["shape"], np.float32) for port in ports} | {name: x})
            assert_same(next(iter(got.values())), *tflite_models.invoke(interpreter, [x]).values())


def test_the_steps_of_an_unrolled_loop_share_shaders_in_a_page(webgl_site, tmp_path):
    path, feeds, expected = tfjs_loop(12, tmp_path)
    (got,) = webgl_site.run(webgl_site.export(anygpu.load(path, "numpy", list(expected)), feeds), feeds)
    assert_same(list(got.values()), list(expected.values()))
