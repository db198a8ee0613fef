"""The ranges that a caller declares for a model's dimensions."""

import difflib
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.frontends import Source, TensorInfo
from anygpu.graph.dtypes import INT32_MAX
from anygpu.runtime.engine.tracing import Axis, Example, Open, typical_size

# What `load` and `export` take. A key names a dimension, or several that are always equal.
SizeRanges: TypeAlias = Mapping[str, int | Sequence[int]] | Mapping[str | tuple[str, ...], int | Sequence[int]]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
# A size for each dimension.
Point: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Dimension:
    """Axes that have one size. If it is not `is_declared`, its range is only where compiling starts."""

    name: str
    axes: tuple[Axis, ...]
    low: int
    high: int
    is_declared: bool = True


@dataclass(frozen=True)
class Sizes:
    """Every open dimension of some inputs."""

    inputs: tuple[TensorInfo, ...]
    dimensions: tuple[Dimension, ...]

    def shapes_at(self, point: Point) -> dict[str, tuple[int, ...]]:
        given = {axis: size for dimension, size in zip(self.dimensions, point) for axis in dimension.axes}
        return {
            info.name: tuple(int(given.get((info.name, axis), size)) for axis, size in enumerate(info.shape or ()))
            for info in self.inputs
        }

    def examples_at(self, point: Point) -> dict[str, Example]:
        shapes = self.shapes_at(point)
        return {info.name: Example(shapes[info.name], np.dtype(info.dtype)) for info in self.inputs}

    def point_of(self, shapes: Shapes) -> Point | None:
        """None where the axes of one dimension differ."""
        point = []
        for dimension in self.dimensions:
            size, *others = {shapes[name][axis] for name, axis in dimension.axes}
            if others:
                return None
            point.append(size)
        return tuple(point)

    def includes(self, point: Point) -> bool:
        return all(x.low <= size <= x.high for size, x in zip(point, self.dimensions) if x.is_declared)

    def volume(self, point: Point) -> int:
        """What classes of size are ordered by."""
        return math.prod(max(size, 1) for size, x in zip(point, self.dimensions) if x.is_declared and x.low < x.high)

    def opened(self, point: Point, typical: Point | None = None) -> dict[Axis, Open]:
        """The symbols for a trace at a point. Kernels are chosen for it, or for the declared sizes in `typical`."""
        return {
            axis: Open(symbol_name(number), max(usual, 1 if x.is_declared else size, 1), x.is_declared)
            for number, (x, size, usual) in enumerate(zip(self.dimensions, point, typical or point))
            if not (x.is_declared and x.low == size == x.high)
            for axis in x.axes
        }

    def typical(self, point: Point) -> Point:
        """For a point that has no class."""
        return tuple(typical_size(size, x.axes[0][1]) for size, x in zip(point, self.dimensions))

    def text(self, point: Point) -> str:
        return ", ".join(f"{quoted(x.name)} = {size}" for x, size in zip(self.dimensions, point))


def symbol_name(number: int) -> str:
    """That of a dimension, in every plan."""
    return f"s{number}"


def open_axes(inputs: Sequence[TensorInfo]) -> dict[Axis, str]:
    """Each under the file's name for it, or else as in "image[2]"."""
    return {
        (info.name, axis): size if isinstance(size, str) and size != "?" else f"{info.name}[{axis}]"
        for info in inputs
        for axis, size in enumerate(info.shape or ())
        if isinstance(size, str) or (info.resizable_batch and axis == 0)
    }


def declared_sizes(source: Source, ranges: SizeRanges, example: Shapes | None = None) -> Sizes:
    """Checks a caller's `sizes`. One that they leave out starts at its size in the `example`, or a usual one."""
    if not isinstance(ranges, Mapping):
        raise InputError(f'sizes must be a dict, such as {{"batch": (1, 64)}}, not {type(ranges).__name__}.')
    inputs = (*source.inputs, *(info for info in source.optional_inputs if info.name in (example or ())))
    for info in inputs:
        if not info.is_tensor or info.shape is None or info.dtype is None:
            raise InputError(f"sizes needs tensors of known rank and dtype, but input {quoted(info.name)} is not one.")
    # An input that the chosen outputs do not need may still be named.
    names, read = open_axes((*inputs, *source.unused_inputs)), open_axes(inputs)
    dimensions, taken = [], set[str]()
    for key, value in ranges.items():
        own = dict.fromkeys(_named(spelling, names, source) for spelling in (key if isinstance(key, tuple) else [key]))
        if not own:
            raise InputError("sizes has a key that names no dimension.")
        if twice := taken & own.keys():
            raise InputError(f"sizes gives dimension {quoted(min(twice))} twice.")
        taken |= own.keys()
        low, high = _range(name := next(iter(own)), value)
        if axes := tuple(axis for axis, label in read.items() if label in own):
            dimensions.append(Dimension(name, axes, low, high))
    sizes = Sizes(inputs, (*dimensions, *_left_out(inputs, {k: v for k, v in read.items() if v not in taken}, example)))
    for name, shape in sizes.shapes_at(tuple(x.high for x in sizes.dimensions)).items():
        if math.prod(shape) > INT32_MAX:
            raise InputError(f"sizes lets input {quoted(name)} reach shape {shape}, which has over 2³¹ elements.")
    return sizes


def _left_out(inputs: Sequence[TensorInfo], names: Mapping[Axis, str], example: Shapes | None) -> Iterator[Dimension]:
    stated = {info.name: info.shape or () for info in inputs}
    for name in dict.fromkeys(names.values()):
        axes = tuple(axis for axis, label in names.items() if label == name)
        port, axis = axes[0]
        size = (example or stated)[port][axis]
        size = size if isinstance(size, int) else typical_size(1, axis)
        yield Dimension(name, axes, size, size, is_declared=False)


def _named(spelling: object, names: Mapping[Axis, str], source: Source) -> str:
    known = list(dict.fromkeys(names.values()))
    if isinstance(spelling, str) and spelling in known:
        return spelling
    if match := re.fullmatch(r"(.*)\[([0-9]{1,9})\]", str(spelling), re.DOTALL):
        port, axis = source.aliases.get(match[1], match[1]), int(match[2])
        if (port, axis) in names:
            return names[port, axis]
        for info in source.inputs:
            if info.name == port and info.shape and axis < len(info.shape):
                raise InputError(f"sizes names {quoted(spelling)}, but the model fixes that at {info.shape[axis]}.")
    close = difflib.get_close_matches(str(spelling), known, 1)
    listing = f"Its open dimensions are {', '.join(map(quoted, known))}." if known else "All its sizes are fixed."
    hint = f" Did you mean {quoted(close[0])}?" if close else ""
    raise InputError(f"sizes names {quoted(spelling)}, but the model has no such dimension. {listing}{hint}")


def _range(name: str, value: object) -> tuple[int, int]:
    ends = value if isinstance(value, tuple | list) else (value, value)
    problem = InputError(
        f"sizes gives {quoted(name)} as {value!r}. Expected a whole number, or a pair (least, most) "
        f"with 0 <= least <= most <= {INT32_MAX}."
    )
    try:
        low, high = map(operator.index, ends)
    except (TypeError, ValueError):
        raise problem from None
    if any(isinstance(end, bool) for end in ends) or not 0 <= low <= high <= INT32_MAX:
        raise problem
    return low, high
