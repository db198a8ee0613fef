"""Decoding token by token, against a loop around ONNX Runtime."""

import numpy as np
import onnx
import pytest
from decoder_model import WORDS
from decoder_model import model_bytes as model_bytes
from onnx_models import floats, run_onnxruntime

import anygpu
from anygpu.runtime import executor


def expected_logits(model, turns, context, mask):
    """The last logits after each turn's tokens."""
    past, mask = [np.zeros((len(context), 2, 0, 8), np.float32)] * 2, np.int64(mask)
    for number, tokens in enumerate(map(np.int64, turns)):
        mask = np.hstack([mask, np.ones_like(tokens)]) if number else mask
        places = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens.shape[1] :]
        feeds = {"input_ids": tokens, "attention_mask": mask, "position_ids": places, "context": context}
        logits, *past = run_onnxruntime(model, feeds | {"past_key": past[0], "past_value": past[1]})
        yield logits[:, -1]


def test_tokens_agree_with_onnxruntime(model_bytes, device, monkeypatch):
    # The cache must then move to a larger buffer several times.
    monkeypatch.setattr(executor, "_LEAST_ROOM", 16)
    with anygpu.load(model_bytes, device=device) as model:
        decoder = anygpu.Decoder(model, suppress=[3, 4])
        for prompt, mask in [([[0, 0, 5], [7, 8, 9]], [[0, 0, 1], [1, 1, 1]]), ([[6]], [[1]]), ([[1, 2]], [[1, 1]])]:
            context = floats(len(prompt), 1, 16)
            turns, picked = [prompt], [decoder.start(prompt, {"context": context, "attention_mask": mask})]
            for number in range(14):
                given = np.full((len(prompt), 3), 11) if number == 6 else None
                turns.append(picked[-1][:, None] if given is None else given)
                picked.append(decoder.step(given))
            logits = np.array(list(expected_logits(model_bytes, turns, context, mask)))
            logits[..., 3:5] = -np.inf
            np.testing.assert_array_equal(picked, logits.argmax(-1))
            assert decoder.length == len(prompt[0]) + 16


@pytest.mark.parametrize("name", ["tokens", "mask", "draw", "next"])
def test_an_input_may_be_spelt_like_one_that_the_decoder_adds(model_bytes, device, name):
    renamed = onnx.load_from_string(model_bytes)
    for info in renamed.graph.input:
        info.name = name if info.name == "context" else info.name
    for node in renamed.graph.node:
        node.input[:] = [name if given == "context" else given for given in node.input]

    def picked(source, context):
        decoder = anygpu.Decoder(anygpu.load(source, device), temperature=1, seed=0)
        return [decoder.start([[1, 2]], {context: floats(1, 1, 16)}), decoder.step(), decoder.step()]

    np.testing.assert_array_equal(picked(renamed.SerializeToString(), name), picked(model_bytes, "context"))


def test_a_new_token_is_appended_in_place_with_no_trace(model_bytes, monkeypatch):
    with anygpu.load(model_bytes, device="webgpu") as model:
        decoder, context = anygpu.Decoder(model), {"context": anygpu.tensor(floats(1, 1, 16), device="webgpu")}
        decoder.start([[1, 2, 3]], context)
        decoder.step()
        monkeypatch.setattr(type(decoder._step), "trace", None)
        buffer = decoder._engine.state["past_key"].buffer
        for _ in range(1100):
            decoder.step()
        assert decoder._engine.state["past_key"].buffer is buffer
        decoder.start([[1, 2, 3, 4, 5]], context)
        decoder.step()


def test_sampling_follows_the_softmax_of_the_likeliest(model_bytes):
    context, count = floats(1, 1, 16), 2000
    (logits,) = next(expected_logits(model_bytes, [[[5]]], context, [[1]]))
    chances = np.where(logits >= np.sort(logits)[-4], np.exp(logits / 3), 0)
    with anygpu.load(model_bytes, device="webgpu") as model:
        first, second = (
            anygpu.Decoder(model, temperature=3, top_k=4, seed=1).start(
                [[5]] * count, {"context": context.repeat(count, 0)}
            )
            for _ in range(2)
        )
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(np.bincount(first, minlength=WORDS) / count, chances / chances.sum(), atol=0.04)


def test_mistakes_are_named_and_lose_nothing(model_bytes):
    context = {"context": floats(1, 1, 16)}
    with anygpu.load(model_bytes, device="webgpu") as model:
        decoder = anygpu.Decoder(model)
        for attempt, message in [
            (decoder.step, "Call start first"),
            (lambda: decoder.start([[1]]), 'input "context"'),
            (lambda: decoder.start([[1]], context | {"past_key": 0}), 'takes no "past_key"'),
            (lambda: decoder.start([1], context), "lacks the batch axis"),
            (lambda: anygpu.Decoder(model, logits="logit"), 'Did you mean "logits"'),
            (lambda: anygpu.Decoder(model, temperature=-1), "temperature"),
            (lambda: anygpu.Decoder(model, suppress=[WORDS]).start([[1]], context), "outside the model's 50"),
        ]:
            with pytest.raises(anygpu.InputError, match=message):
                attempt()
        wanted = [decoder.start([[1, 2]], context), decoder.step(), decoder.step()]
        got = [decoder.start([[1, 2]], context), decoder.step()]
        with pytest.raises(anygpu.InputError, match="index 99"):
            decoder.step([99])
        np.testing.assert_array_equal([*got, decoder.step()], wanted)
    with pytest.raises(anygpu.DeviceError, match="closed"):
        decoder.step()
