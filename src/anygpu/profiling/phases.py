"""Splits the wall time of ordinary runs into phases."""

import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from anygpu.errors import quoted
from anygpu.support import stopwatch
from anygpu.support.stopwatch import Journal, Phase, ReadBack, Timeline

UNATTRIBUTED = "unattributed"
_FREEING = "freeing the results"
_WINDOW_SECONDS, _MOST_SETTLING_SECONDS = 0.25, 2.0
# Shown even at zero, as that is worth knowing.
_ALWAYS = (stopwatch.CHECKING, stopwatch.TRACING, stopwatch.COMPILING)


@dataclass(frozen=True)
class Sample:
    """One run: its wall time, and each phase with its start and length, in milliseconds."""

    wall_ms: float
    spans: list[tuple[Phase, float, float]]

    @classmethod
    def of(cls, spans: Sequence[tuple[Phase, float, float]], start: float, end: float) -> "Sample":
        return cls(1e3 * (end - start), [(phase, 1e3 * (at - start), 1e3 * length) for phase, at, length in spans])


def timed(run: Callable[[], object], journal: Journal, seconds: float, fewest: int, most: int) -> list[Sample]:
    """The wall time comes from a clock around the call, so whatever the phases miss shows."""
    taken: list[tuple[Any, float, float, float]] = []
    deadline = time.perf_counter() + seconds
    while len(taken) < fewest or (len(taken) < most and time.perf_counter() < deadline):
        start = time.perf_counter()
        results = run()
        returned = time.perf_counter()
        del results
        end = time.perf_counter()
        taken.append((journal.latest, start, returned, end))
    return [
        Sample.of([*timeline.spans(), (_FREEING, returned, end - returned)], start, end)
        for timeline, start, returned, end in taken
    ]


def settle(run: Callable[[], object], journal: Journal) -> None:
    """Run until the time stops changing. A GPU's clock follows its load, over a second or so."""
    deadline, before = time.perf_counter() + _MOST_SETTLING_SECONDS, math.inf
    while time.perf_counter() < deadline:
        now = statistics.median(sample.wall_ms for sample in timed(run, journal, _WINDOW_SECONDS, 1, 10_000))
        if abs(now - before) < 0.03 * now:
            return
        before = now


def middle(samples: Sequence[Sample]) -> list[Sample]:
    """Without the fastest and the slowest quarter. Their mean is as steady as a median, and its phases add up."""
    dropped = (len(samples) + 1) // 4
    return sorted(samples, key=lambda sample: sample.wall_ms)[dropped : len(samples) - dropped]


def account(samples: Sequence[Sample]) -> dict[str, Any]:
    """The mean time in all and of each phase, with the timeline of the middle sample."""
    phases = defaultdict(float, dict.fromkeys(_ALWAYS, 0.0))
    for sample in samples:
        for phase, _, length in sample.spans:
            phases[_name(phase)] += length / len(samples)
    wall_ms = sum(sample.wall_ms for sample in samples) / len(samples)
    phases[UNATTRIBUTED] = max(wall_ms - sum(phases.values()), 0.0)
    return {
        "wall_ms": wall_ms,
        "phases": {name: phases[name] for name in in_order(phases)},
        "timeline": [
            {"phase": _name(phase), "start_ms": start, "ms": length}
            for phase, start, length in samples[len(samples) // 2].spans
        ],
    }


def in_order(names: Iterable[str]) -> list[str]:
    """As they follow each other in a run. Read-backs keep their order, after the first submission."""
    last = (
        stopwatch.RECORDING_AHEAD,
        stopwatch.WAITING,
        stopwatch.ON_NUMPY,
        stopwatch.DOWNLOAD,
        _FREEING,
        UNATTRIBUTED,
    )
    places = {name: place for place, name in enumerate((*stopwatch.LEADING, "", *last))}
    return sorted(dict.fromkeys(names), key=lambda name: places.get(name, places[""]))


def account_once(timeline: Timeline | None) -> dict[str, Any] | None:
    if timeline is None:
        return None
    result = account([Sample.of(timeline.spans(), timeline.start, timeline.end)])
    return {**result, "phases": {name: ms for name, ms in result["phases"].items() if ms or name == UNATTRIBUTED}}


def read_backs(sample: Sample, phases: dict[str, float]) -> list[dict[str, Any]]:
    counts = Counter(phase for phase, _, _ in sample.spans if isinstance(phase, ReadBack))
    return [{"node": phase.node, "count": count, "ms": phases[_name(phase)]} for phase, count in counts.items()]


def _name(phase: Phase) -> str:
    return f"read-back for {quoted(phase.node)}" if isinstance(phase, ReadBack) else phase
