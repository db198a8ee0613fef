"""Views, copies, joins and padding."""

from collections.abc import Callable, Sequence
from typing import Any

from anygpu.errors import InputError
from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.scalars import as_number
from anygpu.frontends.torch.values import Complex, along, as_complex, axes_of, operand
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT32, INT32_MAX, DType
from anygpu.graph.expr import Dim, maximum, minimum, product, same


@operator("clone", "alias", "detach", "lift_fresh_copy", moves=True)
def identity(x: Node) -> Node:
    return x


@operator("_to_copy", takes_half=True, takes_complex=True)
def to_copy(x: Node | Complex, *, is_complex: bool, dtype: DType) -> Node | Complex:
    """The parser casts every result."""
    if not isinstance(x, Complex) or is_complex:
        return x
    return ir.cast(x.real, BOOL) | ir.cast(x.imag, BOOL) if dtype == BOOL else x.real


@operator("copy", takes_half=True, takes_complex=True)
def copy(x: Node | Complex, source: Any, *, is_complex: bool, dtype: DType) -> Node | Complex:
    shape = x.real.shape if isinstance(x, Complex) else x.shape

    def spread(part: Node) -> Node:
        return ir.broadcast_to(ir.reshape(part, part.shape[max(part.ndim - len(shape), 0) :]), shape)

    found = (
        to_copy(source, is_complex=is_complex, dtype=dtype)
        if isinstance(source, Node | Complex)
        else operand(source, dtype)
    )
    return found.mapped(spread) if isinstance(found, Complex) else spread(found)


@operator("view", "_unsafe_view", moves=True)
def view(x: Node, shape: Sequence[Dim]) -> Node:
    return ir.reshape(x, shape)


@operator("resize", "resize_", moves=True)
def resize(x: Node, shape: Sequence[Dim]) -> Node:
    return ir.reshape(ir.pad(ir.reshape(x, (x.size,)), [(0, product(shape) - x.size)]), shape)


@operator("permute", moves=True)
def permute(x: Node, order: Sequence[int]) -> Node:
    return ir.transpose(x, order)


@operator("unsqueeze", moves=True)
def unsqueeze(x: Node, dim: int) -> Node:
    return ir.expand_dims(x, dim)


@operator("expand", moves=True)
def expand(x: Node, shape: Sequence[Dim], implicit: bool) -> Node:
    x = ir.with_rank(x, len(shape))
    return ir.broadcast_to(x, [own if same(size, -1) else size for own, size in zip(x.shape, shape)])


@operator("repeat", moves=True)
def repeat(x: Node, repeats: Sequence[Dim]) -> Node:
    return ir.tile(ir.with_rank(x, len(repeats)), repeats)


@operator("flip", moves=True)
def flip(x: Node, dims: Sequence[int]) -> Node:
    return ir.flip(x, axes_of(dims, x)) if dims else x


@operator("roll", moves=True)
def roll(x: Node, shifts: Sequence[Dim], dims: Sequence[int]) -> Node:
    if not dims:
        return ir.reshape(roll(ir.reshape(x, (x.size,)), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims if x.size != 0 else ()):
        size = x.shape[dim]
        seam = size - shift if 0 < shift < size else -shift if 0 <= -shift < size else -shift % size
        x = ir.concat([ir.slice_axis(x, dim, seam, None), ir.slice_axis(x, dim, 0, seam)], dim)
    return x


@operator("slice.Tensor", moves=True)
def slice_axis(x: Node, dim: int, start: Dim | None, end: Dim | None, step: Dim) -> Node:
    return ir.slice_axis(x, dim, start, None if isinstance(end, int) and end >= INT32_MAX else end, int(step))


@operator("select.int", moves=True)
def select(x: Node, dim: int, index: Dim) -> Node:
    return x[(slice(None),) * ir.normal_axis(dim, x.ndim) + (index,)]


@operator("split_with_sizes", moves=True)
def split(x: Node, sizes: Sequence[Dim], dim: int) -> list[Node]:
    return ir.split(x, sizes, dim)


@operator("unfold", moves=True)
def unfold(x: Node, dim: int, size: int, step: int) -> Node:
    rows = ir.with_rank(x, 1)
    axis = ir.normal_axis(dim, rows.ndim)
    if size > rows.shape[axis]:
        raise InputError(f"a window of {size} does not fit in axis {axis} of shape {x.shape}.")
    places = ir.iota((rows.shape[axis] - size) // step + 1, INT32)[:, None] * step + ir.iota(size, INT32)
    windows = ir.moveaxis(ir.take(rows, places, axis, trusted=True), axis + 1, -1)
    return windows if x.ndim else windows[0]


@operator("diagonal", moves=True)
def diagonal(x: Node, offset: int, first: int, second: int) -> Node:
    first, second = ir.normal_axis(first, x.ndim), ir.normal_axis(second, x.ndim)
    x = ir.transpose(x, [*(axis for axis in range(x.ndim) if axis not in (first, second)), first, second])
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    places = ir.iota(count := minimum(*x.shape[-2:]), INT32)
    return ir.gather(x, [places, places], (*range(x.ndim - 2), None, None), (*x.shape[:-2], count), trusted=True)


def _by_parts(function: Callable[..., Node], tensors: Sequence[Any], dtype: DType) -> Node | Complex:
    if not any(isinstance(x, Complex) for x in tensors):
        return function(*(ir.cast(x, dtype) for x in tensors))
    parts = [as_complex(x, dtype) for x in tensors]
    return Complex(function(*(x.real for x in parts)), function(*(x.imag for x in parts)))


@operator("cat", takes_complex=True)
def cat(tensors: Sequence[Node | Complex], dim: int, *, dtype: DType) -> Node | Complex:
    return _by_parts(lambda *parts: ir.concat(parts, dim if max(x.ndim for x in parts) > 1 else 0), tensors, dtype)


@operator("slice_scatter", takes_complex=True)
def slice_scatter(
    whole: Node | Complex,
    part: Node | Complex,
    dim: int,
    start: Dim | None,
    end: Dim | None,
    step: Dim,
    *,
    dtype: DType,
) -> Node | Complex:
    def written(x: Node, source: Node) -> Node:
        axis = ir.normal_axis(dim, x.ndim)
        source = ir.broadcast_to(source, slice_axis(x, axis, start, end, step).shape)
        before, count = ir.slice_axis(x, axis, 0, start or 0), source.shape[axis]
        first = before.shape[axis]
        if step == 1 or count == 0:
            return ir.concat([before, source, ir.slice_axis(x, axis, first + count, None)], axis)
        offsets = ir.iota(x.shape[axis], INT32) - first
        is_new = (offsets >= 0) & (offsets < count * step) & ir.equal(offsets % step, 0)
        new = ir.take(source, ir.clip(offsets / step, 0, count - 1), axis, trusted=True)
        return ir.where(ir.reshape(is_new, along(x, axis)), new, x)

    return _by_parts(written, [whole, part], dtype)


@operator("select_scatter", takes_complex=True)
def select_scatter(
    whole: Node | Complex, part: Node | Complex, dim: int, index: Dim, *, dtype: DType
) -> Node | Complex:
    def written(x: Node, source: Node) -> Node:
        source = ir.expand_dims(ir.broadcast_to(source, select(x, dim, index).shape), dim)
        place = index + x.shape[dim] if index < 0 else index
        return ir.concat([ir.slice_axis(x, dim, 0, place), source, ir.slice_axis(x, dim, place + 1, None)], dim)

    return _by_parts(written, [whole, part], dtype)


@operator("diagonal_scatter")
def diagonal_scatter(x: Node, source: Node, offset: int, first: int, second: int) -> Node:
    if source.size == 0:
        return x
    first, second = ir.normal_axis(first, x.ndim), ir.normal_axis(second, x.ndim)
    rows, columns = (ir.reshape(ir.iota(x.shape[axis], INT32), along(x, axis)) for axis in (first, second))
    places = ir.clip(rows if offset >= 0 else columns, 0, source.shape[-1] - 1)
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    return ir.where(ir.equal(columns - rows, offset), ir.gather(source, [places], (*others, None), x.shape, True), x)


def _widths(x: Node, pads: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """PyTorch lists the last axis first."""
    pairs = list(zip(pads[::2], pads[1::2]))[::-1]
    return [*[(0, 0)] * (x.ndim - len(pairs)), *pairs]


@operator("constant_pad_nd", takes_complex=True)
def constant_pad(x: Node | Complex, pads: Sequence[Dim], value: Any) -> Any:
    if isinstance(x, Complex):
        fill = as_complex(value, x.real.dtype)
        return Complex(constant_pad(x.real, pads, fill.real), constant_pad(x.imag, pads, fill.imag))
    return ir.pad(x, _widths(x, pads), fill=as_number(operand(value, x.dtype)))


def _padding(mode: str) -> Callable[[Node, Sequence[Dim]], Node]:
    def apply(x: Node, pads: Sequence[Dim]) -> Node:
        """A negative width crops last, so what is cropped may still be mirrored."""
        widths = _widths(x, pads)
        x = ir.pad(x, [(maximum(before, 0), maximum(after, 0)) for before, after in widths], mode)
        is_cropped = any(width < 0 for width in pads)
        return ir.pad(x, [(minimum(before, 0), minimum(after, 0)) for before, after in widths]) if is_cropped else x

    return apply


for _name, _mode in (("reflection", "reflect"), ("replication", "edge")):
    operator(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)), moves=True)(_padding(_mode))


@operator("sym_size.int", takes_half=True, takes_complex=True)
def size(x: Node | Complex, dim: int) -> Dim:
    return (x.real if isinstance(x, Complex) else x).shape[dim]


@operator("sym_numel", takes_half=True, takes_complex=True)
def count(x: Node | Complex) -> Dim:
    return (x.real if isinstance(x, Complex) else x).size


@operator("_local_scalar_dense", "item")
def item(x: Node) -> Node:
    """It stays on the GPU, unless it comes to decide a size."""
    return ir.reshape(x, ())
