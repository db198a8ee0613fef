"""Restates a graph for fragment shaders, which share nothing, and write only their own texel."""

import math

from anygpu import operations as ops
from anygpu.dtypes import BOOL, FLOAT32, INT32, INT32_MAX, INT32_MIN
from anygpu.errors import UnsupportedError, quoted
from anygpu.expr import Dim, product, same_shape, typical
from anygpu.ir import Graph, inherit, neutral
from anygpu.operations import Tensor
from anygpu.passes.lower import joined_in_stages
from anygpu.passes.restate import BLOCK, LONGEST_LOOP, first_best, in_blocks, in_stages, sort_keys
from anygpu.passes.rewrite import Readers, rewrite

_MOST_PARTS = 8
_MOST_COMPARISONS = 1 << 32


def restate_for_draws(graph: Graph[Tensor]) -> tuple[Graph[Tensor], list[Tensor]]:
    """Also gives a `check` for each index or float64 that may be out of range, since a draw cannot report one."""
    graph = rewrite(graph, _tiling_transposed, first_best, _scan, _argsort, _wide_concat)
    checks: list[Tensor] = []

    def check(node: Tensor, is_bad: Tensor, word: Tensor, size: Dim | None) -> None:
        worst = ops.reduce("max", ops.where(is_bad, word, INT32_MIN))
        checks.append(ops.emit("check", [ops.stored(worst)], (), BOOL, size=size))
        inherit(checks[-1:], node)

    def checked(node: Tensor, readers: Readers) -> Tensor | None:
        if node.op == "bounded":
            (x,) = node.inputs
            is_beyond = ops.elementwise("isinf", ops.cast(x, FLOAT32)) & ~ops.elementwise("isinf", x)
            check(node, is_beyond, ops.constant(0, INT32), None)
            return x
        if node.op not in ("gather", "scatter") or node.attrs["trusted"]:
            return None
        sizes = [size for size, follows in zip(node.inputs[0].shape, node.attrs["follows"]) if follows is None]
        first = len(node.inputs) - len(sizes)
        indices = list(map(_saturated, node.inputs[first:]))
        for index, size in zip(indices, sizes):
            check(node, (index < -size) | (index >= size), index, size)
        valid = [ops.clip(ops.where(x < 0, x + size, x), 0, size - 1) for x, size in zip(indices, sizes)]
        return ops.rebuild(node, [*node.inputs[:first], *valid], trusted=True)

    graph = rewrite(graph, checked)
    everything = Graph(graph.outputs | {f"\0check {number}": check for number, check in enumerate(checks)})
    results = rewrite(everything, in_stages, _on_host).outputs
    return Graph({name: results.pop(name) for name in graph.outputs}), list(results.values())


def _saturated(index: Tensor) -> Tensor:
    """As an int32 other than the lowest. One that does not fit is out of range of any axis, and stays so."""
    if index.dtype.itemsize >= 4:
        index = ops.clip(index, -INT32_MAX if index.dtype.kind == "i" else None, INT32_MAX)
    return ops.cast(index, INT32)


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


def _scan(node: Tensor, readers: Readers) -> Tensor | None:
    return _running(node.attrs["kind"], node.inputs[0], exclusive=False) if node.op == "scan" else None


def _running(kind: str, x: Tensor, exclusive: bool) -> Tensor:
    length, fill = x.shape[-1], neutral(kind, x.dtype)
    if typical(length) <= LONGEST_LOOP:
        places = ops.iota(length, INT32)
        counts = places < _column(places) if exclusive else places <= _column(places)
        return ops.reduce(kind, ops.where(counts, ops.expand_dims(x, -2), fill), -1)
    blocks = in_blocks(x, x.ndim - 1, BLOCK, fill)
    before, within = _column(_running(kind, ops.reduce(kind, blocks, -1), True)), _running(kind, blocks, exclusive)
    whole = ops.reshape(
        before + within if kind == "sum" else before * within, (*x.shape[:-1], product(blocks.shape[-2:]))
    )
    return ops.emit("slice", [whole], x.shape, x.dtype, starts=(0,) * x.ndim, steps=(1,) * x.ndim)


def _argsort(node: Tensor, readers: Readers) -> Tensor | None:
    if node.op != "argsort":
        return None
    keys = sort_keys(node.inputs[0])
    try:
        return ops.cast(_largest(keys if node.attrs["largest"] else ~keys, int(node.shape[-1])), node.dtype)
    except UnsupportedError as error:
        raise UnsupportedError(f"node {quoted((node.sources or ('top-k',))[-1])} {error}") from None


def _largest(keys: Tensor, k: int) -> Tensor:
    """The places of the k largest keys. They lie in the k blocks whose largest keys are largest."""
    length = int(keys.shape[-1])
    block = min(BLOCK, 1 << (math.isqrt(length // k).bit_length() - 1))
    if k == 1:
        places = ops.where(ops.equal(keys, ops.reduce("max", keys, -1, True)), ops.iota(length, INT32), INT32_MAX)
        return ops.reduce("min", places, -1, True)
    if block < 2 or length <= BLOCK:
        return _by_rank(keys, k)
    blocks = in_blocks(keys, keys.ndim - 1, block, INT32_MIN)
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
