"""Restates nodes in the forms that kernels handle well, or at all."""

import functools
import itertools
import math
from collections.abc import Callable

from anygpu.compiler.passes.rewrite import Readers, either_way, matching, rewrite
from anygpu.graph import Graph, Node, inherit, ir, is_one, keeps_order
from anygpu.graph.dtypes import INT32, highest, is_wide, lowest
from anygpu.graph.expr import Dim, at_most, example, product, typical
from anygpu.graph.shapes import replaced

# A window with more taps than this is pooled one axis at a time.
_LARGE_WINDOW = 64
# A pool with no more taps than this costs a kernel's epilogue less than a dispatch would.
_SMALL_WINDOW = 4
# A row up to this long is sorted in about the time of a dispatch.
_LONG_ROW = 1024
# Loading this many elements as vectors, not one by one, saves more than a dispatch takes.
_MANY_LOADS = 1 << 23


def lower(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    def decompose(node: Node, readers: Readers) -> Node | None:
        return None if node.primitive.is_light or has_kernel(node) else node.primitive.decompose(node, *node.inputs)

    rules = (_trivial_transpose, _odd_channels, _whole_pool, _large_pool, _shortcut_pool, _narrow_scatter, _roomy_sort)
    return rewrite(graph, *rules, decompose)


@matching(ir.Transpose)
def _trivial_transpose(node: Node, readers: Readers) -> Node | None:
    if isinstance(node.primitive, ir.Transpose) and keeps_order(node.inputs[0].shape, node.primitive.order):
        return ir.emit(ir.Reshape(), node.inputs, node.shape, node.dtype)
    return None


@matching(ir.Conv)
def _odd_channels(node: Node, readers: Readers) -> Node | None:
    """A picture that a convolution reads many times is first copied with each pixel in whole vectors."""
    if not isinstance(node.primitive, ir.Conv) or node.primitive.groups != 1:
        return None
    x, w = node.inputs
    if not isinstance(channels := x.shape[-1], int):
        return None
    loads = typical(product(node.shape[:-1]) * product(w.shape[:-1]))
    if channels % 4 == 0 or channels < 16 or not w.is_constant or loads < max(_MANY_LOADS, 8 * typical(x.size)):
        return None
    same, more = [(0, 0)] * (x.ndim - 2), (0, -channels % 4)
    return ir.rebuild(node, [ir.stored(ir.pad(x, [(0, 0), *same, more])), ir.pad(w, [*same, more, (0, 0)])])


@matching(ir.Pool)
def _whole_pool(node: Node, readers: Readers) -> Node | None:
    """One window over the whole picture is a reduction, which many threads can share."""
    if not isinstance(pool := node.primitive, ir.Pool) or is_wide(node.dtype) or max(pool.dilations) > 1:
        return None
    x = node.inputs[0]
    geometry = zip(x.shape[1:-1], pool.taps, pool.before)
    is_covered = all(at_most(0, before) and at_most(size + before, taps) for size, taps, before in geometry)
    if is_covered and all(map(is_one, node.shape[1:-1])):
        return ir.reduce(pool.kind, x, range(1, x.ndim - 1), keepdims=True)
    return None


@matching(ir.Pool)
def _large_pool(node: Node, readers: Readers) -> Node | None:
    if not isinstance(pool := node.primitive, ir.Pool) or math.prod(pool.taps) <= max(_LARGE_WINDOW, *pool.taps):
        return None
    x, ones = node.inputs[0], (1,) * len(pool.taps)
    for axis in range(len(ones)):
        strides, dilations, taps = (replaced(ones, axis, v[axis]) for v in (pool.strides, pool.dilations, pool.taps))
        only = ir.Pool(strides, dilations, replaced((0,) * len(ones), axis, pool.before[axis]), pool.kind, taps)
        x = ir.rebuild(node, [x], node.shape[: axis + 2] + x.shape[axis + 2 :], only)
    return x


@matching("add")
def _shortcut_pool(node: Node, readers: Readers) -> Node | None:
    """A residual block that shrinks its picture may pool its shortcut. As maxima of slices, that joins the sum."""
    for shortcut, other in either_way(node, "add"):
        pooled = shortcut.inputs[0] if shortcut.is_a(ir.Pad) else shortcut
        pool = pooled.primitive
        if not isinstance(pool, ir.Pool) or pool.kind != "max" or pooled.is_constant or is_wide(pooled.dtype):
            continue
        x, is_small = pooled.inputs[0], math.prod(pool.taps) <= _SMALL_WINDOW
        # The picture is stored anyway, for the block's first layer.
        if not is_small or readers(x) == 1 or readers(pooled) > 1 or readers(shortcut) > 1 or other.is_constant:
            continue
        first = pool.position([0] * len(pool.taps), [0] * len(pool.taps))
        last = pool.position([size - 1 for size in pooled.shape[1:-1]], [taps - 1 for taps in pool.taps])
        if all(at_most(0, a) and at_most(b + 1, size) for a, b, size in zip(first, last, x.shape[1:])):
            inherit([result := _maximum_of_slices(pooled)], pooled)
            if shortcut is not pooled:
                inherit([result := ir.rebuild(shortcut, [result])], shortcut)
            return ir.rebuild(node, [result if operand is shortcut else operand for operand in node.inputs])
    return None


def _maximum_of_slices(node: Node) -> Node:
    pool = ir.Pool.of(node)
    corners = (pool.position([0] * len(tap), tap) for tap in itertools.product(*map(range, pool.taps)))
    views = (ir.Slice(starts=(0, *corner, 0), steps=(1, *pool.strides, 1)) for corner in corners)
    return functools.reduce(ir.maximum, (ir.emit(view, node.inputs, node.shape, node.dtype) for view in views))


@matching(ir.Argsort)
def _roomy_sort(node: Node, readers: Readers) -> Node | None:
    """Sorting needs fixed sizes. Rounded up, with the padding sorted last, they serve many lengths and many k."""
    if not node.is_a(ir.Argsort):
        return None
    (x,), k = node.inputs, node.shape[-1]
    *rows, length = x.shape
    if isinstance(length, int) and isinstance(k, int):
        return None
    room = _room(length, _LONG_ROW // max(typical(product(rows)) // 16, 1))
    last = lowest(x.dtype) if ir.Argsort.of(node).largest else math.nan if x.dtype.kind == "f" else highest(x.dtype)
    padded = ir.emit(ir.Pad(before=(0,) * x.ndim, fill=last), [x], (*rows, room), x.dtype)
    kept = k if isinstance(k, int) else room if room <= _LONG_ROW else min(_room(k, 128), room)
    order = ir.rebuild(node, [x if isinstance(length, int) else padded], (*rows, kept))
    return order if isinstance(k, int) else ir.corner(order, node.shape)


def _room(size: Dim, least: int) -> int:
    """The comparison records the guard that the size fits."""
    room = size if isinstance(size, int) else 1 << (max(example(size), least) - 1).bit_length()
    fits = size <= room
    assert fits
    return room


@matching(ir.Scatter)
def _narrow_scatter(node: Node, readers: Readers) -> Node | None:
    """Atomics work on whole words, so narrow values are merged as int32 and narrowed afterwards."""
    is_narrow = node.dtype.kind != "f" and node.dtype.itemsize < 4
    if not isinstance(node.primitive, ir.Scatter) or node.primitive.kind == "set" or not is_narrow:
        return None
    inputs = [ir.cast(node.inputs[0], INT32), ir.cast(node.inputs[1], INT32), *node.inputs[2:]]
    return ir.cast(ir.emit(node.primitive, inputs, node.shape, INT32), node.dtype)
