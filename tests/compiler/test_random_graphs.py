"""Random small graphs against ONNX Runtime. They exercise the passes, fusion and symbolic sizes together.

Set ANYGPU_SEEDS, as in "100:400", to try more of them.
"""

import random

import pytest
from onnx_models import floats, run_onnxruntime
from plans import Runner, plan_of
from random_graphs import SEEDS, RandomGraph, assert_close

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_agrees_with_onnxruntime(seed, browser_limits):
    graph, picker = RandomGraph(seed), random.Random(seed)
    model = graph.model()
    runner = Runner(model, browser_limits, lambda node, candidates: picker.choice(candidates[:8]))
    feeds = {"x": floats(*graph.shape)}
    assert_close(runner.run(feeds), run_onnxruntime(model, feeds))

    batch, *middle, width = graph.shape
    for shape in ((batch + 1, width), (batch + 2, width + 4), (1, width + 8)):
        feeds = {"x": floats(shape[0], *middle, shape[1])}
        try:
            expected = run_onnxruntime(model, feeds)
        except Exception:  # The graph's constants fix this size.
            continue
        assert_close(runner.run(feeds), expected)


def test_random_graphs_compile_in_chromium(chromium):
    shaders = []
    for seed in SEEDS[::2]:
        graph = RandomGraph(seed)
        earlier = [{"x": (9, *graph.shape[1:-1], 99)}] * (seed % 2)
        shaders += plan_of(graph.model(), {"x": floats(*graph.shape)}, earlier=earlier).shaders
    assert chromium.problems(shaders) == []
