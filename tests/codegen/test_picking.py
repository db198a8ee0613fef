"""The next token's distribution, against transformers' definitions written out."""

from dataclasses import dataclass

import numpy as np
import pytest

from anygpu.api.decoding.sampling import Sampling
from anygpu.frontends import Source
from anygpu.graph import ir
from anygpu.runtime import select
from anygpu.runtime.engine import GpuEngine, NumpyEngine


@dataclass(eq=False)
class Picker(Source):
    def trace(self, inputs):
        return {"picked": ir.pick(*(inputs[name] for name in ("scores", "history", "settings", "seed")))}


@pytest.fixture(scope="module", params=["numpy", "webgpu", "wgpu"])
def draw(request):
    engine = NumpyEngine(Picker()) if request.param == "numpy" else GpuEngine(Picker(), select(request.param))

    def drawn(scores, history, sampling, count, seed=0):
        feeds = {"scores": np.tile(np.float32(scores), (count, 1)), "history": np.tile(np.int32(history), (count, 1)).T}
        feeds |= {"settings": sampling.settings(), "seed": np.array(seed, np.uint32)}
        return engine.run(feeds, ("picked",))["picked"]

    return drawn


def chances(scores, history, sampling):
    scores, penalty = np.float64(scores), sampling.repetition_penalty
    scores[history] = np.where(scores[history] < 0, scores[history] * penalty, scores[history] / penalty)
    if not sampling.temperature:
        return np.float64(np.arange(len(scores)) == scores.argmax())
    scores /= sampling.temperature
    if sampling.top_k:
        scores[scores < np.sort(scores)[-min(sampling.top_k, len(scores))]] = -np.inf
    weights, rising = np.exp(scores - scores.max()), np.argsort(scores)
    dropped = np.cumsum(weights[rising] / weights.sum()) <= 1 - sampling.top_p
    weights[rising[:-1][dropped[:-1]]] = 0
    return weights / weights.sum()


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(repetition_penalty=9),
        Sampling(0.7),
        Sampling(2, top_k=5),
        Sampling(1, top_p=0.6),
        Sampling(3, top_k=8, top_p=0.7, repetition_penalty=1.5),
        Sampling(5, top_k=1),
        Sampling(5, top_p=0),
        Sampling(1e-40, top_k=10**12),
    ],
    ids=str,
)
def test_draws_follow_the_definitions(draw, sampling):
    scores = np.float32(2 * np.random.default_rng(0).standard_normal(23))
    scores[7] = -np.inf
    history = [scores.argmax(), 2, 2, np.argsort(scores)[-3]]
    found, expected = (
        np.bincount(draw(scores, history, sampling, 600), minlength=23) / 600,
        chances(scores, history, sampling),
    )
    assert not found[expected == 0].any() and found[expected > 0.02].all()
    np.testing.assert_allclose(found, expected, atol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_large_vocabulary_is_cut_at_the_right_token(draw, seed):
    random = np.random.default_rng(seed)
    scores = np.float32(random.standard_normal(70_001) * 0.1 + random.choice([-20, 20]))
    history = [*np.argsort(scores)[-3:], *random.integers(70_001, size=300)]
    for sampling in (Sampling(1, 4), Sampling(1, 9, 0.4, 1.2), Sampling(1, 0, 7e-5), Sampling(repetition_penalty=1.1)):
        assert set(draw(scores, history, sampling, 40, seed)) == set(np.flatnonzero(chances(scores, history, sampling)))


def test_ties_and_seeds(draw):
    scores = np.zeros(3000)
    scores[[1500, 1100, 2999]] = 1
    assert set(draw(scores, [0], Sampling(), 30)) == {1100}
    assert set(draw(scores, [0], Sampling(1, top_k=2), 30)) == {1100, 1500, 2999}
    first, again, other = (draw(scores, [0], Sampling(1), 30, seed).tolist() for seed in (5, 5, 6))
    assert first == again != other
