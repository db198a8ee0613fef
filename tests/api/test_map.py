"""`map` and `run_async`."""

import asyncio
import itertools
import math
import threading

import numpy as np
import pytest
import tflite_models
from coroutines import awaited
from kernel_cases import CASES
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from random_graphs import RandomGraph
from serving_models import DENSE, FEEDS, PICTURES, TOKENS
from tflite_graph_cases import running_sum

import anygpu
from anygpu import ops
from anygpu.runtime import stack, stream
from anygpu.runtime.staging import Staging
from anygpu.support.pools import Pool


@pytest.fixture
def stacked(monkeypatch):
    """Runs are stacked from the first, and this lists the size of each stack that is submitted."""
    sizes, submit = [], stack.Stack.submit
    monkeypatch.setattr(stream, "_RUNS_BEFORE_STACKING", 1)
    monkeypatch.setattr(stream, "_BRISK_SECONDS", math.inf)
    monkeypatch.setattr(stream, "Pool", lambda count: Pool(0 if count == 1 else count))
    monkeypatch.setattr(stack.Stack, "submit", lambda self, load: sizes.append(len(load.results)) or submit(self, load))
    return sizes


def check_all(model, items, results):
    for feeds, result in zip(items, results, strict=True):
        assert_same(list(result.values()), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("model", FEEDS, ids=["dense", "pictures", "tokens"])
def test_results_come_in_order(device, model):
    items = list(map(FEEDS[model], range(70)))
    check_all(model, items, list(anygpu.load(model, device).map(iter(items))))


def test_items_are_dicts_arrays_tuples_or_tensors(device):
    model, x = anygpu.load(PICTURES, device), FEEDS[PICTURES](0)["x"]
    expected = run_onnxruntime(PICTURES, {"x": x})
    named, bare, packed, resident = model.map([{"x": x}, x, (x,), anygpu.tensor(x, device=device)])
    assert isinstance(resident[0], anygpu.Tensor)
    for result in (list(named.values()), bare, packed, list(map(np.asarray, resident))):
        assert_same(result, expected)
    assert_same(list(model.map([x], ["found"])), expected[1:])
    assert list(model.map([])) == []


@pytest.mark.parametrize("ahead", [1, 3, 16])
def test_an_endless_source_is_read_only_so_far_ahead_and_may_reuse_its_array(stacked, ahead):
    taken, frame = [], np.empty((2, 8), np.float32)

    def camera():
        for seed in itertools.count():
            frame[...] = floats(2, 8, seed=seed)
            taken.append(seed)
            yield frame

    model = anygpu.load(DENSE, "webgpu")
    for seed, result in zip(range(40), model.map(camera(), ahead=ahead)):
        assert len(taken) <= seed + ahead
        assert_same([result], run_onnxruntime(DENSE, {"x": floats(2, 8, seed=seed)}))
    assert_same([model(frame)], run_onnxruntime(DENSE, {"x": frame}))


def test_the_next_run_is_submitted_before_this_one_is_awaited(monkeypatch):
    model, second, wait = anygpu.load(PICTURES, "webgpu"), threading.Event(), Staging.wait

    def items():
        yield from map(FEEDS[PICTURES], range(2))
        second.set()

    def held_up(staging, is_urgent=True):
        assert is_urgent or second.wait(30)
        return wait(staging, is_urgent)

    monkeypatch.setattr(Staging, "wait", held_up)
    check_all(PICTURES, map(FEEDS[PICTURES], range(2)), list(model.map(items())))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_bad_item_harms_no_other(request, device, is_stacked):
    if is_stacked:
        request.getfixturevalue("stacked")
    model, items = anygpu.load(TOKENS, device), list(map(FEEDS[TOKENS], range(9)))
    items[2]["x"][3], items[5] = 99999, {"x": floats(6)}
    results = list(model.map(items, return_errors=True))
    assert "dtype" in str(results.pop(5)) and "lookup" in str(results.pop(2))
    check_all(TOKENS, [*items[:2], *items[3:5], *items[6:]], results)
    for start, message in ((0, "lookup"), (3, "dtype")):
        results = model.map(items[start:])
        check_all(TOKENS, items[start : start + 2], [next(results), next(results)])
        with pytest.raises(anygpu.InputError, match=message):
            next(results)


def test_results_before_a_failure_of_the_source_or_a_close_still_come(stacked):
    def items(ending):
        yield from map(FEEDS[TOKENS], range(3))
        ending()
        yield FEEDS[TOKENS](3)

    model = anygpu.load(TOKENS, "webgpu")
    for ending, error in ((lambda: 1 / 0, ZeroDivisionError), (model.close, anygpu.DeviceError)):
        results = model.map(items(ending), return_errors=True)
        check_all(TOKENS, map(FEEDS[TOKENS], range(3)), itertools.islice(results, 3))
        with pytest.raises(error):
            next(results)


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ({"x": 1}, {}, "iterable"),
        (3, {}, "iterable"),
        ([], {"ahead": 0}, "ahead"),
        ([], {"outputs": ["z"]}, "no output"),
    ],
)
def test_bad_arguments_are_refused_at_once(items, options, message):
    with pytest.raises(anygpu.InputError, match=message):
        anygpu.load(DENSE, "numpy").map(items, **options)


def check_stacked(stacked, model, items):
    loaded = anygpu.load(model, "webgpu")
    results = list(loaded.map(items))
    assert stacked == [4, 2]
    for feeds, result in zip(items, results):
        for got, wanted in zip(result.values(), loaded.run(feeds).values()):
            np.testing.assert_allclose(got, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_family_of_kernels_can_be_stacked(stacked, case):
    model, feeds = CASES[case][0]()
    check_stacked(stacked, model, [{name: np.roll(x, shift) for name, x in feeds.items()} for shift in range(6)])


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_can_be_stacked(stacked, seed):
    graph = RandomGraph(seed)
    check_stacked(stacked, graph.model(), [{"x": floats(*graph.shape, seed=number)} for number in range(6)])


def test_odd_outputs_and_names_can_be_stacked(stacked):
    nodes = [
        node("Cast", "x", "wide", to=7, name="input0[ fn main() {"),
        node("Identity", "x", "same"),
        node("Identity", "w", "constant"),
        node("Slice", "x zero zero", "empty"),
    ]
    model = build(nodes, {"x": (np.uint8, [3])}, ["wide", "same", "constant", "empty"], {"w": floats(70), "zero": [0]})
    check_stacked(stacked, model, [{"x": np.uint8([1, 2, 3]) + number} for number in range(6)])


def test_sizes_may_change_between_stacks(stacked):
    items = [{"x": floats(rows, 8, seed=seed)} for rows in (2, 3, 5) for seed in range(5)]
    check_all(DENSE, items, list(anygpu.load(DENSE, "webgpu").map(items)))
    assert stacked == [4, 1] * 3


def test_a_stack_serves_the_next_map_too(stacked, monkeypatch):
    model, items = anygpu.load(PICTURES, "webgpu"), list(map(FEEDS[PICTURES], range(8)))
    next(model.map(items[::-1]))
    monkeypatch.setattr(stream, "Stack", None)
    check_all(PICTURES, items, list(model.map(items)))
    assert stacked[-2:] == [4, 4]


def test_state_passes_through_mapped_and_awaited_runs_in_order(device, stacked):
    model = anygpu.load(tflite_models.packed(tflite_models.build(*running_sum())), device)
    (info,) = model.inputs
    items = [{info.name: floats(*info.shape, seed=seed)} for seed in range(12)]
    expected = list(map(model.run, items))
    model.reset()

    async def serve():
        return await asyncio.gather(*map(model.run_async, items[6:]))

    np.testing.assert_equal([*model.map(items[:6]), *awaited(serve())], expected)


def test_runs_that_read_back_are_mapped_too(stacked):
    model = build([node("Relu", "x", "kept"), node("NonZero", "kept", "y")], {"x": (np.float32, [99])}, ["y"])
    items = [{"x": floats(99, seed=seed)} for seed in range(9)]
    check_all(model, items, list(anygpu.load(model, "webgpu").map(items)))


def test_a_jit_function_maps_and_is_awaited(device, stacked):
    function = anygpu.jit(lambda x: ops.flip_left_right(x) * 2, device=device)
    items = [{"x": floats(1, 2, 3, 1, seed=seed)} for seed in range(6)]
    results = [*function.map(items[:-1]), awaited(function.run_async(items[-1]))]
    assert_same([result["output"] for result in results], [feeds["x"][:, :, ::-1] * 2 for feeds in items])


def test_many_awaited_runs_each_get_their_own_result_or_error(device):
    model, items = anygpu.load(TOKENS, device), list(map(FEEDS[TOKENS], range(50)))

    async def serve():
        cancelled = asyncio.create_task(model.run_async(items[0]))
        await asyncio.sleep(0)
        cancelled.cancel()
        return await asyncio.gather(*map(model.run_async, [*items, {"x": [50] * 6}]), return_exceptions=True)

    *results, error = awaited(serve())
    check_all(TOKENS, items, results)
    assert isinstance(error, anygpu.InputError)


def test_an_array_may_be_reused_as_soon_as_run_async_is_called(device):
    model = anygpu.load(build([node("Neg", "x", "y")], {"x": (np.float32, [2])}, ["y"]), device)
    function = anygpu.jit(lambda x: {"y": -x}, device=device)

    async def serve(runner):
        frame, runs = np.zeros(2, np.float32), []
        for number in range(3):
            frame[:] = number
            runs.append(asyncio.create_task(runner.run_async({"x": frame})))
        return [result["y"].tolist() for result in await asyncio.gather(*runs)]

    assert awaited(serve(model)) == awaited(serve(function)) == [[0, 0], [-1, -1], [-2, -2]]


def test_the_event_loop_goes_on_during_a_run(monkeypatch):
    model, loop_ran, wait = anygpu.load(TOKENS, "webgpu"), threading.Event(), Staging.wait
    monkeypatch.setattr(Staging, "wait", lambda *arguments: wait(*arguments) if loop_ran.wait(30) else None)

    async def serve():
        asyncio.get_running_loop().call_later(0.01, loop_ran.set)
        return await model.run_async(FEEDS[TOKENS](0))

    check_all(TOKENS, [FEEDS[TOKENS](0)], [awaited(serve())])
