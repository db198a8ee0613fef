"""Checks a caller's inputs against a model's, and converts them."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from anygpu.api.gaps import require_no_gaps
from anygpu.errors import InputError, quoted
from anygpu.frontends import Source, TensorInfo
from anygpu.frontends.containers import item_name
from anygpu.graph.dtypes import FLOAT32, Array, DType, format_of

_KINDS = {"f": "floating-point numbers", "i": "integers", "u": "integers", "b": "booleans"}

_Fed = TypeVar("_Fed")


def checked_feeds(source: Source, feeds: Mapping[str, Any]) -> dict[str, Array]:
    return converted_feeds(source, feeds, converted)


def converted_feeds(
    source: Source, feeds: Mapping[str, Any], convert: Callable[[TensorInfo, Any], _Fed]
) -> dict[str, _Fed]:
    """The feeds that the source reads, under its own names for them."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"run takes a dict from input names to arrays, not {type(feeds).__name__}. Try model(x).")
    feeds = _without_aliases(source.aliases, feeds) if source.aliases else feeds
    arrays = {
        info.name: convert(info, feeds[info.name]) for info in source.inputs if info.name in feeds and info.is_tensor
    }
    if len(arrays) < len(feeds):
        accepted = [info.name for info in (*source.inputs, *source.optional_inputs, *source.unused_inputs)]
        for name in feeds:
            if name not in accepted:
                raise InputError(unknown_name("input", name, [info.name for info in source.inputs]))
        arrays |= {info.name: convert(info, feeds[info.name]) for info in source.optional_inputs if info.name in feeds}
        for info in source.inputs:
            if not info.is_tensor and info.name in feeds:
                arrays |= _contents(info, feeds[info.name], convert)
    if missing := [info for info in source.inputs if info.name not in arrays and not info.is_optional]:
        listing = ", ".join(f"{quoted(info.name)} ({info.dtype}, shape {_shape(info.shape)})" for info in missing)
        raise InputError(f"the model needs a value for input {listing}.")
    return arrays


def unknown_name(what: str, name: object, names: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(name), names, 1)
    hint = f" Did you mean {quoted(close[0])}?" if close else ""
    return f"the model has no {what} {quoted(name)}. Its {what}s are {', '.join(map(quoted, names)) or 'none'}.{hint}"


def require_range(name: str, array: Array, dtype: DType, reason: str = "") -> None:
    if array.size and not np.can_cast(array.dtype, dtype):
        for value in (int(array.min()), int(array.max())):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise InputError(f"input {quoted(name)} holds {value}, which does not fit in {dtype}{reason}.")


def is_torch_tensor(value: Any) -> bool:
    """Told by its interface, so that PyTorch is never imported."""
    return hasattr(value, "requires_grad") and hasattr(value, "detach")


def host_array(value: Any, wanted: DType | None = None, subject: str = "an array") -> Array:
    """`np.asarray`, which also takes PyTorch's tensors on any device, with gradients, or of floats that NumPy lacks.

    Those floats are widened to float32, unless they are of the `wanted` dtype. Masked elements and nulls are an
    InputError, whose message begins with `subject`.
    """
    if type(value) is np.ndarray:
        return value
    if is_torch_tensor(value):
        tensor = value.detach().cpu()
        name = str(tensor.dtype).rpartition(".")[2]
        if not name.startswith(("bfloat", "float8")):
            return np.asarray(tensor.numpy(force=True))
        widened = np.asarray(tensor.float().numpy(force=True))
        return widened.astype(wanted) if wanted is not None and wanted.name == name else widened
    if _is_nested(value):
        return np.asarray([host_array(item, wanted, subject) for item in value])
    require_no_gaps(subject, value)
    array = np.asanyarray(value)
    if array is not value:
        # A variable of a netCDF file, for one, shows its mask only once it is read.
        require_no_gaps(subject, array)
    return np.asarray(array)


def _is_nested(value: Any) -> bool:
    """Whether this is a sequence of more than plain numbers. NumPy would drop the masks of its items."""
    if not isinstance(value, Sequence) or isinstance(value, str | memoryview) or hasattr(value, "__array__"):
        return False
    return not all(issubclass(kind, int | float | np.generic) for kind in set(map(type, value)))


def converted(info: TensorInfo, value: Any) -> Array:
    try:
        array = value if type(value) is np.ndarray else host_array(value, info.dtype, f"input {quoted(info.name)}")
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {quoted(info.name)} is not an array of numbers: {error}") from error
    dtype = array.dtype.newbyteorder("=") if info.dtype is None else info.dtype
    if format_of(dtype) is not None:
        require_kind(info, array.dtype)
    elif array.dtype != dtype or dtype.kind not in _KINDS:
        # Python's numbers carry no dtype, so [1, 2] is as good as [1.0, 2.0].
        untyped = not hasattr(value, "dtype") and ((array.dtype.kind in "iu" and dtype.kind == "f") or not array.size)
        if array.dtype.kind not in _KINDS:
            found = (
                f"holds {array.dtype} values"
                if hasattr(value, "dtype")
                else f"is a {type(value).__name__} of non-numbers"
            )
            raise InputError(f"input {quoted(info.name)} {found}, but the model takes {info.dtype or 'numbers'}.")
        if not untyped:
            require_kind(info, array.dtype)
        if dtype.kind in "iu":
            require_range(info.name, array, dtype)
        array = array.astype(dtype)
    require_shape(info, array.shape)
    return array


def require_kind(info: TensorInfo, dtype: DType) -> None:
    if info.dtype is None or dtype == info.dtype:
        return
    # Rounding to so few bits is the caller's decision.
    if format_of(info.dtype) is not None or _KINDS.get(dtype.kind) != _KINDS[info.dtype.kind]:
        raise InputError(
            f"input {quoted(info.name)} has dtype {dtype}, but the model takes {info.dtype}. "
            f'If the values are right as they are, pass array.astype("{info.dtype}").'
        )


def require_shape(info: TensorInfo, shape: tuple[int, ...]) -> None:
    if info.shape is None:
        return
    accepted = ("?", *info.shape[1:]) if info.resizable_batch else info.shape
    if not _fits(shape, accepted):
        raise InputError(
            f"input {quoted(info.name)} has shape {shape}, but the model takes {_shape(info.shape)}."
            + _shape_hint(shape, accepted)
        )


def _contents(info: TensorInfo, value: Any, convert: Callable[[TensorInfo, Any], _Fed]) -> dict[str, _Fed]:
    """The tensors that stand for a sequence or an optional."""
    if value is None and info.is_optional:
        return {}
    if not info.is_sequence:
        return {info.name: convert(info, value)}
    if not isinstance(value, list | tuple):
        raise InputError(f"input {quoted(info.name)} is a sequence: pass a list of arrays, not {type(value).__name__}.")
    dtype = info.dtype if info.dtype is not None else host_array(value[0]).dtype if value else FLOAT32
    # Exporters declare the shape of one item where the others differ, and ONNX Runtime lets that pass.
    items = {
        item_name(info, place): convert(TensorInfo(f"{info.name}[{place}]", dtype, None), item)
        for place, item in enumerate(value)
    }
    return {info.name: convert(TensorInfo(info.name, dtype, None), np.zeros(0, dtype)), **items}


def _without_aliases(aliases: Mapping[str, str], feeds: Mapping[str, Any]) -> dict[str, Any]:
    spellings: dict[str, str] = {}
    for name in feeds:
        if (first := spellings.setdefault(aliases.get(name, name), name)) != name:
            raise InputError(f"{quoted(first)} and {quoted(name)} are the same input. Feed only one of them.")
    return {name: feeds[spelling] for name, spelling in spellings.items()}


def _fits(shape: Sequence[int], declared: Sequence[int | str]) -> bool:
    return len(shape) == len(declared) and all(isinstance(b, str) or a == b for a, b in zip(shape, declared))


def _shape(declared: Sequence[int | str] | None) -> str:
    if declared is None:
        return "unknown"
    sizes = [quoted(size)[1:-1] for size in declared]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def _shape_hint(shape: tuple[int, ...], declared: Sequence[int | str]) -> str:
    if _fits((1, *shape), declared):
        return "\nIt lacks the batch axis: try array[None]."
    if len(shape) == 4:
        for order, layout in (((0, 3, 1, 2), "last"), ((0, 2, 3, 1), "first")):
            if _fits([shape[axis] for axis in order], declared):
                return f"\nIt looks channels-{layout}: try array.transpose{order}."
    return ""
