"""Convolutions and pools. PyTorch puts channels first, so each is wrapped in transposes, which a pass cancels."""

from collections.abc import Callable, Sequence

from anygpu.frontends import grids
from anygpu.frontends.channels_first import folded_blocks, max_cells, transposed_filter
from anygpu.frontends.torch.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32
from anygpu.graph.expr import Dim, ceil_div, minimum, product, same
from anygpu.graph.ir import Window

_MODES: tuple[grids.Mode, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[grids.Padding, ...] = ("zeros", "border", "reflection")


def _each(values: int | Sequence[Dim], rank: int) -> list[int]:
    """One number may stand for all axes."""
    numbers = [int(value) for value in values] if isinstance(values, Sequence) else [values]
    return numbers * rank if len(numbers) == 1 else numbers


def _pads(padding: int | Sequence[Dim], rank: int) -> list[tuple[Dim, Dim]]:
    return [(width, width) for width in _each(padding, rank)]


def _window(rank: int, taps: Sequence[Dim], strides: Sequence[int], dilations: int | Sequence[int] = 1) -> Window:
    return Window(_each(taps, rank), _each(strides or taps, rank), _each(dilations, rank))


def _like(x: Node, result: Node) -> Node:
    """Without the batch axis, if x has none."""
    return result[0] if result.ndim > x.ndim else result


@operator("convolution", takes_half=True)
def convolution(
    x: Node,
    w: Node,
    bias: Node | None,
    stride: Sequence[Dim],
    padding: Sequence[Dim],
    dilation: Sequence[Dim],
    transposed: bool,
    output_padding: Sequence[Dim],
    groups: Dim,
) -> Node:
    rank = w.ndim - 2
    pixels, strides, dilations = ir.moveaxis(x, 1, -1), _each(stride, rank), _each(dilation, rank)
    if transposed:
        crops = [(width, width - extra) for width, extra in zip(_each(padding, rank), _each(output_padding, rank))]
        y = ir.conv_transpose(pixels, transposed_filter(w, int(groups)), strides, crops, dilations, int(groups))
    else:
        w = ir.transpose(w, (*range(2, w.ndim), 1, 0))
        y = ir.conv(pixels, w, strides, _pads(padding, rank), dilations, int(groups))
    return ir.moveaxis(y if bias is None else y + bias, -1, 1)


def _max_pool(rank: int) -> Callable[..., list[Node]]:
    def apply(
        x: Node,
        taps: Sequence[int],
        strides: Sequence[int],
        padding: Sequence[int],
        dilations: Sequence[int],
        ceil_mode: bool,
        *,
        is_alone: bool,
    ) -> list[Node]:
        batch, window, pads = ir.with_rank(x, rank + 2), _window(rank, taps, strides, dilations), _pads(padding, rank)
        y = ir.moveaxis(ir.pool("max", ir.moveaxis(batch, 1, -1), window, pads, ceil_mode), -1, 1)
        return [_like(x, y)] if is_alone else [_like(x, y), _like(x, max_cells(batch, y, window, pads))]

    return apply


def _average_pool(rank: int) -> Callable[..., Node]:
    def apply(
        x: Node,
        taps: Sequence[int],
        strides: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        count_pads: bool,
        divisor: int | None = None,
    ) -> Node:
        pixels = ir.moveaxis(ir.with_rank(x, rank + 2), 1, -1)
        geometry = _window(rank, taps, strides), _pads(padding, rank), ceil_mode
        y = ir.pool("sum", pixels, *geometry) / divisor if divisor else ir.average_pool(pixels, *geometry, count_pads)
        return _like(x, ir.moveaxis(y, -1, 1))

    return apply


def _bins(size: Dim, count: Dim) -> tuple[Node, Node]:
    """The cells of each bin of an adaptive pool, and which of them count. The others repeat its last."""
    starts = ir.iota(count)[:, None] * size / count
    ends = ((ir.iota(count)[:, None] + 1) * size + (count - 1)) / count
    cells = starts + ir.iota(minimum(ceil_div(size, count) + 1, size))
    return ir.cast(ir.minimum(cells, ends - 1), INT32), cells < ends


@operator(*(f"{private}adaptive_avg_pool{rank}d" for private, rank in (("", 1), ("", 2), ("", 3), ("_", 2), ("_", 3))))
def adaptive_average_pool(x: Node, counts: Sequence[Dim]) -> Node:
    sizes = dict(zip(range(x.ndim - len(counts), x.ndim), counts))
    x = ir.reduce("mean", x, [axis for axis, count in sizes.items() if same(count, 1)], keepdims=True)
    if all(
        isinstance(x.shape[axis], int) and count > 0 and x.shape[axis] % count == 0 for axis, count in sizes.items()
    ):
        taps = [x.shape[axis] // count for axis, count in sizes.items()]
        return x if product(taps) == 1 else _average_pool(len(taps))(x, taps, taps, [0], False, True)
    for axis, count in sizes.items():
        if not same(x.shape[axis], count):
            cells, counted = _bins(x.shape[axis], count)
            counted = ir.reshape(counted, counted.shape + (1,) * (x.ndim - axis - 1))
            total = ir.reduce("sum", ir.where(counted, ir.take(x, cells, axis, trusted=True), 0), axis + 1)
            x = total / ir.reduce("sum", ir.cast(counted, INT32), 1)
    return x


@operator("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Node, counts: Sequence[Dim], *, is_alone: bool) -> list[Node]:
    sizes = x.shape[x.ndim - len(counts) :]
    places = ir.broadcast_to(ir.reshape(ir.iota(product(sizes), INT32), sizes), x.shape)
    for axis, count in reversed(list(enumerate(counts, x.ndim - len(counts)))):
        cells, _ = _bins(x.shape[axis], count)
        windows = ir.take(x, cells, axis, trusted=True)
        x = ir.reduce("max", windows, axis + 1)
        if not is_alone:
            best = ir.arg_reduce("max", windows, axis + 1, keepdims=True)
            places = ir.squeeze(ir.take_along_axis(ir.take(places, cells, axis, True), best, axis + 1, True), axis + 1)
    return [x] if is_alone else [x, places]


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices")(_max_pool(_rank))
for _rank in (1, 2, 3):
    operator(f"avg_pool{_rank}d")(_average_pool(_rank))


@operator("col2im")
def col2im(
    x: Node,
    sizes: Sequence[Dim],
    taps: Sequence[int],
    dilations: Sequence[int],
    padding: Sequence[int],
    strides: Sequence[int],
) -> Node:
    folded = folded_blocks(ir.with_rank(x, 3), sizes, _window(2, taps, strides, dilations), _pads(padding, 2))
    return folded if x.ndim == 3 else folded[0]


@operator("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    return grids.grid_sample(x, grid, _MODES[mode], _PADDINGS[padding], align_corners)
