"""A kernel that is written once and repeated gives the plan that writing each would."""

import dataclasses

import numpy as np
import pytest
from onnx_models import build, floats, integers, node, run_onnxruntime
from plans import Runner
from random_graphs import RandomGraph

from anygpu.codegen.task import Task
from anygpu.compiler.repeats import Written
from anygpu.graph.precision import FULL, HALF


def layers(width, count=4, factors=(2.0,)):
    nodes, weights, last = [], {}, "x"
    for n in range(count):
        weights |= {f"w{n}": floats(width, width, seed=n) / width, f"b{n}": floats(width, seed=n + 9)}
        weights[f"f{n}"] = factors[n % len(factors)]
        nodes += [node("MatMul", [last, f"w{n}"], f"p{n}"), node("Add", f"p{n} b{n}", f"s{n}")]
        nodes += [
            node("Tanh", f"s{n}", f"t{n}"),
            node("Div", f"f{n} t{n}", f"d{n}"),
            node("Tanh", f"d{n}", last := f"y{n}"),
        ]
    return build(nodes, feeds := {"x": floats(9, width)}, [last], weights), feeds


def look_ups():
    feeds = {name: integers(0, 5, 3, seed=seed) for seed, name in enumerate("ab")}
    nodes = [node("Gather", f"table {name}", f"rows_{name}") for name in feeds]
    return build(nodes, feeds, ["rows_a", "rows_b"], {"table": floats(5, 4)}), feeds


def random_graph(seed):
    made = RandomGraph(seed)
    return made.model(), {"x": floats(*made.shape)}


CASES = {
    "whole vectors": lambda: layers(96),
    "padded weights": lambda: layers(75),
    "weights that are folded as they are padded": lambda: layers(7),
    "numbers that differ": lambda: layers(96, 6, (0.0, -0.0, 3.0)),
    "index checks": look_ups,
} | {f"random {seed}": lambda seed=seed: random_graph(seed) for seed in range(8)}


@pytest.mark.parametrize("precision", [FULL, HALF], ids=["f32", "f16"])
@pytest.mark.parametrize("case", CASES)
def test_the_plan_is_the_same(case, precision, monkeypatch):
    model, feeds = CASES[case]()

    def described():
        plan = Runner(model, precision=precision).compiled(feeds)
        return dataclasses.replace(plan, templates=())

    repeated = described()
    monkeypatch.setattr(Written, "is_repeatable", False)
    assert repeated == described()


@pytest.mark.parametrize("width", [75, 7])
def test_alike_layers_are_written_once(width, monkeypatch):
    stored, store = set(), Task.store
    monkeypatch.setattr(Task, "store", lambda task, *rest: stored.add(task) or store(task, *rest))
    model, feeds = layers(width, 6)
    np.testing.assert_allclose(Runner(model).run(feeds)[0], run_onnxruntime(model, feeds)[0], atol=1e-4)
    assert len(stored) == 1
