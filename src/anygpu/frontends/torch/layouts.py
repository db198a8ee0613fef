"""The operators whose meaning depends on what a tensor was like when it was exported, such as its layout in memory.

Each takes the FX node and its arguments. It gives other arguments, and a function of the symbols and their values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from anygpu.errors import InputError, UnsupportedError
from anygpu.frontends.torch.formulas import Formula
from anygpu.frontends.torch.scalars import as_size
from anygpu.frontends.torch.values import Complex, dtype_of
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32, format_of
from anygpu.graph.expr import Dim, product

_Symbols: TypeAlias = Mapping[str, Any]
_Meaning: TypeAlias = tuple[Sequence[Any], Callable[..., Any]]


def spelled(size: Any) -> int | str:
    """One of PyTorch's sizes, as a number or as the text of a formula."""
    text = str(size)
    return int(text) if text.isdecimal() else text


def _sizes(sizes: Sequence[Any]) -> Callable[[_Symbols], list[Dim]]:
    formulas = [Formula(str(size)) for size in sizes]
    return lambda symbols: [as_size(formula.value(symbols)) for formula in formulas]


def _as_strided(node: Any, x: Any, size: Any, stride: Any, offset: Any) -> _Meaning:
    """It reads the memory of the tensor that x is a view of."""
    own_offset = _sizes([x.meta["val"].storage_offset()])
    while getattr(x.target, "is_view", False) or getattr(x.target, "__name__", "") == "getitem":
        if not getattr(x.target, "is_view", False) and not getattr(x.args[0].target, "is_view", False):
            break
        x = x.args[0]
    base = x.meta["val"]
    if base.dtype != node.meta["val"].dtype or base.is_complex():
        raise UnsupportedError("as_strided on complex numbers, or on a view with another dtype")
    base_strides, base_offset = _sizes(base.stride()), _sizes([base.storage_offset()])

    def read(symbols: _Symbols, whole: Node, size: Any, stride: Any, offset: Any) -> Node:
        strides = base_strides(symbols)
        order = sorted(range(whole.ndim), key=strides.__getitem__, reverse=True)
        memory = ir.transpose(whole, order)
        if any(
            n != 1 and strides[a] != product(memory.shape[i + 1 :]) for i, (a, n) in enumerate(zip(order, memory.shape))
        ):
            raise UnsupportedError("as_strided reads a tensor that has gaps in memory.")
        first = (own_offset(symbols)[0] if offset is None else as_size(offset)) - base_offset(symbols)[0]
        if first < 0:
            raise InputError("as_strided reads before the start of its tensor.")
        places = ir.sizes(first, INT32)
        for count, step in zip(size, stride):
            places = places[..., None] + ir.iota(as_size(count), INT32) * as_size(step)
        return ir.take(ir.reshape(memory, (whole.size,)), places)

    return (x, size, stride, offset), read


def _stride(node: Any, x: Any, dim: int) -> _Meaning:
    strides = _sizes(x.meta["val"].stride())
    return (), lambda symbols: strides(symbols)[dim]


def _storage_offset(node: Any, x: Any) -> _Meaning:
    offset = _sizes([x.meta["val"].storage_offset()])
    return (), lambda symbols: offset(symbols)[0]


def _is_contiguous(node: Any, x: Any) -> _Meaning:
    form = node.kwargs.get("memory_format", node.args[1] if len(node.args) > 1 else torch.contiguous_format)
    rank, strides = x.meta["val"].ndim, _sizes(x.meta["val"].stride())
    order = list(range(rank)) if form == torch.contiguous_format else [0, *range(2, rank), 1]
    has_rank = rank == {torch.channels_last: 4, torch.channels_last_3d: 5}.get(form, rank)

    def holds(symbols: _Symbols, x: Node) -> bool:
        steps = strides(symbols)
        return has_rank and all(
            x.shape[axis] == 1 or steps[axis] == product(x.shape[later] for later in order[place + 1 :])
            for place, axis in enumerate(order)
        )

    return (x,), holds


def _squeeze(node: Any, x: Any, dims: int | Sequence[int]) -> _Meaning:
    """An open axis that happens to be 1 stays, as the rest of the program expects."""
    shape = x.meta["val"].shape
    ones = [dim for dim in ([dims] if isinstance(dims, int) else dims) if shape and spelled(shape[dim]) == 1]
    return (
        (x,),
        lambda symbols, x: (
            x.mapped(lambda part: ir.squeeze(part, ones)) if isinstance(x, Complex) else ir.squeeze(x, ones)
        ),
    )


def _view_as(node: Any, x: Any) -> _Meaning:
    before, after = x.meta["val"].dtype, node.meta["val"].dtype
    dtypes = dtype_of(before), dtype_of(after)
    if before.itemsize != after.itemsize or before.is_complex or after.is_complex or any(map(format_of, dtypes)):
        raise UnsupportedError(f"a view of {before} as {after}")
    return (x,), lambda symbols, x: ir.bit_cast(x, dtypes[1])


OPERATORS: dict[str, Callable[..., _Meaning]] = {
    "as_strided": _as_strided,
    "squeeze.dim": _squeeze,
    "squeeze.dims": _squeeze,
    "view.dtype": _view_as,
    "sym_stride.int": _stride,
    "sym_storage_offset": _storage_offset,
    "sym_is_contiguous": _is_contiguous,
}
