"""Runs the checks: each with the kernels that the device would get, and then with the other forms of those."""

import contextlib
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from anygpu.codegen.wgsl.kernels import Candidate
from anygpu.errors import DeviceError, Error
from anygpu.graph import Node
from anygpu.profiling.ceilings import Ceilings, ceilings
from anygpu.profiling.doctor.check import Check
from anygpu.profiling.doctor.kernels import kernel_checks
from anygpu.profiling.doctor.promises import promise_checks
from anygpu.profiling.doctor.report import Diagnosis, Failure, Outcome
from anygpu.runtime import NUMPY, Device
from anygpu.runtime.calibration import FOR_SOFTWARE, Calibration, calibration
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.gpu import open_gpu


def examine(device: Device, seconds: float) -> Diagnosis:
    """Every check runs once. No other form of a kernel is begun after so many `seconds`."""
    if device == NUMPY:
        raise DeviceError("there is no adapter to check, as the device is NumPy. `anygpu devices` lists the adapters.")
    start = time.perf_counter()
    open_gpu(device).opening.result()
    kernels, promises = kernel_checks(), promise_checks()
    trials = [_Trial(device, x, Outcome("kernels" if x in kernels else "numbers", x.name)) for x in kernels + promises]
    measuring = Outcome("device", "measuring its speed")
    best, found = _measured(device, kernels[0], measuring)
    for trial in trials:
        trial.run()
    # In turns, so that a device which compiles slowly has some of each tried.
    waiting = [trial for trial in trials if trial.outcome.group == "kernels"]
    while (waiting := [trial for trial in waiting if trial.untried]) and time.perf_counter() < start + seconds:
        waiting.append(trial := waiting.pop(0))
        trial.run(trial.untried.pop(0))
    outcomes = [*(trial.outcome for trial in trials), measuring]
    untried = sum(len(trial.untried) for trial in waiting)
    return Diagnosis(device, outcomes, best, found, untried, time.perf_counter() - start)


def _measured(device: Device, source: Check, outcome: Outcome) -> tuple[Ceilings | None, Calibration | None]:
    """The ceilings come first, as they raise the GPU's clock."""
    try:
        with contextlib.closing(GpuEngine(source, device)) as engine:
            best, found = ceilings(engine), calibration(engine.gpu, anew=True)
        return best, None if found is FOR_SOFTWARE else found
    except Error as error:
        outcome.failures.append(Failure([], str(error)))
        return None, None


@dataclass(eq=False)
class _Trial:
    device: Device
    check: Check
    outcome: Outcome
    untried: list[str] = field(default_factory=list)

    def run(self, wanted: str | None = None) -> None:
        check, outcome = self.check, self.outcome
        chosen: list[str] = []

        def choose(node: Node, candidates: Sequence[Candidate]) -> Candidate:
            if wanted is None:
                self.untried += [name for name in _other_forms(candidates) if name not in self.untried]
            picked = next((x for x in candidates if x.name == wanted), candidates[0])
            chosen.append(picked.name)
            return picked

        try:
            with contextlib.closing(GpuEngine(check, self.device, check.precision, choose)) as engine:
                feeds = {name: engine.upload(x) if check.is_on_device else x for name, x in check.feeds.items()}
                results = engine.run(feeds, check.names, check.is_on_device)
                arrays = [results[name].numpy() if check.is_on_device else results[name] for name in check.names]
            error, problem = check.judged(arrays, check.expected())
            outcome.error = max(outcome.error, error)
        except Error as failure:
            problem = " ".join(str(failure).split())
        used = [wanted] if wanted else list(dict.fromkeys(chosen))
        outcome.kernels += [name for name in used if name not in outcome.kernels]
        if problem:
            outcome.failures.append(Failure(used, problem))


def _other_forms(candidates: Sequence[Candidate]) -> list[str]:
    """Enough to try each algorithm with each of its traits, such as splits or subgroups, whatever their numbers."""
    seen: set[tuple[str, str]] = set()
    names = []
    for candidate in candidates:
        algorithm, _, variant = candidate.name.partition(": ")
        traits = {(algorithm, trait) for trait in re.sub(r"\d+(x\d+)*", "", variant).split(", ")}
        if not traits <= seen:
            seen |= traits
            names.append(candidate.name)
    return names[1:]
