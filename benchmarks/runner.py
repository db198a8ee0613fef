"""Measures each case on each engine, one at a time, and prints results as they come.

What is not timed is done ahead and in parallel: starting processes, imports, model files, exports and references.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from benchmarks import checking, engines, model_files
from benchmarks.cases import Array, Case, Operator, kind_of
from benchmarks.clock import Clock
from benchmarks.command import host_facts, say
from benchmarks.engines import VARIANTS, Measurement, Settings
from benchmarks.results import Cell, Row
from benchmarks.worker import Worker, WorkerError, stop_all

# An engine's name, and the cases that the process is kept for. The one kept for none describes the engine.
_Key = tuple[str, str]


def _has_native_gpu() -> bool:
    from benchmarks.engines import anygpu_engine

    return anygpu_engine.has_native_gpu()


def _key(name: str, case: Case) -> _Key:
    if name in VARIANTS:
        return VARIANTS[0], case.name
    if engines.times_first_result(name, case):
        return name, case.name
    # The libraries of PyTorch's models are slow to import, and the operators need not wait for them.
    return name, "twins" if name == "torch" and not isinstance(case, Operator) else ""


class Runner:
    def __init__(
        self,
        cases: Sequence[Case],
        names: Sequence[str],
        settings: Settings,
        timeout: float,
        applies: Callable[[str, Case], bool] = engines.applies,
    ) -> None:
        self._settings, self._timeout = settings, timeout
        jobs = [(name, case) for case in cases for name in names if applies(name, case)]
        # Tuning is the slowest, so a run that is cut short should lose that first.
        self._jobs = sorted(jobs, key=lambda job: job[0] == "anygpu-tuned")
        served: dict[_Key, list[Case]] = {("anygpu" if name in VARIANTS else name, ""): [] for name, _ in jobs}
        for name, case in jobs:
            served.setdefault(_key(name, case), []).append(case)
        self._workers = {key: Worker(timeout + settings.tune_seconds * (key[0] in VARIANTS)) for key in served}
        self._exporters = {case: Worker(timeout) for _, case in jobs}
        self._clock = Clock(settings, timeout)
        self._threads = ThreadPoolExecutor(len(served) + len(self._exporters) + 1)
        self._prepared = threading.Event()
        self._holding = self._threads.submit(self._clock.hold, self._prepared)
        self._imports = {
            key: self._threads.submit(self._workers[key].call, engines.import_ahead, key[0], its_cases)
            for key, its_cases in served.items()
        }
        self._expected = {case: self._threads.submit(self._prepare, case) for case in self._exporters}

    def describe(self) -> dict[str, str]:
        """Start the engines, and ask them for their devices and versions."""
        scout = Worker(self._timeout)
        with suppress(WorkerError):
            self._settings = replace(self._settings, has_native_gpu=scout.call(_has_native_gpu))
        scout.stop()
        facts: dict[str, str] = {}
        for found in self._threads.map(self._describe, [name for name, kept_for in self._workers if not kept_for]):
            facts |= found
        facts |= host_facts()
        say(", ".join(f"{name} {value}" for name, value in facts.items()))
        return facts

    def rows(self) -> Iterator[list[Row]]:
        """Yields all the rows so far, after each measurement."""
        rows: dict[Case, Row] = {}
        for name, case in self._in_turn():
            target = case.target if isinstance(case, Operator) else None
            row = rows.setdefault(case, Row(case.name, kind_of(case), case.description, target=target))
            row.cells[name] = self._measure(name, case)
            if engines.times_first_result(name, case):
                self._workers[_key(name, case)].stop()
            yield list(rows.values())

    def close(self) -> None:
        self._prepared.set()
        self._clock.close()
        stop_all(*self._workers.values(), *self._exporters.values())
        self._threads.shutdown(cancel_futures=True)

    def _describe(self, name: str) -> dict[str, str]:
        wait([self._imports[name, ""]])
        try:
            return self._workers[name, ""].call(engines.describe, name, self._settings)
        except WorkerError as error:
            say(f"{name} cannot start: {error}", error.details)
            return {}

    def _prepare(self, case: Case) -> list[Array]:
        """Put a model's files in place, and give the case's reference outputs."""
        if not isinstance(case, Operator):
            try:
                self._exporters[case].call(model_files.prepare, case, self._settings.models)
            finally:
                self._exporters[case].stop()
        return checking.reference_outputs(case, self._settings.models)

    def _in_turn(self) -> Iterable[tuple[str, Case]]:
        """The jobs, each once the work that would disturb it is over."""
        operators = [job for job in self._jobs if isinstance(job[1], Operator)]
        # A busy host slows even a peer's GPU time, where its kernels are short.
        wait(self._imports.values())
        wait(self._expected.values())
        self._prepared.set()
        wait([self._holding])
        yield from operators
        steps = (self._load_variants, self._export)
        wait([self._threads.submit(step, case) for step in steps for case in self._expected])
        yield from (job for job in self._jobs if job not in operators)

    def _load_variants(self, case: Case) -> None:
        """What fails here fails again, and is reported, when it is measured."""
        names = [name for name in VARIANTS if (name, case) in self._jobs]
        if self._expected[case].exception() is None and names:
            self._workers[_key(names[0], case)].call(engines.load_ahead, names, case, self._settings)

    def _export(self, case: Case) -> None:
        """As with the variants, a failure is reported when the case is measured."""
        job = (engines.EXPORT, case)
        if not isinstance(case, Operator) and job in self._jobs and self._expected[case].exception() is None:
            self._workers[_key(*job)].call(engines.export_ahead, case, self._settings)

    def _in_second_process(self, name: str, case: Case) -> Measurement:
        """The first process fills the caches on disk."""
        for _ in range(2):
            worker = Worker(self._timeout)
            try:
                measurement = worker.call(engines.first_result_with_caches, name, case, self._settings)
            finally:
                worker.stop()
        return measurement

    def _measure(self, name: str, case: Case) -> Cell:
        label = f"{case.name:<21}{name:<13}"
        if unprepared := self._expected[case].exception():
            say(f"{label}FAILED: {unprepared}", getattr(unprepared, "details", ""))
            return Cell(failure=f"no model file or no reference: {unprepared}")
        try:
            worker = self._workers[_key(name, case)].begin(engines.measure, name, case, self._settings)
            measurement, doubts = self._clock.finish(worker)
            if engines.times_second_process(name, case):
                worker.stop()
                second = self._in_second_process(name, case)
                measurement.figures |= second.figures
                measurement.outputs += second.outputs
        except WorkerError as error:
            say(f"{label}FAILED: {error}", error.details)
            return Cell(failure=str(error))
        notes, expected = measurement.notes + doubts, self._expected[case].result()
        deviation = max(checking.deviation(case, outputs, expected) for outputs in measurement.outputs)
        seconds = measurement.figures["seconds"]
        time_taken = f"{seconds * 1e6:9.1f} us" if isinstance(case, Operator) else f"{seconds * 1e3:9.2f} ms"
        if deviation > checking.tolerance(case, name):
            say(f"{label}{time_taken}  WRONG by {deviation:.1e}")
            return Cell(failure=f"its result is off by {deviation:.1e}")
        say(f"{label}{time_taken}  off by {deviation:.0e}  {'; '.join(notes)}".rstrip())
        return Cell({**measurement.figures, "deviation": deviation}, notes, details=measurement.details)
