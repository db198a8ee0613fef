"""A language model's one sequence, against the same model run on the whole sequence with no cache."""

import contextlib
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from cached_attention import Layer
from decoder_model import model_bytes as model_bytes
from language_files import TOKENS, VOCABULARY, first_feeds, write_folder
from onnx_models import floats

import anygpu
from anygpu.api.decoding import continuation
from anygpu.api.decoding.continuation import Continuation, Sampling
from anygpu.runtime import executor
from anygpu.runtime.bindings import Bindings

GREEDY = Sampling()
GENAI = Path(__file__).parent.parent / "stored" / "genai"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("model"), "qwen2-windows")


@pytest.fixture(scope="module")
def whole(folder):
    model = anygpu.load(folder, "numpy")
    return lambda tokens: model.run(first_feeds(model, tokens))["logits"][0]


@pytest.fixture(scope="module")
def shared(folder):
    return Continuation(anygpu.load(folder, "webgpu"), 256)


def assert_greedy(logits_of, prompt, tokens):
    logits = logits_of([*prompt, *tokens])[len(prompt) - 1 : -1]
    assert tokens == logits.argmax(1).tolist()


@pytest.mark.slow
def test_turns_reuse_the_common_prefix_and_prompts_go_in_chunks(folder, whole, device, monkeypatch):
    monkeypatch.setattr(continuation, "_CHUNK", 7)
    monkeypatch.setattr(continuation, "_LOGITS_CHUNK", 10)
    monkeypatch.setattr(executor, "_LEAST_ROOM", 16)
    sequence = Continuation(anygpu.load(folder, device), 256)
    answer = list(sequence.generate(TOKENS[:15], GREEDY, 20))
    assert_greedy(whole, TOKENS[:15], answer)
    for prompt, reused in [([*TOKENS[:15], *answer, 3, 4], 34), (TOKENS[:9], 8), ([*TOKENS[:4], 0, 0], 4), ([0], 0)]:
        assert_greedy(whole, prompt, list(sequence.generate(prompt, GREEDY, 5)))
        assert sequence.reused == reused
    np.testing.assert_allclose(sequence.logits(TOKENS), whole(TOKENS), atol=1e-4)


@pytest.mark.slow
def test_fifty_prompts_and_any_sampling_compile_three_plans(folder, whole):
    sequence, random = Continuation(anygpu.load(folder, "webgpu"), 256), np.random.default_rng(0)
    for length in range(1, 51):
        prompt = [*TOKENS[: random.integers(length)], *random.integers(VOCABULARY, size=length).tolist()][:length]
        assert_greedy(whole, prompt, list(sequence.generate(prompt, GREEDY, 3)))
        list(sequence.generate(prompt, Sampling(length / 9, length, 1 / length, 1 + length / 9), 3))
    assert sequence.plans == 3
    for variant in sequence._sequences.engine._variants:
        assert all(step.work.outputs[0][-2:] != ("n0", VOCABULARY) for step in variant.plan.steps[-8:])


@pytest.mark.slow
def test_a_seed_repeats_and_the_penalty_counts_every_token(shared, whole):
    first, again, other = (list(shared.generate(TOKENS[:5], Sampling(2, seed=seed), 12)) for seed in (1, 1, 2))
    assert first == again != other
    tokens = TOKENS[:5]
    for token in shared.generate(tokens, Sampling(repetition_penalty=3), 12):
        scores = whole(tokens)[-1]
        scores[tokens] = np.minimum(scores[tokens] * 3, scores[tokens] / 3)
        assert token == scores.argmax()
        tokens = [*tokens, token]


@pytest.mark.slow
def test_generators_may_be_abandoned_or_take_turns(shared, whole):
    begun = list(itertools.islice(shared.generate(TOKENS[:6], GREEDY, 100), 5))
    assert_greedy(whole, [*TOKENS[:6], *begun, 7], list(shared.generate([*TOKENS[:6], *begun, 7], GREEDY, 4)))
    assert shared.reused == 10
    prompts = TOKENS[:4], TOKENS[2:9]
    for prompt, tokens in zip(prompts, zip(*zip(*(shared.generate(prompt, GREEDY, 5) for prompt in prompts)))):
        assert_greedy(whole, prompt, list(tokens))


@pytest.mark.slow
def test_a_step_does_no_work_for_each_dispatch_and_runs_ahead(shared, monkeypatch):
    tokens = shared.generate(TOKENS[:3], GREEDY, 200)
    list(itertools.islice(tokens, 3))
    for name in ("call", "buffer", "lend"):
        monkeypatch.setattr(Bindings, name, None)
    driver, submitted = shared._sequences.engine.gpu.driver, []
    monkeypatch.setattr(driver, "submit", lambda x, submit=driver.submit: submitted.append(submit(x)))
    # One of them was submitted before, and none is beyond the last.
    assert len(list(tokens)) == 197 and len(submitted) == 196


@contextlib.contextmanager
def interrupted_at(count):
    """At the start of so many calls within decoding's own files."""
    calls = itertools.count(1)

    def tracer(frame, event, argument):
        name = Path(frame.f_code.co_filename)
        if (name.parent.name == "decoding" or name.name == "repeat.py") and frame.f_code.co_name[0] != "<":
            if next(calls) == count:
                raise KeyboardInterrupt

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(earlier)


@pytest.mark.slow
def test_an_interruption_anywhere_leaves_the_sequence_right(shared):
    prompts = TOKENS[:8], [*TOKENS[:4], 1, 2, 3]
    expected = [list(shared.generate(prompt, GREEDY, 6)) for prompt in prompts]
    for count in range(1, 130):
        prompt, got = prompts[count % 2], []
        with interrupted_at(count):
            got.extend(shared.generate(prompt, GREEDY, 5))
        assert got + list(shared.generate(prompt + got, GREEDY, 6 - len(got))) == expected[count % 2]


@pytest.mark.slow
def test_an_interrupted_step_of_a_decoder_can_be_repeated(model_bytes):
    decoder = anygpu.Decoder(anygpu.load(model_bytes, "webgpu"), temperature=2, seed=0)

    def tokens(count):
        decoder._random = np.random.default_rng(0)
        got = [decoder.start([[1, 2]], {"context": floats(1, 1, 16)})]
        with interrupted_at(count):
            while len(got) < 5:
                got.append(decoder.step())
        return np.ravel(got + [decoder.step() for _ in range(7 - len(got))]).tolist()

    expected = tokens(0)
    assert all(tokens(count) == expected for count in range(1, 90))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hybrid", "sliding"])
def test_fixed_states_and_caches_that_forget_go_on_but_do_not_rewind(name, device):
    sequence = Continuation(anygpu.load(GENAI / f"{name}.onnx", device), 64)
    at_once = Continuation(anygpu.load(GENAI / f"{name}.onnx", "numpy"), 64).logits
    answer = list(itertools.islice(sequence.generate([1, 2, 3], GREEDY, 30), 9))
    assert_greedy(at_once, [1, 2, 3], answer)
    for prompt, reused in [([1, 2, 3, *answer, 5, 6], 11), ([1, 2, 9], 0)]:
        assert_greedy(at_once, prompt, list(sequence.generate(prompt, GREEDY, 6)))
        assert sequence.reused == reused


@pytest.mark.slow
def test_an_overflow_or_an_error_in_a_step_that_ran_ahead():
    layer = Layer(2, 1, 16)
    # Token n picks n + 1, and the value of token 6 is too large for float16.
    table = layer.table()
    table[:, -1] = np.eye(16)[(np.arange(len(table)) + 1) % 16]
    table[6, -1] *= 1e6
    sequence = Continuation(anygpu.load(Layer(2, 1, 16, window=1).model(table, 12), "webgpu", precision="f16"), 64)
    got = []
    with pytest.raises(anygpu.InputError, match="index 12"):
        got.extend(sequence.generate([0], GREEDY, 20))
    assert got == list(range(1, 13))
    assert list(sequence.generate([0, 1, 2, 8], GREEDY, 3)) == [9, 10, 11] and sequence.reused == 3


def test_mistakes_are_named(folder, model_bytes):
    model = anygpu.load(folder, "numpy")
    sequence = Continuation(model, 8)
    for attempt, message in [
        (lambda: sequence.generate([], GREEDY, 1), "at least one token"),
        (lambda: sequence.generate([-1], GREEDY, 1), "no token -1"),
        (lambda: sequence.generate([1.5], GREEDY, 1), "whole numbers"),
        (lambda: sequence.generate([1], GREEDY, -1), "number of tokens"),
        (lambda: list(sequence.generate([1], GREEDY, 9)), "context of 8"),
        (lambda: sequence.logits([VOCABULARY]), f"index {VOCABULARY}"),
        (lambda: Sampling(top_p=2), "top_p"),
        (lambda: Sampling(top_k=1.5), "top_k"),
        (lambda: Sampling(temperature=float("nan")), "temperature"),
        (lambda: Sampling(repetition_penalty=0), "repetition_penalty"),
        (lambda: Sampling(seed="a"), "seed"),
        (lambda: Continuation(anygpu.load(model_bytes, "numpy"), 8), 'needs input "context"'),
        (lambda: (sequence.close(), sequence.logits([1])), "closed"),
    ]:
        with pytest.raises(anygpu.Error, match=message):
            attempt()
