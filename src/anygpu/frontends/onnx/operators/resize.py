"""Resize and Upsample.

Nearest pixels come from exact fractions. A scale such as 0.6 is stored as a float32 that is not 3/5, though, and where
the two would pick different pixels, ONNX Runtime's float32 arithmetic decides, since models were checked with it.
For that reason it also gives the sizes that scales lead to, and the coordinates of the other modes.
Where sizes are fixed the host makes tables, and where they are symbolic the kernel computes the same numbers.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_operations, require_size, require_table
from anygpu.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, highest, lowest
from anygpu.graph.expr import Dim, Int, ceil_div, example, maximum, minimum, same
from anygpu.graph.expr.reals import Real, simplest_fraction
from anygpu.graph.ir import Line, Taps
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
# float32 counts no further.
_LONGEST_AXIS = 1 << 24
_ROUNDINGS: dict[Rounding, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    """How one axis changes.

    A `scale` is a float32 from the file, or one that the model computes from its sizes, or so many outputs for so many
    inputs. None is the ratio of the sizes.
    """

    size: Dim
    target: Dim
    scale: float | Node | tuple[Dim, Dim] | None = None
    # The region that tf_crop_and_resize takes, as fractions of the axis.
    start: float = 0.0
    end: float = 1.0

    @property
    def is_symbolic(self) -> bool:
        parts = self.scale if isinstance(self.scale, tuple) else (self.scale,)
        return any(isinstance(part, Int | Node) for part in (self.size, self.target, *parts))

    def fraction(self, read: Callable[[float], Fraction] = Fraction) -> tuple[Dim, Dim]:
        """The scale, as outputs and inputs. `read` makes a fraction of a float32."""
        if self.scale is None or isinstance(self.scale, tuple):
            return self.scale or (self.target, self.size)
        return read(self.scale if isinstance(self.scale, float) else ir.value_of(self.scale).item()).as_integer_ratio()

    @property
    def ratio(self) -> float:
        outputs, inputs = map(int, self.fraction())
        return float(np.float32(outputs / inputs))

    def whole_factor(self) -> int | None:
        if self.scale is None:
            return ir.whole_factor(self.size, self.target)
        if isinstance(self.scale, Node):
            return None
        outputs, inputs = self.fraction()
        factor = example(outputs) // example(inputs)
        return factor if same(outputs, inputs * factor) else None

    def nearest(self, transform: Transform, rounding: Rounding) -> Array:
        """The input that each output rounds to, which may lie outside."""
        stored, meant = (
            nearest_positions(*self._line(transform, read), int(self.target), rounding)
            for read in (Fraction, simplest_fraction)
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
        step = 1 / Fraction(*map(int, self.fraction(read)))
        if transform == "asymmetric" or (transform == "pytorch_half_pixel" and target == 1):
            return Fraction(0), step
        if transform == "half_pixel_symmetric":
            return (size - 1 - step * (target - 1)) / 2, step
        return step / 2 if transform == "tf_half_pixel_for_nn" else step / 2 - _HALF, step

    def computed_nearest(self, transform: Transform, rounding: Rounding) -> Node:
        """`nearest`, for symbolic sizes."""
        stored, meant = (self._computed_line(transform, read) for read in (Fraction, simplest_fraction))
        positions = meant.nearest(self.target, rounding)
        if same(stored.inputs, meant.inputs) and same(stored.outputs, meant.outputs):
            return positions
        # The two differ by so little that 32 bits hold the difference, even where its terms wrap.
        dtype = INT32 if self.size <= _LONGEST_AXIS and stored.outputs <= _LONGEST_AXIS else INT64
        unit = 2 * stored.outputs
        excess = stored.numerators(self.target, rounding, dtype) - ir.cast(positions, dtype) * unit
        coordinates = self.computed_coordinates(transform)
        below = ir.elementwise("floor", coordinates)
        rest = coordinates - below
        rises = {
            "floor": 0,
            "ceil": rest > 0,
            "round_prefer_floor": rest - 0.5 > _TIE,
            "round_prefer_ceil": rest - 0.5 >= -_TIE,
        }[rounding]
        is_meant = ir.equal(ir.cast(below + rises, INT32), positions)
        return ir.where(is_meant, positions, positions + ir.cast(ir.floor_divide(excess, unit), INT32))

    def _computed_line(self, transform: Transform, read: Callable[[float], Fraction]) -> Line:
        size, target = self.size, self.target
        # 0 for a single output, which some transforms treat apart, and otherwise 1.
        several = minimum(target - 1, 1)
        if transform in ("tf_crop_and_resize", "align_corners"):
            return Line(size - 1, maximum(target - 1, 1), 0 if transform == "align_corners" else 1 - several)
        shifts: dict[Transform, tuple[Dim, Dim]] = {
            "asymmetric": (0, 0),
            "half_pixel": (1, -1),
            "half_pixel_symmetric": (1 - target, size - 1),
            "pytorch_half_pixel": (several, -several),
            "tf_half_pixel_for_nn": (1, 0),
        }
        outputs, inputs = self.fraction(read)
        return Line(inputs, outputs, *shifts[transform])

    def coordinates(self, transform: Transform) -> Array:
        """Where in the input each output lies."""
        size, target, scale = int(self.size), int(self.target), self.ratio
        require_table(target)
        outputs: Array = np.arange(target, dtype=np.float32)
        if transform == "tf_crop_and_resize":
            if target == 1:
                return np.asarray(outputs + 0.5 * (self.start + self.end) * (size - 1))
            inside = outputs * (self.end - self.start) * (size - 1) / (target - 1)
            return np.asarray(inside + self.start * np.float32(size - 1))
        if transform == "half_pixel_symmetric":
            # A scale that gives no whole number of outputs leaves a margin, which this form shares out.
            offset = size / 2 * (1 - target / (np.float32(scale) * size))
            return np.asarray(float(offset) + (np.arange(target) + 0.5) / scale - 0.5, FLOAT32)
        return np.asarray(_coordinates(transform, outputs, scale, size - 1, max(target - 1, 1), min(target - 1, 1)))

    def computed_coordinates(self, transform: Transform) -> Node:
        """`coordinates`, for symbolic sizes."""
        size, target, scale = self.size, self.target, self.computed_ratio()
        outputs = ir.counter(target, FLOAT32)
        last, gaps, several = map(_float, (size - 1, maximum(target - 1, 1), minimum(target - 1, 1)))
        if transform == "tf_crop_and_resize":
            inside = outputs * (self.end - self.start) * last / gaps + self.start * last
            return ir.where(several > 0, inside, 0.5 * (self.start + self.end) * last)
        if transform == "half_pixel_symmetric":
            offset = _float(size) / 2 * (1 - _float(target) / (scale * _float(size)))
            return ir.cast(offset + (ir.cast(outputs, FLOAT64) + 0.5) / scale - 0.5, FLOAT32)
        return _coordinates(transform, outputs, scale, last, gaps, several)  # type: ignore[no-any-return]

    def computed_ratio(self) -> Node:
        if isinstance(self.scale, float | Node):
            return ir.as_tensor(self.scale)
        outputs, inputs = map(_float, self.fraction())
        return outputs / inputs


def _float(size: Dim) -> Node:
    return ir.cast(ir.sizes(size, INT32), FLOAT32)


def _coordinates(transform: Transform, outputs: Any, scale: Any, last: Any, gaps: Any, several: Any) -> Any:
    """In float32, for arrays and for nodes."""
    if transform == "asymmetric":
        return outputs / scale
    if transform == "align_corners":
        return outputs * last / gaps
    if transform == "tf_half_pixel_for_nn":
        return (outputs + 0.5) / scale
    centres = (outputs + 0.5) / scale - 0.5
    return centres * several if transform == "pytorch_half_pixel" else centres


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
        # Exact fractions of a region are worked out only on the host.
        if axis.is_symbolic and (self.mode != "nearest" or (axis.start, axis.end) == (0, 1)):
            return self._computed(axis)
        return ir.table_taps(*self._table(axis), int(axis.size))

    def _computed(self, axis: _Axis) -> Taps:
        if self.mode == "nearest":
            return Taps([ir.clip(axis.computed_nearest(self.transform, self.rounding), 0, axis.size - 1)], None)
        coordinates = axis.computed_coordinates(self.transform)
        below = ir.elementwise("floor", coordinates)
        first, rest = ir.cast(below, INT32), coordinates - below
        reach = 1 if self.mode == "linear" else 2
        if self.antialias:
            outputs, inputs = axis.fraction(simplest_fraction)
            reach = int(maximum(ceil_div(reach * inputs, outputs), reach))
            require_operations(64 * reach)
        positions, weights = [], []
        for tap in range(1 - reach, reach + 1):
            distance = rest - tap if tap <= 0 else tap - rest
            if self.antialias:
                weight = self._computed_weight(distance * ir.minimum(axis.computed_ratio(), 1))
            else:
                weight = 1 - distance if self.mode == "linear" else self._cubic(distance)[tap not in (0, 1)]
            positions.append(ir.clip(first + tap, 0, axis.size - 1))
            is_inside = ir.equal(positions[-1], first + tap)
            weights.append(ir.where(is_inside, weight, 0) if self.exclude_outside else weight)
        if self.antialias or self.exclude_outside:
            total = functools.reduce(Node.__add__, weights)
            weights = [weight / ir.where(ir.equal(total, 0), 1, total) for weight in weights]
        return Taps(positions, weights)

    def _computed_weight(self, distance: Node) -> Node:
        if self.mode == "linear":
            return ir.maximum(1 - distance, 0)
        near, far = self._cubic(distance)
        return ir.where(distance <= 1, near, ir.where(distance < 2, far, 0))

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
        near, far = self._cubic(distance)
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))

    def _cubic(self, distance: Any) -> tuple[Any, Any]:
        """The weights at a distance of up to 1, and from there to 2."""
        a = self.cubic_coefficient
        return ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2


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
    changes = {}
    for axis, change in enumerate(_by_scales(x.shape, scales)):
        shrinks = mode == "nearest" and change.ratio < 1
        changes[axis] = change, _Sampler(mode, "asymmetric", "ceil" if shrinks else "floor")
    return _resampled(x, changes)


def _given(x: Node | None) -> bool:
    """An empty tensor stands for an input that is left out."""
    return x is not None and not same(x.size, 0)


def _by_scales(sizes: Sequence[Dim], scales: Node) -> list[_Axis]:
    scales = ir.reshape(ir.cast(scales, FLOAT32), (-1,))
    found = ir.formulas_of(scales)
    if found is None or any(factor is None for factor in found):
        found = list(ir.value_of(scales))
    if len(found) != len(sizes) or not all(isinstance(factor, Real) or 0 < factor < np.inf for factor in found):
        raise InputError(f"scales {ir.value_of(scales).tolist()} must be {len(sizes)} positive numbers.")
    return [_scaled(size, scales[i] if isinstance(found[i], Real) else float(found[i])) for i, size in enumerate(sizes)]


def _scaled(size: Dim, scale: float | Node) -> _Axis:
    if isinstance(scale, float):
        require_size([int(scale * example(size))], "an axis of the result")
        if scale.is_integer():
            return _Axis(size, size * int(scale), scale)
    (target,) = ir.sizes_of(ir.cast(_float(size) * scale, INT64))
    if isinstance(scale, Node) and target <= 0 and not 0 < (value := ir.value_of(scale).item()) < np.inf:
        raise InputError(f"a scale is {value}, but must be a positive number.")
    return _Axis(size, target, scale)


def _by_sizes(sizes: Sequence[Dim], wanted: Node, policy: Policy) -> list[_Axis]:
    targets = ir.sizes_of(wanted)
    if len(targets) != len(sizes) or any(target < 0 for target in targets):
        raise InputError(f"sizes {targets} must be {len(sizes)} numbers, none of them negative.")
    changes = [_Axis(size, target) for size, target in zip(sizes, targets)]
    if policy == "stretch":
        return changes
    if 0 in sizes:
        raise InputError(f"the empty sizes {tuple(sizes)} have no aspect ratio to keep.")
    outputs, inputs = changes[0].fraction()
    for change in changes[1:]:
        excess = change.target * inputs - outputs * change.size
        if excess < 0 if policy == "not_larger" else excess > 0:
            outputs, inputs = change.fraction()
    targets = [outputs if same(size, inputs) else (2 * outputs * size + inputs) // (2 * inputs) for size in sizes]
    return [_Axis(size, target, (outputs, inputs)) for size, target in zip(sizes, targets)]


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
