"""ONNX Runtime's attention operators, against its CPU provider. Forms that it lacks are held to equivalent ones."""

import numpy as np
import pytest
from microsoft_models import DOMAIN, check, microsoft_operator, results, with_domain
from onnx import ModelProto, TensorProto
from onnx_models import Stored, assert_same, build, check_model, floats, integers, node, run_onnxruntime
from plans import Runner, kernels_of

import anygpu
from anygpu.plan import Read

X, WEIGHTS, BIAS = floats(2, 5, 12), floats(12, 48) / 4, floats(48)
PROJECTION = (X, Stored(WEIGHTS), Stored(BIAS))
ANGLES = np.arange(32)[:, None] * 10000.0 ** (-np.arange(8) / 8)
COS, SIN = np.cos(ANGLES).astype(np.float32), np.sin(ANGLES).astype(np.float32)


def flags(*shape):
    """A mask that keeps the first key, so that no row is all padding."""
    mask = integers(0, 2, *shape, dtype=np.int32)
    mask[..., 0] = 1
    return mask


def expected(op_type, *inputs, **options):
    return run_onnxruntime(*microsoft_operator(op_type, *inputs, **options))


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([], {}),
        ([np.int32([3, 5])], {"scale": 0.2}),
        ([np.int32([4, 5, 1, 2])], {}),
        ([np.int32([3, 5, 0, 5, 10, 0, 5, 10])], {}),
        ([flags(2, 5)], {"unidirectional": 1}),
        ([np.int32([[0, 0, 1, 1, 0], [0] * 5])], {"mask_filter_value": -3.0, "unidirectional": 1}),
        ([flags(2, 5, 5), None, floats(1, 2, 5, 5)], {}),
        ([flags(2, 8), floats(2, 2, 2, 3, 8)], {"unidirectional": 1, "outputs": 2}),
        ([None, floats(2, 2, 2, 0, 8)], {"unidirectional": 1, "outputs": 2}),
        ([], {"qkv_hidden_sizes": [12, 12, 24]}),
    ],
)
def test_attention(inputs, attributes):
    check("Attention", *PROJECTION, *inputs, num_heads=2, **attributes)


def test_attention_cuts_its_part_out_of_a_square_mask():
    mask, past, options = flags(2, 1, 10, 10), floats(2, 2, 2, 3, 8), {"num_heads": 2, "outputs": 2}
    wanted = expected("Attention", *PROJECTION, mask[:, 0, 3:8, :8].copy(), past, **options)
    assert_same(results("Attention", *PROJECTION, mask, past, **options), wanted)


def test_attention_with_rotary_positions():
    past = floats(2, 2, 1, 3, 16)
    q, k, v = np.split(X @ WEIGHTS + BIAS, 3, -1)
    q, k = (expected("RotaryEmbedding", x.copy(), [3], COS, SIN)[0] for x in (q, k))
    y, *present = expected("MultiHeadAttention", q, k, v.copy(), None, None, None, *past, num_heads=1, outputs=3)
    got = results("Attention", *PROJECTION, None, past, num_heads=1, do_rotary=1, outputs=2)
    assert_same(got, [y, np.stack(present)])


Q, K, V = (floats(2, 3, 16, seed=seed) for seed in range(3))
PAST = (floats(2, 2, 4, 8), floats(2, 2, 4, 8, seed=1))


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([Q, K, V], {"unidirectional": 1, "outputs": 3}),
        ([Q, floats(2, 7, 16), floats(2, 7, 10), Stored(floats(42)), np.int32([7, 2])], {"scale": 0.5}),
        ([Q, K, V, None, flags(2, 3, 3), floats(2, 1, 3, 3)], {}),
        ([Q, K, V, None, np.int32([2, 3, 0, 3, 6, 0, 3, 6])], {}),
        ([Q, K, V, BIAS, flags(2, 7), None, *PAST], {"unidirectional": 1, "outputs": 3}),
        ([Q[:, :1], K[:, :1], V[:, :1], None, None, None, *PAST], {"unidirectional": 1, "outputs": 3}),
        ([Q, *PAST], {}),
        ([Q, *PAST, BIAS], {}),
        ([Q[:, :1], *PAST], {"unidirectional": 1}),
    ],
)
def test_multi_head_attention(inputs, attributes):
    check("MultiHeadAttention", *inputs, num_heads=2, **attributes)


def test_multi_head_attention_gives_its_scores():
    inputs = [Q, K, V, None, flags(2, 7), floats(1, 2, 3, 7), *PAST]
    model, feeds = microsoft_operator("MultiHeadAttention", *inputs, num_heads=2, unidirectional=1, outputs=4)
    proto = ModelProto.FromString(model)
    # ONNX Runtime cannot infer this output's type.
    proto.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    check_model(proto.SerializeToString(), feeds, "webgpu")


def test_multi_head_attention_on_packed_inputs():
    packed = np.stack([x.reshape(2, 3, 2, 8) for x in (Q, K, V)], 3)
    wanted = expected("MultiHeadAttention", Q, K, V, BIAS, num_heads=2)
    assert_same(results("MultiHeadAttention", packed, None, None, BIAS, num_heads=2), wanted)
    assert_same(results("MultiHeadAttention", Q, packed[:, :, :, 1:], None, BIAS, num_heads=2), wanted)


@pytest.mark.parametrize(
    ("x", "positions", "attributes"),
    [
        (floats(2, 3, 32), integers(0, 32, 2, 3), {}),
        (floats(2, 3, 32), [7], {"interleaved": 1, "scale": 1.0}),
        (floats(2, 2, 3, 16), integers(0, 32, 2, 3), {}),
        (floats(2, 3, 48), [0], {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(x, positions, attributes):
    check("RotaryEmbedding", x, positions, Stored(COS), Stored(SIN), **attributes)


def grouped(count, held, lengths, *others, total=None, packed=False):
    """Inputs for 4 heads on 2, with `count` new tokens, a cache of `held`, and sequences that then have `lengths`."""
    batch = len(lengths)
    parts = [floats(batch, count, 64), floats(batch, count, 32), floats(batch, count, 32, seed=1)]
    past = [None if held is None else floats(batch, 2, held, 16, seed=seed) for seed in (0, 1)]
    parts = [np.concatenate(parts, -1), None, None] if packed else parts
    return [*parts, *past, np.int32(lengths) - 1, np.int32(total or max(lengths)), *others]


HEADS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
TABLES = (Stored(COS), Stored(SIN))


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (grouped(5, None, [5, 5]), {}),
        (grouped(5, 0, [5, 3], *TABLES, packed=True), {"do_rotary": 1}),
        (grouped(1, 6, [7], *TABLES), {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.1}),
        (grouped(3, 6, [9]), {"local_window_size": 4}),
        (grouped(1, 6, [4], *TABLES, total=7), {"do_rotary": 1}),
        (grouped(1, 6, [7, 3], *TABLES), {"do_rotary": 1}),
        (grouped(4, 12, [4, 4]), {"softcap": 1.5}),
        (grouped(1, 12, [5, 9], *TABLES), {"do_rotary": 1, "local_window_size": 6}),
        (grouped(2, 3, [5], *TABLES, [[9, 4]]), {"do_rotary": 1}),
        (grouped(3, 0, [3, 3], *TABLES, [[2, 3, 4]] * 2), {"do_rotary": 1}),
        (grouped(3, 0, [3, 3], *TABLES, [[2, 9, 4], [5, 6, 7]]), {"do_rotary": 1}),
        (grouped(2, 3, [5], None, None, None, floats(1, 4, 2, 5)), {"softcap": 2.0}),
        (grouped(1, 8, [5, 2], None, None, None, floats(2, 1, 1, 5), floats(4)), {"local_window_size": 3}),
        (grouped(2, 3, [5]), {"smooth_softmax": 1}),
    ],
)
def test_group_query_attention(inputs, attributes):
    check("GroupQueryAttention", *inputs, **HEADS, **attributes)


def test_group_query_attention_in_float16():
    inputs = [x.astype(np.float16) if x.dtype == np.float32 else x for x in grouped(1, 6, [7, 3], COS, SIN)]
    check("GroupQueryAttention", *inputs, do_rotary=1, **HEADS)


def test_group_query_attention_normalises_each_head():
    q, k, *others = grouped(2, 3, [5], *TABLES)
    weights = floats(16), floats(16, seed=1)
    heads = [x.reshape(1, 2, -1, 16) for x in (q, k)]
    normal = [
        (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w).reshape(1, 2, -1) for x, w in zip(heads, weights)
    ]
    wanted = expected("GroupQueryAttention", *normal, *others, do_rotary=1, **HEADS)
    assert_same(results("GroupQueryAttention", q, k, *others, *[None] * 5, *weights, do_rotary=1, **HEADS), wanted)


def decoder():
    """One layer, with the lengths taken from the mask as exporters do."""
    nodes = [
        node("ReduceSum", "mask one", "count"),
        node("Sub", "count one", "last"),
        node("Cast", "last", "seqlens", to=TensorProto.INT32),
        node("Shape", "mask", "shape"),
        node("Gather", "shape second", "length"),
        node("Cast", "length", "total", to=TensorProto.INT32),
        node(
            "GroupQueryAttention",
            ["x", "", "", "past_key", "past_value", "seqlens", "total", "cos", "sin"],
            "y key value",
            name="layer",
            domain=DOMAIN,
            num_heads=4,
            kv_num_heads=2,
            do_rotary=1,
        ),
    ]
    past = (np.float32, ["batch", 2, "past", 16])
    inputs = {"x": (np.float32, ["batch", "new", 128]), "mask": (np.int64, ["batch", "total"])}
    weights = {"one": [1], "second": 1, "cos": COS, "sin": SIN}
    return with_domain(build(nodes, inputs | {"past_key": past, "past_value": past}, ["y", "key", "value"], weights))


@pytest.mark.parametrize(("lengths", "room"), [([3], 0), ([3, 2], 0), ([3], 16)])
def test_decoding_settles_on_one_plan_that_reads_nothing_back(lengths, room):
    model, batch = decoder(), len(lengths)
    runner, plans = Runner(model), []
    mask = (np.arange(3) < np.array(lengths)[:, None]).astype(np.int64)
    cache = [np.zeros((batch, 2, room, 16), np.float32)] * 2
    for step in range(8):
        x = floats(batch, 1 if step else 3, 128, seed=step)
        feeds = {"x": x, "mask": mask, "past_key": cache[0], "past_value": cache[1]}
        _, *cache = got = runner.run(feeds)
        assert_same(got, run_onnxruntime(model, feeds))
        plans.append(runner.plan(feeds))
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    assert all(plan is plans[2] for plan in plans[2:])
    assert not any(isinstance(step, Read) for step in plans[2].steps)


def test_a_padded_single_sequence_is_not_appended_to_in_silence():
    past = floats(1, 2, 3, 16)
    feeds = {"x": floats(1, 1, 128), "mask": np.int64([[1, 1, 0, 1]]), "past_key": past, "past_value": past}
    with anygpu.load(decoder(), device="webgpu") as model, pytest.raises(anygpu.InputError, match="layer: padding"):
        model.run(feeds)


@pytest.mark.parametrize("lengths", [[9, 4], [0, 4]])
def test_a_length_outside_the_cache_is_an_error(lengths):
    with pytest.raises(anygpu.InputError, match="layer: seqlens_k"):
        results("GroupQueryAttention", *grouped(1, 6, lengths, total=7), name="layer", **HEADS)


def test_layers_share_their_mask():
    nodes = [node("Attention", [x, "w", "b", "ends"], y, domain=DOMAIN, num_heads=2) for x, y in ("xh", "hy")]
    feeds = {"x": floats(2, 100, 16), "ends": np.int32([100, 7])}
    model = with_domain(build(nodes, feeds, ["y"], {"w": floats(16, 48), "b": BIAS}))
    assert kernels_of(model, feeds).count("pointwise") == 1


def test_capped_scores_and_sinks_stay_in_the_fused_kernel():
    inputs = grouped(2, 3, [5], None, None, None, None, floats(4))
    kernels = kernels_of(*microsoft_operator("GroupQueryAttention", *inputs, softcap=2.0, **HEADS))
    assert "streaming attention" in kernels


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "name"),
    [
        ("Attention", PROJECTION, {"num_heads": 2, "past_present_share_buffer": 1}, "past_present_share_buffer"),
        ("MultiHeadAttention", [Q, K, V, None, None, None, *PAST, np.int32(2)], {"num_heads": 2}, "past_sequence_len"),
        ("GroupQueryAttention", grouped(1, 2, [3]), {**HEADS, "k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ("MultiHeadAttention", [Q, *PAST], {"num_heads": 2, "unidirectional": 1}, "unidirectional"),
        ("RotaryEmbedding", [Q, [0], COS, SIN], {"scale": 2.0}, "scale"),
    ],
)
def test_what_is_lacking_is_named(op_type, inputs, attributes, name):
    with pytest.raises(anygpu.UnsupportedError, match=name):
        results(op_type, *inputs, **attributes)
