"""Spends a time budget on a model's kernels, the costliest first."""

import math
import os
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

from anygpu.codegen.wgsl import kernels
from anygpu.compiler import compile_graph, first_candidate
from anygpu.errors import DeviceError, InputError
from anygpu.runtime.engine import GpuEngine, NumpyEngine
from anygpu.runtime.engine.tracing import examples_of
from anygpu.runtime.executor import Feeds
from anygpu.runtime.pacing import cut
from anygpu.runtime.timing import sample_whole
from anygpu.runtime.tuning.choices import Choices, signature
from anygpu.runtime.tuning.summary import Tuning
from anygpu.runtime.tuning.trials import Trial

_LARGEST_BATCH = 8
_SAMPLES = 7


def tune(
    engine: GpuEngine | NumpyEngine, feeds: Feeds, outputs: tuple[str, ...], seconds: float, progress: bool | None
) -> Tuning:
    if isinstance(engine, NumpyEngine):
        raise DeviceError("the model runs on NumPy, which has no kernels to tune.")
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise InputError(f"seconds must be a positive number, not {seconds!r}.")
    deadline, choices = time.perf_counter() + seconds, engine.choose
    assert isinstance(choices, Choices)
    try:
        engine.choose = first_candidate
        untuned = _replayed(engine, feeds, outputs)
        trials = _trials(engine, feeds, outputs, may_add_dispatches=_recording_seconds(engine) < untuned(0) / 2)
        _search(list(trials.values()), untuned, deadline, progress)
        found = {key: trial for key, trial in trials.items() if trial.tried}
        winners = {key: trial.winner.name for key, trial in found.items() if trial.winner}
        engine.choose = lambda node, offered: next(
            (candidate for candidate in offered if candidate.name == winners.get(signature(node))), offered[0]
        )
        before, after = _in_turns(untuned, _replayed(engine, feeds, outputs) if winners else untuned)
    finally:
        engine.choose = choices
    # Alone, a kernel has the cache to itself. What counts is the whole run.
    if not winners or after >= before:
        winners, after = {}, before
    choices.keep({key: _result(trial, key in winners) for key, trial in found.items()})
    engine.renew_classes()
    return Tuning(
        before_ms=1e3 * before,
        after_ms=1e3 * after,
        kernels=[{"signature": key, **_result(trial, key in winners)} for key, trial in found.items()],
        untried=sum(len(trial.untried) for trial in trials.values()),
        folder=str(choices.folder),
    )


def _replayed(engine: GpuEngine, feeds: Feeds, outputs: tuple[str, ...]) -> Callable[[float], float]:
    """Run with the engine's present choices. Gives a function that times that run's kernels for some seconds."""
    commands = engine.dry_run(feeds, outputs).executor.replay.commands
    return lambda seconds: statistics.median(sample_whole(engine.gpu, commands, seconds))


def _in_turns(first: Callable[[float], float], second: Callable[[float], float]) -> tuple[float, float]:
    samples: list[tuple[float, float]] = []
    while len(samples) < _SAMPLES and sum(map(sum, samples)) < 1:
        samples.append((first(0), second(0)))
    before, after = map(statistics.median, zip(*samples))
    return before, after


def _recording_seconds(engine: GpuEngine) -> float:
    """With the submission, in which a driver may do much of that."""
    assert engine.latest is not None
    gpu, submissions = engine.gpu, cut(engine.latest.executor.replay.commands)

    def submit() -> None:
        for commands in submissions:
            gpu.driver.submit(gpu.driver.record(commands))

    with gpu.in_use():
        return min(timeit.repeat(submit, gpu.flush, repeat=3, number=1))


def _trials(engine: GpuEngine, feeds: Feeds, outputs: tuple[str, ...], may_add_dispatches: bool) -> dict[str, Trial]:
    """One for each distinct kernel that has a choice."""
    traced = engine.trace(examples_of({**feeds, **engine.state}), outputs)
    trials: dict[str, Trial] = {}
    for group in compile_graph(traced.graph, traced.signature, engine.target, precision=engine.precision).groups:
        if (key := signature(group.root)) in trials:
            trials[key].uses += 1
        elif len(kernels.candidates(group, engine.target)) > 1:
            trials[key] = Trial(engine, group, traced.signature.examples(), may_add_dispatches)
    return trials


def _search(trials: Sequence[Trial], warm_up: Callable[[float], float], deadline: float, progress: bool | None) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console, start = Console(stderr=True), time.perf_counter()
    shown = console.is_terminal if progress is None else progress
    columns = TextColumn("Tuning"), BarColumn(), TextColumn("{task.description}", markup=False)
    batch = min(os.cpu_count() or 1, _LARGEST_BATCH)
    with Progress(*columns, console=console, transient=True, disable=not shown) as bar:
        task = bar.add_task("", total=max(deadline - start, 1e-3))
        for trial in trials:
            if time.perf_counter() < deadline:
                trial.challenge(0)
        while (open_trials := [trial for trial in trials if trial.untried]) and time.perf_counter() < deadline:
            # Candidates come likeliest first, so each further one promises less.
            trial = max(open_trials, key=lambda x: x.uses * x.default_seconds * x.ratio / (batch + x.tried))
            if trial.engine.gpu.description.is_hardware:
                # An idle GPU lowers its clock.
                warm_up(0.02)
            trial.challenge(batch)
            status = f"{sum(x.tried for x in trials)} candidates, {sum(bool(x.winner) for x in trials)} kernels faster"
            bar.update(task, completed=time.perf_counter() - start, description=status)


def _result(trial: Trial, changed: bool) -> dict[str, Any]:
    default_ms = 1e3 * trial.default_seconds
    return {
        "default": trial.default.name,
        "kernel": trial.winner.name if changed and trial.winner else trial.default.name,
        "default_ms": default_ms,
        "ms": default_ms * (trial.ratio if changed else 1),
        "uses": trial.uses,
        "tried": trial.tried,
        "rejected": trial.rejected,
    }
