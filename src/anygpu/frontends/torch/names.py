"""Names the leaves of nested inputs and outputs by the keys that lead to them, as in "hidden_states.0"."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple


class Tree(NamedTuple):
    """`children` is None for a leaf. Without `keys`, they are numbered."""

    children: Sequence["Tree"] | None
    keys: Sequence[object] | None = None

    @classmethod
    def of_spec(cls, spec: Any) -> "Tree":
        """From one of PyTorch's TreeSpecs."""
        if spec.is_leaf():
            return cls(None)
        children = [cls.of_spec(spec.child(place)) for place in range(spec.num_children)]
        return cls(children, _keys(getattr(spec.context, "_fields", spec.context), len(children)))

    @classmethod
    def of_json(cls, spec: Mapping[str, Any], fields: Mapping[str, Any]) -> "Tree":
        """From a stored TreeSpec, without importing the classes that it names. `fields` describes named tuples."""
        if spec["type"] is None:
            return cls(None)
        children, context = [cls.of_json(child, fields) for child in spec["children_spec"]], spec["context"]
        if isinstance(context, str) and context in fields:
            context = fields[context]["field_names"]
        elif isinstance(context, str) and context.startswith("["):
            context = json.loads(context)
        return cls(children, _keys(context, len(children)))

    def names(self, prefix: str) -> Iterator[str]:
        if self.children is None:
            yield prefix
        for key, child in zip(self.keys or range(len(self.children or ())), self.children or ()):
            yield from child.names(f"{prefix}.{key}")


def input_names(tree: Tree, arguments: Sequence[str] | None) -> list[str]:
    """`tree` is that of (args, kwargs), and `arguments` has the name of each."""
    positional, keywords = tree.children or ()
    numbered = [f"input_{place}" for place in range(len(positional.children or ()))]
    own = arguments or [*numbered, *map(str, keywords.keys or ())]
    parts = [*(positional.children or ()), *(keywords.children or ())]
    return distinct(name for argument, part in zip(own, parts, strict=True) for name in part.names(argument))


def output_names(tree: Tree) -> list[str]:
    if tree.children is None:
        return ["output"]
    keys = tree.keys or [f"output_{place}" for place in range(len(tree.children))]
    return distinct(name for key, child in zip(keys, tree.children) for name in child.names(str(key)))


def distinct(names: Iterable[str]) -> list[str]:
    """A key may have a dot of its own."""
    found: dict[str, None] = {}
    for name in names:
        while name in found:
            name += "_"
        found[name] = None
    return list(found)


def _keys(context: Any, count: int) -> Sequence[object] | None:
    """A dataclass's context is two lists, of which the first names its children."""
    if not isinstance(context, list | tuple):
        return None
    keys = context[0] if len(context) == 2 and isinstance(context[0], list) else context
    return keys if len(keys) == count and all(isinstance(key, str | int) for key in keys) else None
