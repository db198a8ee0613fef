"""Files from onnxruntime-genai's model builder, which scripts/genai_fixtures.py wrote, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from folders import TESTS

import anygpu
from anygpu.api.decoding.continuation import Continuation, Sampling
from anygpu.plan import Dispatch

pytestmark = pytest.mark.slow

WINDOW = 4
PROMPT = [5, 9, 33, 2, 60, 8]


class Stepper:
    """Feeds a model's caches and states back to it."""

    def __init__(self, inputs, run):
        self._names, self._run, self._length = [info.name for info in inputs], run, 0
        self._pasts = {
            info.name: np.zeros(
                [1, *(WINDOW * ("sliding" in n) if isinstance(n, str) else n for n in sizes)], info.dtype
            )
            for info in inputs
            if info.name.startswith("past") and (sizes := info.shape[1:])
        }

    def logits(self, tokens):
        places = np.arange(self._length, self._length + len(tokens))
        self._length += len(tokens)
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, self._length), np.int64)}
        feeds |= {"position_ids": np.tile(places, (3, 1, 1)), **self._pasts}
        results = self._run({name: feeds[name] for name in self._names})
        self._pasts = {name: results[f"present.{name.split('.', 1)[1]}"] for name in self._pasts}
        return results["logits"][0]


@pytest.fixture(scope="module", params=["hybrid", "sliding"])
def pair(request):
    """The model, and a function that starts a sequence on ONNX Runtime."""
    path = TESTS / f"stored/genai/{request.param}.onnx"
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    with anygpu.load(path, "webgpu") as model:
        yield model, lambda: Stepper(model.inputs, lambda feeds: dict(zip(names, session.run(names, feeds))))


def greedy(stepper, prompt, count):
    tokens = [int(stepper.logits(prompt)[-1].argmax())]
    while len(tokens) < count:
        tokens.append(int(stepper.logits(tokens[-1:])[-1].argmax()))
    return tokens


def test_logits_match(pair):
    model, start = pair
    ours, theirs = Stepper(model.inputs, model.run), start()
    for tokens in (PROMPT, [7], [11, 3, 4]):
        np.testing.assert_allclose(ours.logits(tokens), theirs.logits(tokens), atol=1e-4)


def test_a_decoder_needs_two_plans_and_reads_nothing_back(pair):
    model, start = pair
    decoder = anygpu.Decoder(model)
    for prompt in (PROMPT, PROMPT[:2], PROMPT * 2):
        tokens = [decoder.start([prompt]), *(decoder.step() for _ in range(7))]
        assert np.concatenate(tokens).tolist() == greedy(start(), prompt, 8)
    engine = decoder._sequences.engine
    assert engine.plans == 2
    assert all(isinstance(step, Dispatch) for step in engine.latest.plan.steps)


def test_a_continuation_goes_back_only_where_the_state_allows(pair):
    model, start = pair
    continuation = Continuation(model, 64)
    # The first leaves a sliding cache exactly full.
    for prompt, count in [(PROMPT[:WINDOW], 1), ([*PROMPT[:2], 1], 6), (PROMPT, 1), ([*PROMPT, 4, 4], 3)]:
        assert list(continuation.generate(prompt, Sampling(), count)) == greedy(start(), prompt, count)
    assert continuation.reused == len(PROMPT)
