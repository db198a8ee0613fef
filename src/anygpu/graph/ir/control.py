"""Branches and loops. They are resolved while tracing where that is possible, and otherwise become plan steps."""

import contextlib
from collections.abc import Callable, Sequence

from anygpu import limits
from anygpu.errors import Error, InputError
from anygpu.graph.budget import is_running_out
from anygpu.graph.dtypes import BOOL, INT32, INT64
from anygpu.graph.expr import Dim
from anygpu.graph.graph import Body, ancestors
from anygpu.graph.node import Node, Parameter
from anygpu.graph.primitives.constants import Sizes, constant
from anygpu.graph.primitives.control import If, Loop, Result, stored
from anygpu.graph.primitives.elementwise import Iota, cast, clip
from anygpu.graph.primitives.emit import emit, rebuild
from anygpu.graph.primitives.inputs import ValueNeededError, must_read, value_of
from anygpu.graph.primitives.views import full, reshape
from anygpu.graph.reference import Control

__all__ = ["cond", "while_loop"]

# A loop whose trips are known is unrolled up to here, since a step in the plan reads back once a trip.
_UNROLLED_TRIPS = 1024
# A predicate that comes from inputs is evaluated from the first trip on, each time.
_UNROLLED_PINNED_TRIPS = 128
# A count that the GPU computes may be huge, and a host should not record so many trips without ever waiting.
_TRIPS_A_READ = 4096


def cond(predicate: Node, then: Callable[[], Sequence[Node]], otherwise: Callable[[], Sequence[Node]]) -> list[Node]:
    if (results := cond_step(predicate, then, otherwise)) is not None:
        return results
    return list(then() if value_of(truth(predicate)) else otherwise())


def cond_step(
    predicate: Node, then: Callable[[], Sequence[Node]], otherwise: Callable[[], Sequence[Node]]
) -> list[Node] | None:
    """None where the branch is better resolved while tracing, or cannot be a step."""
    predicate = truth(predicate)
    if must_read(predicate):
        # A branch that is not taken need not be valid, nor have the other's shapes.
        with contextlib.suppress(Error):
            start = _now()
            branches = list(then()), list(otherwise())
            if _alike(*branches):
                filled = [i for i, x in enumerate(branches[0]) if x.size != 0]
                bodies, captured = _bodies([[branch[i] for i in filled] for branch in branches], [], start)
                return _results(If(bodies), [predicate, *captured], branches[0], filled)
    return None


def while_loop(
    condition: Callable[[list[Node]], Node],
    body: Callable[[list[Node]], Sequence[Node]],
    state: Sequence[Node],
) -> list[Node]:
    state, trip, tried = list(state), 0, 0
    while True:
        going = truth(condition(state))
        # Shapes often settle after the first trip, so a step gets two chances.
        is_long = trip >= (_UNROLLED_TRIPS if going.is_constant else _UNROLLED_PINNED_TRIPS) or is_running_out()
        if tried < 2 and (is_long or must_read(going)):
            tried += 1
            if (results := loop_step(lambda state: truth(condition(state)), body, state)) is not None:
                return results
        if not value_of(going):
            return state
        trip += 1
        limits.require_unrolled(trip)
        state = list(body(state))


def loop_step(
    condition: Callable[[list[Node]], Node],
    body: Callable[[list[Node]], Sequence[Node]],
    state: list[Node],
    is_counted: bool = False,
) -> list[Node] | None:
    """None if the loop cannot be a step. `condition` gives a truth value, or an int32: the trips that are certain."""

    def advance(before: list[Node]) -> list[Node]:
        after = list(body(before[1:]))
        return [condition(after), *after]

    results = _loop(advance, [condition(state), *state], is_counted, None)
    return None if results is None else results[1:]


def counted_step(
    body: Callable[[Node, list[Node]], Sequence[Node]], state: list[Node], trips: Dim | Node
) -> list[Node] | None:
    """`body` takes the trip's number and the state. It gives the next state, and then rows, which come back stacked.

    Trips that only the GPU knows are read back now and then, and allow no rows. None if the loop cannot be a step.
    """

    def advance(before: list[Node]) -> list[Node]:
        return [before[0] + 1, *body(before[0], before[1:])]

    state = [constant(0, INT64), *state]
    if isinstance(trips, Node):
        results = loop_step(lambda state: cast(clip(trips - state[0], 0, _TRIPS_A_READ), INT32), advance, state, True)
    else:
        results = _loop(advance, state, True, trips)
    return None if results is None else results[1:]


def _loop(
    advance: Callable[[list[Node]], list[Node]], state: list[Node], is_counted: bool, trips: Dim | None
) -> list[Node] | None:
    start = _now()
    carried = [i for i, x in enumerate(state) if x.size != 0]
    before = [stand_in(x) if i in carried else x for i, x in enumerate(state)]
    try:
        after = advance(before)
    except ValueNeededError:
        raise
    except Error:
        return None
    if not _alike(state, after if trips is None else after[: len(state)]):
        return None
    like = state if trips is None else [*state, *(full((trips, *x.shape), 0, x.dtype) for x in after[len(state) :])]
    filled = [i for i, x in enumerate(like) if x.size != 0]
    bodies, captured = _bodies([[after[i] for i in filled]], [before[i] for i in carried], start)
    loop = Loop(bodies, is_counted, trips, len(filled) - len(carried))
    return _results(loop, [*(state[i] for i in carried), *captured], like, filled)


def truth(x: Node) -> Node:
    if x.size != 1:
        raise InputError(f"a condition must be one value, but has shape {x.shape}.")
    return cast(reshape(x, ()), BOOL)


def _now() -> int:
    """Nodes made from here on have larger serials."""
    return constant(0).serial


def stand_in(like: Node) -> Node:
    """A tensor whose value differs from trip to trip, so that nothing may be specialised on it."""
    node = Node(Parameter(), (), like.shape, like.dtype)
    node.sources = ()
    return node


def _alike(first: Sequence[Node], second: Sequence[Node]) -> bool:
    return len(first) == len(second) and all((a.dtype, a.shape) == (b.dtype, b.shape) for a, b in zip(first, second))


def _bodies(results: list[list[Node]], carried: list[Node], start: int) -> tuple[tuple[Body, ...], list[Node]]:
    """Cut the nodes made since `start` loose from the graph around them, and list what they took from it."""
    outer: dict[Node, Node] = {}
    inner: dict[Node, Node] = {}
    for node in ancestors([x for side in results for x in side], lambda x: x.serial < start or x.is_constant):
        if node.is_constant or node.is_a(Sizes, Iota) or (node.serial > start and not node.inputs):
            inner[node] = node
        elif node.serial < start:
            inner[node] = outer[node] = stand_in(node)
        else:
            inner[node] = rebuild(node, [inner[operand] for operand in node.inputs])
            inner[node].sources = inner[node].sources or node.sources
    parameters = (*carried, *outer.values())
    return tuple(Body(parameters, tuple(stored(inner[x]) for x in side)) for side in results), list(outer)


def _results(control: Control, operands: list[Node], like: list[Node], filled: list[int]) -> list[Node]:
    step = emit(control, [stored(x) for x in operands], (), BOOL)
    results = list(like)
    for place, i in enumerate(filled):
        results[i] = emit(Result(place=place), [step], like[i].shape, like[i].dtype)
    return results
