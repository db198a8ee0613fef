"""Times the phases of every run. A mark costs a fraction of a microsecond, so there is no slower, profiled mode."""

import threading
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

READING = "reading the model"
OPENING = "opening the device"
CHECKING = "checking inputs"
CHOOSING = "choosing a plan"
READING_PLAN = "reading a stored plan"
TRACING = "tracing"
COMPILING = "compiling"
COMPILING_SHADERS = "compiling shaders"
UPLOADING_WEIGHTS = "uploading weights"
UPLOAD = "upload"
RECORDING = "recording"
SUBMITTING = "submitting"
RECORDING_AHEAD = "recording the next run"
WAITING = "waiting for the GPU"
DOWNLOAD = "download"
ON_NUMPY = "computing on NumPy"

PREPARING = (READING_PLAN, TRACING, COMPILING, UPLOADING_WEIGHTS, COMPILING_SHADERS)
# The phases up to the first submission, in their order.
LEADING = (READING, OPENING, CHECKING, CHOOSING, *PREPARING, UPLOAD, RECORDING, SUBMITTING)

_REMEMBERED_RUNS = 64


class ReadBack(NamedTuple):
    """The phase in which a run waits for a value that a node needs."""

    node: str


Phase = str | ReadBack


class _Current(threading.local):
    timeline: "Timeline | None" = None


_current = _Current()


def mark(phase: Phase | None) -> None:
    """End this thread's present phase, and begin another. None begins time that belongs to no phase."""
    if (timeline := _current.timeline) is not None:
        timeline.marks.append((phase, perf_counter()))


def explain(reason: str) -> None:
    """Say why the present run has to trace or compile. The first reason stands."""
    if (timeline := _current.timeline) is not None:
        timeline.reason = timeline.reason or reason


class Timeline:
    """Collects this thread's marks inside a `with` block, starting in `phase`."""

    __slots__ = ("_outer", "marks", "reason")

    def __init__(self, phase: Phase) -> None:
        self.marks: list[tuple[Phase | None, float]] = [(phase, perf_counter())]
        self.reason = ""

    def __enter__(self) -> "Timeline":
        self._outer, _current.timeline = _current.timeline, self
        return self

    def __exit__(self, *failure: object) -> None:
        _current.timeline, self._outer = self._outer, None
        self.marks.append((None, perf_counter()))

    @property
    def start(self) -> float:
        return self.marks[0][1]

    @property
    def end(self) -> float:
        return self.marks[-1][1]

    def spans(self) -> list[tuple[Phase, float, float]]:
        """Each phase with its start and its length, in seconds."""
        pairs = zip(self.marks, self.marks[1:])
        return [(phase, start, end - start) for (phase, start), (_, end) in pairs if phase is not None]


@dataclass
class Journal:
    """What a model or a function remembers of its runs. `compiles` has recent runs that prepared, by their number."""

    load: Timeline | None = None
    first: Timeline | None = None
    latest: Timeline | None = None
    runs: int = 0
    compiles: deque[tuple[int, Timeline]] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_RUNS))

    def add(self, timeline: Timeline) -> None:
        self.runs += 1
        self.first, self.latest = self.first or timeline, timeline
        if timeline.reason:
            self.compiles.append((self.runs, timeline))

    def recent_compiles(self) -> tuple[list[Timeline], int]:
        """Those among the latest runs but the very first, and the number of those runs."""
        considered = min(max(self.runs - 1, 0), _REMEMBERED_RUNS)
        return [timeline for number, timeline in self.compiles.copy() if number > self.runs - considered], considered
