"""The loop behind Loop, Scan and SequenceMap. A short one is unrolled, and any other becomes a step of the plan.

A loop that cannot be a step, as its shapes change from trip to trip, is unrolled too, up to a bound.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeVar

from anygpu import limits
from anygpu.errors import Error, InputError, LimitError, ModelError, UnsupportedError
from anygpu.frontends.onnx.values import TensorSequence, Value, require_sequence, require_tensor
from anygpu.graph import Node, budget, ir
from anygpu.graph.dtypes import INT32_MAX, INT64
from anygpu.graph.expr import Dim
from anygpu.graph.ir.control import counted_step, loop_step, stand_in, truth

# A step copies its state on each trip, while an unrolled loop takes longer to compile. Nested loops share this number.
_UNROLLED_TRIPS = 32
# How many times the loops around the one being traced repeat it.
_repeats: ContextVar[int] = ContextVar("repeats", default=1)

P = ParamSpec("P")
T = TypeVar("T")


class Trip(NamedTuple):
    """What a trip leaves: whether to go on (None for always), the next state, and an item for each scan output."""

    going: Node | None
    state: Sequence[Value]
    items: Sequence[Node] = ()


# Takes the trip's number and the state.
TripFunction = Callable[[Node, Sequence[Value]], Trip]


def iterate(
    body: TripFunction, state: Sequence[Value], limit: Node | None, going: Node | None = None
) -> tuple[list[Value], list[Node] | None]:
    """The last state and the stacked items. Those are None if there is no trip, and none can be traced."""
    limit = None if limit is None else ir.cast(limit, INT64)
    known = int(ir.value_of(limit)) if limit is not None and limit.is_constant else None
    if known is not None and known >= INT32_MAX:
        limit = known = None
    short = known is not None and known * _repeats.get() <= _UNROLLED_TRIPS
    made: list[list[Node]] = []
    for number in itertools.count():
        going = _unless_true(going)
        if (known is not None and number >= known) or (going is not None and going.is_constant):
            break
        # Shapes often settle after the first trip, so a step gets two chances.
        wants_step = number < 2 and not (short and going is None)
        if wants_step and (rest := _attempt(_rest_as_step, body, state, number, limit, going)) is not None:
            state, blocks = rest
            made.append(blocks)
            break
        if limit is not None and number >= ir.sizes_of(limit)[0]:
            break
        if going is not None and not ir.value_of(going):
            break
        limits.require_unrolled(number + 1)
        with _repeated(_UNROLLED_TRIPS if known is None else known):
            going, state, items = body(ir.constant(number, INT64), state)
        made.append([item[None] for item in items])
    if made:
        return list(state), [_joined(blocks) for blocks in zip(*made)]
    probed = _attempt(body, stand_in(ir.constant(0, INT64)), state)
    return list(state), None if probed is None else [item[None][:0] for item in probed.items]


def _rest_as_step(
    body: TripFunction, state: Sequence[Value], first: int, limit: Node | None, going: Node | None
) -> tuple[list[Value], list[Node]] | None:
    """The trips from `first` on. What a trip appends to a sequence is gathered like a scan output."""
    carried = [value for value in state if isinstance(value, Node)]
    sequences = [value for value in state if isinstance(value, TensorSequence)]

    def trip(number: Node, tensors: Sequence[Node]) -> tuple[Node | None, list[Node], list[Node]]:
        before = _refilled(state, tensors, [TensorSequence(value.dtype, hidden=value) for value in sequences])
        going, after, items = body(number, before)
        pairs = list(zip(state, after))
        if any(old is None and new is not None for old, new in pairs):
            raise UnsupportedError("a loop fills an optional.")
        appended = [_appended(old, new) for old, new in pairs if isinstance(old, TensorSequence)]
        tensors = [require_tensor(new) for old, new in pairs if isinstance(old, Node)]
        return _unless_true(going), tensors, [*appended, *items]

    start = ir.constant(first, INT64)
    stops, after, items = trip(stand_in(start), [stand_in(x) if x.size != 0 else x for x in carried])
    if any((old.dtype, old.shape) != (new.dtype, new.shape) for old, new in zip(carried, after)):
        return None
    if stops is None and limit is None:
        if going is not None and not ir.value_of(going):
            return None
        raise ModelError("the loop never ends: it has no trip count, and its condition stays true.")
    if stops is None and limit is not None:
        if going is None and limit.is_constant:
            budget.require_trips(int(ir.value_of(limit)))
        trips = ir.maximum(limit - first, 0)
        trips = trips if going is None else ir.where(going, trips, 0)
    else:
        if (ended := _until_told(trip, start, limit, going, carried)) is None:
            return None
        trips, after = ended[0] - first, ended[1:]
    gathers = len(items) > len(sequences) or any(item.shape[0] != 0 for item in items)
    stacks = [ir.full((0, *item.shape), 0, item.dtype) for item in items]

    def advance(row: Node, before: list[Node]) -> list[Node]:
        _, after, items = trip(row + first, before)
        return [*after, *items] if gathers else after

    if gathers or stops is None:
        # A loop that decides when to stop is run a second time, now that the size of its scan outputs is known.
        if (results := counted_step(advance, carried, _count(trips) if gathers or _is_known(trips) else trips)) is None:
            return None
        after, stacks = results[: len(carried)], results[len(carried) :] if gathers else stacks
    grown = [old.extended([_merged(stack)]) for old, stack in zip(sequences, stacks)]
    return _refilled(state, after, grown), stacks[len(sequences) :]


_FlatTrip = Callable[[Node, Sequence[Node]], tuple[Node | None, list[Node], list[Node]]]


def _until_told(
    trip: _FlatTrip, start: Node, limit: Node | None, going: Node | None, carried: list[Node]
) -> list[Node] | None:
    """The number of the first trip that is not made, and then the state."""
    always = ir.constant(True)
    is_bounded = limit is not None and limit.is_constant and int(ir.value_of(limit)) <= limits.TRIPS

    def advance(state: list[Node]) -> list[Node]:
        going, after, _ = trip(state[1], state[2:])
        return [always if going is None else going, state[1] + 1, *after]

    def goes_on(state: list[Node]) -> Node:
        return state[0] if limit is None else state[0] & (state[1] < limit)

    results = loop_step(goes_on, advance, [always if going is None else going, start, *carried], is_bounded)
    return None if results is None else results[1:]


def _is_known(trips: Node) -> bool:
    return trips.is_constant or trips.is_a(ir.Sizes)


def _count(trips: Node) -> Dim:
    """A count that an input gives is read back and not pinned, so that one plan serves all counts."""
    return ir.sizes_of(trips if _is_known(trips) else ir.stored(trips))[0]


def _appended(old: TensorSequence, new: Value) -> Node:
    new = require_sequence(new)
    if new.hidden is not old:
        raise UnsupportedError("a loop replaces a sequence.")
    return _joined(new.known_blocks) if new.known_blocks else ir.full((0,), 0, old.dtype)


def _refilled(state: Sequence[Value], tensors: Sequence[Node], sequences: Sequence[TensorSequence]) -> list[Value]:
    sources: dict[type, Iterator[Value]] = {Node: iter(tensors), TensorSequence: iter(sequences)}
    return [None if value is None else next(sources[type(value)]) for value in state]


def _merged(stack: Node) -> Node:
    return ir.reshape(stack, (stack.shape[0] * stack.shape[1], *stack.shape[2:]))


def _joined(blocks: Sequence[Node]) -> Node:
    blocks = [block for block in blocks if block.shape[0] != 0] or blocks[:1]
    for block in blocks:
        if block.shape[1:] != blocks[0].shape[1:]:
            raise InputError(f"a scan output has shape {blocks[0].shape[1:]} in one trip, and {block.shape[1:]} later.")
    return ir.concat(blocks)


def _unless_true(going: Node | None) -> Node | None:
    going = None if going is None else truth(going)
    return None if going is None or (going.is_constant and ir.value_of(going)) else going


def _attempt(function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T | None:
    """A body that fails on stand-ins may work on each trip's own values. If it is at fault, it fails there too."""
    try:
        return function(*arguments, **keywords)
    except (ir.ValueNeededError, ModelError, LimitError):
        raise
    except Error:
        return None


@contextlib.contextmanager
def _repeated(times: int) -> Iterator[None]:
    token = _repeats.set(_repeats.get() * times)
    try:
        yield
    finally:
        _repeats.reset(token)
