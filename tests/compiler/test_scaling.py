"""Loading and compiling take work in proportion to the nodes. Work is counted, since times vary."""

import sys
from typing import NamedTuple

import numpy as np
import pytest
from onnx_models import build, check_model, floats, node
from plans import plan_of

import anygpu
from benchmarks.long_graphs import KINDS
from benchmarks.scaling import FEEDS, deviation

pytestmark = pytest.mark.slow

# Each is a whole number of the graph's repeats, and of the kernels that they fuse into.
STEP = dict.fromkeys(KINDS, 24) | {"elementwise": 60, "sinking-transpose": 140, "transformer": 28}
STEP |= {"scales": 64, "views": 64, "shared-constants": 195, "large-constants": 65}
# With fewer parts, each has a shader of its own.
STEP |= {"concat": 40}


class Work(NamedTuple):
    calls: int
    depth: int


def work_for(path):
    calls = depth = deepest = 0

    def count(frame, event, argument):
        nonlocal calls, depth, deepest
        if event == "call":
            calls, depth = calls + 1, depth + 1
            deepest = max(deepest, depth)
        elif event == "return":
            depth -= 1

    sys.setprofile(count)
    try:
        plan_of(path, FEEDS)
    finally:
        sys.setprofile(None)
    return Work(calls, deepest)


@pytest.mark.parametrize("kind", KINDS)
def test_each_further_stretch_of_a_graph_costs_the_same(kind, tmp_path):
    """A term that grows with the square shows in the differences long before it shows in the totals."""
    plan_of(KINDS[kind](8, tmp_path), FEEDS)
    short, middle, long = (work_for(KINDS[kind](STEP[kind] * times, tmp_path)) for times in (1, 2, 3))
    assert long.calls - middle.calls <= 1.03 * (middle.calls - short.calls)
    assert long.depth <= middle.depth + 10


def test_a_transpose_that_sinks_far_does_not_gather_every_name(tmp_path):
    steps = plan_of(KINDS["sinking-transpose"](300, tmp_path), FEEDS).steps
    assert max(len(step.sources) for step in steps) < 200
    assert len({name for step in steps for name in step.sources}) == 301


@pytest.mark.parametrize("kind", ["scales", "views", "shared-constants", "large-constants"])
def test_chains_beyond_what_the_compiler_looks_through_are_right(kind, tmp_path):
    with anygpu.load(path := KINDS[kind](140, tmp_path), "webgpu") as model:
        assert deviation(list(model.run(FEEDS).values()), path) < 1e-5


def test_the_parts_of_a_wide_concatenation_share_shaders():
    count, feeds = 320, {"x": floats(1, 4)}
    nodes = [node("Concat", ["x", "w"] * (count // 2), "y", axis=0)]
    model = build(nodes, feeds, ["y"], {"w": floats(1, 4, seed=1)})
    assert len(plan_of(model, feeds).shaders) < count / 4
    check_model(model, feeds, "webgpu")


def test_a_long_table_of_symbolic_sizes():
    nodes = [node("Shape", "x", "shape"), node("Concat", ["shape"] * 300, "y", axis=0)]
    with anygpu.load(build(nodes, {"x": (np.float32, ["rows", "columns"])}, ["y"]), "webgpu") as model:
        for shape in ((2, 3), (4, 5)):
            assert model(floats(*shape)).tolist() == list(shape) * 300
