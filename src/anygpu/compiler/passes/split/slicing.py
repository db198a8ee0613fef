"""For each operation, how one box of its result is computed from boxes of its operands.

Many boxes are weighed for each that is used, so only `build` makes nodes or records guards.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from anygpu.compiler.passes.split.boxes import Box, clipped, covers, replaced, shape_of, specialise, whole
from anygpu.graph import Node, inverse, ir, is_one, reshape_groups
from anygpu.graph.dtypes import INT32, Array
from anygpu.graph.expr import Dim, example, product, same


class Slicing(NamedTuple):
    """`build` makes the box `computed`, which holds the one asked for, from the parts that it `needs`.

    `seams` are good places to cut, as (axis, position).
    """

    computed: Box
    needs: Sequence[tuple[Node, Box]]
    build: Callable[[list[Node]], Node]
    seams: Sequence[tuple[int, int]] = ()


_Rule = Callable[[Node, Box], Slicing]
_RULES: dict[str, tuple[_Rule, frozenset[str]]] = {}


def is_understood(node: Node) -> bool:
    """An attribute that no rule was written for might depend on positions, so such a node is left whole."""
    return node.op in _RULES and node.attrs.keys() <= _RULES[node.op][1]


def slicing(node: Node, box: Box) -> Slicing:
    return _RULES[node.op][0](node, box)


def _slices(operations: str, attributes: str = "") -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(operations.split(), (rule, frozenset(attributes.split()))))
        return rule

    return register


def _alike(node: Node, box: Box, needs: Sequence[Box], fixed: Sequence[Dim] = (), **changed: object) -> Slicing:
    """The same operation on parts. `fixed` are the sizes whose present values the parts were worked out from."""

    def build(parts: list[Node]) -> Node:
        specialise(*fixed)
        return ir.rebuild(node, parts, shape_of(node, box), **changed)

    return Slicing(box, list(zip(node.inputs, needs, strict=True)), build)


def _broadcast(x: Node, box: Sequence[range]) -> Box:
    return tuple(range(1) if is_one(size) else span for span, size in zip(box, x.shape))


def _opened(x: Node, box: Box, axes: Sequence[int]) -> Box:
    return tuple(range(example(x.shape[axis])) if axis in axes else span for axis, span in enumerate(box))


@_slices("elementwise cast bounded broadcast copy", "function")
def _pointwise(node: Node, box: Box) -> Slicing:
    return _alike(node, box, [_broadcast(x, box) for x in node.inputs])


@_slices("transpose", "order")
def _transpose(node: Node, box: Box) -> Slicing:
    return _alike(node, box, [tuple(box[axis] for axis in inverse(node.attrs["order"]))])


@_slices("slice", "starts steps")
def _slice(node: Node, box: Box) -> Slicing:
    need, starts, fixed = list(box), [0] * node.ndim, []
    for axis, (span, start, step) in enumerate(zip(box, node.attrs["starts"], node.attrs["steps"])):
        sizes = node.inputs[0].shape[axis], node.shape[axis]
        if not (same(*sizes) and step == 1):
            ends = example(start) + span[0] * step, example(start) + span[-1] * step
            need[axis], starts[axis] = range(min(ends), max(ends) + 1), ends[0] - min(ends)
            fixed += [start, *sizes]
    return _alike(node, box, [tuple(need)], fixed, starts=tuple(starts))


def _run_of(box: Sequence[range], sizes: Sequence[int]) -> range:
    """From the first row-major offset of a box to its last."""
    first = last = 0
    for span, size in zip(box, sizes):
        first, last = first * size + span[0], last * size + span[-1]
    return range(first, last + 1)


def _around(run: range, sizes: Sequence[int]) -> list[range]:
    """The smallest box that is contiguous and holds these offsets."""
    box: list[range] = []
    for axis, size in enumerate(sizes):
        stride = math.prod(sizes[axis + 1 :])
        is_open = any(len(span) > 1 for span in box)
        box.append(range(size) if is_open else range(run[0] // stride % size, run[-1] // stride % size + 1))
    return box


@_slices("reshape")
def _reshape(node: Node, box: Box) -> Slicing:
    (x,) = node.inputs
    groups = reshape_groups(x.shape, node.shape)
    computed, need, seams = list(box), list(whole(x)), []
    crops: dict[int, tuple[int, int]] = {}
    for place, (old, new) in enumerate(groups):
        if all(covers(box[axis], node.shape[axis]) for axis in new):
            continue
        before, after = [example(x.shape[axis]) for axis in old], [example(node.shape[axis]) for axis in new]
        hull = _around(_run_of([box[axis] for axis in new], after), after)
        source = _around(run := _run_of(hull, after), before)
        for axis, span in zip(new, hull):
            computed[axis] = span
        for axis, span in zip(old, source):
            need[axis] = span
        held = _run_of(source, before)
        crops[place] = run.start - held.start, run.stop - held.start
        # A short run across the end of a long row needs both rows, unless it is cut just there.
        rows = next((len(span) for span in source if len(span) > 1), 1)
        seam = _around(held[len(held) // rows * (rows // 2) :][:1], after)
        seams += [(axis, span.start) for axis, span in zip(new, seam)]

    def build(parts: list[Node]) -> Node:
        lengths = [product(parts[0].shape[axis] for axis in old) for old, _ in groups]
        flat = ir.emit("reshape", parts, lengths, x.dtype)
        for place, (start, stop) in crops.items():
            old, new = groups[place]
            specialise(*(x.shape[axis] for axis in old), *(node.shape[axis] for axis in new))
            flat = ir.slice_axis(flat, place, start, stop)
        return ir.emit("reshape", [flat], shape_of(node, tuple(computed)), x.dtype)

    return Slicing(tuple(computed), [(x, tuple(need))], build, seams)


@_slices("pad", "before mode fill")
def _pad(node: Node, box: Box) -> Slicing:
    (x,), mode = node.inputs, node.attrs["mode"]
    computed, need, befores, fixed = list(box), list(whole(x)), list(node.attrs["before"]), []
    is_blank = False
    for axis, span in enumerate(box):
        if covers(span, node.shape[axis]):
            continue
        size, before = example(x.shape[axis]), example(befores[axis])
        start, stop = span.start - before, span.stop - before
        fixed += [x.shape[axis], befores[axis]]
        if mode in ("constant", "edge") or (start >= 0 and stop <= size):
            need[axis] = clipped(start, stop, size)
        elif mode != "wrap":
            need[axis] = clipped(min(start, 2 * size - stop - 1), max(stop, 1 - start), size)
        is_blank |= mode == "constant" and (stop <= 0 or start >= size)
        # Padding only adds, so the result includes all that is read.
        computed[axis] = range(min(start, need[axis].start) + before, max(stop, need[axis].stop) + before)
        befores[axis] = need[axis].start + before - computed[axis].start

    def blank(parts: list[Node]) -> Node:
        specialise(*fixed)
        return ir.full(shape_of(node, box), node.attrs["fill"], node.dtype)

    if is_blank:
        return Slicing(box, [], blank)
    return _alike(node, tuple(computed), [tuple(need)], fixed, before=tuple(befores))


@_slices("concat", "axis")
def _concat(node: Node, box: Box) -> Slicing:
    axis = node.attrs["axis"]
    needs, seams, start = [], [], 0
    for x in node.inputs:
        span = range(max(box[axis].start - start, 0), min(box[axis].stop - start, example(x.shape[axis])))
        if span:
            needs.append((x, replaced(box, axis, span)))
            seams.append((axis, start))
        start += example(x.shape[axis])

    def build(parts: list[Node]) -> Node:
        if not covers(box[axis], node.shape[axis]):
            specialise(*(x.shape[axis] for x in node.inputs))
        return ir.emit("concat" if len(parts) > 1 else "reshape", parts, shape_of(node, box), node.dtype, **joint)

    joint = node.attrs if len(needs) > 1 else {}
    return Slicing(box, needs, build, seams[len(seams) // 2 :][:1])


@functools.lru_cache(4)
def _positions(index: Node, size: int) -> Array:
    return np.asarray(ir.value_of(index).astype(np.int64) % size)


def forget_positions() -> None:
    _positions.cache_clear()


@_slices("gather", "follows trusted")
def _gather(node: Node, box: Box) -> Slicing:
    """Constant indices, such as those of a resize, tell which rows are read."""
    table, *indices = node.inputs
    given, need, fixed = iter(indices), [], []
    operands: list[Array | tuple[Node, Box]] = []
    for size, follows in zip(table.shape, node.attrs["follows"]):
        if follows is not None:
            need.append(box[follows])
            fixed += [] if same(size, node.shape[follows]) else [size, node.shape[follows]]
        elif (index := next(given)).is_constant:
            spans = _broadcast(index, box)
            rows = _positions(index, example(size))[tuple(slice(span.start, span.stop) for span in spans)]
            need.append(range(int(rows.min()), int(rows.max()) + 1))
            operands.append(rows - need[-1].start)
            fixed.append(size)
        else:
            need.append(range(example(size)))
            operands.append((index, _broadcast(index, box)))

    def build(parts: list[Node]) -> Node:
        specialise(*fixed)
        rest = iter(parts[1:])
        inputs = [next(rest) if isinstance(x, tuple) else ir.constant(x, INT32) for x in operands]
        return ir.rebuild(node, [parts[0], *inputs], shape_of(node, box))

    return Slicing(box, [(table, tuple(need)), *(x for x in operands if isinstance(x, tuple))], build)


@_slices("scatter", "follows trusted kind")
def _scatter(node: Node, box: Box) -> Slicing:
    updates = node.inputs[1]
    computed, written = list(whole(node)), list(whole(updates))
    for axis, follows in enumerate(node.attrs["follows"]):
        if follows is not None and same(node.shape[axis], updates.shape[follows]):
            computed[axis] = written[follows] = box[axis]
    return _alike(node, tuple(computed), [tuple(computed), *(_broadcast(x, written) for x in node.inputs[1:])])


@_slices("sample", "method")
def _sample(node: Node, box: Box) -> Slicing:
    images, _, points, fill = node.inputs
    needs = [(*whole(images)[:3], box[3]), box[:1], (*_broadcast(points, box[:3]), range(2)), _broadcast(fill, box[3:])]
    return _alike(node, box, needs)


@_slices("dequantise unpack", "blocks bits per_word")
def _quantised(node: Node, box: Box) -> Slicing:
    """A shard starts with a block, a word and a vector, and its codes end with one."""
    blocks, per_word = node.attrs["blocks"], node.attrs.get("per_word", 1)
    units = (*blocks[:-1], math.lcm(blocks[-1], per_word, 4))
    rounded = [range(span.start // unit * unit, -(-span.stop // unit) * unit) for span, unit in zip(box, units)]

    def part(x: Node, shares: Sequence[int]) -> Box:
        return tuple(clipped(span.start // n, span.stop // n, size) for span, n, size in zip(rounded, shares, x.shape))

    ones = (1,) * node.ndim
    codes, *factors = node.inputs
    return _alike(node, part(node, ones), [part(codes, (*ones[1:], per_word)), *(part(x, blocks) for x in factors)])


@_slices("matmul")
def _matmul(node: Node, box: Box) -> Slicing:
    a, b = node.inputs
    left, right = (*box[:-1], whole(a)[-1]), (*box[:-2], whole(b)[-2], box[-1])
    return _alike(node, box, [_broadcast(a, left), _broadcast(b, right)])


@_slices("attention", "scale fills zero_empty zero_nan cap")
def _attention(node: Node, box: Box) -> Slicing:
    query, key, value, *masks = node.inputs
    needs = [_broadcast(x, (*box[:-2], *whole(x)[-2:])) for x in (key, value)]
    rows = [_broadcast(x, (*box[:-1], whole(x)[-1])) for x in (query, *masks)]
    return _alike(node, (*box[:-1], whole(node)[-1]), [rows[0], *needs, *rows[1:]])


@_slices("reduce arg_reduce softmax normalize", "kind axes log epsilon centred is_exact")
@_slices("scan argsort", "kind largest")
def _by_rows(node: Node, box: Box) -> Slicing:
    axes = node.attrs.get("axes", (node.ndim - 1,))
    return _alike(node, _opened(node, box, axes), [_opened(node.inputs[0], box, axes)])


def _halo(node: Node, box: Box, taps: Sequence[Dim]) -> tuple[list[range], tuple[Dim, ...], list[Dim]]:
    """The pixels that a box reads, the padding before them, and the sizes that those depend on."""
    x = node.inputs[0]
    need, befores, fixed = list(whole(x)[1:-1]), list(node.attrs["before"]), []
    for axis, (span, stride, dilation) in enumerate(zip(box[1:-1], node.attrs["strides"], node.attrs["dilations"])):
        if covers(span, node.shape[axis + 1]):
            continue
        size, before, reach = x.shape[axis + 1], example(befores[axis]), (example(taps[axis]) - 1) * dilation
        fixed += [size, befores[axis]]
        if node.op == "conv_transpose":
            need[axis] = clipped(-((reach - before - span[0]) // stride), (span[-1] + before) // stride + 1, size)
            befores[axis] = before + span[0] - need[axis].start * stride
        else:
            need[axis] = clipped(span[0] * stride - before, span[-1] * stride - before + reach + 1, size)
            befores[axis] = before - span[0] * stride + need[axis].start
    return need, tuple(befores), fixed


@_slices("pool", "kind before taps strides dilations")
def _pool(node: Node, box: Box) -> Slicing:
    pixels, before, fixed = _halo(node, box, node.attrs["taps"])
    return _alike(node, box, [(box[0], *pixels, box[-1])], fixed, before=before)


@_slices("conv conv_transpose", "strides dilations before groups")
def _convolution(node: Node, box: Box) -> Slicing:
    filters = whole(node.inputs[1])
    pixels, before, fixed = _halo(node, box, node.inputs[1].shape)
    inputs, outputs = len(filters[-2]), len(filters[-1]) // node.attrs["groups"]
    first, end = box[-1][0] // outputs, box[-1][-1] // outputs + 1
    channels = box[-1] if end == first + 1 else range(first * outputs, end * outputs)
    needs = [(box[0], *pixels, range(first * inputs, end * inputs)), (*filters[:-1], channels)]
    result = _alike(node, (*box[:-1], channels), needs, fixed, before=before, groups=end - first)
    return result._replace(seams=[(node.ndim - 1, (first + end) // 2 * outputs)])
