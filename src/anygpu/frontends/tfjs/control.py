"""`ir.cond` and `ir.while_loop` for values that may be lists or complex, which travel through them as tensors."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from anygpu import limits
from anygpu.errors import Error, InputError
from anygpu.frontends.tfjs.values import Complex, OpenList, TensorList, Value
from anygpu.graph import Node, ir
from anygpu.graph.budget import is_running_out
from anygpu.graph.dtypes import BOOL, INT32, INT64
from anygpu.graph.expr import Dim, maximum, minimum, same
from anygpu.graph.ir.control import counted_step, stand_in

Values = list[Value]

# A loop over lists is unrolled up to this many trips. Their items then stay apart, and each trip has the same kernels.
_UNROLLED = 1024


def branch(predicate: Value, then: Callable[[], Values], otherwise: Callable[[], Values], reads: Values) -> Values:
    truth = _truth(predicate)
    if truth.is_constant or not _all_stack(reads) or any(isinstance(value, OpenList) for value in reads):
        return then() if ir.value_of(truth) else otherwise()
    kinds: Values = []

    def flattened(side: Callable[[], Values]) -> list[Node]:
        kinds[:] = _settled(side())
        return _flatten(kinds)

    results = ir.cond(truth, functools.partial(flattened, then), functools.partial(flattened, otherwise))
    return _unflatten(results, kinds)


def loop(condition: Callable[[Values], Value], body: Callable[[Values], Values], state: Values) -> Values:
    if (counted := _counted(condition, body, state)) is not None:
        return counted
    state = _settled(state)
    if any(isinstance(value, TensorList) for value in state):
        for _ in range(_UNROLLED):
            if not (truth := _truth(condition(state))).is_constant or is_running_out():
                break
            if not ir.value_of(truth):
                return state
            state = body(state)
        if (stackable := _stackable(body, state)) is None:
            return _unrolled(condition, body, state)
        state = stackable
    results = ir.while_loop(
        lambda tensors: _truth(condition(_unflatten(tensors, state))),
        lambda tensors: _flatten(body(_unflatten(tensors, state))),
        _flatten(state),
    )
    return _unflatten(results, state)


def _counted(condition: Callable[[Values], Value], body: Callable[[Values], Values], state: Values) -> Values | None:
    """A loop that counts from 0 to a symbolic size, as a recurrent layer's does, is one step for every size."""
    if not (bounds := _bounds(condition, state)) or isinstance(
        trips := functools.reduce(minimum, bounds.values()), int
    ):
        return None
    trips = maximum(trips, 0)
    stacks = {place: value for place, value in enumerate(state) if isinstance(value, OpenList)}
    if not all(same(items.length, trips) and items.trip is None for items in stacks.values()):
        return None
    places = [place for place in range(len(state)) if place not in bounds and place not in stacks]

    def trip(turn: Node, carried: Values) -> Values:
        """The next of what is carried, and then the items."""
        count = ir.cast(turn, INT32)
        before = dict(zip(places, carried)) | dict.fromkeys(bounds, count)
        before |= {place: replace(items, trip=count) for place, items in stacks.items()}
        after = body([before[place] for place in range(len(state))])
        items = [x.item for place in stacks if isinstance(x := after[place], OpenList) and x.trip is count and x.item]
        if len(items) < len(stacks) or not all(_follows(after[place], count) for place in bounds):
            raise InputError("the loop does not count its trips.")
        return [*_settled([after[place] for place in places]), *items]

    first = None
    with contextlib.suppress(Error):
        first = _stackable(functools.partial(trip, stand_in(ir.constant(0, INT64))), [state[place] for place in places])
    if first is None:
        return None
    results = counted_step(
        lambda turn, tensors: _flatten(trip(turn, _unflatten(tensors, first))), _flatten(first), trips
    )
    if results is None:
        return None
    last = dict(zip(places, _unflatten(results, first))) | dict.fromkeys(bounds, ir.sizes(trips, INT32))
    last |= {
        place: items.blank.holding(x) for (place, items), x in zip(stacks.items(), results[len(_flatten(first)) :])
    }
    return [last[place] for place in range(len(state))]


def _bounds(condition: Callable[[Values], Value], state: Values) -> dict[int, Dim] | None:
    """If all that a condition asks is that some counters stay below some sizes, each counter's place and size."""
    starts = {place: x for place, x in enumerate(state) if isinstance(x, Node) and x.dtype == INT32 and not x.shape}
    counters = {stand_in(x): place for place, x in starts.items() if ir.scalar_of(x) == 0}
    unknown = [stand_in(x) if isinstance(x, Node) else x for x in state]
    for counter, place in counters.items():
        unknown[place] = counter
    try:
        pending = [_truth(condition(unknown))] if counters else []
    except Error:
        return None
    bounds: dict[int, Dim] = {}
    for test in pending:
        if test.primitive.label == "and":
            pending += test.inputs
        elif (
            test.primitive.label == "less"
            and test.inputs[0] in counters
            and isinstance(test.inputs[1].primitive, ir.Literal)
        ):
            (size,), place = ir.sizes_of(test.inputs[1]), counters[test.inputs[0]]
            bounds[place] = minimum(size, bounds.get(place, size))
        else:
            return None
    return bounds


def _follows(value: Value, count: Node) -> bool:
    operands = value.inputs if isinstance(value, Node) and value.primitive.label == "add" else ()
    return count in operands and 1 in map(ir.scalar_of, operands)


def _settled(values: Values) -> Values:
    return [value.settled() if isinstance(value, OpenList) else value for value in values]


def _stackable(body: Callable[[Values], Values], state: Values) -> Values | None:
    """A list that starts blank learns its items' shape from a trip that is traced and thrown away."""
    try:
        after = body(state)
    except InputError:
        # The body of a loop that makes no trip need not be valid.
        return None
    state = [
        old.expecting(new.item_shape) if isinstance(old, TensorList) and isinstance(new, TensorList) else old
        for old, new in zip(state, after)
    ]
    return state if _all_stack([*state, *after]) else None


def _unrolled(condition: Callable[[Values], Value], body: Callable[[Values], Values], state: Values) -> Values:
    trips = 0
    while ir.value_of(_truth(condition(state))):
        trips += 1
        limits.require_unrolled(trips)
        state = body(state)
    return state


def _truth(predicate: Value) -> Node:
    if not isinstance(predicate, Node) or predicate.size != 1:
        raise InputError("a condition must be a tensor of one element.")
    return ir.reshape(ir.cast(predicate, BOOL), ())


def _all_stack(values: Values) -> bool:
    return all(value.item_shape is not None for value in values if isinstance(value, TensorList))


def _flatten(values: Values) -> list[Node]:
    tensors = []
    for value in values:
        if isinstance(value, Complex):
            tensors += [value.real, value.imag]
        else:
            value = value.settled() if isinstance(value, OpenList) else value
            tensors.append(value.stacked() if isinstance(value, TensorList) else value)
    return tensors


def _unflatten(tensors: Sequence[Node], kinds: Values) -> Values:
    remaining = iter(tensors)
    values: Values = []
    for kind in kinds:
        if isinstance(kind, Complex):
            values.append(Complex(next(remaining), next(remaining)))
        else:
            values.append(kind.holding(next(remaining)) if isinstance(kind, TensorList) else next(remaining))
    return values
