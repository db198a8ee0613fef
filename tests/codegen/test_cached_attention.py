"""Attention over a cache, against NumPy in float64 on the whole sequence."""

import itertools

import numpy as np
import pytest
from cached_attention import WORDS, Layer, outputs_of, sequences_of
from onnx_models import floats, run_onnxruntime, single_operator
from plans import Runner

from anygpu.codegen.target import Target
from anygpu.plan import Feature

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(1).integers(WORDS, size=1100)
TOLERANCES = {"f32": 2e-5, "f16": 4e-3}
BROWSER = {
    name: getattr(Target(), name) for name in ("storage_buffers", "workgroup_bytes", "features", "matrix_shapes")
}


class Choosing:
    """Takes the candidate of this name wherever it is offered, and notes the names of attention's."""

    def __init__(self, name=None):
        self.name, self.offered = name, []

    def __call__(self, node, candidates):
        self.offered += [found.name for found in candidates if "attention" in found.name]
        return next((found for found in candidates if found.name == self.name), candidates[0])


def kernels_of(sequences):
    return [executed.step.kernel for executed in sequences.engine.latest.executor.replay.steps]


def check_steps(layer, precision, lengths, sequences, expected):
    """Two steps from each length, so that the second reads what the first has appended."""
    for length in lengths:
        sequences.rewind(length)
        got = [outputs_of(sequences, TOKENS[at : at + 1])[0] for at in (length, length + 1)]
        np.testing.assert_allclose(got, expected[length : length + 2], atol=TOLERANCES[precision], err_msg=str(layer))


@pytest.mark.parametrize(("layer", "precision"), [(Layer(4, 2, 64), "f16"), (Layer(3, 1, 16, window=300), "f32")])
def test_every_tiling_for_a_step(layer, precision):
    expected, sequences = layer.expected(TOKENS), sequences_of(layer.model(), precision=precision)
    outputs_of(sequences, TOKENS[:1090])
    state, sequences.engine.choose = sequences.engine.state, (first := Choosing())
    outputs_of(sequences, TOKENS[1090:1091])
    # Each tiling, with another number of splits than the last.
    tilings = itertools.groupby(sorted(first.offered), lambda name: name.partition(",")[0])
    names = [(own := list(group))[number % len(own)] for number, (_, group) in enumerate(tilings)]
    assert len(names) >= 4
    for name in names:
        sequences.engine.state, sequences.engine.choose = state, Choosing(name)
        check_steps(layer, precision, [1090, 511, 1], sequences, expected)
        assert name in kernels_of(sequences)


@pytest.mark.parametrize(
    ("layer", "precision", "device", "target"),
    [
        (Layer(2, 1, 128, interleaved=True), "f16", "webgpu", {}),
        (Layer(3, 1, 80, window=70, cap=3.0), "f16", "webgpu", {}),
        (Layer(2, 1, 256, window=5), "f32", "webgpu", {}),
        (Layer(16, 1, 8), "f16", "webgpu", {"features": frozenset({Feature.F16}), "matrix_shapes": ()}),
        (Layer(4, 2, 32), "f16", "wgpu", {}),
        (Layer(4, 4, 96), "f32", "opengl", {}),
        (Layer(4, 2, 64, window=100), "f32", "webgpu", BROWSER),
        (Layer(4, 2, 12), "f16", "webgpu", {}),
    ],
    ids=str,
)
def test_other_shapes_and_targets(layer, precision, device, target):
    expected, sequences = layer.expected(TOKENS[:400]), sequences_of(layer.model(), device, precision, **target)
    np.testing.assert_allclose(outputs_of(sequences, TOKENS[:390]), expected[:390], atol=TOLERANCES[precision])
    check_steps(layer, precision, [390, 129, 64, 3], sequences, expected)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_prompts_skip_only_the_tiles_that_are_hidden(precision):
    layer = Layer(4, 2, 16, window=70)
    expected, sequences = layer.expected(TOKENS[:420]), sequences_of(layer.model(), precision=precision)
    outputs_of(sequences, TOKENS[:270])
    sequences.engine.choose = first = Choosing()
    outputs_of(sequences, TOKENS[270:420])
    names = sorted(name for name in first.offered if ("matrix" in name) == (precision == "f16"))
    # A software adapter is slow to compile the larger tilings for matrix units.
    takes_all = precision == "f32" or sequences.engine.gpu.description.is_hardware
    small = [name for name in names if takes_all or "16x8" in name or "32x8" in name]
    for name in small[:: len(small) // 5]:
        sequences.rewind(270)
        sequences.engine.choose = Choosing(name)
        got = outputs_of(sequences, TOKENS[270:420])
        np.testing.assert_allclose(got, expected[270:], atol=TOLERANCES[precision], err_msg=name)
        assert name in kernels_of(sequences)


def test_a_window_reads_nothing_before_it():
    """A hidden value that was read would be NaN still, as zero times infinity."""
    layer, tokens = Layer(2, 1, 16, window=20), np.r_[0, TOKENS[:600] % (WORDS - 1) + 1]
    table = layer.table()
    expected = layer.expected(tokens)
    table[0, -1] = np.inf
    sequences = sequences_of(layer.model(table))
    outputs_of(sequences, tokens[:300])
    for part in (slice(300, 600), slice(600, 601)):
        np.testing.assert_allclose(outputs_of(sequences, tokens[part]), expected[part], atol=2e-5)


def test_a_step_rotates_appends_and_attends_in_one_dispatch_or_two():
    sequences = sequences_of(Layer(4, 2, 64).model(), precision="f16")
    for length, dispatches in ((1000, 2), (10, 1)):
        sequences.rewind(0)
        outputs_of(sequences, TOKENS[:length])
        outputs_of(sequences, TOKENS[:1])
        executor = sequences.engine.latest.executor
        caches = {port.buffer for port in executor.plan.inputs if port.stored == "float16"}
        writers = [x.step.kernel for x in executor.replay.steps if caches & set(x.step.writes)]
        assert len(caches) == 2 and len(writers) == 1 and kernels_of(sequences).count(writers[0]) == dispatches


@pytest.mark.parametrize("size", [1e6, 1e-5])
@pytest.mark.parametrize("where", [2, 6], ids=["prompt", "step"])
def test_a_cache_whose_values_do_not_fit_becomes_float32(size, where):
    layer, tokens = Layer(2, 1, 16), np.arange(9)
    table = layer.table()
    table[where if size > 1 else slice(0 if where == 2 else where, None), -1] *= size
    sequences = sequences_of(layer.model(table), precision="f16")
    got = np.vstack([outputs_of(sequences, part) for part in np.split(tokens, range(4, 9))])
    expected = layer.expected(tokens, table)
    assert (np.abs(got - expected).max(1) < 4e-3 * np.abs(expected).max(1)).all()
    assert [sequences.engine.state[f"past_key_values.0.{part}"].stored for part in ("key", "value")] == ["f2", "f4"]


def test_every_candidate_for_a_few_queries_without_a_cache():
    mask = np.random.default_rng(0).random((2, 1, 2, 150)) < 0.7
    operands = floats(2, 3, 2, 24), floats(2, 3, 150, 24, seed=1), floats(2, 3, 150, 40, seed=2), mask
    model, feeds = single_operator("Attention", *operands, opset=23)
    Runner(model, choose=(first := Choosing())).compiled(feeds)
    names = [name for name in first.offered if name.startswith("split")]
    assert names
    for name in names:
        (got,) = Runner(model, choose=Choosing(name)).run(feeds)
        np.testing.assert_allclose(got, run_onnxruntime(model, feeds)[0], atol=2e-5, err_msg=name)
