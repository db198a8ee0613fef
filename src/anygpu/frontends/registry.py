"""A format's table of operators. A function's signature says what it accepts.

Positional parameters are the inputs. Keyword-only parameters are the attributes, and their annotations say what they
may hold: `Literal` lists the supported values. Each reader's `registry.py` adds what is particular to its format.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """An operator's meaning, from the format's version `since` until its next registration."""

    function: Callable[..., Any]
    since: int = 1

    @functools.cached_property
    def spec(self) -> inspect.FullArgSpec:
        return inspect.getfullargspec(self.function)

    @property
    def inputs(self) -> list[str]:
        return self.spec.args

    @property
    def fewest_inputs(self) -> int:
        return len(self.inputs) - len(self.spec.defaults or ())

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """Each attribute's annotation, less any `| None`."""
        return {name: _without_none(self.spec.annotations[name]) for name in self.spec.kwonlyargs}

    def missing(self, *given: str) -> str | None:
        """The first attribute that has no default, and is not among those given."""
        defaults = self.spec.kwonlydefaults or {}
        return next((name for name in self.attributes if name not in given and name not in defaults), None)


OperatorT = TypeVar("OperatorT", bound=Operator)


class Registry(dict[str, list[OperatorT]], Generic[OperatorT]):
    """Each operator's meanings. One that the reader itself takes apart is listed with none."""

    def __init__(self, kind: type[OperatorT]) -> None:
        super().__init__()
        self._kind = kind

    def register(self, *names: str, **traits: Any) -> Callable[[F], F]:
        """A decorator. `traits` are the other fields of the format's `Operator`."""

        def add(function: F) -> F:
            for name in names:
                self.setdefault(name, []).append(self._kind(function, **traits))
            return function

        return add

    def find(self, name: str, version: int = 1) -> OperatorT | None:
        meanings = [meaning for meaning in self.get(name, ()) if meaning.since <= version]
        return max(meanings, key=lambda meaning: meaning.since, default=None)


def permits(annotation: Any, value: object) -> bool:
    """False if the annotation lists the supported values, and this is none of them."""
    return typing.get_origin(annotation) is not Literal or value in typing.get_args(annotation)


def _without_none(annotation: Any) -> Any:
    optional = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation)[0] if optional else annotation
