"""What each primitive means, in NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.graph import Node
from anygpu.graph.dtypes import FLOAT16, Array
from anygpu.graph.expr import SCALARS
from anygpu.graph.reference import images, recurrent

Sizes = tuple[int, ...]
Primitive = Callable[..., Any]

PRIMITIVES: dict[str, Primitive] = {
    "constant": lambda node, shape: node.attrs["value"],
    "external": lambda node, shape: (
        node.attrs["stored"].read(node.attrs["start"], node.size * node.dtype.itemsize).view(node.dtype).reshape(shape)
    ),
    "sizes": lambda node, shape: np.reshape([int(size) for size in node.attrs["value"].flat], shape),
    "iota": lambda node, shape: np.arange(shape[0]),
    "bounded": lambda node, shape, x: x,
    "cast": lambda node, shape, x: x.astype(node.dtype),
    "reshape": lambda node, shape, x: x.reshape(shape),
    "transpose": lambda node, shape, x: x.transpose(node.attrs["order"]),
    "broadcast": lambda node, shape, x: np.broadcast_to(x, shape),
    "concat": lambda node, shape, *parts: np.concatenate(parts, node.attrs["axis"]),
    "matmul": lambda node, shape, a, b: _wide(a) @ _wide(b),
    "recurrent": recurrent.recurrent,
    "rotation": images.rotation,
    "sample": images.sample,
    "suppress": images.suppress,
}

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _primitive(function: Primitive) -> Primitive:
    PRIMITIVES[function.__name__.strip("_")] = function
    return function


def _wide(x: Array) -> Array:
    """float16 is computed on in float32, as the kernels do."""
    return x.astype(np.float32) if x.dtype == FLOAT16 else x


@_primitive
def _elementwise(node: Node, shape: Sizes, *operands: Array) -> Array:
    return SCALARS[node.attrs["function"]].numpy(*map(_wide, operands))


@_primitive
def _slice(node: Node, shape: Sizes, x: Array) -> Array:
    spans = zip(map(int, node.attrs["starts"]), node.attrs["steps"])
    return x[tuple(slice(start, None, step) for start, step in spans)][tuple(map(slice, shape))]


@_primitive
def _pad(node: Node, shape: Sizes, x: Array) -> Array:
    widths = [
        (int(before), size - old - int(before)) for before, size, old in zip(node.attrs["before"], shape, x.shape)
    ]
    if node.attrs["mode"] == "constant":
        return np.pad(x, widths, constant_values=np.asarray(node.attrs["fill"], x.dtype))
    return np.asarray(np.pad(x, widths, node.attrs["mode"]))


def _positions(node: Node, sizes: Sizes, shape: Sizes, indices: Sequence[Array]) -> tuple[Array, ...]:
    """For each axis of the indexed tensor, the position that each element of `shape` refers to."""
    given, grid = iter(indices), np.indices(shape, sparse=True)
    positions = []
    for size, follows in zip(sizes, node.attrs["follows"]):
        index = next(given) if follows is None else grid[follows]
        outside = index[(index < -size) | (index >= size)]
        if outside.size:
            place = f"node {quoted(node.sources[0])}" if node.sources else node.op
            raise InputError(f"{place} got index {outside.flat[0]}, but its axis has {size} entries.")
        positions.append(np.broadcast_to(index, shape))
    return tuple(positions)


@_primitive
def _gather(node: Node, shape: Sizes, x: Array, *indices: Array) -> Array:
    return x[_positions(node, x.shape, shape, indices)]


@_primitive
def _scatter(node: Node, shape: Sizes, x: Array, updates: Array, *indices: Array) -> Array:
    result, positions = x.copy(), _positions(node, shape, updates.shape, indices)
    if node.attrs["kind"] == "set":
        result[positions] = updates
    else:
        _UFUNCS[node.attrs["kind"]].at(result, positions, updates)
    return result


@_primitive
def _reduce(node: Node, shape: Sizes, x: Array) -> Any:
    kind, axes = node.attrs["kind"], node.attrs["axes"]
    # NumPy adds one element at a time along outer axes, which float32 is too short for.
    wide = np.float64 if x.dtype.kind == "f" and kind in ("sum", "mean") else x.dtype
    if kind == "mean":
        return x.mean(axes, wide, keepdims=True)
    return _UFUNCS[kind].reduce(x, axes, wide, keepdims=True)


@_primitive
def _arg_reduce(node: Node, shape: Sizes, x: Array) -> Any:
    find = np.argmax if node.attrs["kind"] == "max" else np.argmin
    return find(x, node.attrs["axes"][0], keepdims=True)


@_primitive
def _scan(node: Node, shape: Sizes, x: Array) -> Array:
    return np.asarray(_UFUNCS[node.attrs["kind"]].accumulate(_wide(x), -1))


@_primitive
def _argsort(node: Node, shape: Sizes, x: Array) -> Array:
    if node.attrs["largest"]:
        # Sorting the reversed row and reversing the result keeps the lower index first on ties.
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]
    else:
        order = np.argsort(x, -1, kind="stable")
    return np.asarray(order[..., : shape[-1]])


def _windows(node: Node, taps: Sizes, dense: Sizes, strided: Sizes) -> list[tuple[Sizes, Any, Any]]:
    """For each filter tap, the parts of two pictures that it joins: dense * stride + tap - before = strided."""
    windows = []
    for tap in np.ndindex(taps):
        near, far = [slice(None)], [slice(None)]
        for axis, (count, size) in enumerate(zip(dense, strided)):
            stride = node.attrs["strides"][axis]
            shift = tap[axis] * node.attrs["dilations"][axis] - int(node.attrs["before"][axis])
            first, end = max(0, -(shift // stride)), min(count, -((shift - size) // stride))
            near.append(slice(first, end))
            far.append(slice(first * stride + shift, (end - 1) * stride + shift + 1, stride))
        if all(span.start < span.stop for span in near[1:]):
            windows.append((tap, tuple(near), tuple(far)))
    return windows


def _mixed(x: Array, w: Array, groups: int) -> Array:
    """One tap: x is (..., groups * inputs) and w is (inputs, groups * outputs)."""
    inputs, outputs = w.shape[0], w.shape[1] // groups
    if inputs == outputs == 1:
        return np.asarray(x * w[0])
    result = x.reshape(-1, groups, inputs).swapaxes(0, 1) @ w.reshape(inputs, groups, outputs).swapaxes(0, 1)
    return np.asarray(result.swapaxes(0, 1).reshape(*x.shape[:-1], -1))


@_primitive
def _conv(node: Node, shape: Sizes, x: Array, w: Array) -> Array:
    x, w = _wide(x), _wide(w)
    result = np.zeros(shape, x.dtype)
    for tap, dense, strided in _windows(node, w.shape[:-2], shape[1:-1], x.shape[1:-1]):
        result[dense] += _mixed(x[strided], w[tap], node.attrs["groups"])
    return result


@_primitive
def _conv_transpose(node: Node, shape: Sizes, x: Array, w: Array) -> Array:
    x, w = _wide(x), _wide(w)
    result = np.zeros(shape, x.dtype)
    for tap, dense, strided in _windows(node, w.shape[:-2], x.shape[1:-1], shape[1:-1]):
        result[strided] += _mixed(x[dense], w[tap], node.attrs["groups"])
    return result
