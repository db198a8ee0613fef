"""Measures each case on each engine, one at a time, and prints results as they come."""

import platform
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from benchmarks import checking, engines, model_files
from benchmarks.cases import Array, Case, Operator, kind_of
from benchmarks.engines import Measurement, Settings
from benchmarks.results import Cell, Row
from benchmarks.worker import Worker, WorkerError


def _has_native_gpu() -> bool:
    from benchmarks.engines import anygpu_engine

    return anygpu_engine.has_native_gpu()


def _heat(device: str | None) -> bool:
    from benchmarks import heater

    return heater.heat(device)


class Runner:
    def __init__(self, cases: Sequence[Case], names: Sequence[str], settings: Settings, timeout: float) -> None:
        self._start = time.perf_counter()
        self._cases, self._settings, self._timeout = cases, settings, timeout
        self._workers = {name: Worker(timeout) for name in names if any(engines.applies(name, case) for case in cases)}
        # Exports go on beside the operators, whose GPU time does not depend on the host.
        self._preparations = {
            case.name: Worker(timeout).begin(model_files.prepare, case, settings.models)
            for case in cases
            if not isinstance(case, Operator)
        }
        self._unprepared: dict[str, WorkerError] = {}
        # One process heats the GPU for every engine, so that all start from the same clock.
        self._heater = Worker(timeout)
        self._heater_failure: str | None = None

    def describe(self) -> dict[str, str]:
        """Start the engines, and ask them for their devices and versions."""
        scout = Worker(self._timeout)
        with suppress(WorkerError):
            self._settings = replace(self._settings, has_native_gpu=scout.call(_has_native_gpu))
        scout.stop()
        for name, worker in self._workers.items():
            worker.begin(engines.describe, name, self._settings)
        facts: dict[str, str] = {}
        for name, worker in self._workers.items():
            try:
                facts.update(worker.finish())
            except WorkerError as error:
                self._say(f"{name} cannot start: {error}", error.details)
        facts.update(system=f"{platform.system()} {platform.machine()}", Python=platform.python_version())
        self._say(", ".join(f"{name} {value}" for name, value in facts.items()))
        return facts

    def rows(self) -> Iterator[Row]:
        for case in self._cases:
            if not isinstance(case, Operator):
                self._finish_preparations()
            row = Row(case.name, kind_of(case), case.description)
            names = [name for name in self._workers if engines.applies(name, case)]
            if error := self._unprepared.get(case.name):
                self._say(f"{case.name} FAILED: {error}", error.details)
                row.cells = {name: Cell(failure=f"no model file: {error}") for name in names}
            elif names:
                expected = checking.reference_outputs(case, self._settings.models)
                row.cells = {name: self._measure(name, case, expected) for name in names}
            yield row

    def close(self) -> None:
        for worker in (self._heater, *self._workers.values(), *self._preparations.values()):
            worker.stop()

    def _finish_preparations(self) -> None:
        """Models are timed on the host's clock, so nothing else may be running."""
        while self._preparations:
            name, worker = self._preparations.popitem()
            try:
                worker.finish()
            except WorkerError as error:
                self._unprepared[name] = error
            worker.stop()

    def _measure(self, name: str, case: Case, expected: Sequence[Array]) -> Cell:
        worker, label = self._workers[name], f"{case.name:<21}{name:<13}"
        if engines.times_first_result(name, case):
            worker.stop()
        doubts: set[str] = set()
        try:
            worker.begin(engines.measure, name, case, self._settings)
            measurement: Measurement = worker.finish(on_pause=lambda: doubts.update(self._raise_clock()))
        except WorkerError as error:
            self._say(f"{label}FAILED: {error}", error.details)
            return Cell(failure=str(error))
        measurement.notes += sorted(doubts)
        deviation = max(checking.deviation(case, outputs, expected) for outputs in measurement.outputs)
        seconds = measurement.figures["seconds"]
        time_taken = f"{seconds * 1e6:9.1f} us" if isinstance(case, Operator) else f"{seconds * 1e3:9.2f} ms"
        if deviation > checking.tolerance(case):
            self._say(f"{label}{time_taken}  WRONG by {deviation:.1e}")
            return Cell(failure=f"its result is off by {deviation:.1e}")
        self._say(f"{label}{time_taken}  off by {deviation:.0e}  {'; '.join(measurement.notes)}".rstrip())
        return Cell({**measurement.figures, "deviation": deviation}, measurement.notes)

    def _raise_clock(self) -> list[str]:
        """Returns a note if the clock may still be low."""
        if self._settings.quick:
            return []
        if self._heater_failure is None:
            try:
                steady = self._heater.call(_heat, self._settings.device)
                return [] if steady else ["the GPU did not reach its full speed in the warm-up"]
            except WorkerError as error:
                self._heater_failure = str(error)
        return [f"the GPU was not warmed up: {self._heater_failure}"]

    def _say(self, line: str, details: str = "") -> None:
        print(f"[{time.perf_counter() - self._start:3.0f} s] {line}", flush=True)
        if details:
            print(textwrap.indent(details.rstrip()[-600:], " " * 8), flush=True)
