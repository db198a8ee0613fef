"""Checks and converts what users pass to operations."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.api.feeds import host_array
from anygpu.api.gaps import require_no_gaps
from anygpu.errors import InputError, quoted
from anygpu.graph.dtypes import FLOAT32, Array, DType, format_of

Axes = int | Sequence[int] | None


def as_array(name: str, value: Any) -> Array:
    """The numbers in `value`, perhaps in its own memory. float64 becomes float32, which is far faster."""
    try:
        array = host_array(value, subject=f"{name}: the array")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name}: a {type(value).__name__} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name}: needs real numbers or booleans, not a {type(value).__name__} of {array.dtype}.")
    dtype = as_dtype(name, array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        return array.astype(dtype)


def as_dtype(name: str, dtype: Any) -> DType:
    try:
        known: DType = np.dtype(dtype)
    except (TypeError, ValueError):
        raise InputError(f"{name}: {quoted(dtype)} is not a dtype.") from None
    if known.kind not in "fiub" or format_of(known) is not None:
        raise InputError(f"{name}: tensors hold real numbers or booleans, not {known}.")
    if known.kind == "f" and known.itemsize > 4:
        return FLOAT32
    return known if known.isnative else known.newbyteorder("=")


def whole(name: str, what: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, np.ndarray):
        require_no_gaps(f"{name}: {what}", value)
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name}: {what} must be an integer, not {_shown(value)}.") from None
    if least is not None and number < least:
        raise InputError(f"{name}: {what} must be at least {least}, not {number}.")
    return number


def wholes(name: str, what: str, value: Any, count: int | None = None, least: int | None = None) -> tuple[int, ...]:
    """Several integers. A single one stands for all `count` of them."""
    values = list(value) if is_sequence(value) else [value] * (count or 1)
    if count is not None and len(values) != count:
        raise InputError(f"{name}: {what} needs {count} integer(s), but has {len(values)}.")
    return tuple(whole(name, what, item, least) for item in values)


def pairs(name: str, what: str, value: Any, count: int) -> tuple[tuple[int, int], ...]:
    """Widths before and after each of `count` axes, from a number, or from a number or a pair for each axis."""
    values = list(value) if is_sequence(value) else [value] * count
    if len(values) != count:
        raise InputError(f"{name}: {what} needs a number or a pair for each of {count} axes, but has {len(values)}.")
    return tuple((before, after) for before, after in (wholes(name, what, item, 2, 0) for item in values))


def axes(name: str, value: Axes) -> tuple[int, ...] | None:
    return None if value is None else wholes(name, "axis", value)


def real(name: str, what: str, value: Any) -> float:
    if not isinstance(value, numbers.Real | np.bool_):
        raise InputError(f"{name}: {what} must be a number, not {_shown(value)}.")
    return float(value)


def one_of(name: str, what: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name}: {what} must be {' or '.join(map(quoted, choices))}, not {_shown(value)}.")
    return value


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def listed(value: Any) -> list[Any]:
    return list(value) if is_sequence(value) else [value[()] if isinstance(value, np.ndarray) else value]


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    return str(value) if value is None or isinstance(value, numbers.Number) else f"a {type(value).__name__}"
