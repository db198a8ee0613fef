"""`ir.cond` and `ir.while_loop` for values that may be lists or complex, which travel through them as tensors."""

import functools
from collections.abc import Callable, Sequence

from anygpu import limits
from anygpu.errors import InputError
from anygpu.frontends.tfjs.values import Complex, TensorList, Value
from anygpu.graph import Node, ir
from anygpu.graph.budget import is_running_out
from anygpu.graph.dtypes import BOOL

Values = list[Value]

# A loop over lists is unrolled up to this many trips. Their items then stay apart, and each trip has the same kernels.
_UNROLLED = 1024


def branch(predicate: Value, then: Callable[[], Values], otherwise: Callable[[], Values], reads: Values) -> Values:
    truth = _truth(predicate)
    if truth.is_constant or not _all_stack(reads):
        return then() if ir.value_of(truth) else otherwise()
    kinds: Values = []

    def flattened(side: Callable[[], Values]) -> list[Node]:
        kinds[:] = side()
        return _flatten(kinds)

    results = ir.cond(truth, functools.partial(flattened, then), functools.partial(flattened, otherwise))
    return _unflatten(results, kinds)


def loop(condition: Callable[[Values], Value], body: Callable[[Values], Values], state: Values) -> Values:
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
