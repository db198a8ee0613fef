"""Every top-k candidate against NumPy's stable sort, on rows that are made to defeat it."""

import functools

import numpy as np
import pytest
from onnx_models import Stored, build, floats, integers, node, single_operator
from plans import Runner, plan_of

from anygpu.codegen.target import Target
from anygpu.codegen.wgsl.kernels import Candidate, sort_bitonic, sort_filter, sort_merge, sorting
from anygpu.codegen.wgsl.kernels.sort_stage import Problem

pytestmark = pytest.mark.slow


def hard_rows(length):
    places = np.arange(length)
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 1, -1], np.float32)
    # Where the filter's first few threads look, so that its first bound lets too many through.
    spin = (places // 256) ** 2 * 0x9E3779B9 % 2**32 >> 24
    rows = [
        floats(length),
        np.full(length, -np.inf),
        np.full(length, np.nan),
        places,
        -places,
        integers(0, 3, length),
        special[integers(0, len(special), length)],
        np.where(integers(0, 200, length) == 0, 1, -np.inf),
        floats(length) + 9 * (places % 64 == 0),
        floats(length) - (places - spin) % 256 * 9,
        # These differ in their last bytes alone.
        1 + integers(0, 700, length) * 2.0**-23,
    ]
    return np.stack([np.asarray(row, np.float32) for row in rows])


def best_indices(x, k, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, stable=True)[..., :k]


def top_k(x, k, largest=True):
    return single_operator("TopK", x, Stored([k]), outputs=2, largest=int(largest))


def offered(model, feeds, target=None):
    names = []
    plan_of(model, feeds, target, lambda node, found: names.extend(c.name for c in found) or found[0])
    return [name for name in names if "top-k" in name or "radix" in name]


def chooser(name):
    return lambda node, candidates: next((found for found in candidates if found.name == name), candidates[0])


def check(x, k, largest=True, names=None, device="webgpu"):
    model, feeds = top_k(x, k, largest)
    expected = best_indices(x, k, largest)
    names = names or offered(model, feeds, Runner(model, device).engine.target)
    assert names
    for name in names:
        runner = Runner(model, device, chooser(name))
        assert name in [step.kernel for step in runner.plan(feeds).steps]
        # Another run first leaves the scratch buffers dirty.
        runner.run({"x0": np.ascontiguousarray(x[::-1, ::-1])})
        np.testing.assert_array_equal(runner.run(feeds)[1], expected, err_msg=name)


def check_chain(x, k, chain):
    """Runs stages that the estimates would not put together at this size, and gives their shaders."""
    model, feeds = top_k(x, k)
    forced = Candidate("chain", functools.partial(sorting.build, chain))
    runner = Runner(model, choose=lambda node, found: forced if node.primitive.name == "argsort" else found[0])
    assert "chain" in [step.kernel for step in runner.plan(feeds).steps]
    np.testing.assert_array_equal(runner.run(feeds)[1], best_indices(x, k, True))
    return runner.plan(feeds).shaders


def one_of_each_family(x, k):
    return list({name.split(":")[0]: name for name in reversed(offered(*top_k(x, k)))}.values())


@pytest.mark.parametrize(
    ("length", "k", "largest"),
    [(1, 1, 1), (10, 3, 0), (77, 77, 1), (700, 1, 1), (8195, 128, 1), (4500, 2100, 0), (2311, 2311, 1)],
)
def test_every_candidate_on_hard_rows(length, k, largest):
    check(hard_rows(length), k, largest)


@pytest.mark.parametrize(("dtype", "largest"), [(np.int32, True), (np.uint32, False)])
def test_integers_whose_keys_equal_the_paddings(dtype, largest):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max], dtype)
    x = np.stack([np.full(301, values[0]), np.full(301, values[3]), values[integers(0, 4, 301)]])
    check(x, 19, largest, one_of_each_family(x, 19))


def test_the_filters_worst_case_stays_within_the_loop_limit():
    turn, lane = np.divmod(np.arange(256 * sort_filter.MOST_TURNS), 256)
    thread = (lane - (turn**2 * 0x9E3779B9 % 2**32 >> 24)) % 256
    # All of 127 threads' pairs beat the bound, and the worst of them tend to reach the pool first.
    x = np.where(thread < 127, thread * 1000 + turn + 1, 0).astype(np.float32)[None]
    check_chain(x, 128, [sort_filter.stage(Problem(1, 128, Target()), x.size, 256, sort_filter.MOST_TURNS)])


@pytest.mark.parametrize("k", [1500, 4301])
def test_merging_by_tiles(k, chromium):
    problem, length = Problem(1, k, Target()), 4301
    chain = [sort_bitonic.stage(problem, length, 1024)]
    while chain[-1].left > chain[-1].run:
        chain.append(sort_merge.tiled(problem, chain[-1].left, chain[-1].run))
    assert chromium.problems(check_chain(hard_rows(length), k, chain)[1:2]) == []


def test_a_long_row():
    x = integers(0, 5000, 1, 300_007).astype(np.float32)
    check(x, 100, names=one_of_each_family(x, 100))


@pytest.mark.parametrize("device", ["opengl"])
def test_on_another_backend(device):
    x = hard_rows(4200)
    check(x, 40, names=[*one_of_each_family(x, 40), "radix select: 3 parts"], device=device)


@pytest.mark.parametrize(("length", "k"), [(13, 4), (9000, 20)])
def test_the_number_of_rows_can_vary(length, k):
    model = build([node("TopK", "x k", "y i")], {"x": (np.float32, ["rows", length])}, ["i"], {"k": [k]})
    for name in one_of_each_family(floats(2, length), k):
        runner = Runner(model, choose=chooser(name))
        for rows in (2, 3, 45):
            x = floats(rows, length)
            np.testing.assert_array_equal(runner.run({"x": x})[0], best_indices(x, k, True), err_msg=name)
        step = runner.plan({"x": x}).steps[0]
        assert (step.kernel, len(step.symbols)) == (name, 1)


@pytest.mark.parametrize(
    ("rows", "length", "k", "family", "most_dispatches"),
    [
        (1, 2**20, 100, "filtered top-k", 3),
        (64, 50257, 50, "filtered top-k", 2),
        (100_000, 10, 3, "bitonic top-k", 1),
        (1, 2**22, 5000, "radix select", 8),
    ],
)
def test_the_default_suits_the_shape(rows, length, k, family, most_dispatches):
    steps = plan_of(*top_k(np.zeros((rows, length), np.float32), k), Target(), outputs=["y1"]).steps
    assert {step.kernel.split(":")[0] for step in steps} == {family}
    assert len(steps) <= most_dispatches
