"""The table of operators. A function's signature says what it accepts.

Positional parameters are the inputs, None where one is left out. An attribute that a later opset turned into an
input arrives as that input, so one function serves both. Keyword-only parameters are the attributes, and their
annotations say how to read them: `Literal` lists the supported values, `DType` is an element type, `Node` a
constant, and `Subgraph` a graph. The keyword `output_count` is how many outputs the node has, and
`noise` a key for random numbers, which differs between nodes and between runs. Outside the standard domain, an
operator's name begins with its domain: "com.microsoft.Gelu". Only a function with an input annotated `Value` is given
sequences and empty optionals. A standard operator with no function is replaced by its definition, if ONNX has one.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from anygpu.frontends.onnx.values import Value
from anygpu.frontends.source import TensorInfo
from anygpu.graph import Node

# An operator may mean something else in a later opset, so those are refused until they have been read.
NEWEST_OPSET = 29
DEFAULT_DOMAINS = ("", "ai.onnx")

Function: TypeAlias = Callable[..., Value | Sequence[Value]]
F = TypeVar("F", bound=Function)


class Subgraph(Protocol):
    """Calling it traces it. A loop passes the `trip`, so that each draws other random numbers."""

    @property
    def declared_outputs(self) -> Sequence[TensorInfo]: ...

    def __call__(self, *inputs: Value, trip: Node | None = None) -> list[Value]: ...


@dataclass(frozen=True)
class Operator:
    function: Function
    since: int

    @functools.cached_property
    def inputs(self) -> list[str]:
        return inspect.getfullargspec(self.function).args

    @functools.cached_property
    def takes_any_value(self) -> bool:
        annotations = inspect.getfullargspec(self.function).annotations
        return any(annotation == Value for name, annotation in annotations.items() if name != "return")

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """Each attribute's annotation, less any `| None`."""
        spec = inspect.getfullargspec(self.function)
        return {name: _without_none(spec.annotations[name]) for name in spec.kwonlyargs}

    @functools.cached_property
    def required(self) -> list[str]:
        """The attributes that have no default."""
        defaults = inspect.getfullargspec(self.function).kwonlydefaults or {}
        return [name for name in self.attributes if name not in defaults and name != "noise"]


OPERATORS: dict[str, list[Operator]] = {}


def operator(name: str, since: int = 1) -> Callable[[F], F]:
    """Register an operator's meaning from opset `since` until its next registration."""

    def register(function: F) -> F:
        OPERATORS.setdefault(name, []).append(Operator(function, since))
        return function

    return register


def find_operator(name: str, opset: int) -> Operator | None:
    versions = [version for version in OPERATORS.get(name, ()) if version.since <= opset]
    return max(versions, key=lambda version: version.since, default=None)


def _without_none(annotation: Any) -> Any:
    optional = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation)[0] if optional else annotation
