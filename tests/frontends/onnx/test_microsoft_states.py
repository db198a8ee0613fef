"""The operators of hybrid language models, and sliding caches, against ONNX Runtime's CPU provider."""

import numpy as np
import pytest
from microsoft_models import check, microsoft_operator, results
from onnx_models import Stored, assert_same, floats, integers, run_onnxruntime

import anygpu

ANGLES = np.arange(32)[:, None] * 10000.0 ** (-np.arange(8) / 8)
TABLES = Stored(np.cos(ANGLES).astype(np.float32)), Stored(np.sin(ANGLES).astype(np.float32))


@pytest.mark.parametrize(("count", "dilation", "activation"), [(1, 1, "silu"), (2, 2, "none"), (9, 1, "swish")])
def test_causal_convolution(count, dilation, activation):
    weights, options = Stored(floats(6, 1, 4)), {"dilation": dilation, "activation": activation, "outputs": 2}
    check("CausalConvWithState", floats(2, 6, count), weights, **options)
    check("CausalConvWithState", floats(2, 6, count), weights, floats(6), floats(2, 6, 3 * dilation), **options)
    inputs = floats(2, count, 2, 3), weights, None, floats(2, 3 * dilation, 2, 3)
    check("CausalConvWithState", *inputs, channels_last=1, **options)


@pytest.mark.parametrize("seed", range(16))
def test_linear_attention(seed):
    random = np.random.default_rng(seed)
    rule = ["linear", "gated", "delta", "gated_delta"][seed % 4]
    queries, keys, values = [(2, 2, 2), (4, 2, 2), (2, 2, 4), (3, 1, 1)][seed // 4]
    count, depth, width = (int(random.choice(sizes)) for sizes in ([1, 2, 11], [3, 8, 20], [5, 16, 19]))
    inputs = [floats(2, count, size, seed=seed) / 3 for size in (queries * depth, keys * depth, values * width)]
    inputs.append(floats(2, values, depth, width) if random.random() < 0.7 else None)
    inputs.append(-np.abs(floats(2, count, values * random.choice([1, depth]))) if "gated" in rule else None)
    inputs.append(np.abs(floats(2, count, random.choice([1, values]))) / 3 if "delta" in rule else None)
    options = {"q_num_heads": queries, "kv_num_heads": values, "update_rule": rule, "scale": seed % 3 / 4}
    check("LinearAttention", *inputs, outputs=2, **options)


@pytest.mark.parametrize(
    ("tokens", "gate", "by_feature", "is_packed"),
    [((2, 5), "softplus", False, False), ((10,), "sigmoid", True, False), ((2, 1), "none", False, True)],
)
def test_gated_delta_net(tokens, gate, by_feature, is_packed):
    parts = [floats(*tokens, 2, 8), floats(*tokens, 2, 8, seed=1), floats(*tokens, 4, 6)]
    if is_packed:
        parts = [np.concatenate([x.reshape(*tokens, -1) for x in parts], -1), None, None]
    heads = (4, 8) if by_feature else (4,)
    gates = [] if gate == "none" else [Stored(floats(4)), Stored(floats(*heads, seed=1))]
    inputs = *parts, None, -np.abs(floats(*tokens, *heads)), floats(*tokens, 4, seed=1), floats(2, 4, 6, 8), *gates
    check("GatedDeltaNet", *inputs, gate_activation=gate, beta_activation="sigmoid", qk_l2_norm=1, outputs=2)


def test_gates():
    check("LinearAttentionGate", floats(2, 3, 4) * 9, floats(4), floats(4, seed=1), floats(2, 3, 4, seed=1), outputs=2)
    check("GatedAdd", floats(2, 3, 4), floats(2, 3, 4, seed=1), floats(2, 3, 1))
    for activation in ("silu", "sigmoid"):
        check("GatedRMSNorm", floats(2, 3, 12), floats(4), floats(2, 3, 12, seed=1), activation=activation)


@pytest.mark.parametrize(("layout", "sections"), [(0, [2, 1, 5]), (1, [4, 3, 1]), (1, [1, 4, 3])])
def test_multimodal_rotary_embedding(layout, sections):
    inputs, options = (integers(0, 32, 3, 2, 5), *TABLES), {"mrope_section": sections, "mrope_layout": layout}
    check("MRotaryEmbedding", floats(2, 5, 72), *inputs, num_heads=3, rotary_embedding_dim=16, **options)
    check("MRotaryEmbedding", floats(2, 3, 5, 16), *inputs, interleaved=1, **options)


def sliding(count, total, cache, bias=None):
    inputs = [floats(1, count, size, seed=total + i) for i, size in enumerate((64, 32, 32))]
    inputs += [*cache, np.int32([total - 1]), np.int32(total), *TABLES, None, bias]
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}
    return microsoft_operator("GroupQueryAttention", *inputs, outputs=3, **options)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 3, 6])
def test_a_sliding_cache(rows):
    """ONNX Runtime cannot start from no rows. Spare rows may hold anything."""
    ours, theirs = ([np.full((1, 2, size, 16), np.nan, np.float32)] * 2 for size in (rows, rows or 3))
    total, capacity = 0, rows or 3
    for count in (2, 1, 4, 1, 9, 1):
        total += count
        bias = floats(1, 4, count, total) if rows == 6 else None
        model, feeds = sliding(count, total, ours, bias)
        with anygpu.load(model, "webgpu") as loaded:
            y, *ours = loaded.run(feeds).values()
        wanted, *theirs = run_onnxruntime(*sliding(count, total, [np.nan_to_num(x) for x in theirs], bias))
        used = total if total <= capacity else total + (capacity - 2) * ((capacity - total) // (capacity - 2))
        assert_same([y, *(x[:, :, :used] for x in ours)], [wanted, *(x[:, :, :used] for x in theirs)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("CausalConvWithState", [floats(1, 6, 2), floats(6, 1, 4), None, floats(1, 6, 2)], {}, "3 positions"),
        ("CausalConvWithState", [floats(1, 6, 2), floats(6, 1, 4)], {"state_window": 2}, "state_window"),
        ("LinearAttention", [floats(1, 2, 8)] * 3, {"q_num_heads": 2, "kv_num_heads": 2}, "takes a decay"),
    ],
)
def test_what_does_not_fit_is_named(op_type, inputs, attributes, message):
    with pytest.raises(anygpu.Error, match=message):
        results(op_type, *inputs, outputs=2, **attributes)
