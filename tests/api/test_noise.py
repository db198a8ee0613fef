"""Random operators draw anew for every run, row, file and load, unless the model sets a seed."""

import multiprocessing
import pickle
from pathlib import Path

import numpy as np
import pytest
from command_line import command as command
from noise_models import ZEROS, assert_all_differ, noisy
from onnx_models import build, node
from tfjs_graphs import FLOAT, Graph

import anygpu

OPERATORS = ["RandomNormalLike", "RandomUniformLike", "RandomNormal", "RandomUniform", "Bernoulli", "Multinomial"]


def sequence(model, *inputs):
    return [model(*inputs) for _ in range(3)]


@pytest.mark.parametrize("seed", [{}, {"seed": 0.0}, {"seed": 7.0}], ids=str)
@pytest.mark.parametrize("operator", OPERATORS)
def test_only_a_seed_repeats_the_sequence(device, operator, seed):
    x = np.full((1, 128), 0.5, np.float32)
    inputs, attributes = ([], {"shape": [128]}) if operator in OPERATORS[2:4] else ([x], {})
    attributes |= {"sample_size": 64} if operator == "Multinomial" else {}
    data = build([node(operator, ["x"] * len(inputs), "y", **attributes, **seed)], {"x": x} if inputs else {}, ["y"])
    with anygpu.load(data, device) as model, anygpu.load(data, device) as other:
        first, loaded = sequence(model, *inputs), sequence(other, *inputs)
        model.reset()
        again = sequence(model, *inputs)
    assert_all_differ(first if seed else [*first, *loaded, *again])
    if seed:
        np.testing.assert_array_equal([loaded, again], [first, first])


@pytest.mark.parametrize("seeds", [{}, {"seed": 0, "seed2": 0}, {"seed": 3}, {"seed2": 3}], ids=str)
def test_two_zeros_are_no_seed_in_tensorflow(tmp_path, seeds):
    g = Graph()
    path = g.giving(g.RandomUniform([50], dtype=FLOAT, **seeds)).save(tmp_path)
    first, second = (anygpu.load(path, "numpy")(*g.feeds.values()) for _ in range(2))
    assert np.array_equal(first, second) == any(seeds.values())


def test_draws_without_a_seed_are_normal_and_unrelated(device):
    with anygpu.load(noisy(), device) as model:
        draws = [draw.ravel() for draw in model.map([np.zeros((4096, 16), np.float32)] * 3)]
    # Each bound is about eight standard errors.
    assert np.abs(np.mean(draws, 1)).max() < 0.03 and np.abs(np.std(draws, 1) - 1).max() < 0.022
    assert np.abs(np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(4)).max() < 0.03


@pytest.mark.parametrize("seed", [{}, {"seed": 1.0}], ids=str)
def test_rows_and_copies_of_a_predictor(device, seed):
    predictor = anygpu.Predictor(noisy(**seed), device, batch_size=1)
    batch = {"x": np.zeros((3, 16), np.float32)}
    first, second = predictor(batch)["y"], predictor(batch)["y"]
    copied = pickle.loads(pickle.dumps(predictor))(batch)["y"]
    assert_all_differ([*first, *second, *([] if seed else copied)])
    assert np.array_equal(copied, first) == bool(seed)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_draws_its_own():
    model, context = anygpu.load(noisy(), "numpy"), multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(model(ZEROS)))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert_all_differ([results.get(), model(ZEROS)])


def test_files_of_a_batch(command):
    Path("noisy.onnx").write_bytes(noisy())
    Path("in").mkdir()
    for name in "abc":
        np.save(f"in/{name}.npy", ZEROS)
    for folder in ("out", "again"):
        command(f"batch noisy.onnx in -o {folder} -d numpy")
    draws = [np.load(path)["y"] for path in Path().glob("*/*.npz")]
    assert len(draws) == 6
    assert_all_differ(draws)


def test_a_failure_a_profile_and_verify_keep_the_place_in_the_sequence():
    nodes = [node("RandomUniform", "", "r", shape=[4, 16], seed=1.0), node("Gather", "r at", "y")]
    data, feeds = build(nodes, {"at": np.zeros(1, np.int32)}, ["y"]), {"at": np.zeros(1, np.int32)}
    with anygpu.load(data, "webgpu") as model:
        first = model(feeds["at"])
        with pytest.raises(anygpu.InputError, match="index 9"):
            model(feeds["at"] + 9)
        model.profile(feeds, runs=1), model.verify(feeds)
        got = [first, model(feeds["at"])]
    np.testing.assert_array_equal(got, sequence(anygpu.load(data, "numpy"), feeds["at"])[:2])


def test_verify_compares_the_same_draws():
    with anygpu.load(noisy(), "webgpu") as model, anygpu.jit(lambda x: model(x) - model(x)) as function:
        for subject in (model, function):
            subject(ZEROS)
            verdict = subject.verify({"x": ZEROS})
            assert verdict.ok and verdict.tensors_compared and max(verdict.outputs.values()) < 1e-3


def test_each_call_inside_jit_draws_anew(device):
    model = anygpu.load(noisy(), device)
    source = anygpu.load(build([node("RandomNormal", "", "y", shape=[1, 16])], {}, ["y"]), device)
    inner = anygpu.jit(lambda x: model(x))

    def draws(x):
        return model(x), model(x), x + model(ZEROS), x + source(), inner(x), x + inner(ZEROS)

    function = anygpu.jit(draws)
    assert_all_differ([*function(ZEROS), *function(ZEROS), *anygpu.jit(draws)(ZEROS), model(ZEROS)])


def test_jit_goes_on_with_a_seeded_models_sequence(device):
    model = anygpu.load(noisy(seed=1.0), device)
    wanted = [model(ZEROS) for _ in range(6)]
    twice = anygpu.jit(lambda x: (model(x), model(x)))
    for _ in range(2):
        model.reset()
        np.testing.assert_allclose([model(ZEROS), *twice(ZEROS), model(ZEROS), *twice(ZEROS)], wanted, atol=1e-6)


def test_a_draw_may_decide_a_shape_inside_jit(device):
    nodes = [node("Bernoulli", "x", "kept"), node("NonZero", "kept", "y")]
    chances = np.full(256, 0.5, np.float32)
    model = anygpu.load(build(nodes, {"x": chances}, ["y"]), device)
    assert_all_differ(sequence(anygpu.jit(lambda x: model(x) + 1), chances))
