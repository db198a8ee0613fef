"""Branches, loops and assertions. A graph among the arguments comes as a function."""

from collections.abc import Callable, Sequence
from typing import Any

from anygpu.errors import InputError, quoted
from anygpu.frontends.torch.registry import operator
from anygpu.frontends.torch.scalars import FUNCTIONS, as_number
from anygpu.frontends.torch.values import Scalar
from anygpu.graph import Node, ir
from anygpu.graph.ir.control import counted_step

Graph = Callable[..., list[Any]]

# A loop over more rows than this is a step of the plan.
_UNROLLED_ROWS = 64


def _tensors(values: Sequence[Scalar]) -> list[Node]:
    return [ir.as_tensor(value) for value in values]


@operator("higher_order.cond")
def cond(predicate: Scalar, then: Graph, otherwise: Graph, operands: Sequence[Any]) -> list[Any]:
    if not isinstance(predicate, Node):
        return (then if predicate else otherwise)(*operands)
    return ir.cond(predicate, lambda: _tensors(then(*operands)), lambda: _tensors(otherwise(*operands)))


@operator("higher_order.while_loop")
def while_loop(condition: Graph, body: Graph, carried: Sequence[Scalar], others: Sequence[Any]) -> list[Node]:
    return ir.while_loop(
        lambda state: ir.as_tensor(condition(*state, *others)[0]),
        lambda state: _tensors(body(*state, *others)),
        _tensors(carried),
    )


@operator("higher_order.scan")
def scan(body: Graph, initial: Sequence[Node], sequences: Sequence[Node], others: Sequence[Any]) -> list[Node]:
    """Gives the last state, and then the stacked rows."""

    def trip(number: Node, state: list[Node]) -> list[Node]:
        return body(*state, *(ir.take(x, number, trusted=True) for x in sequences), *others)

    state, trips, rows = list(initial), sequences[0].shape[0], []
    if (not isinstance(trips, int) or trips > _UNROLLED_ROWS) and (found := counted_step(trip, state, trips)):
        return found
    for number in range(int(trips)):
        results = trip(ir.constant(number), state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *map(ir.stack, zip(*rows))]


@operator("higher_order.map_impl")
def map_rows(body: Graph, sequences: Sequence[Node], others: Sequence[Any]) -> list[Node]:
    return scan(body, [], sequences, others)


@operator("_assert_scalar", "_assert_async", "_assert_async.msg", is_check=True)
def require(condition: Scalar, message: str = "a tensor was false") -> None:
    """One that depends on data is read back."""
    if not as_number(condition):
        raise InputError(f"the program's own check failed: {quoted(message)}.")


@operator("sym_constrain_range", "sym_constrain_range_for_size", is_check=True)
def require_range(value: Scalar, least: int | None, most: int | None) -> None:
    for bound, name in ((least, "ge"), (most, "le")):
        if bound is not None:
            require(FUNCTIONS[name](value, bound), f"a size lies between {least} and {most}")
