"""A small model and its feeds for each family of kernels."""

# ruff: noqa: E501

import numpy as np
from microsoft_models import microsoft_operator
from onnx_models import Stored, build, floats, integers, node, single_operator


def attention(heads, queries, keys, depth, width, masked):
    feeds = {"q": floats(heads, queries, depth), "k": floats(heads, depth, keys), "v": floats(heads, keys, width)}
    nodes = [node("MatMul", "q k", "raw"), node("Mul", "raw scale", "scaled")]
    if masked:
        feeds |= {"keep": integers(0, 4, queries, keys) > 0, "bias": floats(heads, 1, keys)}
        nodes += [node("Where", "keep scaled low", "kept"), node("Add", "kept bias", "scores")]
    nodes += [node("Softmax", "scores" if masked else "scaled", "weights"), node("MatMul", "weights v", "y")]
    return build(nodes, feeds, ["y"], {"scale": 0.3, "low": -np.inf}), feeds


def conv(op_type, x, w, **attributes):
    return single_operator(op_type, floats(*x), Stored(floats(*w) / 4), **attributes)


def layer(op_type, gates, units, outputs, **attributes):
    weights = [Stored(floats(2, gates * units, size) / 6) for size in (5, units)]
    operands = [
        floats(7, 3, 5),
        *weights,
        Stored(floats(2, 2 * gates * units)),
        np.int32([7, 2, 5]),
        floats(2, 3, units),
    ]
    return single_operator(
        op_type, *operands, outputs=outputs, hidden_size=units, direction="bidirectional", **attributes
    )


def linear_attention():
    inputs = [floats(2, 7, 64) / 4, floats(2, 7, 32) / 4, floats(2, 7, 38), floats(2, 2, 16, 19)]
    gates = [-np.abs(floats(2, 7, 2)), np.abs(floats(2, 7, 2, seed=1)) / 3]
    return microsoft_operator("LinearAttention", *inputs, *gates, q_num_heads=4, kv_num_heads=2, outputs=2)


def ties(*shape):
    return integers(-20, 20, *shape).astype(np.float32)


# Sizes are odd, so that every edge test matters. Of the tilings, which families share, a case takes each nth.
CASES = {
    "matmul": (lambda: single_operator("MatMul", floats(37, 139), Stored(floats(139, 22) / 8)), 1),
    "matmul, deep": (lambda: single_operator("MatMul", floats(2, 3, 2100), floats(2, 2100, 8) / 32), 11),
    "matmul, integers": (lambda: single_operator("MatMul", integers(-9, 9, 9, 33), integers(-9, 9, 33, 5)), 13),
    "conv": (lambda: conv("Conv", (2, 8, 9, 7), (12, 8, 3, 2), strides=[2, 1], pads=[1, 0, 1, 1]), 9),
    "conv, grouped": (lambda: conv("Conv", (1, 6, 7, 9), (10, 3, 2, 3), group=2, dilations=[2, 1], pads=[1] * 4), 15),
    "conv, 3 by 3": (lambda: single_operator("Conv", floats(2, 33, 7, 6), Stored(floats(35, 33, 3, 3) / 32), pads=[1, 2, 0, 1]), 41),
    "conv, patches": (lambda: conv("Conv", (2, 3, 29, 37), (5, 3, 5, 4), pads=[2, 1, 0, 3], dilations=[1, 2]), 83),
    "conv, wide": (lambda: conv("Conv", (1, 3, 40), (2, 3, 26), pads=[4, 3]), 41),
    "conv, 3-D": (lambda: conv("Conv", (1, 5, 4, 5, 6), (4, 5, 2, 3, 2), pads=[1, 0, 1] * 2), 41),
    "depthwise": (lambda: conv("Conv", (2, 8, 7, 9), (8, 1, 3, 3), group=8, strides=[1, 2], pads=[1] * 4), 41),
    "depthwise, multiplied": (lambda: conv("Conv", (1, 3, 8, 15), (6, 1, 3, 13), group=3), 41),
    "transposed": (lambda: conv("ConvTranspose", (1, 12, 4, 5), (12, 6, 3, 4), strides=[2, 3], pads=[1, 0, 0, 2]), 9),
    "transposed, sparse": (lambda: conv("ConvTranspose", (2, 6, 5), (6, 2, 2), strides=[4], dilations=[2], group=2), 15),
    "transposed, deep": (lambda: conv("ConvTranspose", (2, 34, 5, 4), (34, 3, 4, 5), strides=[2, 3], pads=[1, 2, 0, 1]), 41),
    "transposed, depthwise": (lambda: conv("ConvTranspose", (1, 8, 5, 4), (8, 1, 3, 4), strides=[2, 2], group=8, output_padding=[1, 0]), 41),
    "conv, odd channels": (lambda: conv("Conv", (1, 34, 6, 5), (10, 17, 3, 2), group=2, pads=[1, 0, 1, 1]), 41),
    "max pool": (lambda: single_operator("MaxPool", floats(1, 5, 9, 8), kernel_shape=[3, 2], strides=[2, 1]), 1),
    "average pool": (lambda: single_operator("AveragePool", floats(1, 4, 20, 19), kernel_shape=[9, 13], pads=[2] * 4), 1),
    "attention": (lambda: attention(2, 37, 70, 16, 16, masked=False), 1),
    "attention, masked": (lambda: attention(2, 5, 131, 6, 7, masked=True), 5),
    "softmax, rows": (lambda: single_operator("Softmax", floats(3, 4099) * 4), 1),
    "softmax, columns": (lambda: single_operator("LogSoftmax", floats(2, 1100, 7), axis=1), 1),
    "layer norm": (lambda: single_operator("LayerNormalization", floats(5, 4400) + 9, Stored(floats(4400))), 1),
    "RMS norm": (lambda: single_operator("RMSNormalization", floats(7, 30), Stored(floats(30)), opset=23), 1),
    "mean": (lambda: single_operator("ReduceMean", floats(33, 3, 41, 5), Stored([0, 2])), 1),
    "max": (lambda: single_operator("ReduceMax", integers(-9999, 0, 2, 4101), Stored([1])), 1),
    "argmin": (lambda: single_operator("ArgMin", ties(3, 4203), axis=1), 1),
    "argmax, columns": (lambda: single_operator("ArgMax", ties(1203, 3), axis=0), 1),
    "scan": (lambda: single_operator("CumSum", integers(-5, 6, 3, 5001), Stored(1)), 1),
    "top-k": (lambda: single_operator("TopK", ties(2, 1001), Stored([37]), outputs=2), 1),
    "top-k, large k": (lambda: single_operator("TopK", ties(2, 2303), Stored([300]), outputs=2, largest=0), 1),
    "LSTM": (lambda: layer("LSTM", 4, 37, outputs=3), 1),
    "GRU": (lambda: layer("GRU", 3, 19, outputs=2), 1),
    "linear attention": (linear_attention, 1),
    "scatter": (lambda: single_operator("ScatterND", floats(4, 3), integers(-4, 4, 9, 1), floats(9, 3), reduction="add"), 1),
}  # fmt: skip
