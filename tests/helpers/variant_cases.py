"""Models that repeat their work: in many groups that differ only in numbers, or in a loop."""

import numpy as np
from onnx_models import build, floats, graph, integers, node


def joined(count, part, axis=0, shapes=((2, 8),), dtype=np.float32, weights=None):
    """`part` gives the nodes that compute one from its number and its name."""
    names = [f"part{n}" for n in range(count)]
    nodes = [x for n, name in enumerate(names) for x in part(n, name)]
    declared = [sizes[0] if len(set(sizes)) == 1 else f"size{i}" for i, sizes in enumerate(zip(*shapes))]
    model = build([*nodes, node("Concat", names, "y", axis=axis)], {"x": (dtype, declared)}, ["y"], weights)
    return model, [{"x": (4 * floats(*shape)).astype(dtype)} for shape in shapes]


def scaled(count, dtype=np.float32, **options):
    weights = {f"f{n}": np.array(n - 3 if dtype == np.int32 else n / 7 + 2, dtype) for n in range(count)}

    def part(n, name):
        return [node("Mul", f"x f{n}", f"m{n}"), node("Abs", f"m{n}", name)]

    return joined(count, part, dtype=dtype, weights=weights, **options)


def products(count, width=8, **options):
    weights = {f"w{n}": floats(8, width, seed=n) for n in range(count)}
    weights |= {f"f{n}": n + 0.5 for n in range(count)}

    def part(n, name):
        return [node("MatMul", f"x w{n}", f"p{n}"), node("Div", f"p{n} f{n}", name)]

    return joined(count, part, weights=weights, **options)


def slices(count, width, step=1):
    weights = {f"at{n}": [n * width] for n in range(count + 3)} | {"axis": [1], "step": [step]}

    def part(n, name):
        return [node("Slice", f"x at{n + 1} at{n + 1 + step} axis step", f"s{n}"), node("Tanh", f"s{n}", name)]

    return joined(count, part, shapes=[(3, (count + 3) * width)], weights=weights)


def look_ups(count):
    feeds = {f"i{n}": integers(-5, 5, 3, seed=n) for n in range(count)}
    nodes = [node("Gather", f"table i{n}", f"y{n}", name=f"look-up {n}") for n in range(count)]
    return build(nodes, feeds, [f"y{n}" for n in range(count)], {"table": floats(5, 4)}), [feeds]


def long_chain(count):
    """With a symbolic size, each kernel's scalars are more than fit in the smallest slice of a uniform."""
    factors = np.random.default_rng(0).uniform(0.9, 1.1, 64 * count)
    nodes = [node("Mul", [f"y{n - 1}" if n else "x", f"f{n}"], f"y{n}") for n in range(len(factors))]
    weights = {f"f{n}": float(factor) for n, factor in enumerate(factors)}
    model = build(nodes, {"x": (np.float32, ["rows", 8])}, [f"y{len(factors) - 1}"], weights)
    return model, [{"x": floats(rows, 8)} for rows in (2, 40)]


def running_sums(dtype, steps):
    """A Scan that carries a sum, and gives each partial sum and whether it is positive."""
    nodes = [node("Add", "sum row", "next"), node("Identity", "next", "kept"), node("Greater", "next zero", "above")]
    inner = graph(nodes, {"sum": (dtype, [3]), "row": (dtype, [3])}, ["next", "kept", "above"])
    scan = node("Scan", "first x", "last sums signs", body=inner, num_scan_inputs=1)
    inputs = {"first": (dtype, [3]), "x": (dtype, [steps, 3])}
    return build([scan], inputs, ["last", "sums", "signs"], {"zero": np.zeros((), dtype)})


# Each gives a model, and the feeds of a few runs.
CASES = {
    "scalars": lambda: scaled(200),
    "integers": lambda: scaled(40, np.int32),
    "float16": lambda: scaled(40, np.float16),
    "last axis": lambda: scaled(40, axis=1),
    "odd rows": lambda: scaled(40, axis=1, shapes=[(2, 3)]),
    "symbolic rows": lambda: scaled(40, shapes=[(2, 8), (5, 8), (1, 8)]),
    "symbolic columns": lambda: scaled(40, axis=1, shapes=[(2, 8), (2, 3), (2, 5)]),
    "products": lambda: products(200, axis=1),
    "padded products": lambda: products(40, 7),
    "slices": lambda: slices(200, 4),
    "odd slices": lambda: slices(40, 3),
    "backward slices": lambda: slices(40, 4, -1),
    "look-ups": lambda: look_ups(30),
    "long chain": lambda: long_chain(12),
}
