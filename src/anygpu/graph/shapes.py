"""Facts about axes and views that primitives, passes and kernels share."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from anygpu.errors import InputError
from anygpu.graph.expr import Dim, Int, Shape, example, product, same

T = TypeVar("T")


def is_one(size: Dim) -> bool:
    """Whether an axis broadcasts. A symbolic size never does."""
    return not isinstance(size, Int) and size == 1


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for a tensor of rank {rank}.")
    return int(axis % rank)


def normal_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Sorted and without repeats. None means all."""
    if axes is None:
        return tuple(range(rank))
    return tuple(sorted({normal_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes])}))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted(values: Sequence[T], order: Sequence[int]) -> tuple[T, ...]:
    return tuple(map(values.__getitem__, order))


def replaced(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def keeps_order(shape: Shape, order: Sequence[int]) -> bool:
    """Whether transposing moves only axes of size 1, and so no data."""
    moved = [axis for axis in order if not is_one(shape[axis])]
    return moved == sorted(moved)


def reshape_groups(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape maps on to each other. Axes of size 1 are in none."""
    old, new = ([axis for axis, size in enumerate(shape) if not is_one(size)] for shape in (before, after))
    groups: list[tuple[list[int], list[int]]] = []
    left: list[int] = []
    right: list[int] = []
    while old and new:
        left, right = [old.pop(0)], [new.pop(0)]
        while old or new:
            a, b = product(before[axis] for axis in left), product(after[axis] for axis in right)
            if same(a, b):
                break
            if old and (not new or example(a) <= example(b)):
                left.append(old.pop(0))
            else:
                right.append(new.pop(0))
        groups.append((left, right))
    # What is left over are symbolic sizes that guards hold at 1.
    if old or new:
        groups.append((old, new))
    return groups
