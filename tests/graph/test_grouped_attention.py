"""Grouped and causal attention, and rotary embedding, against NumPy."""

import numpy as np
import pytest
from test_images import Program

import anygpu
from anygpu.graph import ir


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def repeated(x, heads):
    return np.repeat(x, heads // x.shape[1], 1)


@pytest.mark.parametrize(("shared", "queries", "behind"), [(4, 5, -1), (2, 3, -1), (1, 1, -1), (2, 3, 1)])
def test_causal_attention_over_shared_key_heads(device, shared, queries, behind):
    def attend(q, k, v):
        masks = ir.causal_masks(queries, 5, 5 - queries, behind)
        return ir.join_heads(ir.grouped_attention(ir.split_heads(q, 4), k, v, masks=masks))

    q, k, v = floats(2, queries, 32), floats(2, shared, 5, 8), floats(2, shared, 5, 6)
    scores = q.reshape(2, queries, 4, 8).transpose(0, 2, 1, 3) @ repeated(k, 4).swapaxes(2, 3) / np.sqrt(8)
    age = np.arange(5 - queries, 5)[:, None] - np.arange(5)
    weights = softmax(np.where((age >= 0) & ((age <= behind) | (behind < 0)), scores, -np.inf))
    expected = (weights @ repeated(v, 4)).transpose(0, 2, 1, 3).reshape(2, queries, 24)
    np.testing.assert_allclose(Program(attend, device)(q, k, v), expected, atol=1e-5)


def test_the_last_position_needs_no_causal_mask():
    assert ir.causal_masks(1, 9, 8) == []


def test_a_cap_a_bias_and_sinks(device):
    def attend(q, k, v, bias, sinks):
        return ir.grouped_attention(q, k, v, 0.5, [bias], 2.0, sinks), ir.attention_scores(q, k, 0.5, [bias], 2.0)[3]

    q, k, v, bias, sinks = floats(1, 4, 3, 8), floats(1, 2, 5, 8), floats(1, 2, 5, 4), floats(4, 3, 5), floats(4)
    scores = 2 * np.tanh(q @ repeated(k, 4).swapaxes(2, 3) * 0.5 / 2) + bias
    weights = softmax(np.concatenate([scores, np.broadcast_to(sinks[:, None, None], (1, 4, 3, 1))], -1))[..., :5]
    y, normalised = Program(attend, device, 2)(q, k, v, bias, sinks)
    np.testing.assert_allclose(y, weights @ repeated(v, 4), atol=1e-5)
    np.testing.assert_allclose(normalised, softmax(scores), atol=1e-5)


def test_a_query_that_sees_no_key_gives_zeros(device):
    x, seen = floats(1, 2, 3, 4), np.tril(np.ones((3, 3), bool), -1)
    y = Program(lambda x, seen: ir.grouped_attention(x, x, x, masks=[seen]), device)(x, seen)
    np.testing.assert_array_equal(y[:, :, 0], 0)
    np.testing.assert_allclose(y[:, :, 1], x[:, :, 0], atol=1e-6)


def test_heads_that_cannot_be_shared_are_refused():
    with pytest.raises(anygpu.InputError, match="3 query heads cannot share 2"):
        Program(lambda q, k: ir.grouped_attention(q, k, k))(floats(1, 3, 2, 4), floats(1, 2, 2, 4))


@pytest.mark.parametrize("positions", [[4, 5, 6], [[0, 1, 2], [9, 3, 7]]])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_multiplies_pairs_by_a_phase(device, interleaved, positions):
    def turn(x, positions):
        return ir.rotary_embedding(x, *ir.rotary_angles(positions, 6, 500.0), 6, interleaved)

    x, positions = floats(2, 2, 3, 8), np.array(positions, np.int32)
    first, second = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    angles = positions.reshape(-1, 1, 3, 1) / 500 ** (np.arange(3) / 3)
    expected, turned = x.copy(), (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    expected[..., first], expected[..., second] = turned.real, turned.imag
    np.testing.assert_allclose(Program(turn, device)(x, positions), expected, atol=1e-5)
