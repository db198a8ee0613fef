"""Python's arithmetic, as a program applies it to sizes and to the results of `item()`."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from anygpu.errors import InputError
from anygpu.frontends.common import greater, greater_equal, not_equal, size_in
from anygpu.frontends.torch.values import Scalar, operand
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, FLOAT64, INT64
from anygpu.graph.expr import Dim, Int, maximum, minimum

_LARGEST_SHIFT = 64


def as_size(value: Scalar) -> Dim:
    """A number that comes from data is read back."""
    return size_in(ir.cast(value, INT64)) if isinstance(value, Node) else value  # type: ignore[return-value]


def as_number(value: Scalar) -> Any:
    """The plan is specialised on it."""
    return (
        ir.number_of(value, "a setting") if isinstance(value, Node) else int(value) if isinstance(value, Int) else value
    )


def _is_float(value: Scalar) -> bool:
    return isinstance(value, float) or (isinstance(value, Node) and value.dtype.kind == "f")


def _function(plain: Callable[..., Any], traced: Callable[..., Node] | str, gives_float: bool = False) -> Any:
    """Sizes stay expressions for as long as only integers are involved."""
    on_nodes = functools.partial(ir.elementwise, traced) if isinstance(traced, str) else traced

    def apply(*values: Scalar) -> Any:
        is_float = gives_float or any(map(_is_float, values))
        if not any(isinstance(x, Node) or (is_float and isinstance(x, Int)) for x in values):
            return plain(*values)
        return on_nodes(*(operand(x, FLOAT64 if is_float else INT64) for x in values))

    return apply


def _whole(plain: Callable[[float], int], row: str | None) -> Callable[[Scalar], Scalar]:
    def apply(x: Scalar) -> Scalar:
        if isinstance(x, Node):
            return ir.cast(ir.elementwise(row, x) if row and _is_float(x) else x, INT64)
        return x if isinstance(x, Int) else plain(x)

    return apply


def _logical(plain: Callable[[Any, Any], Any], row: str) -> Callable[[Scalar, Scalar], Scalar]:
    def apply(a: Scalar, b: Scalar) -> Any:
        if not isinstance(a, Node) and not isinstance(b, Node):
            return plain(as_number(a), as_number(b))
        is_truth = all(isinstance(x, bool) or (isinstance(x, Node) and x.dtype == BOOL) for x in (a, b))
        return ir.elementwise(row, *(operand(x, BOOL if is_truth else INT64) for x in (a, b)))

    return apply


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, float) or isinstance(exponent, float):
        return base**exponent
    if not abs(exponent := int(exponent)) <= _LARGEST_SHIFT:
        raise InputError(f"a size is raised to the power {exponent}.")
    return math.prod([base] * exponent) if exponent >= 0 else int(base) ** exponent


def _chosen(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return ir.where(condition, a, b) if isinstance(condition, Node) else a if condition else b


def _extreme(on_floats: Callable[..., Any], on_sizes: Callable[..., Dim], row: str) -> Any:
    return _function(lambda a, b: on_floats(a, b) if _is_float(a) or _is_float(b) else on_sizes(a, b), row)


_add = _function(operator.add, "add")

# By the name of the function in `operator`, `math` or `torch`.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": _function(operator.sub, "subtract"),
    "mul": _function(operator.mul, "multiply"),
    "truediv": _function(operator.truediv, "divide", gives_float=True),
    "floordiv": _function(operator.floordiv, ir.floor_divide),
    "mod": _function(operator.mod, "mod"),
    "pow": _function(_power, "power"),
    "neg": _function(operator.neg, "negative"),
    "pos": lambda x: x,
    "abs": _function(abs, "abs"),
    "lshift": _function(lambda a, b: a * _power(2, b), "left_shift"),
    "rshift": _function(lambda a, b: a // _power(2, b), "right_shift"),
    "eq": _function(operator.eq, "equal"),
    "ne": _function(lambda a, b: not a == b, not_equal),  # noqa: SIM201
    "lt": _function(operator.lt, "less"),
    "le": _function(operator.le, "less_equal"),
    "gt": _function(operator.gt, greater),
    "ge": _function(operator.ge, greater_equal),
    "and_": _logical(operator.and_, "and"),
    "or_": _logical(operator.or_, "or"),
    "xor": _logical(operator.xor, "xor"),
    "not_": _function(operator.not_, lambda x: ir.equal(x, 0)),
    "ceil": _whole(math.ceil, "ceil"),
    "floor": _whole(math.floor, "floor"),
    "round": _whole(round, "round"),
    "trunc": _whole(math.trunc, None),
    "sym_float": _function(float, lambda x: x, gives_float=True),
    "sym_ite": _chosen,
    "sym_max": _extreme(max, maximum, "maximum"),
    "sym_min": _extreme(min, minimum, "minimum"),
    "sym_sum": lambda terms: functools.reduce(_add, terms),
    "sym_sqrt": _function(math.sqrt, "sqrt", gives_float=True),
    "sym_log2": _function(math.log2, "log2", gives_float=True),
}
FUNCTIONS |= {"sym_int": FUNCTIONS["trunc"], "sym_not": FUNCTIONS["not_"]}
FUNCTIONS["cast_symbool_to_symint_guardless"] = FUNCTIONS["trunc"]


def function_named(name: str) -> Callable[..., Any] | None:
    return FUNCTIONS.get(name.removeprefix("_"))
