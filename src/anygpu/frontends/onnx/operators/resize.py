"""Resize and Upsample.

Nearest pixels come from exact fractions. A scale such as 0.6 is stored as a float32 that is not 3/5, though, and where
the two would pick different pixels, ONNX Runtime's float32 arithmetic decides, since models were checked with it.
For that reason it also gives the sizes that scales lead to, and the coordinates of the other modes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_size, require_table
from anygpu.graph.dtypes import FLOAT32, Array, highest, lowest
from anygpu.graph.expr import Dim, example, same
from anygpu.graph.ir import Taps
from anygpu.graph.ir.resize import Rounding, nearest_positions

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Policy: TypeAlias = Literal["stretch", "not_larger", "not_smaller"]
Transform: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_HALF = Fraction(1, 2)
# ONNX Runtime takes a coordinate this close to a half for a tie.
_TIE = 1e-6
_ROUNDINGS: dict[Rounding, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    """How one axis changes. A `scale` of None is the ratio of the sizes, and a float is a float32 from the file."""

    size: Dim
    target: Dim
    scale: Fraction | float | None = None
    # The region that tf_crop_and_resize takes, as fractions of the axis.
    start: float = 0.0
    end: float = 1.0

    @property
    def ratio(self) -> float:
        return float(np.float32(int(self.target) / int(self.size) if self.scale is None else float(self.scale)))

    def whole_factor(self) -> int | None:
        factor = example(self.target) // example(self.size)
        return factor if self.scale in (None, factor) and self.target == self.size * factor else None

    def nearest(self, transform: Transform, rounding: Rounding) -> Array:
        """The input that each output rounds to, which may lie outside."""
        stored, meant = (
            nearest_positions(*self._line(transform, read), int(self.target), rounding)
            for read in (Fraction, _simplest)
        )
        if (stored == meant).all():
            return stored
        rounded = _ROUNDINGS[rounding](self.coordinates(transform).astype(np.float64))
        return np.where(rounded == meant, meant, stored)

    def _line(self, transform: Transform, read: Callable[[float], Fraction]) -> tuple[Fraction, Fraction]:
        """The first output's coordinate, and the distance between outputs. `read` makes a fraction of a float32."""
        size, target = int(self.size), int(self.target)
        if transform in ("tf_crop_and_resize", "align_corners"):
            start, end = (read(fraction) * (size - 1) for fraction in (self.start, self.end))
            if target > 1:
                return start, (end - start) / (target - 1)
            return Fraction(0) if transform == "align_corners" else (start + end) / 2, Fraction(0)
        step = 1 / (read(self.scale) if isinstance(self.scale, float) else self.scale or Fraction(target, size))
        if transform == "asymmetric" or (transform == "pytorch_half_pixel" and target == 1):
            return Fraction(0), step
        if transform == "half_pixel_symmetric":
            return (size - 1 - step * (target - 1)) / 2, step
        return step / 2 if transform == "tf_half_pixel_for_nn" else step / 2 - _HALF, step

    def coordinates(self, transform: Transform) -> Array:
        """Where in the input each output lies."""
        size, target, scale = int(self.size), int(self.target), self.ratio
        require_table(target)
        outputs: NDArray[np.floating] = np.arange(target, dtype=np.float32)
        if transform == "asymmetric":
            return outputs / scale
        if transform == "tf_half_pixel_for_nn":
            return (outputs + 0.5) / scale
        if transform == "tf_crop_and_resize":
            if target == 1:
                return outputs + 0.5 * (self.start + self.end) * (size - 1)
            inside = outputs * (self.end - self.start) * (size - 1) / (target - 1)
            return np.asarray(inside + self.start * np.float32(size - 1))
        if target == 1 and transform in ("align_corners", "pytorch_half_pixel"):
            return outputs
        if transform == "align_corners":
            return outputs * (size - 1) / (target - 1)
        if transform == "half_pixel_symmetric":
            # A scale that gives no whole number of outputs leaves a margin, which this form shares out.
            offset = size / 2 * (1 - target / (np.float32(scale) * size))
            return np.asarray(float(offset) + (np.arange(target) + 0.5) / scale - 0.5, FLOAT32)
        return (outputs + 0.5) / scale - 0.5


def _simplest(number: float) -> Fraction:
    """A short fraction that rounds to this float32."""
    candidates = (Fraction(number).limit_denominator(1 << bits) for bits in range(1, 25))
    return next((short for short in candidates if np.float32(float(short)) == number), Fraction(number))


@dataclass(frozen=True)
class _Sampler:
    mode: Mode
    transform: Transform
    rounding: Rounding
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coefficient: float = -0.75

    def taps(self, axis: _Axis) -> Taps | None:
        """None where the axis stays as it is."""
        factor = axis.whole_factor()
        if factor == 1 and (axis.start, axis.end) == (0, 1):
            return None
        if factor and self.transform not in ("align_corners", "tf_crop_and_resize") and not self.exclude_outside:
            # Every input gives the same pattern of outputs, so the size may stay symbolic.
            return ir.periodic_taps(*self._table(_Axis(1, factor)), axis.size)
        return ir.table_taps(*self._table(axis), int(axis.size))

    def _table(self, axis: _Axis) -> tuple[Array, Array | None]:
        if self.mode == "nearest":
            return axis.nearest(self.transform, self.rounding)[None], None
        coordinates = axis.coordinates(self.transform).astype(np.float64)
        squeeze = min(axis.ratio, 1) if self.antialias else 1
        radius = (1 if self.mode == "linear" else 2) / squeeze
        positions, weights = ir.filter_table(coordinates, radius, lambda distance: self._weight(distance * squeeze))
        if self.exclude_outside:
            weights = weights * ((positions >= 0) & (positions < int(axis.size)))
        total = weights.sum(0)
        return positions, weights / np.where(total == 0, 1, total)

    def _weight(self, distance: Array) -> Array:
        if self.mode == "linear":
            return np.asarray(np.maximum(1 - distance, 0))
        a = self.cubic_coefficient
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (distance - 1) * (distance - 2) ** 2
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@operator("Resize", since=11)
def resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    antialias: bool = False,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Node:
    chosen = [ir.normal_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    before = [x.shape[axis] for axis in chosen]
    if sizes is not None and _given(sizes) and not _given(scales):
        changes = _by_sizes(before, sizes, keep_aspect_ratio_policy)
    elif scales is not None and _given(scales) and not _given(sizes):
        changes = _by_scales(before, scales)
    else:
        raise InputError("needs either scales or sizes, and not both.")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops and roi is not None and _given(roi):
        if roi.shape != (2 * len(chosen),):
            raise InputError(f"roi has shape {roi.shape}, but needs a start and an end for {len(chosen)} axes.")
        starts, ends = ir.value_of(roi).reshape(2, -1).tolist()
        if not np.isfinite([*starts, *ends]).all():
            raise InputError(f"roi must be finite, but goes from {starts} to {ends}.")
        changes = [change._replace(start=start, end=end) for change, start, end in zip(changes, starts, ends)]
    sampler = _Sampler(mode, coordinate_transformation_mode, nearest_mode, antialias, exclude_outside, cubic_coeff_a)
    result = _resampled(x, {axis: (change, sampler) for axis, change in zip(chosen, changes)})
    for axis, change in zip(chosen, changes):
        if crops and result.size != 0 and not 0 <= min(change.start, change.end) <= max(change.start, change.end) <= 1:
            below, above = change.nearest("tf_crop_and_resize", "floor"), change.nearest("tf_crop_and_resize", "ceil")
            outside = ((below < 0) | (above >= int(change.size))).reshape((-1,) + (1,) * (x.ndim - axis - 1))
            result = ir.where(outside, ir.cast(ir.constant(extrapolation_value), x.dtype), result)
    return result


@operator("Resize", since=10)
@operator("Upsample", since=7)
def upsample(x: Node, scales: Node, *, mode: Literal["nearest", "linear"] = "nearest") -> Node:
    changes = {
        axis: (change, _Sampler(mode, "asymmetric", "ceil" if change.ratio < 1 else "floor"))
        for axis, change in enumerate(_by_scales(x.shape, scales))
    }
    return _resampled(x, changes)


def _given(x: Node | None) -> bool:
    """An empty tensor stands for an input that is left out."""
    return x is not None and not same(x.size, 0)


def _by_scales(sizes: Sequence[Dim], scales: Node) -> list[_Axis]:
    factors: list[float] = ir.value_of(scales).astype(FLOAT32).reshape(-1).tolist()
    if len(factors) != len(sizes) or not all(0 < factor < np.inf for factor in factors):
        raise InputError(f"scales {factors} must be {len(sizes)} positive numbers.")
    for size, factor in zip(sizes, factors):
        require_size([int(factor * example(size))], "an axis of the result")
    return [
        _Axis(size, size * int(factor) if factor.is_integer() else int(np.float32(factor) * int(size)), factor)
        for size, factor in zip(sizes, factors)
    ]


def _by_sizes(sizes: Sequence[Dim], wanted: Node, policy: Policy) -> list[_Axis]:
    targets = ir.sizes_of(wanted)
    if len(targets) != len(sizes) or any(target < 0 for target in targets):
        raise InputError(f"sizes {targets} must be {len(sizes)} numbers, none of them negative.")
    changes = [_Axis(size, target) for size, target in zip(sizes, targets)]
    if policy == "stretch":
        return changes
    if 0 in sizes:
        raise InputError(f"the empty sizes {tuple(sizes)} have no aspect ratio to keep.")
    scale = (min if policy == "not_larger" else max)(Fraction(int(x.target), int(x.size)) for x in changes)
    return [_Axis(size, math.floor(scale * int(size) + _HALF), scale) for size in sizes]


def _resampled(x: Node, changes: dict[int, tuple[_Axis, _Sampler]]) -> Node:
    shape = [changes[axis][0].target if axis in changes else size for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return ir.full(shape, 0, x.dtype)
    if x.size == 0:
        raise InputError(f"the empty shape {x.shape} cannot be resized to {tuple(shape)}.")
    require_size(shape, "the result")
    taps = {axis: found for axis, (change, sampler) in changes.items() if (found := sampler.taps(change))}
    result = ir.resample(widened(x), taps)
    if x.dtype.kind != "f" and result.dtype != x.dtype:
        result = ir.clip(ir.elementwise("round", result), lowest(x.dtype), highest(x.dtype))
    return ir.cast(result, x.dtype)
