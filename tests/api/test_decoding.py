"""Decoding token by token, against a loop around ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx_models import floats, run_onnxruntime

import anygpu
from anygpu.runtime import executor

WORDS = 50
TEXT = """
<ir_version: 10, opset_import: ["": 23]>
decoder (int64[b, n] input_ids, int64[b, t] attention_mask, int64[b, n] position_ids, float[b, 1, 16] context,
         float[b, 2, p, 8] past_key, float[b, 2, p, 8] past_value)
     => (float[b, n, 50] logits, float[b, 2, t, 8] present_key, float[b, 2, t, 8] present_value)
<int64[4] heads = {0, 0, 2, 8}, int64[3] flat = {0, 0, 16}, int64[2] middle = {1, 2}>
{
    words = Gather(embedding, input_ids)
    places = Gather(positions, position_ids)
    x = Sum(words, places, context)
    k3 = MatMul(x, wk)
    v3 = MatMul(x, wv)
    q4 = Reshape(x, heads)
    k4 = Reshape(k3, heads)
    v4 = Reshape(v3, heads)
    q = Transpose<perm = [0, 2, 1, 3]>(q4)
    k = Transpose<perm = [0, 2, 1, 3]>(k4)
    v = Transpose<perm = [0, 2, 1, 3]>(v4)
    present_key = Concat<axis = 2>(past_key, k)
    present_value = Concat<axis = -2>(past_value, v)
    turned = Transpose<perm = [0, 1, 3, 2]>(present_key)
    raw = MatMul(q, turned)
    flags = Cast<to = 9>(attention_mask)
    keep = Unsqueeze(flags, middle)
    scores = Where(keep, raw, low)
    weights = Softmax(scores)
    mixed = MatMul(weights, present_value)
    back = Transpose<perm = [0, 2, 1, 3]>(mixed)
    y = Reshape(back, flat)
    z = Add(x, y)
    logits = MatMul(z, out)
}
"""


@pytest.fixture(scope="module")
def model_bytes():
    model = onnx.parser.parse_model(TEXT)
    weights = {"embedding": floats(WORDS, 16), "positions": floats(1200, 16), "out": floats(16, WORDS)}
    weights |= {"wk": floats(16, 16) / 8, "wv": floats(16, 16, seed=1) / 2, "low": np.float32(-1e9)}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model.SerializeToString()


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
