"""Every operator against TensorFlow.js's cpu backend."""

import os
import re

import numpy as np
import pytest
import tfjs_graph_cases
import tfjs_operator_cases
import tfjs_oracle
from folders import TESTS
from tfjs_graph_cases import FLOATS, computed, floats, framed
from tfjs_graphs import FLOAT, INT, Graph, check, ports

import anygpu
from anygpu.frontends.tfjs import OPERATORS, REFUSED

CASES = [*tfjs_operator_cases.CASES, *tfjs_graph_cases.CASES]
# The last case of each of these also runs on the GPU.
ON_GPU = {"_FusedConv2D", "Where", "NonMaxSuppressionV3", "nested_switches", "lists_in_a_loop", "dilated"}
LAST = {name: graph for name, graph, _ in CASES}
DRAWS = [200, 100]
RANDOM = {
    "RandomUniform": ([DRAWS], {"dtype": FLOAT, "minval": -1.0, "maxval": 3.0, "seed": 5}),
    "RandomUniformInt": ([DRAWS], {"minval": -2.0, "maxval": 4.0, "seed": 5}),
    "RandomStandardNormal": ([DRAWS], {"dtype": FLOAT, "seed": 5, "seed2": 7}),
    "TruncatedNormal": ([DRAWS], {"dtype": FLOAT, "means": 1.0, "stddev": 0.5, "seed": 5}),
    "Multinomial": ([[[0.0, 1.0, -1.0, 0.5]], 20_000], {"seed": 5}),
}


def runs():
    for name, graph, reference in CASES:
        on_gpu = os.environ.get("ANYGPU_ALL_ON_GPU") == "1" or (name in ON_GPU and graph is LAST[name])
        for device in ("numpy", "webgpu") if on_gpu else ("numpy",):
            yield pytest.param(graph, reference, device, id=f"{name}-{device}-")


def run(graph, folder):
    with anygpu.load(graph.save(folder), device="numpy", outputs=graph.outputs) as model:
        return list(model.run(graph.feeds).values())


@pytest.mark.parametrize(("graph", "reference", "device"), list(runs()))
def test_agrees_with_tensorflow_js(tmp_path, graph, reference, device):
    check(graph, tmp_path, device, reference)


def test_no_operator_lacks_a_test():
    tested = set().union(*(graph.operators() for _, graph, _ in CASES))
    assert OPERATORS.keys() - tested - RANDOM.keys() == {"TensorListPopBack"}


def test_every_operator_of_the_converter_is_read_or_refused():
    lists = TESTS / "node_modules/@tensorflow/tfjs-converter/dist/operations/op_list"
    listed = {name for file in lists.glob("*.js") for name in re.findall(r"'tfOpName': '(\w+)'", file.read_text())}
    assert len(listed) > 200
    assert not listed - OPERATORS.keys() - REFUSED.keys()
    assert not OPERATORS.keys() & REFUSED.keys()


def test_pop_back(tmp_path):
    """TensorFlow.js gives the item first, and no list. TensorFlow, whose graphs these are, gives the list first."""
    g = Graph()
    popped = g.TensorListPopBack(g.TensorListFromTensor(floats(3, 2), [2], **FLOATS), [2], **FLOATS)
    expected = g.giving(popped).expected()[popped]
    item, rest = run(g.giving(f"{popped}:1", g.TensorListStack(popped, [2], **FLOATS)), tmp_path)
    np.testing.assert_array_equal(item, expected)
    np.testing.assert_array_equal(rest, floats(3, 2)[:2].astype(np.float32))


@pytest.mark.parametrize("op", RANDOM)
def test_random_numbers_have_the_same_distribution(tmp_path, op):
    inputs, attributes = RANDOM[op]
    g = Graph()
    g.giving(
        *(
            g.node(op, g.Add(inputs[0], np.zeros((), np.array(inputs[0]).dtype)), *inputs[1:], **attributes)
            for _ in "ab"
        )
    )
    with anygpu.load(g.save(tmp_path), device="numpy", outputs=g.outputs) as model:
        first, other_node = model.run(g.feeds).values()
        second = model.run(g.feeds)[g.outputs[0]]
        model.reset()
        np.testing.assert_array_equal(model.run(g.feeds)[g.outputs[0]], first)
    expected = g.expected()[g.outputs[0]]
    if op == "RandomUniformInt":
        # TensorFlow.js rounds to the nearest, and so reaches `maxval`, which TensorFlow never gives.
        expected = np.floor(tfjs_oracle.call("randomUniform", DRAWS, -2, 4, "float32", 5)).astype(np.int32)
    assert (first.dtype, first.shape) == (expected.dtype, expected.shape)
    # Kolmogorov and Smirnov's distance. Equal distributions exceed this bound once in 10^10 trials.
    shares = [np.searchsorted(np.sort(x, None), expected.ravel(), "right") / x.size for x in (first, expected)]
    assert np.abs(shares[0] - shares[1]).max() < 0.035
    for unrelated in (second, other_node, np.roll(first, 1)):
        assert abs(np.corrcoef(first.ravel(), unrelated.ravel())[0, 1]) < 0.04


def test_random_numbers_on_the_gpu(tmp_path):
    g = Graph()
    path = g.giving(g.Add(g.RandomUniform([50], dtype=FLOAT, seed=5), floats(50))).save(tmp_path)
    with anygpu.load(path, device="numpy") as reference, anygpu.load(path, device="webgpu") as model:
        for _ in range(2):
            np.testing.assert_allclose(model(*g.feeds.values()), reference(*g.feeds.values()), atol=1e-6)


@pytest.mark.parametrize("is_computed", [False, True])
def test_nested_frames(tmp_path, is_computed):
    g = Graph()

    def outer(i, total, limit):
        inner = [g.constant(0, i), total]
        _, total = framed(
            g, "inner", inner, lambda j, t, i: g.Less(j, i), lambda j, t, i: [g.Add(j, 1), g.Add(t, i)], [i]
        )
        return [g.Add(i, 1), total]

    limit = computed(g, 5) if is_computed else g.input(5)
    _, total = framed(g, "outer", [0, 0], lambda i, total, limit: g.Less(i, limit), outer, [limit])
    assert run(g.giving(total), tmp_path) == [sum(i * i for i in range(5))]


def test_a_function_names_the_outputs_of_its_nodes(tmp_path):
    g, x = Graph(), floats(5)
    side = g.function(1, lambda f, x: [f"{f.TopKV2(x, 2)}:indices:0"])
    (indices,) = run(g.giving(g.If(True, x, then_branch=side, else_branch=side)), tmp_path)
    np.testing.assert_array_equal(indices, tfjs_oracle.call("topk", x, 2)["indices"])


def test_merge_says_which_input_arrived(tmp_path):
    g = Graph()
    switch = g.Switch(np.array(2), g.Greater(computed(g, 1), 0))
    assert run(g.giving(*ports(g.Merge(g.Neg(switch), f"{switch}:1"), 2)), tmp_path) == [2, 1]


def test_lists_hold_items_of_different_lengths(tmp_path):
    g, x = Graph(), np.arange(6).reshape(6, 1)
    parts = g.TensorListSplit(x, [-1, 1], [1, 3, 2], element_dtype=INT)
    item = g.TensorListGetItem(parts, computed(g, 1), [-1, 1])
    results = run(g.giving(item, *ports(g.TensorListConcatV2(parts, [-1, 1], [1, 3, 2]), 2)), tmp_path)
    assert [result.ravel().tolist() for result in results] == [[1, 2, 3], [0, 1, 2, 3, 4, 5], [1, 3, 2]]


def test_a_loop_over_an_empty_list_makes_no_trip(tmp_path):
    g = Graph()

    def body(f, i, limit, items, total):
        return [f.Add(i, 1), limit, items, f.Add(total, f.TensorListGetItem(items, i, [2], **FLOATS))]

    state = [0, computed(g, 0), g.TensorListReserve([2], 0, **FLOATS), [1.0, 2.0]]
    *_, total = tfjs_graph_cases.as_functions(g, state, tfjs_graph_cases.below_limit, body)
    assert run(g.giving(total), tmp_path)[0].tolist() == [1, 2]


def test_fourier_length_pads_and_crops(tmp_path):
    g, x = Graph(), floats(2, 6)
    spectra = [g.RFFT(x, [length]) for length in (9, 4)]
    padded, cropped, back = run(g.giving(*map(g.Imag, spectra), g.IRFFT(spectra[0], [9])), tmp_path)
    np.testing.assert_allclose(padded, np.fft.rfft(x, 9).imag, atol=1e-5)
    np.testing.assert_allclose(cropped, np.fft.rfft(x, 4).imag, atol=1e-5)
    np.testing.assert_allclose(back, np.pad(x, [(0, 0), (0, 3)]), atol=1e-5)
