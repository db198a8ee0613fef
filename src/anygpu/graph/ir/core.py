"""`emit`, which makes every node and folds what is already known."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from anygpu import limits
from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.graph import Node, expr, inverse
from anygpu.graph.dtypes import FLOAT32, INT64, UINT64, Array, DType, format_of
from anygpu.graph.expr import Dim, Int, Shape, same_shape
from anygpu.graph.expr.index import high, low, may_be_zero
from anygpu.graph.ir.budget import charge, require_foldable
from anygpu.graph.ir.reads import Pin, value_of
from anygpu.graph.reference import evaluate, evaluate_node

# Results up to this many elements are folded at once, so that passes see them as plain constants.
_FOLD_NOW = 4096
# So is the end of a chain of this many larger ones, as each link that is used is computed from the chain's start.
_LONGEST_UNFOLDED = 64
# A broadcast larger than this costs less to compute on the GPU than to store.
_FOLD_EXPANSION = 65536
_LARGEST_SHAPE = 8
_ARITHMETIC = {"elementwise", "matmul", "conv", "conv_transpose", "reduce", "scan", "softmax", "normalize", "attention"}

Operand: TypeAlias = Node | Int | float | Array


def placeholder(name: str, shape: Shape, dtype: DType, pin: Pin, stored: DType | None = None) -> Node:
    """`stored` is the dtype on the GPU, for an input that is there already."""
    if 0 in shape:
        limits.require_axes([expr.example(size) for size in shape], f"input {quoted(name)}")
        return constant(np.zeros(tuple(map(int, shape)), dtype))
    return Node("input", (), shape, dtype, {"name": name, "pin": pin, "stored": stored}, False)


def constant(value: Any, dtype: DType | None = None) -> Node:
    try:
        array = np.asarray(value, dtype)
    except OverflowError:
        raise InputError(f"{dtype} cannot hold the value {value}.") from None
    return Node("constant", (), array.shape, array.dtype, {"value": array}, True)


class Stored(Protocol):
    def read(self, start: int, count: int) -> Array: ...


def external(stored: Stored, shape: Shape, dtype: DType) -> Node:
    """A constant that stays in its file, and is read each time that its bytes are needed."""
    return Node("external", (), shape, dtype, {"stored": stored, "start": 0}, True)


def sizes(values: Any, dtype: DType = INT64) -> Node:
    """A small integer tensor whose elements may be symbolic, such as a shape."""
    array = np.array(values, object)
    if not any(isinstance(size, Int) for size in array.flat):
        return constant(np.array([int(size) % 2**64 for size in array.flat], UINT64).reshape(array.shape).astype(dtype))
    return Node("sizes", (), array.shape, dtype, {"value": array}, False)


def as_tensor(value: Operand, like: DType | None = None) -> Node:
    """Python numbers take the dtype `like` where it can hold their kind."""
    if isinstance(value, Node):
        return value
    if isinstance(value, Int):
        return sizes(value, like if like is not None and like.kind in "iu" else INT64)
    if isinstance(value, np.ndarray | np.generic):
        return constant(value)
    if like is not None and (like.kind == "f" or (like.kind in "iu" and not isinstance(value, float))):
        return constant(value, like)
    return constant(value, FLOAT32 if isinstance(value, float) else None)


def emit(op: str, inputs: Sequence[Node], shape: Iterable[Dim], dtype: DType, **attrs: Any) -> Node:
    """Make a node, or whatever simpler thing it comes to."""
    shape = tuple(size if isinstance(size, Int) else int(size) for size in shape)
    charge(op, shape)
    if not all(size > 0 for size in shape):
        if any(size < 0 for size in shape):
            raise InputError(f"{op}: the result would have a negative size, in shape {shape}.")
        empty = np.zeros([int(size) for size in shape], dtype)
        return constant(empty)
    if format_of(dtype) is not None and op in _ARITHMETIC and attrs.get("function") != "where":
        raise UnsupportedError(f"{attrs.get('function', op)} cannot compute in {dtype}. Cast to float32 first.")
    if op in _VIEWS and (simpler := _VIEWS[op](inputs[0], shape, attrs)) is not None:
        return simpler
    static = not any(isinstance(size, Int) for size in (*shape, *_flat(attrs.values())))
    count = expr.product(shape)
    expands = op in ("broadcast", "elementwise", "iota") and static
    expands = expands and count > max([_FOLD_EXPANSION, *(expr.example(x.size) for x in inputs)])
    node = Node(
        op, inputs, shape, dtype, attrs, static and not expands and op != "copy" and all(x.is_constant for x in inputs)
    )
    if node.is_constant and count > _FOLD_NOW:
        require_foldable(shape)
    elif static and count <= _FOLD_NOW and all(x.op in ("constant", "sizes") for x in inputs):
        if node.is_constant:
            return constant(evaluate_node(node, [x.attrs["value"] for x in inputs]))
        if (folded := _fold_sizes(node)) is not None and not _would_wrap(folded):
            return folded
    is_due = node.unfolded > _LONGEST_UNFOLDED and op in _ARITHMETIC | _VIEWS.keys()
    return constant(evaluate([node], {})[0]) if is_due else node


def rebuild(node: Node, inputs: Sequence[Node], shape: Shape | None = None, **changed: Any) -> Node:
    """The same operation on other inputs."""
    return emit(node.op, inputs, node.shape if shape is None else shape, node.dtype, **(node.attrs | changed))


def number_of(x: Node, name: str) -> Any:
    """The one element of a tensor that decides a shape or a setting, as a Python number."""
    if x.size != 1:
        raise InputError(f"{name} must have one element, but has shape {x.shape}.")
    return value_of(x).item()


def scalar_of(x: Node) -> float | None:
    """The number in a constant of one element."""
    if x.op == "constant" and x.attrs["value"].size == 1:
        return x.attrs["value"].item()  # type: ignore[no-any-return]
    return None


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for a tensor of rank {rank}.")
    return int(axis % rank)


def normal_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted and without repeats. None means all."""
    if axes is None:
        return tuple(range(rank))
    return tuple(sorted({normal_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])}))


def _flat(values: Iterable[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, tuple) else (value,))]


def _simplify_reshape(x: Node, shape: Shape, attrs: dict[str, Any]) -> Node | None:
    if same_shape(x.shape, shape):
        return x
    return emit("reshape", x.inputs, shape, x.dtype) if x.op == "reshape" else None


def _simplify_transpose(x: Node, shape: Shape, attrs: dict[str, Any]) -> Node | None:
    if attrs["order"] == tuple(range(x.ndim)):
        return x
    if x.op == "transpose":
        return rebuild(x, x.inputs, shape, order=tuple(x.attrs["order"][axis] for axis in attrs["order"]))
    return None


def _simplify_slice(x: Node, shape: Shape, attrs: dict[str, Any]) -> Node | None:
    """Of a weight in a file, only the rows that are wanted are read."""
    starts, steps = attrs["starts"], attrs["steps"]
    if same_shape(x.shape, shape) and min(steps, default=1) > 0:
        return x
    if not _is_in_file(x) or any(isinstance(size, Int) for size in (*shape, *starts)):
        return None
    if x.op == "slice":
        starts = tuple(first + start * step for first, start, step in zip(x.attrs["starts"], starts, x.attrs["steps"]))
        return rebuild(x, x.inputs, shape, starts=starts, steps=tuple(map(operator.mul, steps, x.attrs["steps"])))
    if x.op == "transpose":
        shape_before, starts, steps = (tuple(v[i] for i in inverse(x.attrs["order"])) for v in (shape, starts, steps))
        return rebuild(x, [emit("slice", x.inputs, shape_before, x.dtype, starts=starts, steps=steps)], shape)
    if steps[0] == 1 and shape[0] < x.shape[0]:
        start = x.attrs["start"] + starts[0] * expr.product(x.shape[1:]) * x.dtype.itemsize
        rows = rebuild(x, (), (shape[0], *x.shape[1:]), start=start)
        return emit("slice", [rows], shape, x.dtype, starts=(0, *starts[1:]), steps=steps)
    return None


def _is_in_file(x: Node) -> bool:
    while x.is_constant and x.op in ("slice", "transpose"):
        x = x.inputs[0]
    return x.op == "external"


_VIEWS: dict[str, Callable[[Node, Shape, dict[str, Any]], Node | None]] = {
    "reshape": _simplify_reshape,
    "transpose": _simplify_transpose,
    "broadcast": lambda x, shape, attrs: x if same_shape(x.shape, shape) else None,
    "pad": lambda x, shape, attrs: x if same_shape(x.shape, shape) else None,
    "slice": _simplify_slice,
}


def _truncated(a: Dim, b: Dim) -> Dim:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncated,
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "negative": operator.neg,
    "abs": abs,
    "maximum": expr.maximum,
    "minimum": expr.minimum,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda condition, a, b: a if condition else b,
    "sum": operator.add,
    "prod": operator.mul,
    "max": expr.maximum,
    "min": expr.minimum,
}


def _holds_for_zero(function: str, values: Sequence[Array]) -> bool:
    """Whether folding is right for a count that is 0, though its bounds say otherwise. Expand compares with -1."""
    if function in ("add", "subtract", "multiply", "where") or not any(may_be_zero(x) for v in values for x in v.flat):
        return True
    return function == "equal" and all(not isinstance(x, Int) and x < 0 for x in values[1].flat)


def _would_wrap(x: Node) -> bool:
    """Sizes are exact integers, so arithmetic that leaves its dtype is left to the GPU."""
    if x.op != "sizes" or x.dtype.kind == "b":
        return False
    least, most = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    may_leave = (size for size in x.attrs["value"].flat if not least <= low(size) <= high(size) <= most)
    return not all(least <= size <= most for size in may_leave)


def _fold_sizes(node: Node) -> Node | None:
    """Shape arithmetic, carried out on expressions."""
    values = [x.attrs["value"] for x in node.inputs]
    if node.dtype.kind not in "iub" or any(x.dtype.kind == "f" for x in node.inputs):
        return None
    if node.op in ("reshape", "transpose", "broadcast", "slice", "concat"):
        return sizes(evaluate_node(node, [value.astype(object) for value in values]), node.dtype)
    if node.op == "gather" and all(index.op == "constant" for index in node.inputs[1:]):
        return sizes(evaluate_node(node, values), node.dtype)
    if node.op == "cast" and node.dtype.itemsize >= 4:
        return sizes(values[0], node.dtype)
    if node.op == "reduce" and node.attrs["kind"] in _ON_SIZES and node.size == 1:
        total = functools.reduce(_ON_SIZES[node.attrs["kind"]], values[0].flat)
        return sizes(np.full([1] * node.ndim, total, object), node.dtype)
    if node.op == "elementwise" and node.attrs["function"] in _ON_SIZES:
        # Each comparison records a guard. That suits a shape, but a mask such as `range(n) < count` would fix count.
        if node.dtype.kind == "b" and node.size > _LARGEST_SHAPE:
            return None
        if not _holds_for_zero(node.attrs["function"], values):
            return None
        function = np.frompyfunc(_ON_SIZES[node.attrs["function"]], len(values), 1)
        return sizes(function(*(value.astype(object) for value in values)), node.dtype)
    return None
