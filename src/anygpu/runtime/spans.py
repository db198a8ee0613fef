"""How a run's inputs and outputs lie in staging buffers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import Array
from anygpu.plan import Check, Plan, Port, RangeCheck
from anygpu.plan.sizes import Resolved
from anygpu.support.copies import copy_into


class Span(NamedTuple):
    """A port's data, and where it lies if it passes through a staging buffer."""

    port: Port
    shape: tuple[int, ...]
    start: int
    size: int

    @property
    def padded(self) -> int:
        return self.size + -self.size % 4

    def view(self, staged: Array) -> Array:
        return staged[self.start : self.start + self.size].view(self.port.stored).reshape(self.shape)


class _Status(Port):
    """It goes in as zeros, and comes out with the failed index checks."""


def status_ports(plan: Plan) -> list[Port]:
    numbers = [number for number, buffer in enumerate(plan.buffers) if buffer.role == "status"]
    return [_Status("", "int32", "int32", (len(plan.checks), 2), number) for number in numbers]


def spans_of(ports: Iterable[Port], sizes: Resolved) -> list[Span]:
    spans, start = [], 0
    for port in ports:
        shape = tuple(map(sizes.__getitem__, port.shape))
        size = math.prod(shape) * np.dtype(port.stored).itemsize
        spans.append(Span(port, shape, start, size))
        start += size + -size % 16
    return spans


def extent(spans: Sequence[Span]) -> int:
    end = spans[-1].start + spans[-1].size if spans else 0
    return end + -end % 16 or 16


def fill(staged: Array, spans: Iterable[Span], feeds: Mapping[str, Any], owner: object) -> None:
    """`owner` keeps the staged bytes alive."""
    for span in spans:
        copy_into(span.view(staged), 0 if isinstance(span.port, _Status) else feeds[span.port.name], owner)


def taken(staged: Array, spans: Iterable[Span], owner: object) -> list[tuple[Port, Array]]:
    values = []
    for span in spans:
        copy_into(value := np.empty(span.shape, span.port.dtype), span.view(staged), owner)
        values.append((span.port, value))
    return values


def checked_outputs(plan: Plan, values: Iterable[tuple[Port, Any]], symbols: Mapping[str, int]) -> dict[str, Any]:
    """The outputs in the plan's order, unless the status among them tells of a failed check."""
    results = {}
    for port, value in values:
        if not isinstance(port, _Status):
            results[port.name] = value
            continue
        require_passed(plan, value, symbols)
    return {port.name: results[port.name] for port in plan.outputs}


class RangeError(Exception):
    """Tensors did not fit float16, so the run's results are void."""

    def __init__(self, checks: Sequence[RangeCheck]) -> None:
        self.checks = checks


def require_passed(plan: Plan, status: Array, symbols: Mapping[str, int]) -> None:
    """Ranges come first, since an overflow may be what made an index bad."""
    if not status[:, 0].any():
        return
    marked = [(check, second) for check, (first, second) in zip(plan.checks, status.tolist()) if first]
    if ranges := [x for x, passes in marked if isinstance(x, RangeCheck) and x.products and not passes]:
        raise RangeError(ranges)
    for check, index in marked:
        if isinstance(check, Check):
            raise InputError(check.complaint(index, symbols))
