"""Compiles and checks every shape in parallel processes, and then times them one at a time."""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from benchmarks import checking, engines
from benchmarks.cases import PROBE, Operator
from benchmarks.clock import Clock
from benchmarks.command import host_facts, say
from benchmarks.engines import Settings
from benchmarks.results import Cell
from benchmarks.sweep import jobs
from benchmarks.worker import Worker, WorkerError, stop_all

# Starting a process and opening its device costs as much as compiling several shapes.
_FEWEST_CASES_EACH = 8
_MOST_COMPILERS, _MOST_ROUNDS = 12, 3
# These make PyTorch load cuDNN and cuBLAS while anygpu compiles. No shape of the sweep is so small.
_TORCH_OPENERS = (PROBE, Operator("opener", "Conv", (1, 6, 6, 8), (8, 8, 3, 3)))


def _failed(name: str, case: Operator, reason: str, details: str = "") -> Cell:
    say(f"{case.name} ({case.description}), {name} FAILED: {reason}", details)
    return Cell(failure=reason)


class Runner:
    """With `half`, the peer of anygpu in float32 is anygpu in half precision, and not PyTorch."""

    def __init__(
        self, cases: Sequence[Operator], settings: Settings, timeout: float, seconds: float, half: bool = False
    ) -> None:
        self._cases, self._settings, self._half = cases, settings, half
        self._deadline = time.perf_counter() + seconds
        # Compiling stops at half time, or nothing might be timed.
        self._half_time = self._deadline - seconds / 2
        count = min(_MOST_COMPILERS, (os.cpu_count() or 1) - 2, len(cases) // _FEWEST_CASES_EACH)
        self._compilers = [Worker(timeout) for _ in range(max(1, count))]
        self._torch, self._clock = Worker(2 * timeout), Clock(settings, timeout)
        self._has_torch = False
        self._compiled: dict[Operator, tuple[Worker, dict[str, jobs.Compiled]] | Cell] = {}

    def prepare(self) -> dict[str, str]:
        """Start the engines and compile. Gives their devices and versions."""
        waiting = deque(self._cases)
        with ThreadPoolExecutor(len(self._compilers) + 2) as threads:
            torch = threads.submit(dict if self._half else self._start_torch)
            threads.submit(self._clock.raise_to_full)
            described = list(threads.map(lambda compiler: self._compile(compiler, waiting), self._compilers))
            say(f"Compiled {len(self._compiled)} of {len(self._cases)} shapes")
        facts = max(described, key=len) | torch.result() | host_facts()
        say(", ".join(f"{name} {value}" for name, value in facts.items()))
        return facts

    def cells(self) -> Iterator[dict[str, Cell]]:
        """Each case's in order, until time is up."""
        for case in self._cases:
            if case not in self._compiled or time.perf_counter() > self._deadline:
                return
            outcome = self._compiled[case]
            if isinstance(outcome, Cell):
                yield {"anygpu": outcome}
                continue
            compiler, compiled = outcome
            cells = self._time_modes(case, compiler, compiled)
            for mode, cell in cells.items():
                cell.details["kernels"] = compiled[mode].kernels
            yield cells | ({"torch": self._time_torch(case, compiled["anygpu"])} if self._has_torch else {})

    def close(self) -> None:
        self._clock.close()
        stop_all(self._torch, *self._compilers)

    def _start_torch(self) -> dict[str, str]:
        try:
            facts = self._torch.call(engines.describe, "torch", self._settings)
        except WorkerError as error:
            say(f"torch cannot start: {error}", error.details)
            return {}
        self._has_torch = True
        for case in _TORCH_OPENERS:
            with suppress(WorkerError):
                self._torch.call(engines.measure, "torch", case, self._settings)
        return facts

    def _compile(self, compiler: Worker, waiting: deque[Operator]) -> dict[str, str]:
        """Take cases until none is left. A compiler that cannot open the device leaves them to the others."""
        try:
            facts = compiler.call(engines.describe, "anygpu", self._settings)
        except WorkerError as error:
            say(f"anygpu cannot start: {error}", error.details)
            return {}
        while time.perf_counter() < self._half_time:
            try:
                case = waiting.popleft()
            except IndexError:
                break
            modes = ("anygpu", "anygpu-f16") if self._half else ("anygpu",)
            try:
                self._compiled[case] = compiler, compiler.call(jobs.compile_and_check, case, self._settings, modes)
            except WorkerError as error:
                self._compiled[case] = self._recover("anygpu", compiler, case, error)
        return facts

    def _time_modes(self, case: Operator, compiler: Worker, compiled: dict[str, jobs.Compiled]) -> dict[str, Cell]:
        """Two timings of one kernel can differ by a sixth. So where modes are close but not level, the best counts."""
        best: dict[str, Cell] = {}
        for _ in range(_MOST_ROUNDS):
            cells = {mode: self._time_anygpu(case, compiler, mode, found) for mode, found in compiled.items()}
            if any(cell.failure for cell in cells.values()):
                return cells
            for mode, cell in cells.items():
                best[mode] = min(best.get(mode, cell), cell, key=lambda x: x.figures["seconds"])
            times = [cell.figures["seconds"] for cell in best.values()]
            if not 1.04 < max(times) / min(times) < 1.25:
                break
        return best

    def _time_anygpu(self, case: Operator, compiler: Worker, mode: str, compiled: jobs.Compiled) -> Cell:
        if compiled.deviation > checking.tolerance(case, mode):
            return _failed(mode, case, f"its result is off by {compiled.deviation:.1e}")
        try:
            seconds, doubts = self._clock.finish(compiler.begin(jobs.time_anygpu, case, self._settings, mode))
        except WorkerError as error:
            return self._recover("anygpu", compiler, case, error)
        return Cell({"seconds": seconds, "deviation": compiled.deviation}, doubts)

    def _time_torch(self, case: Operator, compiled: jobs.Compiled) -> Cell:
        try:
            self._torch.begin(jobs.time_torch, case, self._settings, compiled.sample)
            (seconds, deviation), doubts = self._clock.finish(self._torch)
        except WorkerError as error:
            return self._recover("torch", self._torch, case, error)
        # This only shows that it is the same operator: cuDNN's Winograd and FFT kernels round more than ours may.
        if deviation > 10 * checking.tolerance(case):
            return _failed("torch", case, f"its result is off by {deviation:.1e}")
        return Cell({"seconds": seconds, "deviation": deviation}, doubts)

    def _recover(self, name: str, worker: Worker, case: Operator, error: WorkerError) -> Cell:
        """An error can spoil a process's device for good. A new process is slow, so first see whether it has."""
        try:
            worker.call(engines.measure, name, PROBE, self._settings)
        except WorkerError:
            worker.stop()
        return _failed(name, case, str(error), error.details)
