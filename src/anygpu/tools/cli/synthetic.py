"""Plausible inputs for timing a model without data."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.frontends.source import TensorInfo
from anygpu.graph.dtypes import FLOAT32, INT32_MAX, UINT8, Array
from anygpu.support.display import shape_text
from anygpu.tools.cli.inputs import Feeds

Shape = tuple[int, ...]

_PAST_TOKENS = 128


def synthesise_missing(
    feeds: Feeds,
    inputs: Sequence[TensorInfo],
    shape_options: Sequence[str],
    ranges: Mapping[str, tuple[int, int]] | None = None,
) -> None:
    """Add an array and a note for each input that has none. A dimension's name has one size in all of them."""
    shapes, sizes = _parse(shape_options, inputs)
    for info in inputs:
        if info.name in feeds.arrays:
            if info.name in shapes:
                raise InputError(f"input {quoted(info.name)} has both a file and a --shape.")
            shapes[info.name] = feeds.arrays[info.name].shape
        for dimension, size in zip(info.shape or (), shapes.get(info.name, ())):
            if isinstance(dimension, str) and dimension != "?" and sizes.setdefault(dimension, size) != size:
                raise InputError(f"dimension {quoted(dimension)} is given as both {sizes[dimension]} and {size}.")
    past = _size_decoding(inputs, shapes, sizes)
    for info in inputs:
        if info.name not in feeds.arrays:
            shape = shapes[info.name] if info.name in shapes else _guess_shape(info, sizes, ranges or {})
            if math.prod(max(size, 1) for size in shape) > INT32_MAX:
                raise InputError(f"input {quoted(info.name)} would have shape {shape_text(shape)}, which is too large.")
            feeds.arrays[info.name], kind = _values(info, shape, past)
            feeds.notes[info.name] = f"synthetic, {kind} of shape {shape_text(shape)}"


def _parse(options: Sequence[str], inputs: Sequence[TensorInfo]) -> tuple[dict[str, Shape], dict[str, int]]:
    """Whole shapes by input, and sizes by dimension."""
    names = [info.name for info in inputs]
    dimensions = {size: None for info in inputs for size in info.shape or () if isinstance(size, str) and size != "?"}
    shapes: dict[str, Shape] = {}
    sizes: dict[str, int] = {}
    for option in options:
        name, _, text = option.rpartition("=")
        parts = text.lower().replace(",", "x").split("x")
        if not all(part.isdecimal() and len(part) < 19 for part in parts) or not (name or len(names) == 1):
            raise InputError(f"--shape is {quoted(option)}. Expected INPUT=1x3x224x224 or DIMENSION=128.")
        if not name or name in names:
            shapes[name or names[0]] = tuple(map(int, parts))
        elif name not in dimensions:
            choices = ", ".join(map(quoted, [*names, *dimensions]))
            raise InputError(f"--shape names {quoted(name)}, but the model's inputs and dimensions are {choices}.")
        elif len(parts) > 1:
            raise InputError(f"--shape is {quoted(option)}, but {quoted(name)} is a dimension, and takes one number.")
        else:
            sizes[name] = int(parts[0])
    return shapes, sizes


def _size_decoding(inputs: Sequence[TensorInfo], shapes: dict[str, Shape], sizes: dict[str, int]) -> int | None:
    """A language model gets one step of generating, unless told otherwise. Returns the length of its caches."""
    declared = {info.name: info.shape or () for info in inputs}
    tokens = declared.get("input_ids", ())
    cache = next((name for name, shape in declared.items() if name.startswith("past") and len(shape) == 4), None)
    if cache is None or len(tokens) != 2:
        return None

    def settled(name: str, axis: int, usual: int) -> int:
        size = shapes.get(name, declared[name])[axis]
        return size if isinstance(size, int) else usual if size == "?" else sizes.setdefault(size, usual)

    for name in ("input_ids", cache):
        if len(shapes.get(name, declared[name])) != len(declared[name]):
            return None
    length, past = settled("input_ids", 1, 1), settled(cache, 2, _PAST_TOKENS)
    if len(declared.get("attention_mask", ())) == 2 and "attention_mask" not in shapes:
        settled("attention_mask", 1, past + length)
    return past


def _guess_shape(info: TensorInfo, sizes: dict[str, int], ranges: Mapping[str, tuple[int, int]]) -> Shape:
    if info.shape is None:
        raise InputError(f"the model does not give the shape of input {quoted(info.name)}. Give it with --shape.")
    if len(info.shape) == 4:
        usual = [1, 224, 224, 3] if info.shape[-1] in (1, 3, 4) else [1, 3, 224, 224]
    else:
        usual = [1] + [128] * (len(info.shape) - 1)
    for axis, size in enumerate(info.shape):
        if span := ranges.get(f"{info.name}[{axis}]") or ranges.get(str(size)):
            usual[axis] = min(max(usual[axis], span[0]), span[1])
    return tuple(
        size if isinstance(size, int) else guess if size == "?" else sizes.setdefault(size, guess)
        for size, guess in zip(info.shape, usual)
    )


def _values(info: TensorInfo, shape: Shape, past: int | None) -> tuple[Array, str]:
    dtype, name = FLOAT32 if info.dtype is None else info.dtype, info.name.lower()
    random = np.random.default_rng(0)
    if past is not None and name in ("position_ids", "cache_position") and shape:
        return np.broadcast_to(np.arange(past, past + shape[-1]), shape).astype(dtype), f"positions from {past}"
    if "mask" not in name:
        if dtype.kind == "f":
            return random.random(shape, dtype=np.float32).astype(dtype), "random values from 0 to 1"
        if dtype == UINT8:
            return np.asarray(random.integers(256, size=shape, dtype=np.uint8)), "random bytes"
        if "type" in name or "segment" in name:
            return np.zeros(shape, dtype), "zeros"
    # One is in range for nearly every table, and a valid length too.
    return np.ones(shape, dtype), "ones"
