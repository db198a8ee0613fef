"""The program, step and registry that the readers share, on a small format of the test's own."""

from typing import Literal

import numpy as np
import pytest

import anygpu
from anygpu.frontends.program import Program, Step
from anygpu.frontends.registry import Operator, Registry, permits
from anygpu.graph import Node, ir
from anygpu.graph.budget import budgeted


def traced(*steps, **given):
    with budgeted(len(steps), 0, ()):
        return Program(["x", "w"], {"w": ir.constant([1.0, 2.0])}, steps, ["y"]).trace(given)[0]


def test_a_registry_finds_the_meaning_for_a_version():
    registry = Registry(Operator)
    registry.register("Abs", "Magnitude", since=5)(abs)
    registry.register("Abs", since=2)(np.abs)
    assert registry.find("Abs", 1) is None
    assert [registry.find("Abs", version).function for version in (2, 4, 5, 9)] == [np.abs, np.abs, abs, abs]
    assert list(registry) == ["Abs", "Magnitude"]


def test_a_signature_says_what_an_operator_takes():
    def pad(x: Node, fill: Node | None = None, *, width: int, mode: Literal["edge"] | None = None): ...

    operator = Operator(pad)
    assert (operator.inputs, operator.fewest_inputs) == (["x", "fill"], 1)
    assert (operator.missing("mode"), operator.missing("width")) == ("width", None)
    assert [permits(operator.attributes["mode"], mode) for mode in ("edge", "wrap")] == [True, False]


def test_steps_read_keys_and_constants_and_a_feed_replaces_a_weight():
    step = Step("scale", "Mul", ["w", ir.constant(3.0), None], [None, "y"], lambda x, _: [x[2], x[0] * x[1]])
    assert ir.value_of(traced(step)).tolist() == [3, 6]
    assert ir.value_of(traced(step, w=ir.constant([5.0]))).tolist() == [15]


def test_errors_name_the_innermost_step_that_is_not_inline():
    inner = Program(["w"], {}, [Step("inner", "Pick", ["w"], ["y"], lambda x, _: [x[1]])], ["y"])
    with pytest.raises(anygpu.InputError, match=r'^node "inner" \(Pick\): its attributes and inputs'):
        traced(Step("outer", "Call", [], ["y"], lambda _, scope: inner.trace(scope), is_inline=True))
    with pytest.raises(anygpu.ModelError, match="names 2 outputs, but gives 1"):
        traced(Step("few", "Same", ["w"], [None, "y"], lambda x, _: x))
