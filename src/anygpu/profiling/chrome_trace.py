"""A profile in the Trace Event Format, which Perfetto and chrome://tracing open."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_Event = dict[str, Any]

# An eighth of a microsecond is exact both in binary and in nanoseconds, so spans that touch still do not overlap once
# a viewer has added and converted their times. Viewers drop or misplace spans that partly overlap.
_TICKS_PER_US = 8
_GAP_US = 1000.0
_KERNEL_DETAILS = (
    "variant",
    "nodes",
    "inputs",
    "outputs",
    "calls",
    "flops",
    "bytes",
    "flops_per_s",
    "bytes_per_s",
    "ceiling_share",
    "unfused",
)


class _Span(NamedTuple):
    name: str
    start_ms: float
    ms: float
    args: Mapping[str, Any]


def chrome_trace(profile: Mapping[str, Any]) -> dict[str, Any]:
    """The load, the first run and a steady run, each as a process, one after another on the trace's clock."""
    stages: tuple[tuple[str, Mapping[str, Any] | None, list[_Span]], ...] = (
        ("Load", profile["load"], []),
        ("First run", profile["first_run"], []),
        ("Steady run", profile, _kernel_spans(profile)),
    )
    events: list[_Event] = []
    origin_us = 0.0
    for pid, (name, stage, kernels) in enumerate(stages, start=1):
        if stage is not None:
            events += _process(pid, name, stage, kernels, origin_us)
            origin_us = _end_us(events) + _GAP_US
    about = {"title": profile["title"], "device": profile["device"]["name"], "anygpu": profile["anygpu"]}
    if profile["gpu_timing"] is not None:
        about["gpu_timing"] = profile["gpu_timing"]["summary"]
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}


def _kernel_spans(profile: Mapping[str, Any]) -> list[_Span]:
    spans = []
    for span in profile["gpu_timeline"]:
        kernel = profile["kernels"][span["kernel"]]
        details = {key: kernel[key] for key in _KERNEL_DETAILS if kernel[key] not in (None, "")}
        spans.append(_Span(kernel["name"], span["start_ms"], span["ms"], details))
    return spans


def _process(pid: int, name: str, stage: Mapping[str, Any], kernels: list[_Span], origin_us: float) -> list[_Event]:
    phases = _in_sequence((_Span(p["phase"], p["start_ms"], p["ms"], {}) for p in stage["timeline"]), origin_us)
    # The whole stage encloses its phases, so that unattributed time shows as gaps beneath it.
    whole_us = max(_microseconds(stage["wall_ms"]), _end_us(phases) - origin_us)
    tracks = {"Host": [_complete(name, origin_us, whole_us, {"phases_ms": dict(stage["phases"])}), *phases]}
    if kernels:
        tracks["GPU (reconstructed)"] = _in_sequence(kernels, origin_us)

    events = [_metadata("process_name", pid, 0, name=name), _metadata("process_sort_index", pid, 0, sort_index=pid)]
    for position, (track, spans) in enumerate(tracks.items(), start=1):
        # Perfetto takes thread ids to be unique across processes.
        tid = 10 * pid + position
        events.append(_metadata("thread_name", pid, tid, name=track))
        events += [{**span, "pid": pid, "tid": tid} for span in spans]
    return events


def _in_sequence(spans: Iterable[_Span], origin_us: float) -> list[_Event]:
    """A span that would overlap the one before it is delayed, as its length was measured and its start may not be."""
    events = []
    free_us = 0.0
    for span in sorted(spans, key=lambda span: span.start_ms):
        start_us = _microseconds(span.start_ms)
        length_us = _microseconds(span.start_ms + span.ms) - start_us
        start_us = max(start_us, free_us)
        free_us = start_us + length_us
        events.append(_complete(span.name, origin_us + start_us, length_us, span.args))
    return events


def _microseconds(ms: float) -> float:
    return round(ms * 1000 * _TICKS_PER_US) / _TICKS_PER_US


def _end_us(events: Iterable[_Event]) -> float:
    return max((event["ts"] + event["dur"] for event in events if event["ph"] == "X"), default=0.0)


def _complete(name: str, start_us: float, length_us: float, args: Mapping[str, Any]) -> _Event:
    return {"ph": "X", "cat": "anygpu", "name": name, "ts": start_us, "dur": length_us, "args": args}


def _metadata(kind: str, pid: int, tid: int, **args: object) -> _Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}
