"""Formulas for what models compute from sizes, against Python's integers and NumPy's floats.

Each is traced at one size, and must be right at every other that its guards let through.
"""

import random

import numpy as np
import pytest

from anygpu.graph import ir
from anygpu.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from anygpu.graph.expr import SCALARS, Guards, symbol
from anygpu.graph.expr.sizes import tidied
from anygpu.plan.sizes import resolve, to_size

HOLDS = {"zero": lambda x: x == 0, "nonzero": lambda x: x != 0, "nonnegative": lambda x: x >= 0}


class Arrays:
    apply = staticmethod(lambda name, *operands: SCALARS[name].numpy(*operands))
    cast = staticmethod(lambda x, dtype: x.astype(dtype))
    number = staticmethod(np.array)


class Nodes:
    apply, cast, number = map(staticmethod, (ir.elementwise, ir.cast, ir.constant))


def served(compute, example, heights, widths):
    """Checks the formula wherever its guards hold, and gives the share of such sizes."""
    guards = Guards()
    h, w = (ir.sizes(symbol(name, value, value, guards)) for name, value in zip("hw", example))
    formula = to_size(ir.sizes_of(compute(Nodes, h, w))[0])
    tests = [(to_size(size), HOLDS[relation]) for size, relation in guards.assumed]
    heights, widths = np.append(heights, example[0]), np.append(widths, example[1])
    count = 0
    for height, width, wanted in zip(heights.tolist(), widths.tolist(), compute(Arrays, heights, widths)):
        symbols = {"h": height, "w": width}
        if is_served := all(holds(resolve(size, symbols)) for size, holds in tests):
            assert resolve(formula, symbols) == wanted, symbols
        count += is_served
    assert is_served
    return count / len(heights)


def integer_expression(rng, on, h, w, depth):
    if not depth:
        return rng.choice([h, w, h, on.number(rng.randint(-9, 9))])
    a, b = (integer_expression(rng, on, h, w, rng.randrange(depth)) for _ in range(2))
    window = on.number(rng.choice([2, 3, 4, 7, -4]))
    rest = on.apply("mod", a, window)
    match rng.randrange(7):
        case 0:
            return on.apply(rng.choice(["add", "subtract", "multiply", "maximum", "minimum"]), a, b)
        case 1:
            return on.apply(rng.choice(["divide", "floor_divide", "mod", "fmod"]), a, window)
        case 2:
            return on.apply(rng.choice(["negative", "abs", "sign", "relu"]), rng.choice([a, rest - 1]))
        case 3:
            return rng.choice([a, b]) + rng.choice([rest, -rest, on.apply("mod", window - rest, window)])
        case 4:
            return on.apply("floor_divide", a, window) * window - rng.choice([a, b])
        case 5:
            return on.apply(rng.choice(["left_shift", "right_shift", "power"]), a, on.number(rng.randrange(3)))
    test = on.apply(rng.choice(["equal", "less", "less_equal"]), rng.choice([rest, a]), on.number(rng.randrange(2)))
    test = on.apply(rng.choice(["and", "or", "xor", "equal"]), ~test, on.cast(on.apply("mod", b, window), BOOL))
    return rng.choice([on.apply("where", test, a, b), on.cast(test, INT64)])


def test_integer_operators():
    heights, widths = np.random.default_rng(0).integers(1, 40, (2, 40))
    for seed in range(300):

        def compute(on, h, w, seed=seed):
            return integer_expression(random.Random(seed), on, h, w, 4) + h

        served(compute, (seed % 37 + 1, seed % 11 + 1), heights, widths)


PADDINGS = {
    "two remainders": lambda n: n + (7 - n % 7) % 7,
    "negated remainder": lambda n: n + -n % 7,
    "negated quotient": lambda n: -(-n // 7) * 7,
    "rounded up": lambda n: n + 6 - (n + 6) % 7,
}


@pytest.mark.parametrize("name", PADDINGS)
def test_a_padded_size_is_a_multiple_of_its_window(name):
    n = symbol("n", 10, 10, guards := Guards())
    assert tidied(PADDINGS[name](n)) is (n + 6) // 7 * 7
    assert not guards.assumed


def floor_division_as_exported(on, h, w):
    seven = on.number(7)
    differs = ~on.apply("equal", on.apply("sign", h), on.apply("sign", seven))
    return on.apply("divide", h, seven) - on.cast(differs & on.cast(h % 7, BOOL), INT64)


def count_of_windows(on, h, w):
    rows, columns = h + -h % 7, w + -w % 7
    return on.cast(on.cast(rows * columns * 3, FLOAT32) / (on.cast(rows * columns, FLOAT32) / 7 / 7), INT64)


@pytest.mark.parametrize(
    "compute",
    [
        floor_division_as_exported,
        count_of_windows,
        lambda on, h, w: on.apply("where", on.apply("equal", h % 8, on.number(0)), h, h + 8 - h % 8),
        lambda on, h, w: on.cast(on.apply("floor_divide", h, on.number(8)) * 8 < h, INT64),
        lambda on, h, w: on.cast(on.apply("ceil", on.cast(h, FLOAT32) / 7) * 7, INT64),
        lambda on, h, w: on.cast(on.apply("floor", on.cast(h * 5, FLOAT32) / on.cast(w, FLOAT32)), INT64),
        lambda on, h, w: on.cast(on.apply("round", on.cast(h, FLOAT64) / 32), INT64),
        lambda on, h, w: on.cast((on.cast(h, FLOAT32) + 0.1) / 37 * 37, INT64),
        lambda on, h, w: on.cast(on.cast(h, FLOAT32) * 0.7, INT64),
        lambda on, h, w: on.cast(on.cast(h, FLOAT32) * 1.3, INT64),
        lambda on, h, w: on.cast(on.cast(h, FLOAT32) * (7 / 3), INT64),
    ],
)
@pytest.mark.parametrize("example", [(56, 14), (45, 33)])
def test_usual_formulas_serve_every_size(compute, example):
    assert served(compute, example, np.arange(1, 300), np.arange(300, 1, -1)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64])
def test_floats_round_as_numpy_does(dtype):
    generator = np.random.default_rng(0)
    heights = np.concatenate([np.arange(1, 200), *(generator.integers(1, 10**n, 30) * 10 for n in (3, 5, 7))])
    widths, shares = generator.integers(1, 50, heights.size), []
    for seed in range(150):

        def compute(on, h, w, seed=seed):
            rng, x = random.Random(seed), on.cast(h, dtype)
            for _ in range(rng.randint(1, 3)):
                number = on.number(rng.choice([0.5, 1.3, 0.7, 0.1, 1 / 3, 7, -2.5, 1.15, 0.7391234]), dtype)
                function = rng.choice(["multiply", "multiply", "divide", "add", "subtract", "maximum"])
                x = on.apply(function, x, on.cast(w, dtype) if rng.random() < 0.15 else number)
            rounding = rng.choice(["floor", "ceil", "round", None])
            return on.cast(on.apply(rounding, x) if rounding else x, INT64)

        shares.append(served(compute, (int(generator.choice(heights)), 6), heights, widths))
    assert np.median(shares) > 0.5
