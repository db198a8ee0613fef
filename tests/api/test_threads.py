"""Many threads on one device."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import assert_same, floats, run_onnxruntime
from random_graphs import RandomGraph
from serving_models import DENSE, FEEDS, PICTURES

import anygpu

pytestmark = pytest.mark.slow


def in_threads(work, count):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, range(count)))


def cases_of(model):
    return [(feeds, run_onnxruntime(model, feeds)) for feeds in map(FEEDS[model], range(23))]


def is_right(model, feeds, expected):
    results = zip(model.run(feeds).values(), expected)
    return all(got.shape == wanted.shape and np.allclose(got, wanted, atol=1e-5) for got, wanted in results)


@pytest.fixture
def restless():
    """Threads are switched a hundred times as often."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(usual / 100)
    yield
    sys.setswitchinterval(usual)


def test_eight_threads_on_three_models_give_ten_thousand_right_results():
    models = [(anygpu.load(model, "webgpu"), cases_of(model)) for model in FEEDS]

    def work(thread):
        chosen = [models[number] for number in np.random.default_rng(thread).integers(0, 3, 1250)]
        return sum(is_right(model, *cases[(thread + run) % 23]) for run, (model, cases) in enumerate(chosen))

    assert sum(in_threads(work, 8)) == 10_000


@pytest.mark.parametrize("backend", ["webgpu", "opengl"])
def test_two_models_on_two_threads(backend):
    def work(thread):
        cases = cases_of(source := (DENSE, PICTURES)[thread])
        with anygpu.load(source, backend) as model:
            return sum(is_right(model, *cases[run % 23]) for run in range(1000))

    assert in_threads(work, 2) == [1000, 1000]


def test_threads_may_be_the_first_to_use_any_name():
    script = """
import concurrent.futures, sys, anygpu
assert "numpy" not in sys.modules and set(anygpu.__all__) <= set(dir(anygpu)) and not hasattr(anygpu, "nothing")
sys.setswitchinterval(1e-5)
with concurrent.futures.ThreadPoolExecutor(32) as threads:
    list(threads.map(lambda name: getattr(anygpu, name), anygpu.__all__))
assert anygpu.api.loading.load is anygpu.load
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


def test_threads_compile_at_the_same_time(restless):
    def work(thread):
        graph = RandomGraph(thread % 3)
        feeds = {"x": floats(*graph.shape, seed=thread)}
        with anygpu.load(graph.model(), "webgpu") as model:
            for got, wanted in zip(model.run(feeds).values(), run_onnxruntime(graph.model(), feeds), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4 * max(1, np.abs(wanted).max(initial=0)))

    in_threads(work, 6)


def test_maps_functions_tensors_and_profiles_share_a_model(restless):
    model, cases = anygpu.load(DENSE, "webgpu"), cases_of(DENSE)
    doubled = anygpu.jit(lambda x: model(x) * 2)
    inputs = [feeds["x"] for feeds, _ in cases]

    def profiled():
        assert model.profile(cases[0][0], runs=1).to_dict()["dispatches"] == 2
        return map(model, inputs)

    ways = [
        lambda: model.map(inputs),
        lambda: (doubled(x) / 2 for x in inputs),
        lambda: (np.asarray(model(anygpu.tensor(x, device="webgpu") + 0)) for x in inputs),
    ]
    ways = [*ways, *ways, profiled]
    for results in in_threads(lambda thread: list(ways[thread]()), len(ways)):
        assert_same(results, [expected[0] for _, expected in cases])


def test_closing_a_model_that_is_in_use_ends_its_runs_with_an_error(restless):
    model, cases = anygpu.load(PICTURES, "webgpu"), cases_of(PICTURES)

    def work(thread):
        with pytest.raises(anygpu.DeviceError, match="closed"):
            for run in range(10**9):
                assert is_right(model, *cases[run % 23])
                if thread == 0 and run == 50:
                    model.close()

    in_threads(work, 4)
