"""What a model may ask for. docs/limits.md lists these, and says how to raise one.

No fixed number is both above a large language model and below what a damaged file of 200 bytes can ask for. So
sizes and trips have a floor, and above it grow with `given`: the bytes of the model's weights and inputs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NoReturn

from anygpu.errors import LimitError, quoted

NODES = 200_000
OPERATIONS = 50_000
OPERATIONS_PER_NODE = 100
MOST_OPERATIONS = 5_000_000
NESTING = 32
RANK = 32
AXIS = 2**31 - 1
ELEMENTS = 2**26
LARGEST_TENSORS = 4
MOST_ELEMENTS = 2**40
FOLDED_ELEMENTS = 2**25
FOLDED_PER_BYTE = 16
ITEMS = 2**20
WINDOW = 2**14
UNROLLED_TRIPS = 10_000
TRIPS = 10_000
OPEN_TRIPS = 4_000
MOST_TRIPS = 1_000_000
TEMPLATE_SECONDS = 3
TEMPLATE_BYTES = 2**29

_NUMBER_BYTES = 4


def refuse(what: str, limit: int, name: str) -> NoReturn:
    raise LimitError(f"{what}, and the limit is {limit:,} (anygpu.limits.{name}).")


def require_nodes(count: int) -> None:
    if count > NODES:
        refuse(f"the model has {count:,} nodes or more, with its functions inlined", NODES, "NODES")


def operations_allowed(nodes: int, given: int) -> int:
    """A recurrent layer may be unrolled once for each row of its input."""
    return min(OPERATIONS + OPERATIONS_PER_NODE * nodes + given // _NUMBER_BYTES, MOST_OPERATIONS)


def require_operations(count: int, allowed: int) -> None:
    if count > allowed:
        name = "MOST_OPERATIONS" if allowed == MOST_OPERATIONS else "OPERATIONS"
        refuse(f"the model unrolls into {count:,} operations or more", allowed, name)


def require_nesting(depth: int) -> None:
    if depth > NESTING:
        refuse(f"graphs or functions are nested {depth} deep or more", NESTING, "NESTING")


def require_items(count: int) -> None:
    if count > ITEMS:
        refuse(f"a list has {count:,} items", ITEMS, "ITEMS")


def require_axes(shape: Sequence[int], subject: str = "a tensor") -> None:
    if len(shape) > RANK:
        refuse(f"{subject} has rank {len(shape):,}", RANK, "RANK")
    if (longest := max(shape, default=0)) > AXIS:
        refuse(f"{subject} has an axis of {longest:,} entries", AXIS, "AXIS")
    # An empty tensor's other axes count too, as its strides must fit in 64 bits.
    if math.prod(filter(None, shape)) > MOST_ELEMENTS:
        refuse(f"{subject} of shape {tuple(shape)} has too many elements", MOST_ELEMENTS, "MOST_ELEMENTS")


def require_size(shape: Sequence[int], given: int, subject: str = "a tensor") -> None:
    require_axes(shape, subject)
    if (count := math.prod(shape)) > (most := _elements_allowed(given)):
        refuse(f"{subject} of shape {tuple(shape)} has {count:,} elements{_from(given)}", most, "ELEMENTS")


def require_work(elements: int, given: int) -> None:
    if elements > (most := LARGEST_TENSORS * _elements_allowed(given)):
        refuse(f"the model computes as much as {elements:,} elements or more{_from(given)}", most, "LARGEST_TENSORS")


def require_foldable(shape: Sequence[int], given: int, subject: str = "a constant", cost: int = 1) -> None:
    require_axes(shape, subject)
    if (count := math.prod(shape)) > (most := max(FOLDED_ELEMENTS, FOLDED_PER_BYTE * given) // cost):
        refuse(f"{subject} of shape {tuple(shape)} folds to {count:,} elements{_from(given)}", most, "FOLDED_ELEMENTS")


def require_trips(trips: int, given: int, subject: str = "a loop") -> None:
    """A loop over a sequence makes no more trips than that has numbers."""
    if trips > MOST_TRIPS:
        refuse(f"{subject} makes {trips:,} trips or more", MOST_TRIPS, "MOST_TRIPS")
    if trips > (most := max(TRIPS, given // _NUMBER_BYTES)):
        refuse(f"{subject} makes {trips:,} trips or more{_from(given)}", most, "TRIPS")


class Trips:
    """Counts the trips of all the loops in one run, so that nesting them does not multiply the limits."""

    def __init__(self, given: Callable[[], int]) -> None:
        self._given, self._all, self._open = functools.cache(given), 0, 0

    def add(self, node: str, is_counted: bool) -> None:
        """A loop is counted if it knows its trips before the first. Only the others can be endless."""
        self._all += 1
        self._open += not is_counted
        if self._all > min(TRIPS, MOST_TRIPS):
            require_trips(self._all, self._given(), f"node {quoted(node)}")
        if self._open > OPEN_TRIPS and self._open > (most := max(OPEN_TRIPS, self._given() // _NUMBER_BYTES)):
            refuse(f"node {quoted(node)} has not ended after {most:,} trips{_from(self._given())}", most, "OPEN_TRIPS")


def require_unrolled(trips: int) -> None:
    if trips > UNROLLED_TRIPS:
        refuse(f"a loop whose shapes change makes {trips:,} trips or more", UNROLLED_TRIPS, "UNROLLED_TRIPS")


def _elements_allowed(given: int) -> int:
    """An outer product, or attention, squares what it is given."""
    return max(ELEMENTS, (given // _NUMBER_BYTES) ** 2)


def _from(given: int) -> str:
    return f", from only {given:,} bytes of weights and inputs"
