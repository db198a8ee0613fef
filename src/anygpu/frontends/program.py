"""A parsed graph of any format: steps in running order, which build the graph's nodes when they are traced.

A key stands for one of the file's tensors, and is whatever the format tells them apart by. Its value while tracing is
a node, None, or a container of the format's own, such as a list, that has its nodes in a property `tensors`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from anygpu import limits
from anygpu.errors import Error, InputError, ModelError, UnsupportedError, quoted
from anygpu.graph import Node, attribute, budget, current_source

Key = TypeVar("Key", bound=Hashable)


class Scope(dict[Key, Any]):
    """The values that one trace of a program has so far."""

    def store(self, step: Step[Key], results: Sequence[Any]) -> None:
        if len(step.outputs) > len(results) and any(key is not None for key in step.outputs[len(results) :]):
            raise ModelError(f"{step} names {len(step.outputs)} outputs, but gives {len(results)}.")
        for key, result in zip(step.outputs, results):
            if key is not None:
                self[key] = result


@dataclass(frozen=True)
class Step(Generic[Key]):
    """One of a file's nodes."""

    name: str
    op_type: str
    # A key, a constant, or None for an input left out.
    inputs: Sequence[Key | Node | None]
    # In the order of the results, with None for one that is not wanted.
    outputs: Sequence[Key | None]
    # From the inputs' values and the scope to the results.
    function: Callable[[list[Any], Any], Sequence[Any]]
    # The function traces other steps, which are counted and named in errors in place of this one.
    is_inline: bool = False

    def trace(self, scope: Scope[Key]) -> None:
        inputs = [key if key is None or isinstance(key, Node) else scope[key] for key in self.inputs]
        results = self.function(inputs, scope) if self.is_inline else self._guarded(inputs, scope)
        attribute(_tensors_in(results), [self.name])
        scope.store(self, results)

    def _guarded(self, inputs: list[Any], scope: Scope[Key]) -> Sequence[Any]:
        """Counts the step, and makes whatever goes wrong in it an error that names it."""
        left = budget.current.get()
        assert left is not None, "a reader traces under a budget"
        limits.require_nesting(left.depth)
        left.spend()
        left.depth += 1
        token = current_source.set(self.name)
        try:
            return self.function(inputs, scope)
        except Error as error:
            raise type(error)(f"{self}: {error}") from error
        except MemoryError as error:
            raise UnsupportedError(f"{self}: it needs more memory than this machine has.") from error
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # Operators check what users get wrong. A damaged file can break them in more ways than those.
            shapes = ", ".join(f"{x.dtype} {x.shape}" for x in inputs if isinstance(x, Node))
            raise InputError(f"{self}: its attributes and inputs ({shapes}) do not fit: {error}.") from error
        finally:
            left.depth -= 1
            current_source.reset(token)

    def __str__(self) -> str:
        return f"node {quoted(self.name)} ({self.op_type})"


@dataclass(frozen=True)
class Program(Generic[Key]):
    # What it reads but does not compute: inputs, arguments, and tensors of the programs around it.
    reads: Sequence[Key]
    weights: Mapping[Key, Any]
    steps: Sequence[Step[Key]]
    outputs: Sequence[Key]

    def trace(self, given: Mapping[Key, Any], scope: Scope[Key] | None = None) -> list[Any]:
        """The outputs' values. What is given wins over a weight. Every value is left in `scope`."""
        scope = Scope() if scope is None else scope
        scope.update(self.weights)
        scope.update((key, given[key]) for key in self.reads if key in given)
        for step in self.steps:
            step.trace(scope)
        return [scope[key] for key in self.outputs]


def _tensors_in(values: Iterable[Any]) -> Iterator[Node]:
    for value in values:
        if value is not None:
            yield from (value,) if isinstance(value, Node) else value.tensors
