"""Operations along axes: reductions, running totals, softmax and sorting."""

from __future__ import annotations

from anygpu.api.tensors.arguments import Axes, axes, whole
from anygpu.api.tensors.core import Operand, Tensor, apply, apply_many
from anygpu.api.tensors.maths import floating, sqrt
from anygpu.errors import InputError
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT64, UINT64
from anygpu.graph.expr import maximum, product

__all__ = [
    "all", "any", "argmax", "argmin", "argsort", "cumprod", "cumsum", "log_softmax", "max", "mean", "min", "prod",
    "softmax", "sort", "std", "sum", "topk", "var",
]  # fmt: skip


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Integers and booleans add up as int64, and uint64 as itself."""
    return _reduction("sum", x, axis, keepdims)


def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Integers and booleans multiply as int64, and uint64 as itself."""
    return _reduction("prod", x, axis, keepdims)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The mean of integers or booleans is float32."""
    return _reduction("mean", x, axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The largest value."""
    return _reduction("max", x, axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The smallest value."""
    return _reduction("min", x, axis, keepdims)


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some value is not zero."""
    return _reduction("any", x, axis, keepdims)


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no value is zero."""
    return _reduction("all", x, axis, keepdims)


def var(x: Operand, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """The variance, with the count less `ddof` as its divisor."""
    return apply("var", _variance, x, axis=axes("var", axis), keepdims=bool(keepdims), ddof=whole("var", "ddof", ddof))


def std(x: Operand, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
    """The standard deviation."""
    return sqrt(var(x, axis, keepdims, ddof))


def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first largest value is. With no axis, in the flattened tensor."""
    return apply("argmax", _extreme, x, kind="max", axis=_axis("argmax", axis), keepdims=bool(keepdims))


def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Where the first smallest value is. With no axis, in the flattened tensor."""
    return apply("argmin", _extreme, x, kind="min", axis=_axis("argmin", axis), keepdims=bool(keepdims))


def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """The running sum. With no axis, of the flattened tensor."""
    return apply("cumsum", _running, x, kind="sum", axis=_axis("cumsum", axis))


def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """The running product. With no axis, of the flattened tensor."""
    return apply("cumprod", _running, x, kind="prod", axis=_axis("cumprod", axis))


def softmax(x: Operand, axis: Axes = -1) -> Tensor:
    """exp(x), scaled to add up to 1 along the axis."""
    return apply("softmax", _softmax, x, axis=axes("softmax", axis), log=False)


def log_softmax(x: Operand, axis: Axes = -1) -> Tensor:
    """The logarithm of softmax, without its underflow."""
    return apply("log_softmax", _softmax, x, axis=axes("log_softmax", axis), log=True)


def topk(x: Operand, k: int, axis: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The k largest or smallest values and their indices, best first. Ties go to the lower index."""
    k, axis = whole("topk", "k", k), whole("topk", "axis", axis)
    values, indices = apply_many("topk", ir.topk, x, k=k, axis=axis, largest=bool(largest))
    return values, indices


def sort(x: Operand, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The values in order. NaN is the largest."""
    return apply_many("sort", _sorted, x, axis=_axis("sort", axis), descending=bool(descending))[0]


def argsort(x: Operand, axis: int | None = -1, descending: bool = False) -> Tensor:
    """The indices that sort. Equal values keep their order."""
    return apply_many("argsort", _sorted, x, axis=_axis("argsort", axis), descending=bool(descending))[1]


def _axis(name: str, axis: int | None) -> int | None:
    return None if axis is None else whole(name, "axis", axis)


def _along(x: Node, axis: int | None) -> tuple[Node, int]:
    return (ir.reshape(x, [x.size]), 0) if axis is None else (x, ir.normal_axis(axis, x.ndim))


def _wide(x: Node) -> Node:
    return x if x.dtype.kind == "f" or x.dtype == UINT64 else ir.cast(x, INT64)


def _reduction(name: str, x: Operand, axis: Axes, keepdims: bool) -> Tensor:
    return apply(name, _reduced, x, kind=name, axis=axes(name, axis), keepdims=bool(keepdims))


def _reduced(x: Node, kind: str, axis: Axes, keepdims: bool) -> Node:
    if kind in ("any", "all"):
        return ir.reduce("max" if kind == "any" else "min", ir.cast(x, BOOL), axis, keepdims)
    if kind in ("sum", "prod", "mean"):
        return ir.reduce(kind, floating(x) if kind == "mean" else _wide(x), axis, keepdims)
    if product(x.shape[reduced] for reduced in ir.normal_axes(axis, x.ndim)) == 0:
        raise InputError(f"shape {x.shape} has no values to choose from.")
    return ir.reduce(kind, x, axis, keepdims)


def _variance(x: Node, axis: Axes, keepdims: bool, ddof: int) -> Node:
    x = floating(x)
    centred = x - ir.reduce("mean", x, axis, True)
    if not ddof:
        return ir.reduce("mean", centred * centred, axis, keepdims)
    count = product(x.shape[reduced] for reduced in ir.normal_axes(axis, x.ndim))
    return ir.reduce("sum", centred * centred, axis, keepdims) / maximum(count - ddof, 0)


def _extreme(x: Node, kind: str, axis: int | None, keepdims: bool) -> Node:
    result = ir.arg_reduce(kind, *_along(x, axis), keepdims)
    return ir.reshape(result, [1] * x.ndim) if keepdims and axis is None else result


def _running(x: Node, kind: str, axis: int | None) -> Node:
    return ir.scan(kind, *_along(_wide(x), axis))


def _softmax(x: Node, axis: Axes, log: bool) -> Node:
    return ir.softmax(floating(x), axis, log)


def _sorted(x: Node, axis: int | None, descending: bool) -> tuple[Node, Node]:
    x, axis = _along(x, axis)
    return ir.topk(x, int(x.shape[axis]), axis, descending)
