"""Resize and Upsample.

Sizes and coordinates are worked out in float32, as ONNX Runtime does: more precision would round some of them
to other pixels than the ones that models were checked with.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, Array, highest, lowest
from anygpu.errors import InputError
from anygpu.expr import Dim, example, same
from anygpu.formats.onnx.operators.operands import widened
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Taps, Tensor
from anygpu.operations.budget import require_size, require_table

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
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

_ROUNDINGS: dict[Rounding, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    """How one axis changes. A `scale` of None is the ratio of the sizes."""

    size: Dim
    target: Dim
    scale: float | None = None
    # The region that tf_crop_and_resize takes, as fractions of the axis.
    start: float = 0.0
    end: float = 1.0

    @property
    def ratio(self) -> float:
        return float(np.float32(int(self.target) / int(self.size))) if self.scale is None else self.scale

    def whole_factor(self) -> int | None:
        factor = example(self.target) // example(self.size)
        return factor if self.scale in (None, factor) and self.target == self.size * factor else None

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
        # A scale that gives no whole number of outputs leaves a margin, which the symmetric form shares out.
        margin = 1 - float(target / (np.float32(scale) * size))
        offset = size / 2 * margin if transform == "half_pixel_symmetric" else 0
        return offset + (outputs + 0.5) / scale - 0.5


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
            return ops.periodic_taps(*self._table(_Axis(1, factor, factor)), axis.size)
        return ops.table_taps(*self._table(axis), int(axis.size))

    def _table(self, axis: _Axis) -> tuple[Array, Array | None]:
        coordinates = axis.coordinates(self.transform).astype(np.float64)
        if self.mode == "nearest":
            return _ROUNDINGS[self.rounding](coordinates).astype(np.int64)[None], None
        squeeze = min(axis.ratio, 1) if self.antialias else 1
        radius = (1 if self.mode == "linear" else 2) / squeeze
        positions, weights = ops.filter_table(coordinates, radius, lambda distance: self._weight(distance * squeeze))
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
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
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
) -> Tensor:
    chosen = [ops.normal_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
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
        starts, ends = ops.value_of(roi).reshape(2, -1).tolist()
        if not np.isfinite([*starts, *ends]).all():
            raise InputError(f"roi must be finite, but goes from {starts} to {ends}.")
        changes = [change._replace(start=start, end=end) for change, start, end in zip(changes, starts, ends)]
    sampler = _Sampler(mode, coordinate_transformation_mode, nearest_mode, antialias, exclude_outside, cubic_coeff_a)
    result = _resampled(x, {axis: (change, sampler) for axis, change in zip(chosen, changes)})
    for axis, change in zip(chosen, changes):
        if crops and result.size != 0 and not 0 <= min(change.start, change.end) <= max(change.start, change.end) <= 1:
            coordinates = change.coordinates("tf_crop_and_resize").reshape((-1,) + (1,) * (x.ndim - axis - 1))
            outside = (coordinates < 0) | (coordinates > int(change.size) - 1)
            result = ops.where(outside, ops.cast(ops.constant(extrapolation_value), x.dtype), result)
    return result


@operator("Resize", since=10)
@operator("Upsample", since=7)
def upsample(x: Tensor, scales: Tensor, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    changes = {
        axis: (change, _Sampler(mode, "asymmetric", "ceil" if change.ratio < 1 else "floor"))
        for axis, change in enumerate(_by_scales(x.shape, scales))
    }
    return _resampled(x, changes)


def _given(x: Tensor | None) -> bool:
    """An empty tensor stands for an input that is left out."""
    return x is not None and not same(x.size, 0)


def _by_scales(sizes: Sequence[Dim], scales: Tensor) -> list[_Axis]:
    factors: list[float] = ops.value_of(scales).astype(FLOAT32).reshape(-1).tolist()
    if len(factors) != len(sizes) or not all(0 < factor < np.inf for factor in factors):
        raise InputError(f"scales {factors} must be {len(sizes)} positive numbers.")
    for size, factor in zip(sizes, factors):
        require_size([int(factor * example(size))], "an axis of the result")
    return [
        _Axis(size, size * int(factor) if factor.is_integer() else int(np.float32(factor) * int(size)), factor)
        for size, factor in zip(sizes, factors)
    ]


def _by_sizes(sizes: Sequence[Dim], wanted: Tensor, policy: Policy) -> list[_Axis]:
    targets = ops.sizes_of(wanted)
    if len(targets) != len(sizes) or any(target < 0 for target in targets):
        raise InputError(f"sizes {targets} must be {len(sizes)} numbers, none of them negative.")
    changes = [_Axis(size, target) for size, target in zip(sizes, targets)]
    if policy == "stretch":
        return changes
    if 0 in sizes:
        raise InputError(f"the empty sizes {tuple(sizes)} have no aspect ratio to keep.")
    scale = (min if policy == "not_larger" else max)(change.ratio for change in changes)
    return [_Axis(size, int(np.float32(scale) * int(size) + 0.5), scale) for size in sizes]


def _resampled(x: Tensor, changes: dict[int, tuple[_Axis, _Sampler]]) -> Tensor:
    shape = [changes[axis][0].target if axis in changes else size for axis, size in enumerate(x.shape)]
    if 0 in shape:
        return ops.full(shape, 0, x.dtype)
    if x.size == 0:
        raise InputError(f"the empty shape {x.shape} cannot be resized to {tuple(shape)}.")
    require_size(shape, "the result")
    taps = {axis: found for axis, (change, sampler) in changes.items() if (found := sampler.taps(change))}
    result = ops.resample(widened(x), taps)
    if x.dtype.kind != "f" and result.dtype != x.dtype:
        result = ops.clip(ops.elementwise("round", result), lowest(x.dtype), highest(x.dtype))
    return ops.cast(result, x.dtype)
