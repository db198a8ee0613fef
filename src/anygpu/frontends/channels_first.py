"""What ONNX and PyTorch do alike with windows over pictures whose channels come first."""

import functools
import itertools
from collections.abc import Sequence
from typing import TypeAlias

from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_operations
from anygpu.graph.dtypes import INT32, INT32_MAX, INT64
from anygpu.graph.expr import Dim, product
from anygpu.graph.ir import Window
from anygpu.graph.primitives.elementwise import for_sums

Pads: TypeAlias = Sequence[tuple[Dim, Dim]]


def transposed_filter(w: Node, group: int) -> Node:
    """From (inputs, outputs of a group, *taps) to what `ir.conv_transpose` takes."""
    if group < 1 or w.shape[0] % group != 0:
        raise InputError(f"a filter of shape {w.shape} does not divide into {group} groups.")
    inputs, outputs = w.shape[0] // group, w.shape[1]
    turned = ir.transpose(ir.reshape(w, (group, inputs, outputs, *w.shape[2:])), (*range(3, w.ndim + 1), 1, 0, 2))
    return ir.reshape(turned, (*w.shape[2:], inputs, group * outputs))


def max_cells(x: Node, y: Node, window: Window, pads: Pads, column_major: bool = False) -> Node:
    """Where in its flattened plane of x the first cell of each window that equals its maximum y is."""
    sizes, area = x.shape[2:], product(x.shape[2:])
    if column_major:
        cells = ir.transpose(ir.reshape(ir.iota(area, INT32), sizes[::-1]))
    else:
        cells = ir.reshape(ir.iota(area, INT32), sizes)
    # A stride more, for the last window of ceil_mode.
    widths = [(before, after + stride) for (before, after), stride in zip(pads, window.strides)]
    values, cells = ir.pad(x, [(0, 0), (0, 0), *widths]), ir.pad(cells, widths, fill=INT32_MAX)
    require_operations(8 * product(window.taps))
    found = []
    for tap in itertools.product(*map(range, window.taps)):
        spans = zip(tap, window.dilations, window.strides, y.shape[2:])
        key = (..., *(slice(i * gap, i * gap + (count - 1) * step + 1, step) for i, gap, step, count in spans))
        value = values[key]
        found.append(ir.where(ir.equal(value, y) | ir.elementwise("isnan", value), cells[key], INT32_MAX))
    return ir.cast(functools.reduce(lambda early, late: ir.where(early < INT32_MAX, early, late), found), INT64)


def folded_blocks(x: Node, sizes: Sequence[Dim], window: Window, widths: Pads) -> Node:
    """col2im. Each pixel gathers, for each tap, from the one block that has it there."""
    taps, rank = window.taps, len(window.taps)
    blocks = window.positions(sizes, widths)
    if x.ndim != 3 or x.shape[1] % product(taps) != 0 or x.shape[2] != product(blocks):
        raise InputError(f"shape {x.shape} does not hold {tuple(blocks)} blocks of size {tuple(taps)}.")
    planes = (x.shape[0], x.shape[1] // product(taps))
    result = ir.reshape(for_sums(x), (*planes, *taps, *blocks))
    place = 2 + rank
    # One axis at a time. The taps that are left come first, so this axis' blocks are always `rank` axes further on.
    for size, count, stride, dilation, (before, _) in zip(sizes, taps, window.strides, window.dilations, widths):
        reach = ir.iota(size, INT32) + before - ir.iota(count, INT32)[:, None] * dilation
        reach = ir.reshape(reach, (count, *[1] * (rank - 1), size, *[1] * (result.ndim - place - 1)))
        covered = (reach >= 0) & ir.equal(reach % stride, 0) & (reach / stride < result.shape[place])
        block = ir.clip(reach / stride, 0, result.shape[place] - 1)
        follows = tuple(None if axis == place else axis for axis in range(result.ndim))
        shape = (*result.shape[:place], size, *result.shape[place + 1 :])
        found = ir.gather(result, [block], follows, shape, trusted=True)
        result = ir.reduce("sum", ir.where(covered, found, ir.constant(0, found.dtype)), 2)
    return ir.cast(result, x.dtype)
