"""Restates a graph for fragment shaders, which share nothing, and write only their own texel."""

import math

from anygpu import operations as ops
from anygpu.dtypes import BOOL, FLOAT32, INT32, INT32_MAX, INT32_MIN, kind_of
from anygpu.errors import UnsupportedError, quoted
from anygpu.expr import ceil_div, divisible, product, same_shape, typical
from anygpu.ir import Graph, attribute, neutral
from anygpu.operations import Tensor
from anygpu.passes.lower import joined_in_stages
from anygpu.passes.rewrite import Readers, rewrite

# The most turns of one fragment's loop, and the turns of each where a reduction is split.
_LONGEST_LOOP, _BLOCK = 256, 64
_MOST_PARTS = 8
_MOST_COMPARISONS = 1 << 32


def restate_for_draws(graph: Graph[Tensor]) -> tuple[Graph[Tensor], list[Tensor]]:
    """Also gives a `check` for each index that may be out of range, since a draw cannot report one."""
    graph = rewrite(graph, _tiling_transposed, _arg_reduce, _scan, _argsort, _wide_concat)
    checks: list[Tensor] = []

    def checked(node: Tensor, readers: Readers) -> Tensor | None:
        if node.op not in ("gather", "scatter") or node.attrs["trusted"]:
            return None
        sizes = [size for size, follows in zip(node.inputs[0].shape, node.attrs["follows"]) if follows is None]
        first = len(node.inputs) - len(sizes)
        indices = [
            ops.cast(ops.minimum(x, INT32_MAX) if kind_of(x.dtype) == "u32" else x, INT32) for x in node.inputs[first:]
        ]
        for index, size in zip(indices, sizes):
            bad = ops.where((index < -size) | (index >= size), ops.maximum(index, INT32_MIN + 1), INT32_MIN)
            checks.append(ops.emit("check", [ops.stored(ops.reduce("max", bad))], (), BOOL, size=size))
            attribute(checks[-1:], node.sources or ())
        valid = [ops.clip(ops.where(x < 0, x + size, x), 0, size - 1) for x, size in zip(indices, sizes)]
        return ops.rebuild(node, [*node.inputs[:first], *valid], trusted=True)

    graph = rewrite(graph, checked)
    everything = Graph(graph.outputs | {f"\0check {number}": check for number, check in enumerate(checks)})
    results = rewrite(everything, _long_reduction, _on_host).outputs
    return Graph({name: results.pop(name) for name in graph.outputs}), list(results.values())


def _on_host(node: Tensor, readers: Readers) -> Tensor | None:
    """JavaScript needs each operand in a texture of its own."""
    return ops.rebuild(node, [ops.stored(x) for x in node.inputs]) if node.op in ("scatter", "suppress") else None


def _tiling_transposed(node: Tensor, readers: Readers) -> Tensor | None:
    """Where the filter is as large as the stride, one product gives all phases, and its rows share each weight."""
    if node.op != "conv_transpose" or node.ndim != 4 or node.attrs["groups"] != 1 or node.inputs[1].op == "unpack":
        return None
    (x, w), strides = node.inputs, node.attrs["strides"]
    batch, height, width, depth = x.shape
    tiles = same_shape(node.shape[1:3], (height * strides[0], width * strides[1])) and same_shape(w.shape[:2], strides)
    if not tiles or set(node.attrs["dilations"]) != {1} or not same_shape(node.attrs["before"], (0, 0)):
        return None
    columns = ops.reshape(ops.moveaxis(w, 2, 0), (depth, w.size // depth))
    shares = ops.matmul(ops.reshape(x, (batch * height * width, depth)), columns)
    return ops.reshape(ops.moveaxis(ops.reshape(shares, (batch, height, width, *strides, -1)), 3, 2), node.shape)


def _wide_concat(node: Tensor, readers: Readers) -> Tensor | None:
    """A fragment fetches from every part, and has few samplers."""
    return joined_in_stages(node, _MOST_PARTS) if node.op == "concat" and len(node.inputs) > _MOST_PARTS else None


def _long_reduction(node: Tensor, readers: Readers) -> Tensor | None:
    if node.op != "reduce":
        return None
    (x,), kind = node.inputs, node.attrs["kind"]
    count = product(x.shape[axis] for axis in node.attrs["axes"])
    if typical(count) <= _LONGEST_LOOP * (4 if node.attrs["axes"] == (x.ndim - 1,) else 1):
        return None
    join = "sum" if kind == "mean" else kind
    for axis in node.attrs["axes"]:
        while typical(x.shape[axis]) > _LONGEST_LOOP:
            x = ops.reduce(join, _in_blocks(x, axis, _BLOCK, neutral(join, x.dtype)), axis + 1)
        x = ops.reduce(join, x, axis, keepdims=True)
    return ops.cast(x / ops.cast(ops.sizes(count), FLOAT32), node.dtype) if kind == "mean" else x


def _arg_reduce(node: Tensor, readers: Readers) -> Tensor | None:
    if node.op != "arg_reduce":
        return None
    (x,), (axis,) = node.inputs, node.attrs["axes"]
    is_best = ops.equal(x, ops.reduce(node.attrs["kind"], x, axis, True)) | ops.elementwise("isnan", x)
    places = ops.reshape(ops.iota(x.shape[axis], INT32), x.shape[axis : axis + 1] + (1,) * (x.ndim - axis - 1))
    return ops.cast(ops.reduce("min", ops.where(is_best, places, INT32_MAX), axis, True), node.dtype)


def _scan(node: Tensor, readers: Readers) -> Tensor | None:
    return _running(node.attrs["kind"], node.inputs[0], exclusive=False) if node.op == "scan" else None


def _running(kind: str, x: Tensor, exclusive: bool) -> Tensor:
    length, fill = x.shape[-1], neutral(kind, x.dtype)
    if typical(length) <= _LONGEST_LOOP:
        places = ops.iota(length, INT32)
        counts = places < _column(places) if exclusive else places <= _column(places)
        return ops.reduce(kind, ops.where(counts, ops.expand_dims(x, -2), fill), -1)
    blocks = _in_blocks(x, x.ndim - 1, _BLOCK, fill)
    before, within = _column(_running(kind, ops.reduce(kind, blocks, -1), True)), _running(kind, blocks, exclusive)
    whole = ops.reshape(
        before + within if kind == "sum" else before * within, (*x.shape[:-1], product(blocks.shape[-2:]))
    )
    return ops.emit("slice", [whole], x.shape, x.dtype, starts=(0,) * x.ndim, steps=(1,) * x.ndim)


def _argsort(node: Tensor, readers: Readers) -> Tensor | None:
    if node.op != "argsort":
        return None
    keys = _ordered(node.inputs[0])
    try:
        return ops.cast(_largest(keys if node.attrs["largest"] else ~keys, int(node.shape[-1])), node.dtype)
    except UnsupportedError as error:
        raise UnsupportedError(f"node {quoted((node.sources or ('top-k',))[-1])} {error}") from None


def _ordered(x: Tensor) -> Tensor:
    """int32 keys that sort as the values do, with NaN last and both zeros alike."""
    if kind_of(x.dtype) != "f32":
        return ops.cast(x ^ 2**31 if kind_of(x.dtype) == "u32" else x, INT32)
    bits = ops.bit_cast(ops.cast(x, FLOAT32), INT32)
    return ops.where(ops.elementwise("isnan", x), INT32_MAX, ops.where(bits < 0, -(bits & INT32_MAX), bits))


def _largest(keys: Tensor, k: int) -> Tensor:
    """The places of the k largest keys. They lie in the k blocks whose largest keys are largest."""
    length = int(keys.shape[-1])
    block = min(_BLOCK, 1 << (math.isqrt(length // k).bit_length() - 1))
    if k == 1:
        places = ops.where(ops.equal(keys, ops.reduce("max", keys, -1, True)), ops.iota(length, INT32), INT32_MAX)
        return ops.reduce("min", places, -1, True)
    if block < 2 or length <= _BLOCK:
        return _by_rank(keys, k)
    blocks = _in_blocks(keys, keys.ndim - 1, block, INT32_MIN)
    chosen = _largest(ops.reduce("max", blocks, -1), k)
    # In their first order, so that ties still go to the lower place.
    chosen = ops.stored(ops.take_along_axis(chosen, _by_rank(-chosen, k), -1, trusted=True))
    places = ops.reshape(_column(chosen) * block + ops.iota(block, INT32), (*keys.shape[:-1], k * block))
    padded = ops.reshape(blocks, (*keys.shape[:-1], product(blocks.shape[-2:])))
    best = _largest(ops.stored(ops.take_along_axis(padded, places, -1, trusted=True)), k)
    return ops.take_along_axis(chosen, best / block, -1, trusted=True) * block + best % block


def _by_rank(keys: Tensor, k: int) -> Tensor:
    """Each key counts those that come before it."""
    if typical(keys.size * keys.shape[-1]) > _MOST_COMPARISONS:
        raise UnsupportedError(f"sorts {k:,} of {keys.shape[-1]:,} or more values, which is too many for WebGL.")
    places, keys = ops.iota(keys.shape[-1], INT32), ops.stored(keys)
    own, other = _column(keys), ops.expand_dims(keys, -2)
    ranks = ops.reduce("sum", ops.cast(ops.where(places < _column(places), other >= own, other > own), INT32), -1)
    has_rank = ops.equal(ops.expand_dims(ranks, -2), _column(ops.iota(k, INT32)))
    return ops.reduce("sum", ops.where(has_rank, places, 0), -1)


def _column(x: Tensor) -> Tensor:
    return ops.expand_dims(x, -1)


def _in_blocks(x: Tensor, axis: int, block: int, fill: float) -> Tensor:
    """With that axis padded, and split in two. It records no guard."""
    before, after, count = x.shape[:axis], x.shape[axis + 1 :], ceil_div(x.shape[axis], block)
    if not divisible(x.shape[axis], block):
        padding = {"before": (0,) * x.ndim, "mode": "constant", "fill": fill}
        x = ops.emit("pad", [x], (*before, count * block, *after), x.dtype, **padding)
    return ops.emit("reshape", [x], (*before, count, block, *after), x.dtype)
