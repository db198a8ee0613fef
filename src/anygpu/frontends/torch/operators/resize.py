"""`interpolate`. Coordinates are worked out in the steps and the precision of PyTorch's kernels, so ties fall alike."""

import functools
from collections.abc import Sequence

import numpy as np

from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.scalars import FUNCTIONS, as_size
from anygpu.frontends.torch.values import operand
from anygpu.graph import Node, ir
from anygpu.graph.budget import require_operations
from anygpu.graph.dtypes import FLOAT32, INT32, DType
from anygpu.graph.expr import Dim, maximum, minimum
from anygpu.graph.ir import Taps

_SMOOTH = {"linear1d": "linear", "bilinear2d": "linear", "trilinear3d": "linear", "bicubic2d": "cubic"}


def _cubic(distance: Node, a: float) -> Node:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (distance - 1) * (distance - 2) ** 2
    return ir.where(distance <= 1, near, ir.where(distance < 2, far, 0))


def _taps(mode: str, size: Dim, target: Dim, scale: float | None, align_corners: bool, dtype: DType) -> Taps | None:
    """None where the axis stays as it is."""
    factor = ir.whole_factor(size, target)
    if factor == 1 and (scale in (None, 1) or mode == "linear"):
        return None
    if factor and scale in (None, factor) and mode.startswith("nearest") and factor & (factor - 1) == 0:
        return ir.periodic_taps(np.zeros((1, factor), int), None, size)
    if align_corners:
        step = (
            operand(size - 1, dtype) / operand(maximum(target - 1, 1), dtype) * operand(minimum(target - 1, 1), dtype)
        )
    else:
        step = operand(1 / scale, dtype) if scale else operand(size, dtype) / operand(target, dtype)
    outputs = ir.iota(target, dtype)
    if mode.startswith("nearest"):
        centres = step * (outputs if mode == "nearest" else outputs + 0.5)
        return Taps([ir.minimum(ir.cast(centres, INT32), size - 1)], None)
    if mode.endswith("antialias"):
        return _antialiased(mode, size, step, step * (outputs + 0.5))
    at = step * outputs if align_corners else step * (outputs + 0.5) - 0.5
    at = ir.maximum(at, 0) if mode == "linear" else at
    below = ir.elementwise("floor", at)
    rest, offsets = at - below, (0, 1) if mode == "linear" else (-1, 0, 1, 2)
    weights = (
        [1 - rest, rest] if mode == "linear" else [_cubic(ir.elementwise("abs", rest - i), -0.75) for i in offsets]
    )
    return Taps([ir.clip(ir.cast(below, INT32) + offset, 0, size - 1) for offset in offsets], weights)


def _antialiased(mode: str, size: Dim, step: Node, centres: Node) -> Taps:
    """The filter widens where the axis shrinks, and what lies outside it takes no part."""
    width, radius = ir.maximum(step, 1), 1 if mode.startswith("linear") else 2
    reach = int(as_size(ir.elementwise("ceil", width * radius)))
    require_operations(64 * reach)
    first = ir.maximum(ir.cast(centres - width * radius + 0.5, INT32), 0)
    positions, weights = [], []
    for tap in range(2 * reach + 1):
        distance = ir.elementwise("abs", (ir.cast(first + tap, step.dtype) - centres + 0.5) / width)
        weight = ir.maximum(1 - distance, 0) if radius == 1 else _cubic(distance, -0.5)
        positions.append(ir.minimum(first + tap, size - 1))
        weights.append(ir.where(first + tap < size, weight, 0))
    total = functools.reduce(Node.__add__, weights)
    return Taps(positions, [weight / ir.where(ir.equal(total, 0), 1, total) for weight in weights])


def _resized(
    mode: str, x: Node, targets: Sequence[Dim] | None, align_corners: bool, scales: Sequence[float | None] | None
) -> Node:
    sizes, scales = x.shape[2:], scales or [None] * (x.ndim - 2)
    targets = targets or [_scaled(size, scale) for size, scale in zip(sizes, scales) if scale]
    dtype = x.dtype if x.dtype.kind == "f" and not mode.startswith("nearest") else FLOAT32
    found = (_taps(mode, *axis, align_corners, dtype) for axis in zip(sizes, targets, scales))
    y = ir.resample(x, {axis: taps for axis, taps in enumerate(found, 2) if taps})
    return y if y.dtype == x.dtype else ir.clip(ir.elementwise("round", y), 0, 255)


def _scaled(size: Dim, scale: float) -> Dim:
    return size * int(scale) if scale == int(scale) else as_size(FUNCTIONS["trunc"](FUNCTIONS["mul"](size, scale)))


def _register(name: str, mode: str) -> None:
    """The default overload has a scale for each axis, where "vec" has a list."""
    resize = functools.partial(_resized, mode)
    if mode.startswith("nearest"):
        operator(f"{name}.vec")(lambda x, targets, scales: resize(x, targets, False, scales))
        operator(name)(lambda x, targets, *scales: resize(x, targets, False, scales))
    else:
        operator(f"{name}.vec")(lambda x, targets, align_corners, scales: resize(x, targets, align_corners, scales))
        operator(name)(lambda x, targets, align_corners, *scales: resize(x, targets, align_corners, scales))


for _rank in (1, 2, 3):
    _register(f"upsample_nearest{_rank}d", "nearest")
    _register(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
for _name, _mode in _SMOOTH.items():
    _register(f"upsample_{_name}", _mode)
    if _name.endswith("2d"):
        _register(f"_upsample_{_name}_aa", f"{_mode} antialias")
