"""Layers that join tensors, and their masks."""

import functools
import string
from collections.abc import Callable, Sequence

from anygpu.errors import InputError
from anygpu.frontends.tfjs.layers.kinds.norms import unit_length
from anygpu.frontends.tfjs.layers.registry import Masked, Sizes, Writer, for_each_axis, layer
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL

Masks = Sequence[Node | None]


def _merged(function: str, tensors: Sequence[Node], masks: Masks, writer: Writer) -> Masked:
    """A tensor of lower rank gets its new axes after the batch."""
    rank = max(x.ndim for x in tensors)
    tensors = [ir.expand_dims(x, range(1, 1 + rank - x.ndim)) for x in tensors]
    present = [mask for mask in masks if mask is not None]
    is_masked = bool(present) and (len(present) == len(masks) or not writer.masks_by_any)
    is_masked = is_masked and not (writer.is_tfjs and masks[0] is None)
    mask = _joined(present, writer) if is_masked else None
    if present and writer.masks_by_any and function == "multiply":
        tensors = [x if own is None else ir.where(own[..., None], x, 1) for x, own in zip(tensors, masks)]
        tensors[0] = tensors[0] if mask is None else ir.where(mask[..., None], tensors[0], 0)
    elif present and writer.masks_by_any and function in ("maximum", "minimum"):
        return functools.reduce(functools.partial(_either, function), map(Masked, tensors, masks))
    return Masked(functools.reduce(functools.partial(ir.elementwise, function), tensors), mask)


def _joined(masks: Sequence[Node], writer: Writer) -> Node:
    return functools.reduce(functools.partial(ir.elementwise, "or" if writer.masks_by_any else "and"), masks)


def _either(function: str, a: Masked, b: Masked) -> Masked:
    right = b.values if b.mask is None else ir.where(b.mask[..., None], b.values, a.values)
    left = a.values if a.mask is None else ir.where(a.mask[..., None], a.values, right)
    return Masked(ir.elementwise(function, left, right), None if a.mask is None or b.mask is None else a.mask | b.mask)


def _merging(function: str) -> Callable[..., Masked]:
    def merge(first: Node, second: Node, *others: Node, masks: Masks, writer: Writer) -> Masked:
        return _merged(function, (first, second, *others), masks, writer)

    return merge


for _name in ("Add", "Subtract", "Multiply", "Maximum", "Minimum"):
    layer(_name, keeps_dtype=True)(_merging(_name.lower()))


@layer("Average")
def average(first: Node, second: Node, *others: Node, masks: Masks, writer: Writer) -> Masked:
    total, mask = _merged("add", (first, second, *others), masks, writer)
    return Masked(total / len(masks), mask)


@layer("Concatenate", keeps_dtype=True)
def concatenate(first: Node, *others: Node, masks: Masks, writer: Writer, axis: int = -1) -> Masked:
    tensors = ir.promote(first, *others)
    joined = ir.concat(tensors, axis)
    if all(mask is None for mask in masks):
        return Masked(joined)
    filled = [ir.full(x.shape[:-1], True, BOOL) if mask is None else mask for x, mask in zip(tensors, masks)]
    if (axis := ir.normal_axis(axis, joined.ndim)) < joined.ndim - 1:
        return Masked(joined, ir.concat(filled, axis))
    return Masked(joined, _joined(filled, writer))


@layer("Dot")
def dot(a: Node, b: Node, *, writer: Writer, axes: Sizes, normalize: bool = False) -> Node:
    """The result has the batch, the other axes of a, and then those of b."""
    along = [ir.normal_axis(axis, x.ndim) for axis, x in zip(for_each_axis(axes, 2), (a, b))]
    if 0 in along or a.shape[along[0]] != b.shape[along[1]]:
        raise InputError(f"shapes {a.shape} and {b.shape} have no product along axes {tuple(along)}.")
    if normalize:
        least = {"least_square": 1e-7} if writer.is_tfjs else {}
        a, b = (unit_length(x, axis, **least) for x, axis in zip((a, b), along))
    left, right = string.ascii_lowercase[2 : a.ndim], string.ascii_uppercase[2 : b.ndim]
    product = ir.einsum(
        f"a{left}b,a{right}b->a{left}{right}", ir.moveaxis(a, along[0], -1), ir.moveaxis(b, along[1], -1)
    )
    return product if product.ndim > 1 else product[:, None]
