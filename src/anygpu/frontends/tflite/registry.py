"""The table of operators. A function's signature says what it accepts.

Positional parameters are the inputs, None where one is left out. Keyword-only parameters are the options, under the
schema's names, except that `fused_activation_function` is `activation`. `Literal` lists the supported values, and
`Subgraph` turns a subgraph's position into something to call. Three keywords are not options: `operands` and
`results` have the declarations of the inputs and the outputs, and `variables` the present value of each variable.

A function sees a quantised input as the float32 values it stands for, and its results are brought to the types that
the file declares.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from anygpu.frontends.tflite.structure import Declaration
from anygpu.graph import Node

Variables: TypeAlias = dict[str, Node]
Declarations: TypeAlias = Sequence[Declaration]
Function: TypeAlias = Callable[..., Node | Sequence[Node]]
F = TypeVar("F", bound=Function)


class Subgraph(Protocol):
    @property
    def parameters(self) -> Sequence[Declaration]: ...

    @property
    def outputs(self) -> Sequence[Declaration]: ...

    @property
    def assigned(self) -> frozenset[str]:
        """The variables that it may change."""
        ...

    def trace(self, arguments: Sequence[Node], variables: Variables) -> list[Node]: ...


@dataclass(frozen=True)
class Operator:
    function: Function
    # It takes and gives a quantised tensor's integers, as it only moves them.
    raw: bool = False
    # The inputs that are variable tensors. Their new values follow the outputs among the function's results.
    updates: Sequence[int] = ()
    # For a custom operator, what turns its bytes into options.
    custom: Callable[[bytes], Mapping[str, Any]] | None = None
    # It takes or gives complex tensors, as a leading axis of their two parts.
    on_complex: bool = False

    @functools.cached_property
    def spec(self) -> inspect.FullArgSpec:
        return inspect.getfullargspec(self.function)

    @property
    def required_inputs(self) -> list[int]:
        """The positions of the inputs that cannot be left out."""
        return [index for index, name in enumerate(self.spec.args) if self.spec.annotations[name] is Node]


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **traits: Any) -> Callable[[F], F]:
    """Register an operator's meaning. `traits` are the other fields of `Operator`."""

    def register(function: F) -> F:
        OPERATORS[name] = Operator(function, **traits)
        return function

    return register
