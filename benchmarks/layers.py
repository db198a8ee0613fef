"""Single layers of many shapes, channels-last, on which kernel candidates are compared."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.graphs import Builder


def _weights(graph: Builder, *shape: int, fan_in: int = 1) -> str:
    return graph.constant(np.random.default_rng(1).standard_normal(shape, np.float32) / np.float32(fan_in**0.5))


def _finished(graph: Builder, result: str, rank: int) -> bytes:
    graph.output(result, rank)
    return graph.serialize("layer")


def matmul(rows: int, depth: int, columns: int) -> bytes:
    graph = Builder()
    product = graph.node("MatMul", graph.input("x", (rows, depth)), _weights(graph, depth, columns, fan_in=depth))
    return _finished(graph, graph.node("Relu", graph.node("Add", product, _weights(graph, columns))), 2)


def conv(height: int, width: int, inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> bytes:
    """A negative stride makes it a transposed convolution."""
    graph, taps = Builder(), (1 if height == 1 else size, size)
    x = graph.node("Transpose", graph.input("x", (1, height, width, inputs)), perm=[0, 3, 1, 2])
    channels = (outputs, inputs // groups) if stride > 0 else (inputs, outputs // groups)
    operands = _weights(graph, *channels, *taps, fan_in=inputs // groups * math.prod(taps)), _weights(graph, outputs)
    geometry = {"strides": [abs(stride)] * 2, "pads": [(side - 1) // 2 for side in taps] * 2, "group": groups}
    result = graph.node("Relu", graph.node("Conv" if stride > 0 else "ConvTranspose", x, *operands, **geometry))
    return _finished(graph, graph.node("Transpose", result, perm=[0, 2, 3, 1]), 4)


def separable(batch: int, side: int, inputs: int, outputs: int, size: int, stride: int = 1) -> bytes:
    graph = Builder()
    x = graph.node("Transpose", graph.input("x", (batch, side, side, inputs)), perm=[0, 3, 1, 2])
    operands = _weights(graph, inputs, 1, size, size, fan_in=size**2), _weights(graph, inputs)
    x = graph.node("Relu", graph.node("Conv", x, *operands, strides=[stride] * 2, pads=[size // 2] * 4, group=inputs))
    x = graph.node("Conv", x, _weights(graph, outputs, inputs, 1, 1, fan_in=inputs), _weights(graph, outputs))
    return _finished(graph, graph.node("Transpose", x, perm=[0, 2, 3, 1]), 4)


def attention(heads: int, queries: int, keys: int, depth: int) -> bytes:
    graph = Builder()
    q, k, v = (graph.input(name, (heads, rows, depth)) for name, rows in (("q", queries), ("k", keys), ("v", keys)))
    scores = graph.node("MatMul", q, graph.node("Transpose", k, perm=[0, 2, 1]))
    scores = graph.node("Mul", scores, graph.constant(np.array(depth**-0.5, np.float32)))
    return _finished(graph, graph.node("MatMul", graph.node("Softmax", scores), v), 3)


def rows(kind: str, count: int, length: int) -> bytes:
    graph = Builder()
    operands = [_weights(graph, length)] * 2 if kind == "LayerNormalization" else []
    return _finished(graph, graph.node(kind, graph.input("x", (count, length)), *operands), 2)


def columns(kind: str, pixels: int, channels: int) -> bytes:
    graph = Builder()
    x = graph.node("Transpose", graph.input("x", (1, pixels, channels)), perm=[0, 2, 1])
    operands = [_weights(graph, channels)] * 2 if kind == "InstanceNormalization" else []
    return _finished(graph, graph.node("Transpose", graph.node(kind, x, *operands), perm=[0, 2, 1]), 3)


def top_k(count: int, length: int, k: int) -> bytes:
    graph = Builder()
    values = graph.node("TopK", graph.input("x", (count, length)), graph.constant(np.array([k], np.int64)))
    graph.nodes[-1].output.append("indices")
    return _finished(graph, values, 2)


# fmt: off
_SHAPES: dict[Callable[..., bytes], list[tuple[int | str, ...]]] = {
    matmul: [
        (4096, 4096, 4096), (1024, 1024, 1024), (1500, 384, 1536), (1500, 1536, 384), (1500, 384, 384),
        (1500, 384, 1152), (128, 384, 1152), (128, 384, 384), (128, 1536, 384), (197, 768, 3072), (16, 384, 1536),
        (3136, 64, 256), (3136, 256, 64), (784, 512, 128), (784, 128, 512), (196, 1024, 256), (196, 256, 1024),
        (49, 2048, 512), (49, 512, 2048), (12544, 16, 96), (12544, 32, 16), (3136, 144, 24), (784, 32, 192),
        (196, 384, 64), (49, 960, 160), (18432, 48, 96), (4608, 192, 96), (1152, 192, 384),
        (1, 2048, 1000), (1, 384, 32000), (1, 96, 24), (4, 4096, 4096),
    ],
    conv: [
        (224, 224, 3, 64, 7, 2), (224, 224, 3, 32, 3, 2), (56, 56, 64, 64, 3), (28, 28, 128, 128, 3),
        (14, 14, 256, 256, 3), (7, 7, 512, 512, 3), (128, 128, 128, 128, 3), (96, 192, 96, 24, 3),
        (192, 384, 48, 24, 3, 2), (192, 384, 24, 12, 2), (1, 3000, 80, 384, 3), (1, 3000, 384, 384, 3, 2),
        (540, 540, 4, 3, 9), (540, 540, 3, 4, 9), (135, 135, 16, 16, 3), (270, 270, 8, 16, 3, 2),
        (56, 56, 128, 128, 3, 1, 32),
        (16, 16, 256, 128, 2, -2), (8, 8, 256, 256, 2, -2), (7, 7, 1152, 192, 2, -2), (270, 270, 8, 4, 3, -2),
        (96, 192, 24, 24, 2, -2),
        (112, 112, 32, 32, 3, 1, 32), (112, 112, 96, 96, 3, 2, 96), (28, 28, 192, 192, 3, 1, 192),
        (7, 7, 960, 960, 3, 1, 960), (96, 192, 96, 96, 7, 1, 96), (24, 48, 96, 96, 7, 1, 96),
    ],
    separable: [
        (1, 128, 32, 32, 3), (1, 64, 64, 64, 3), (1, 64, 64, 128, 3, 2), (1, 32, 128, 128, 3), (1, 16, 256, 256, 3),
        (1, 8, 256, 256, 3), (1, 112, 24, 16, 3), (1, 112, 96, 24, 3, 2), (1, 56, 144, 24, 3), (1, 28, 240, 40, 5),
        (1, 56, 144, 40, 5, 2), (1, 14, 384, 64, 3), (1, 14, 672, 112, 5), (1, 7, 1152, 192, 5), (1, 7, 960, 320, 3),
        (1, 14, 512, 512, 3), (1, 7, 1024, 1024, 3), (1, 28, 96, 96, 3), (1, 56, 48, 192, 5), (1, 256, 16, 16, 3),
        (1, 160, 96, 96, 5), (1, 40, 88, 24, 3), (8, 112, 32, 16, 3), (8, 56, 144, 24, 3), (8, 28, 192, 32, 3),
        (8, 14, 576, 96, 3), (8, 28, 256, 256, 3), (32, 7, 960, 160, 3), (32, 56, 128, 128, 3), (16, 14, 672, 112, 5),
    ],
    attention: [(6, 1500, 1500, 64), (12, 128, 128, 32), (12, 197, 197, 64), (6, 1, 1500, 64), (16, 1024, 1024, 128)],
    rows: [
        ("LayerNormalization", 1500, 384), ("LayerNormalization", 128, 384), ("LayerNormalization", 4096, 4096),
        ("Softmax", 1, 1000), ("Softmax", 64, 50257), ("Softmax", 65536, 16),
    ],
    columns: [
        ("InstanceNormalization", 291600, 4), ("InstanceNormalization", 18225, 16), ("GlobalAveragePool", 49, 2048),
        ("GlobalAveragePool", 18432, 48), ("GlobalAveragePool", 4608, 96), ("GlobalAveragePool", 1152, 192),
    ],
    top_k: [
        (1, 2**20, 100), (64, 50257, 50), (1, 1000, 5), (1, 151936, 40), (100000, 10, 3), (4096, 256, 8),
        (2048, 4096, 32), (1, 24000, 300), (64, 50257, 1000), (1, 2**22, 10000), (512, 1000, 1000), (1, 2**20, 2**20),
    ],
}
# fmt: on

LAYERS: dict[str, Callable[[], bytes]] = {
    "-".join([make.__name__, *map(str, shape)]): partial(make, *shape)
    for make, shapes in _SHAPES.items()
    for shape in shapes
}
