"""ONNX Runtime's norms and fused operators, against its CPU provider, or its standard operators where that has none."""

import numpy as np
import pytest
from microsoft_models import check, microsoft_operator, results
from onnx import ModelProto
from onnx_models import (
    Stored,
    assert_same,
    check_model,
    check_operator,
    floats,
    integers,
    run_onnxruntime,
    single_operator,
)

import anygpu

X, SKIP = floats(2, 3, 8), floats(2, 3, 8, seed=1)
GAMMA, BETA, BIAS = (floats(8, seed=seed) for seed in range(3))
PICTURE, FILTER = floats(1, 4, 6, 5), floats(8, 2, 3, 3)
WINDOW = {"group": 2, "pads": [1, 0, 1, 2], "strides": [2, 1]}


def standard(op_type, *inputs, **options):
    return run_onnxruntime(*single_operator(op_type, *inputs, **options))[0]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, BIAS], {}),
        ("FastGelu", [X * 30], {}),
        ("FastGelu", [X, BIAS], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X * 100], {"alpha": 1.0}),
        ("SkipLayerNormalization", [X, SKIP[0], GAMMA], {"epsilon": 0.1}),
        ("SkipLayerNormalization", [x.astype(np.float16) for x in (X, SKIP, GAMMA, BETA, BIAS)], {}),
        ("SkipSimplifiedLayerNormalization", [X, SKIP[:1], GAMMA], {}),
        ("FusedMatMul", [floats(2, 4, 3), floats(5, 4)], {"transA": 1, "transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [floats(4), floats(4, 5)], {"transA": 1}),
        ("FusedMatMul", [floats(3, 2, 6, 4), floats(5, 2, 6, 4)], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ("FusedConv", [PICTURE, FILTER, BIAS, floats(1, 8, 3, 5)], {"activation": "Relu", **WINDOW}),
        *(
            ("FusedConv", [PICTURE, FILTER], {"activation": name, "activation_params": values, **WINDOW})
            for name, values in [("Clip", [-1.0, 2.0]), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.1, 0.4])]
        ),
        *(
            ("FusedGemm", [X[0], SKIP[0], floats(3)], {"activation": name, "transB": 1, "beta": 2.0, **values})
            for name, values in [
                *((name, {}) for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")),
                *((name, {"activation_alpha": 0.3}) for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
                ("HardSigmoid", {"activation_alpha": 0.3, "activation_beta": 0.2}),
                ("Selu", {"activation_alpha": 0.3, "activation_gamma": 2.0}),
            ]
        ),
    ],
)
def test_against_onnxruntime(op_type, inputs, attributes):
    check(op_type, *inputs, **attributes)


@pytest.mark.parametrize(
    ("op_type", "weights"),
    [("SkipLayerNormalization", [GAMMA, BETA, BIAS]), ("SkipSimplifiedLayerNormalization", [GAMMA, BIAS])],
)
def test_a_skip_norm_gives_its_sum_too(op_type, weights):
    model, feeds = microsoft_operator(op_type, X, SKIP, *weights, outputs=4)
    proto = ModelProto.FromString(model)
    proto.graph.node[0].output[1:3] = ["", ""]
    del proto.graph.output[1:3]
    check_model(proto.SerializeToString(), feeds, "webgpu")


def test_simplified_layer_normalization_is_in_the_standard_domain():
    check_operator("webgpu", "SimplifiedLayerNormalization", X, GAMMA, outputs=2, opset=14)
    check_operator("webgpu", "SimplifiedLayerNormalization", X, SKIP[0], axis=1, epsilon=0.1, stash_type=1)


def test_embed_layer_normalization():
    ids, segments, positions = (integers(0, high, 2, 3, dtype=np.int32) for high in (11, 2, 5))
    words, places, kinds = (Stored(floats(rows, 8)) for rows in (11, 5, 2))
    mask = np.int32([[1, 1, 0], [1, 1, 1]])
    check("EmbedLayerNormalization", ids, segments, words, places, kinds, GAMMA, BETA, mask, outputs=3)
    check("EmbedLayerNormalization", ids, None, words, places, None, GAMMA, BETA, None, positions[:1], outputs=2)
    with pytest.raises(anygpu.InputError, match="index 11"):
        results("EmbedLayerNormalization", np.int32([[3, 11]]), None, words, places, None, GAMMA, BETA)


def test_bias_add_and_split_gelu():
    assert_same(results("BiasAdd", X, BIAS, SKIP), [X + BIAS + SKIP])
    value, gate = np.split(X + BIAS, 2, -1)
    assert_same(results("BiasSplitGelu", X, BIAS), [value * standard("Gelu", gate.copy())])


def test_group_norms():
    def normal(x):
        return standard("GroupNormalization", x, GAMMA, BETA, num_groups=2)

    x, skip = floats(2, 8, 3, 5), floats(2, 8)
    assert_same(results("GroupNorm", x, GAMMA, BETA, groups=2, activation=0, channels_last=0), [normal(x)])
    total = x + (skip + BIAS)[:, :, None, None]
    wanted = [np.moveaxis(y, 1, -1) for y in (normal(total) / (1 + np.exp(-normal(total))), total)]
    got = results("SkipGroupNorm", np.moveaxis(x, 1, -1), GAMMA, BETA, skip, BIAS, groups=2, activation=1, outputs=2)
    assert_same(got, wanted)


def test_nhwc_conv():
    got = results("NhwcConv", np.moveaxis(PICTURE, 1, -1), np.moveaxis(FILTER, 1, -1), BIAS, **WINDOW)
    assert_same(got, [np.moveaxis(standard("Conv", PICTURE, FILTER, BIAS, **WINDOW), 1, -1)])


def test_an_unknown_activation_is_named():
    with pytest.raises(anygpu.UnsupportedError, match='activation="Mish"'):
        results("FusedConv", PICTURE, FILTER, activation="Mish", **WINDOW)
