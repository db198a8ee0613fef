"""A check for each promise about numbers. The right results are written out in NumPy, not taken from the graph."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32, INT32_MAX, INT32_MIN, Array
from anygpu.graph.precision import HALF
from anygpu.profiling.doctor.check import Check, floats, integers

# Sixteen units of the last place.
_FEW_UNITS = 2.0**-19
# Adding this to a small float32 rounds it to a whole number.
_ROUNDER = 12582912.0


def _exact(name: str, build: Callable[..., list[Any]], right: Callable[..., list[Any]], *arrays: Array) -> Check:
    with np.errstate(all="ignore"):
        return Check(name, build, arrays, right, tolerance=0, least_size=0, results=len(right(*arrays)))


def _operators(name: str, formula: Callable[..., list[Any]], *arrays: Array) -> Check:
    """For a formula that reads alike on nodes and on arrays."""
    return _exact(name, formula, formula, *arrays)


def _functions(name: str, functions: list[str], *arrays: Array, least_size: float = 0) -> Check:
    return Check(
        name,
        lambda *inputs: [ir.elementwise(function, *inputs) for function in functions],
        arrays,
        lambda *inputs: [getattr(np, function)(*map(np.float64, inputs)) for function in functions],
        _FEW_UNITS,
        least_size,
        results=len(functions),
    )


def _special(x: Node, y: Node) -> list[Node]:
    tests = [ir.elementwise("isnan", x), ir.elementwise("isinf", x), ir.equal(x, y), x < y]
    return [x + y, x - x, x * 0, x / y, ir.maximum(x, y), ir.minimum(x, y), *tests]


def _special_in_numpy(x: Array, y: Array) -> list[Array]:
    return [x + y, x - x, x * 0, x / y, np.maximum(x, y), np.minimum(x, y), np.isnan(x), np.isinf(x), x == y, x < y]


def _softmax(x: Array) -> list[Array]:
    weights = np.exp(np.float64(x) - x.max(-1, keepdims=True))
    return [weights / weights.sum(-1, keepdims=True)]


def _whole_results(x: Node) -> list[Node]:
    return [ir.elementwise("floor", ir.elementwise("log2", x)), ir.cast(ir.elementwise("sqrt", x * x) / x, INT32)]


def _wrapping(x: Node, y: Node) -> list[Node]:
    return [x + y, x * y, ir.floor_divide(x, y)]


def _pairs(values: list[Any], dtype: type) -> list[Array]:
    each: Array = np.array(values, dtype)
    return [np.tile(each, len(each)), np.repeat(each, len(each))]


def promise_checks() -> list[Check]:
    wide, positive = floats(4096) * np.exp2(integers(-20, 20, 4096), dtype=FLOAT32), np.exp(3 * floats(4096, seed=1))
    moderate, halves = np.linspace(-8, 8, 4097, dtype=FLOAT32), np.arange(-20, 21, dtype=FLOAT32) / 2
    masked = np.where(integers(0, 3, 5, 131) > 0, floats(5, 131) + 1000, np.float32(-np.inf))
    weights, large = floats(96, 64) / 8, floats(64, 96) * 1e6
    doubles = [np.random.default_rng(seed).uniform(0.1, 1e9, 999) for seed in range(2)]
    return [
        _exact(
            "division and square roots are correctly rounded",
            lambda x, y: [x / y, ir.elementwise("sqrt", y)],
            lambda x, y: [x / y, np.sqrt(y)],
            wide,
            positive,
        ),
        _functions("exponentials are close", ["exp", "expm1", "tanh"], moderate),
        _functions("logarithms are close", ["log", "log1p", "log2"], positive),
        _functions("powers are close", ["power"], np.abs(moderate) + 0.25, floats(4097).clip(-2, 2)),
        _functions("angles are close", ["sin", "cos", "arctan"], moderate * 100, least_size=1),
        _functions(
            "functions of large values are finite", ["tanh", "arctan"], np.array([-1e30, -90, 50, np.inf], np.float32)
        ),
        Check("softmax takes large and masked scores", lambda x: [ir.softmax(x)], [masked], _softmax, _FEW_UNITS),
        _exact(
            "whole results of functions stay whole",
            _whole_results,
            lambda x: [np.arange(40.0), np.ones(40, INT32)],
            np.exp2(np.arange(40, dtype=FLOAT32)),
        ),
        _exact("rounding goes to even", lambda x: [ir.elementwise("round", x)], lambda x: [np.round(x)], halves),
        _operators(
            "arithmetic is not regrouped",
            lambda x: [x + _ROUNDER - _ROUNDER, 1 - x + 1e-8, x + 1 - x, x * 2.0**100 * 2.0**-100],
            np.array([1, 1.7, -2.4, 1e9], np.float32),
        ),
        _exact(
            "NaN and infinity are kept",
            _special,
            _special_in_numpy,
            *_pairs([0, 1, -3, np.inf, -np.inf, np.nan], np.float32),
        ),
        _exact(
            "integers wrap, and a quotient by zero is 0",
            _wrapping,
            lambda x, y: [x + y, x * y, x // y],
            *_pairs([0, 1, -1, 7, -10, INT32_MAX, INT32_MIN], np.int32),
        ),
        _exact(
            "64-bit integers are exact",
            _wrapping,
            lambda x, y: [x + y, x * y, x // y],
            *_pairs([0, 3, -7, 2**31, 10**10 + 3, -(3**39), 2**63 - 1], np.int64),
        ),
        _operators("float64 has all 53 bits", lambda x, y: [x + y, x - y, x * y, x / y], *doubles),
        Check(
            "half precision does not overflow",
            lambda x: [ir.matmul(x, ir.constant(weights))],
            [large],
            lambda x: [np.float64(x) @ weights],
            tolerance=3e-3,
            precision=HALF,
        ),
    ]
