"""Takes nested tuples, lists and dicts apart, and puts them together again."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Slot:
    """Where a leaf was taken out."""


@dataclass(frozen=True)
class Fixed:
    """Something that is neither a leaf nor a container. `kind` tells 1 from True."""

    kind: type
    value: Any


@dataclass(frozen=True)
class Branch:
    kind: type
    keys: tuple[Hashable, ...]
    children: tuple["Tree", ...]


Tree = Slot | Fixed | Branch
Path = tuple[Hashable, ...]


def flatten(value: Any, is_leaf: Callable[[Any], bool], leaves: dict[Path, Any], path: Path = ()) -> Tree:
    """The structure of `value`. Its leaves are added to `leaves`, under their paths."""
    if is_leaf(value):
        leaves[path] = value
        return Slot()
    if isinstance(value, Mapping):
        kind, items = dict, dict(value)
    elif isinstance(value, list | tuple):
        kind, items = type(value), dict(enumerate(value))  # type: ignore[assignment]
    else:
        return Fixed(type(value), value)
    return Branch(
        kind, tuple(items), tuple(flatten(item, is_leaf, leaves, (*path, key)) for key, item in items.items())
    )


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if isinstance(tree, Slot):
        return next(leaves)
    if isinstance(tree, Fixed):
        return tree.value
    children = [unflatten(child, leaves) for child in tree.children]
    if tree.kind is dict:
        return dict(zip(tree.keys, children))
    return tree.kind(*children) if hasattr(tree.kind, "_fields") else tree.kind(children)


def container_kinds(tree: Tree) -> set[type]:
    return {tree.kind}.union(*map(container_kinds, tree.children)) if isinstance(tree, Branch) else set()


def fixed_values(tree: Tree) -> list[Any]:
    if isinstance(tree, Branch):
        return [value for child in tree.children for value in fixed_values(child)]
    return [tree.value] if isinstance(tree, Fixed) else []
