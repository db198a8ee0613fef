"""WebGL plans against ONNX Runtime, played on OpenGL ES with no browser."""

import numpy as np
import pytest
from kernel_cases import CASES, conv, ties
from onnx_models import Stored, assert_same, build, floats, integers, node, run_onnxruntime, single_operator
from random_graphs import SEEDS, RandomGraph, assert_close

import anygpu
from anygpu.graph.precision import HALF
from benchmarks.egl import exported

pytestmark = pytest.mark.slow

SPECIAL = np.float32([0.0, -0.0, np.inf, -np.inf, 1, -1, -np.inf, 0.0, 3e38, -3e38, 1e-30])
MORE = {
    "conv, one output": lambda: conv("Conv", (1, 5, 6, 7), (1, 5, 3, 3), pads=[1] * 4),
    "conv, large filter": lambda: conv("Conv", (1, 3, 14, 15), (4, 3, 9, 9)),
    "transposed, as wide as its stride": lambda: conv("ConvTranspose", (1, 8, 3, 5), (8, 12, 2, 2), strides=[2, 2]),
    "matrix by vector": lambda: single_operator("MatMul", floats(5, 7), floats(7)),
    "long sum": lambda: single_operator("ReduceSum", integers(-9, 9, 3, 20011), Stored([0, 1])),
    "long product": lambda: single_operator("CumSum", floats(2, 700, 3), Stored(1), exclusive=1, reverse=1),
    "top-k, long": lambda: single_operator("TopK", ties(2, 30001), Stored([9]), outputs=2),
    "top-k, whole": lambda: single_operator("TopK", integers(-5, 5, 70, 3), Stored([70]), axis=0, outputs=2),
    "top-k, one": lambda: single_operator("TopK", ties(3, 2000), Stored([1]), outputs=2, largest=0),
    "top-k, special values": lambda: single_operator("TopK", np.tile(SPECIAL, 9), Stored([99]), outputs=2),
    "top-k, padding": lambda: single_operator("TopK", np.full(301, -np.inf, np.float32), Stored([5]), outputs=2),
    "many parts": lambda: single_operator("Concat", *(floats(2, 1 + n % 3, seed=n) for n in range(70)), axis=1),
    "many results": lambda: single_operator("Split", floats(2, 40), axis=1, num_outputs=40, outputs=40),
    "a table taller than any texture": lambda: single_operator(
        "Gather", Stored(floats(71194, 32)), np.int64([0, 71193, -1, 40000])
    ),
    "narrow weights": lambda: single_operator("Add", np.int8([[7], [-9]]), Stored(np.int8([1, -2, 3, 4, 125]))),
    "booleans": lambda: single_operator("Xor", floats(3, 5) > 0, Stored(floats(5) > 0)),
}
ON_DRAWS = {name: make for name, (make, _) in CASES.items() if not any(x in name for x in ("scatter", "linear"))}


def played(model, feeds, **options):
    with exported(model, feeds, **options) as player:
        return list(player.run(feeds).values())


@pytest.mark.parametrize("case", [*ON_DRAWS, *MORE])
def test_operators(case):
    model, feeds = (ON_DRAWS | MORE)[case]()
    for got, wanted in zip(played(model, feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-5, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed):
    graph = RandomGraph(seed)
    model, feeds = graph.model(), {"x": floats(*graph.shape)}
    assert_close(played(model, feeds, dynamic=seed % 2), run_onnxruntime(model, feeds))


def test_one_plan_serves_other_sizes():
    nodes = [node("MatMul", "x w", "mixed"), node("Transpose", "mixed", "turned"), node("MatMul", "mixed turned", "s")]
    nodes += [node("Softmax", "s", "weights"), node("CumSum", "weights axis", "y")]
    model = build(nodes, {"x": (np.float32, ["n", 6])}, ["y"], {"w": floats(6, 7) / 4, "axis": 1})
    with exported(model, {"x": floats(5, 6)}, dynamic=True) as player:
        for feeds in ({"x": floats(rows, 6)} for rows in (5, 1, 2, 70, 8)):
            assert_same(list(player.run(feeds).values()), run_onnxruntime(model, feeds))


def test_what_lies_in_the_padding_reaches_no_result():
    """The logarithm of the padding's zeros is infinite."""
    nodes = [node("MatMul", "x w", "mixed"), node("Log", "mixed", "logs"), node("MatMul", "logs v", "y")]
    feeds = {"x": np.abs(floats(5, 3))}
    model = build(nodes, feeds, ["y"], {"w": np.abs(floats(3, 9)), "v": floats(9, 2)})
    assert_same(played(model, feeds), run_onnxruntime(model, feeds))


def test_float16_weights():
    model, feeds = single_operator("MatMul", floats(6, 50), Stored(floats(50, 22)))
    (got,), (wanted,) = played(model, feeds, precision=HALF), run_onnxruntime(model, feeds)
    assert 1e-5 < np.abs(got - wanted).max() < 2e-2


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range_is_reported(index):
    model, feeds = single_operator("Gather", Stored(floats(4, 3)), np.int64([1, index, 2]))
    with pytest.raises(anygpu.InputError, match=f"got index {index}, but its axis has 4"):
        played(model, feeds)
