"""The NumPy evaluator: it folds constants, checks kernels, and runs models where there is no GPU."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.graph.dtypes import FLOAT16, Array
from anygpu.graph.expr import example
from anygpu.graph.graph import Body, ancestors, current_source
from anygpu.graph.node import Node, Parameter, Primitive
from anygpu.limits import Trips

# Is shown a node with its operands and its value, and returns the value to go on with.
Observer = Callable[[Node, Sequence[Array], Array], Array]


class Control(Primitive):
    """A step of the plan that runs graphs of its own. Its value is a list, from which `Result` picks."""

    bodies: tuple[Body, ...]

    needs_kernel = False

    def run(self, node: Node, operands: Sequence[Array], trips: Trips) -> list[Array]:
        raise NotImplementedError


def evaluate(roots: Iterable[Node], known: Mapping[Node, Array], observe: Observer | None = None) -> list[Array]:
    """The roots' values, given those of the inputs. Symbolic sizes are specialised."""
    schedule = Evaluation(list(roots), known)
    return schedule.run(known, Trips(lambda: _given_bytes(schedule.order)), observe)


def _given_bytes(nodes: Sequence[Node]) -> int:
    bodies = [body for node in nodes if isinstance(node.primitive, Control) for body in node.primitive.bodies]
    inner = ancestors(result for body in bodies for result in body.results)
    return sum(example(x.size) * x.dtype.itemsize for x in {*nodes, *inner} if x.primitive.is_data)


class Evaluation:
    """The nodes in order, and after each the values that nothing more reads."""

    def __init__(self, roots: Sequence[Node], known: Container[Node]) -> None:
        self.roots, self.order = roots, ancestors(roots, stop=known.__contains__)
        last_readers = {operand: node for node in self.order if node not in known for operand in node.inputs}
        for root in roots:
            last_readers.pop(root, None)
        self._spent: dict[Node, list[Node]] = {}
        for operand, reader in last_readers.items():
            self._spent.setdefault(reader, []).append(operand)

    def run(self, known: Mapping[Node, Array], trips: Trips, observe: Observer | None = None) -> list[Array]:
        values: dict[Node, Any] = {}
        for node in self.order:
            if node in known:
                values[node] = known[node]
                continue
            operands = [values[operand] for operand in node.inputs]
            if isinstance(node.primitive, Control):
                values[node] = node.primitive.run(node, operands, trips)
            else:
                values[node] = evaluate_node(node, operands)
            if observe is not None:
                values[node] = observe(node, operands, values[node])
            for operand in self._spent.get(node, ()):
                del values[operand]
        return [values[root] for root in self.roots]


def source_name(node: Node) -> str:
    return node.sources[-1] if node.sources else current_source.get() or node.primitive.name


def evaluate_node(node: Node, operands: Sequence[Array], is_symbolic: bool = False) -> Array:
    if node.primitive.is_composite:
        stand_ins = [Node(Parameter(), (), value.shape, value.dtype) for value in operands]
        body = node.primitive.decompose(node, *stand_ins)
        for part in ancestors([body]):
            part.sources = node.sources
        return evaluate([body], dict(zip(stand_ins, operands)))[0]
    try:
        with np.errstate(all="ignore"):
            result = node.primitive.evaluate(node, tuple(map(int, node.shape)), *operands)
            return np.asarray(result, object if is_symbolic else node.dtype)
    except MemoryError as error:
        raise UnsupportedError(f"node {quoted(source_name(node))} needs more memory than there is.") from error
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        # Operations check their operands as a node is made. This is for what a damaged file gets past them.
        shapes = ", ".join(f"{x.dtype} {x.shape}" for x in operands)
        subject = f"node {quoted(source_name(node))}"
        raise InputError(f"{subject}: its attributes and inputs ({shapes}) do not fit: {error}.") from error


def computable(x: Array) -> Array:
    """float16 is computed on in float32, as the kernels do."""
    return x.astype(np.float32) if x.dtype == FLOAT16 else x
