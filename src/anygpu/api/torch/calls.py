"""Matches a call's arguments with those of the example that a module was exported for."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from anygpu.errors import InputError, quoted


class Call:
    """How the example called the module. Later calls may pass the same arguments by position or by name."""

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._signature = signature = inspect.signature(forward)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the example does not suit the module's forward{signature}: {error}.") from None
        formals = signature.parameters.values()
        self._order = [x.name for x in formals if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        self._defaults = {x.name: x.default for x in formals if x.default is not x.empty}
        self._positional = list(self._named(args, {}))
        # torch.export mixes up the sizes of keyword arguments that are in any other order.
        self.keywords = [*(name for name in signature.parameters if name in kwargs), *kwargs]
        self.keywords = list(dict.fromkeys(self.keywords))
        self.tree = pytree.tree_structure((args, {name: kwargs[name] for name in self.keywords}))

    def leaves(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        given = self._named(args, kwargs)

        def taken(name: str) -> Any:
            if name not in given and name not in self._defaults:
                raise InputError(f"the module was exported with the argument {quoted(name)}, which this call lacks.")
            return given.pop(name, self._defaults.get(name))

        call = tuple(map(taken, self._positional)), {name: taken(name) for name in self.keywords}
        for name, value in given.items():
            if name not in self._defaults or not is_same(value, self._defaults[name]):
                raise InputError(f"the module was exported without the argument {quoted(name)}. Put it in the example.")
        try:
            return self.tree.flatten_up_to(call)  # type: ignore[no-any-return]
        except ValueError as error:
            raise InputError(f"the arguments are not nested as in the example: {error}") from None

    def declared(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], dynamic_shapes: Any) -> list[dict[int, Any]]:
        """For each leaf of the example, the `Dim`s that `dynamic_shapes` gives to its axes."""
        arguments = dict(self._signature.bind(*args, **kwargs).arguments)
        rest = next((x.name for x in self._signature.parameters.values() if x.kind == x.VAR_KEYWORD), None)
        arguments |= arguments.pop(rest, {})  # type: ignore[arg-type]
        entries = dynamic_shapes if isinstance(dynamic_shapes, Mapping) else dict(zip(arguments, dynamic_shapes or ()))
        entries = {**entries, **(entries.get(rest) or {})}
        found = []
        for path, leaf in pytree.tree_leaves_with_path(arguments):
            entry: Any = entries
            for step in path:
                key = getattr(step, "key", getattr(step, "idx", None))
                is_there = isinstance(entry, Mapping) or (isinstance(entry, Sequence) and isinstance(key, int))
                entry = _by_key(entry).get(key) if is_there else None
            axes = _by_key(entry or {}) if isinstance(leaf, torch.Tensor) else {0: entry}
            found.append(
                {axis % max(getattr(leaf, "ndim", 1), 1): size for axis, size in axes.items() if _is_open(size)}
            )
        return found

    def _named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict(zip(itertools.chain(self._order, map("*{}".format, itertools.count())), args))
        if twice := given.keys() & kwargs.keys():
            raise InputError(f"the argument {quoted(min(twice))} is given both by position and by name.")
        return given | dict(kwargs)


def is_same(a: Any, b: Any) -> bool:
    """By `repr`, which tells 1 from True and 0.0 from -0.0, and finds NaN equal to itself."""
    return a is b or (type(a) is type(b) and not isinstance(a, torch.Tensor) and repr(a) == repr(b))


def _by_key(entry: Any) -> Mapping[Any, Any]:
    return entry if isinstance(entry, Mapping) else dict(enumerate(entry))


def _is_open(size: Any) -> bool:
    return size is not None and not isinstance(size, int) and size != torch.export.Dim.STATIC
