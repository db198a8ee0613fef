import itertools
import operator
import random

import pytest

from anygpu.graph import expr
from anygpu.graph.expr.index import OPERATIONS, high, low
from anygpu.plan import Guard, to_size


def value_at(value, point):
    if not isinstance(value, expr.Expr):
        return value
    if value.op in ("const", "variable", "symbol"):
        return point.get(getattr(value.payload, "name", value.payload), value.payload)
    if value.op == "less":
        return operator.lt(*(value_at(arg, point) for arg in value.args))
    return OPERATIONS[value.op](*(value_at(arg, point) for arg in value.args))


def random_formula(rng, depth):
    """A function that works alike on numbers and on expressions."""
    if depth == 0:
        leaf = rng.choice(["i", "j", "k", "n", rng.randint(-3, 9)])
        return lambda names: names.get(leaf, leaf)
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    number = rng.choice([2, 3, 4, 6, 8, 12])
    divisor = rng.choice([lambda names: number] * 3 + [lambda names: names["n"], lambda names: 2 * names["n"] + 2])
    return rng.choice(
        [
            lambda names: a(names) + b(names),
            lambda names: a(names) - b(names),
            lambda names: a(names) * divisor(names) + b(names),
            lambda names: a(names) // divisor(names),
            lambda names: a(names) % divisor(names),
            lambda names: a(names) // divisor(names) * divisor(names) + a(names) % divisor(names),
            lambda names: expr.minimum(a(names), b(names)),
            lambda names: expr.maximum(a(names), b(names)),
        ]
    )


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_values_bounds_and_comparisons(seed):
    rng, guards = random.Random(seed), expr.Guards()
    n = expr.symbol("n", 5, 5, guards)
    names = {"n": n, "i": expr.variable("i", n), "j": expr.variable("j", 4), "k": expr.variable("k", 3 * n)}
    points = [
        {"n": size, "i": i, "j": j, "k": k}
        for size in (1, 2, 7)
        for i, j, k in itertools.product({0, size - 1}, (0, 1, 3), {0, size, 3 * size - 1})
    ]
    for _ in range(120):
        formula, other = random_formula(rng, 4), random_formula(rng, 2)
        simplified = formula(names)
        comparison = expr.less(simplified, other(names))
        for point in points:
            assert value_at(simplified, point) == formula(point)
            assert low(simplified) <= formula(point) <= high(simplified)
            assert value_at(comparison, point) == (formula(point) < other(point))
    assert not guards.assumed


def test_a_reshape_and_its_inverse_leave_no_division():
    n = expr.symbol("n", 5, 5, expr.Guards())
    for shape in [(3, 5, 8), (2, n, 8), (n, n + 1, 4)]:
        offset = expr.variable("offset", expr.product(shape))
        assert expr.ravel(expr.unravel(offset, shape), shape) is offset
        index = [expr.variable(f"i{axis}", size) for axis, size in enumerate(shape)]
        assert expr.same_shape(expr.unravel(expr.ravel(index, shape), shape), index)


def test_questions_that_bounds_answer_record_no_guard():
    guards = expr.Guards()
    n = expr.symbol("n", 5, 5, guards)
    assert n > 0
    assert n != -1
    assert (4 * n) // n == 4
    assert not guards.assumed


def test_other_questions_are_answered_by_the_example_and_guarded():
    guards = expr.Guards()
    n = expr.symbol("n", 6, 6, guards)
    assert n <= 512
    assert n % 2 == 0
    checks = [Guard(to_size(size), relation) for size, relation in guards.assumed]
    holds = {size: all(check.holds({"n": size}) for check in checks) for size in (6, 7, 512, 514)}
    assert holds == {6: True, 7: False, 512: True, 514: False}
