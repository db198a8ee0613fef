"""A check for each family of kernels. Sizes are odd, so that every test of an edge matters."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32, Array
from anygpu.graph.precision import HALF
from anygpu.graph.primitives.bytes import quantise_dynamically
from anygpu.graph.primitives.packed import in_blocks
from anygpu.graph.primitives.quantised import dequantise, quantised
from anygpu.graph.primitives.recurrent import Stage, Unit
from anygpu.profiling.doctor.check import Check, floats, integers

_HALF_TOLERANCE = 3e-3


def _one(name: str, build: Callable[..., Node], *arrays: Array, tolerance: float = Check.tolerance) -> Check:
    return Check(name, lambda *inputs: [build(*inputs)], arrays, tolerance=tolerance)


def _in_half(check: Check) -> Check:
    return replace(check, name=f"{check.name} in float16", precision=HALF, tolerance=_HALF_TOLERANCE)


def _weights(*shape: int) -> Node:
    return ir.constant(floats(*shape, seed=1) / 8)


def _conv(x: Node, shape: Sequence[int], groups: int = 1) -> Node:
    return ir.conv(x, _weights(*shape), (1, 1), [(1, 1)] * 2, (1, 1), groups)


def _separable(x: Node) -> Node:
    return ir.conv(ir.maximum(_conv(x, (3, 3, 1, 40), 40), 0), _weights(1, 1, 40, 22), (1, 1), [(0, 0)] * 2, (1, 1))


def _branching(x: Node) -> list[Node]:
    """One kernel stores all three."""
    y = _conv(x, (3, 2, 40, 22))
    return [y, ir.maximum(ir.slice_axis(y, 3, 0, 12), 0), ir.slice_axis(y, 3, 12, 22)]


def _transposed(x: Node, shape: Sequence[int], groups: int = 1) -> Node:
    return ir.conv_transpose(x, _weights(*shape), (2, 2), [(1, 0)] * 2, (1, 1), groups)


def _attention(query: Node, key: Node, value: Node, bias: Node) -> Node:
    return ir.attention(query, key, value, 0.2, [ir.Mask(bias)])


def _cached_attention(query: Node, key: Node, value: Node, keys: Node, values: Node) -> list[Node]:
    caches = [ir.append(keys, key), ir.append(values, value)]
    by_head = [ir.transpose(cache, (0, 2, 1, 3)) for cache in caches]
    return [ir.attention(query, by_head[0], by_head[1], 0.2), *caches]


def _linear_attention(query: Node, key: Node, value: Node, state: Node) -> Sequence[Node]:
    decay, rate = ir.constant(0.9, FLOAT32), ir.constant(0.5, FLOAT32)
    return ir.linear_attention(query, key / 8, value, decay, rate, state, delta=True)


def _recurrent(given: Node, initial: Node, lengths: Node) -> Sequence[Node]:
    def update(unit: Unit) -> list[Node]:
        kept = ir.elementwise("sigmoid", unit.given[0] + unit.sums[0])
        return [kept * unit.state[0] + (1 - kept) * ir.elementwise("tanh", unit.given[1] + unit.sums[1])]

    units = int(given.shape[-1])
    operands = given, _weights(2, 2, units, units), _weights(2, 1, units), initial, lengths
    return ir.recurrent(*operands, [[Stage(0, (0, 1), update)]] * 2, [False, True])


def _bytes(x: Node) -> Node:
    codes, _, zero = quantise_dynamically(x)
    weights = dequantise(quantised(ir.constant(integers(-127, 128, 139, 38).astype(np.int8))), INT32)
    return ir.matmul(ir.cast(codes, INT32) - ir.cast(zero, INT32), weights)


def _blocks() -> Node:
    """72 rows of 256 values in GGUF's Q4_0, whose block is a float16 scale and 16 bytes."""
    data = integers(0, 256, 72, 8, 18).astype(np.uint8)
    data[..., :2] = (floats(72, 8, 1) / 64).astype(np.float16).view(np.uint8)
    return in_blocks(ir.constant(data.reshape(72, -1)), "q4_0")


def _by_blocks(x: Node) -> Node:
    return ir.matmul(x, ir.transpose(_blocks()))


def _suppression(centres: Node, scores: Node) -> Sequence[Node]:
    # With whole corners, no overlap comes near the threshold.
    boxes = ir.cast(ir.concat([centres - 2, centres + 2], -1), FLOAT32)
    return ir.non_max_suppression(boxes, scores, 20, 0.3, -0.5)


def _picks(scores: Node, history: Node) -> list[Node]:
    """The likeliest token, and then a draw that only that one can win."""
    seed = ir.constant(np.array([7], np.uint32))
    return [ir.pick(scores, history, ir.constant(x, FLOAT32), seed) for x in ([0, 0, 1, 1.3], [0.8, 1, 1, 1.3])]


def _resized(x: Node) -> list[Node]:
    return [
        ir.resize_image(x, (13, 17), half_pixel_centers=True),
        ir.pad(x, [(0, 0), (1, 2), (2, 1), (0, 0)], "reflect"),
    ]


def kernel_checks() -> list[Check]:
    picture, heads = floats(2, 9, 7, 40), [floats(2, rows, 32, seed=seed) for seed, rows in enumerate((37, 70, 70))]
    products = [
        _one("matrix product", lambda x: ir.matmul(x, _weights(523, 70)) + _weights(70), floats(37, 523)),
        _one("convolution", functools.partial(_conv, shape=(3, 2, 40, 36)), picture),
        _one("transposed convolution", functools.partial(_transposed, shape=(3, 4, 40, 36)), picture),
        _one("attention", _attention, *heads, floats(37, 70)),
        _one("product with 4-bit weights", _by_blocks, floats(37, 256)),
    ]
    step = [floats(1, 2, 2, 32), *(floats(1, count, 2, 32, seed=seed) for seed, count in enumerate((1, 1, 300, 300)))]
    tokens = [floats(1, 2, 7, 2, 16), floats(1, 2, 7, 16), floats(1, 2, 7, 19), floats(1, 2, 16, 19)]
    sequences = [floats(2, 7, 3, 2, 37), floats(1, 2, 3, 37), np.array([7, 2, 5], np.int32)]
    doubles = [floats(*shape).astype(np.float64) for shape in ((5, 33), (33, 7))]
    ties = integers(-200, 200, 2, 2303).astype(np.float32)
    return [
        _one("elementwise", lambda x, y: ir.transpose(ir.maximum(x * y + 1, y)), floats(37, 22), floats(22)),
        Check("resizing and padding", _resized, [picture], results=2),
        _one("scatter", functools.partial(ir.scatter_nd, kind="sum"), floats(4, 3), integers(0, 4, 9, 1), floats(9, 3)),
        *products,
        *map(_in_half, products),
        _one("matrix by vector", lambda x: ir.matmul(x, _weights(523, 70)), floats(1, 523)),
        _one("vector by 4-bit weights", lambda x: _by_blocks(ir.normalize(x, -1, 1e-5, False)), floats(1, 256)),
        _one("look-up in 4-bit weights", lambda rows: ir.take(_blocks(), rows), integers(0, 72, 5)),
        _one("product of bytes", _bytes, floats(37, 139)),
        _one("product in 64 bits", ir.matmul, *doubles, tolerance=1e-14),
        _one("convolution of few channels", functools.partial(_conv, shape=(5, 4, 3, 4)), floats(1, 29, 37, 3)),
        _one("depthwise convolution", functools.partial(_conv, shape=(3, 3, 1, 40), groups=40), picture),
        _one("separable convolution", _separable, picture),
        Check("convolution with several results", _branching, [picture], results=3),
        _one(
            "depthwise transposed convolution", functools.partial(_transposed, shape=(3, 4, 1, 40), groups=40), picture
        ),
        _one("transposed convolution to few channels", functools.partial(_transposed, shape=(4, 5, 40, 3)), picture),
        _one("pooling", lambda x: ir.pool("max", x, ir.Window((3, 2), (2, 1), (1, 1)), [(1, 0)] * 2), picture),
        Check("attention to a cache", _cached_attention, step, is_on_device=True, results=3),
        Check("linear attention", _linear_attention, tokens, results=2),
        Check("recurrent layer", _recurrent, sequences, results=2),
        _one("sum", lambda x: ir.reduce("sum", x, 0), floats(1203, 7)),
        _one("softmax", ir.softmax, floats(3, 4099) * 4),
        _one("layer norm", lambda x: ir.normalize(x, -1, 1e-5), floats(5, 1100) + 9),
        _one("argmax", lambda x: ir.arg_reduce("max", x, 1), ties),
        _one("running sum", lambda x: ir.scan("sum", x, 1), integers(-5, 6, 3, 5001)),
        Check("top-k", lambda x: ir.topk(x, 37), [ties], results=2),
        Check("sorting", lambda x: ir.topk(x, 2303), [ties], results=2),
        Check("non-maximum suppression", _suppression, [integers(0, 20, 301, 2), floats(301)], results=3),
        Check("picking a token", _picks, [floats(2, 5003), integers(0, 5003, 900, 2)], results=2),
    ]
