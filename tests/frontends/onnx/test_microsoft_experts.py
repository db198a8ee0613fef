"""MoE and QMoE, against ONNX Runtime's CPU provider. Forms that it lacks are held to equivalent ones, or to NumPy."""

import numpy as np
import pytest
from folders import TESTS
from microsoft_models import check, microsoft_operator, results
from onnx_models import Stored, assert_same, floats, integers, run_onnxruntime

import anygpu

EXPERTS, WIDTH, INNER = 5, 64, 32
X, ROUTER = floats(2, 3, WIDTH), floats(6, EXPERTS)
GATE, UP, DOWN = (
    floats(EXPERTS, *shape, seed=i) / 8 for i, shape in enumerate([(INNER, WIDTH)] * 2 + [(WIDTH, INNER)])
)
INTERLEAVED = np.stack([GATE, UP], 2).reshape(EXPERTS, -1, WIDTH)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.8}


def expected(op_type, *inputs, **options):
    return run_onnxruntime(*microsoft_operator(op_type, *inputs, **options))


def layer(weights, biased=True):
    return Stored(weights), Stored(floats(*weights.shape[:2])) if biased else None


def packed(codes, bits):
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    return sum(codes[..., i :: 8 // bits] << (i * bits) for i in range(8 // bits)).astype(np.uint8)


def quantised(outputs, inputs, bits, block_size, has_zeros):
    """The weights, scales and zero points as QMoE takes them, and their values."""
    codes = integers(0, 2**bits, EXPERTS, outputs, inputs)
    blocks = (EXPERTS, outputs, inputs // (block_size or inputs))
    scales = floats(*blocks) / 2**bits / 4
    zeros = integers(0, 2**bits, *blocks) if has_zeros else np.full(blocks, 2 ** (bits - 1))
    values = (codes.reshape(*blocks, -1) - zeros[..., None]) * scales[..., None]
    scales, zeros = (x if block_size else x[..., 0] for x in (scales, zeros))
    stored = Stored(packed(codes, bits)), Stored(scales), Stored(packed(zeros, bits)) if has_zeros else None
    return *stored, values.reshape(codes.shape).astype(np.float32)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
@pytest.mark.parametrize(("k", "normalise"), [(1, 0), (3, 0), (3, 1)])
def test_plain_experts(activation, k, normalise):
    inputs = X, ROUTER, *layer(GATE, k > 1), *layer(DOWN, k > 1)
    check("MoE", *inputs, activation_type=activation, k=k, normalize_routing_weights=normalise)


@pytest.mark.parametrize("attributes", [SWIGLU, CLAMPED])
def test_swiglu_in_each_layout(attributes):
    wanted = expected("MoE", X, ROUTER, *layer(INTERLEAVED, False), *layer(DOWN), **attributes)
    for fusion, first, third in [
        (1, INTERLEAVED, None),
        (0, INTERLEAVED, None),
        (2, np.concatenate([GATE, UP], 1), None),
        (0, GATE, Stored(UP)),
    ]:
        inputs = X, ROUTER, Stored(first), None, *layer(DOWN), third
        assert_same(results("MoE", *inputs, **attributes | {"swiglu_fusion": fusion}), wanted)


def test_silu_with_a_third_layer_is_swiglu():
    wanted = expected("MoE", X, ROUTER, *layer(INTERLEAVED, False), *layer(DOWN), **SWIGLU)
    inputs = X, ROUTER, Stored(GATE), None, *layer(DOWN), Stored(UP)
    assert_same(results("MoE", *inputs, activation_type="silu", k=2, normalize_routing_weights=1), wanted)


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize(
    ("attributes", "hidden"),
    [
        ({"activation_type": "relu2"}, lambda g, u: np.maximum(g, 0) ** 2 * u),
        (
            {"activation_type": "geglu"},
            lambda g, u: g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) * u,
        ),
        (
            {"activation_type": "swiglu", "swiglu_limit": 0.5, "swiglu_limit_after_activation": 1},
            lambda g, u: np.minimum(silu(g), 0.5) * np.clip(u, -0.5, 0.5),
        ),
    ],
)
def test_activations_that_only_cuda_has(attributes, hidden):
    x, chosen = X.reshape(6, WIDTH), ROUTER.argmax(1)
    gate, up = (np.einsum("ti,toi->to", x, w[chosen]) for w in (GATE, UP))
    wanted = np.einsum("ti,toi->to", hidden(gate, up), DOWN[chosen]).astype(np.float32)
    inputs = x, ROUTER, Stored(GATE), None, Stored(DOWN), None, Stored(UP)
    assert_same(results("MoE", *inputs, normalize_routing_weights=1, **attributes), [wanted])


def test_the_sparse_mixer_shares_only_with_near_logits():
    router = np.float32([[4, 1, 3.98, 2, 0], [-3, 1, 0, 2, 0.5]])
    shares = [[1 / (1 + np.exp(-0.02)), 0, 1, 0, 0], [0, 1, 0, 1, 0]]
    x = X[0, :2]
    wanted = np.einsum("te,ti,ehi,eoh->to", shares, x, GATE, DOWN).astype(np.float32)
    inputs = x, router, Stored(GATE), None, Stored(DOWN)
    assert_same(results("MoE", *inputs, activation_type="identity", k=2, use_sparse_mixer=1), [wanted])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("block_size", "has_zeros"), [(0, False), (0, True), (16, False), (32, True)])
def test_quantised_experts(bits, block_size, has_zeros):
    *first, zeros1, values1 = quantised(2 * INNER, WIDTH, bits, block_size, has_zeros)
    *second, zeros2, values2 = quantised(WIDTH, INNER, bits, block_size, has_zeros)
    inputs = X, ROUTER, *first, layer(values1)[1], *second, layer(values2)[1], None, None, None, zeros1, zeros2
    attributes = CLAMPED | {"expert_weight_bits": bits} | ({"block_size": block_size} if block_size else {})
    got = results("QMoE", *inputs, **attributes)
    assert_same(got, expected("MoE", X, ROUTER, *layer(values1), *layer(values2), **CLAMPED))
    # ONNX Runtime rounds the activations of 8-bit blocks to 8 bits.
    np.testing.assert_allclose(got[0], expected("QMoE", *inputs, **attributes)[0], atol=0.03 if bits == 8 else 1e-4)


@pytest.mark.parametrize("normalise", [0, 1])
def test_quantised_routing(normalise):
    (*first, _, values1), (*second, _, values2) = (quantised(WIDTH, size, 4, 32, False) for size in (WIDTH, INNER))
    inputs, attributes = (X, ROUTER, *first, None, *second), SWIGLU | {"normalize_routing_weights": normalise}
    check("QMoE", *inputs, *[None] * 7, np.abs(floats(6, EXPERTS, seed=1)), block_size=32, **attributes)
    # Without router_weights, the CPU provider's QMoE always normalises. Its MoE heeds the attribute.
    wanted = expected("MoE", X, ROUTER, values1, None, values2, **attributes)
    assert_same(results("QMoE", *inputs, block_size=32, **attributes), wanted)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_that_are_prepacked_for_cuda(bits):
    stored = np.load(TESTS / "stored/genai/prepacked.npz")
    plain, scales = stored[f"plain{bits}"], Stored(floats(64, 4) / 2**bits)
    attributes = {"K": 128, "N": 64, "bits": bits, "block_size": 32}
    wanted = expected("MatMulNBits", floats(3, 128), Stored(plain.reshape(64, 4, -1)), scales, **attributes)
    for mode, name in enumerate(["sm80"] if bits == 2 else ["sm80", "sm90"], 1):
        inputs = floats(3, 128), Stored(stored[f"{name}_{bits}"].reshape(64, 4, -1)), scales
        assert_same(results("MatMulNBits", *inputs, weight_prepacked=mode, **attributes), wanted)

    def mixture(first, second):
        layers = Stored(first[None]), Stored(floats(1, 64) / 2**bits), None, Stored(second[None])
        inputs = floats(3, 128) / 8, floats(3, 1), *layers, Stored(floats(1, 128) / 2**bits)
        return results("QMoE", *inputs, expert_weight_bits=bits)

    for_cuda = stored[f"sm80_{bits}"].reshape(128, -1), stored[f"turned{bits}"].reshape(64, -1)
    assert_same(mixture(*for_cuda), mixture(plain, plain.reshape(128, -1)))


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ((X, ROUTER[:5], *layer(GATE), *layer(DOWN)), {}, "a row for each token"),
        ((X, ROUTER, *layer(GATE), *layer(DOWN)), SWIGLU, "weights of shapes"),
        ((X, ROUTER, *layer(GATE), *layer(DOWN)), {"k": 6}, "k=6"),
        ((X, ROUTER, Stored(GATE), Stored(floats(5, 1)), *layer(DOWN)), {}, "bias"),
        ((X, ROUTER, *layer(GATE), *layer(DOWN)), {"activation_type": "mish"}, "mish"),
    ],
)
def test_what_does_not_fit_is_named(inputs, attributes, message):
    with pytest.raises(anygpu.Error, match=message):
        results("MoE", *inputs, **attributes)
