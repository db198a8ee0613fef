"""Runs one kernel's candidates alone, on synthetic inputs."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from anygpu.codegen.wgsl import kernels
from anygpu.codegen.wgsl.kernels import Candidate, Group
from anygpu.compiler import Compiled, compile_group
from anygpu.errors import Error
from anygpu.graph import ir
from anygpu.graph.dtypes import Array
from anygpu.plan import Port, resolve
from anygpu.runtime import timing
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.executor import Executor

_TOLERANCE, _HALF_TOLERANCE = 2e-4, 3e-3
_PASS_SECONDS = 0.0005
_MOST_REPEATS = 50
_SCREENINGS, _DUELS = 3, 9
# A candidate must take this much less time than the default, in nearly every sample.
_LEAST_GAIN = 0.03


@dataclass(eq=False)
class Trial:
    """The search for one kernel, which occurs `uses` times in a run. Times are in seconds."""

    engine: GpuEngine
    group: Group
    symbols: Mapping[str, int]
    # False where the host takes about as long to record a run as the GPU does to execute it.
    may_add_dispatches: bool = True
    uses: int = 1
    tried: int = 0
    rejected: list[str] = field(default_factory=list)
    default_seconds: float = 0.0
    # The candidate that has beaten the default by the most, and its time over the default's.
    winner: Candidate | None = None
    ratio: float = 1.0

    def __post_init__(self) -> None:
        self.default, *self.untried = kernels.candidates(self.group, self.engine.target)

    def compile(self, candidate: Candidate) -> Compiled:
        return compile_group(self.group, candidate, self.engine.target, self.engine.gpu.begin_compiling)

    def challenge(self, count: int) -> None:
        """Try the next candidates. The default is timed in turns with them, since the GPU's clock may change."""
        challengers, self.untried = self.untried[:count], self.untried[count:]
        # All are written first, so that the driver compiles them side by side.
        plans = [self._attempt(candidate) for candidate in challengers]
        compiled = self.compile(self.default)
        feeds = {port.name: self._synthetic(port) for port in compiled.plan.inputs}
        default = self.engine.executor(compiled)
        expected = default.run(feeds, self.symbols)["result"]
        if not np.isfinite(expected).all():
            feeds = {name: np.abs(array) for name, array in feeds.items()}
            expected = default.run(feeds, self.symbols)["result"]
        self.default_seconds = self._times([default], 1)[0][0]
        right = {}
        for candidate, plan in zip(challengers, plans):
            self.tried += 1
            if plan is not None and not self.may_add_dispatches and len(plan.plan.steps) > len(compiled.plan.steps):
                continue
            if plan is not None and (executor := self._checked(plan, feeds, expected)) is not None:
                right[candidate] = executor
            else:
                self.rejected.append(candidate.name)
        if right:
            self._judge(default, right)

    def _judge(self, default: Executor, executors: Mapping[Candidate, Executor]) -> None:
        usual, *others = map(statistics.median, self._times([default, *executors.values()], _SCREENINGS))
        self.default_seconds = usual
        seconds, best = min(zip(others, executors), key=lambda pair: pair[0])
        if seconds < usual * min(self.ratio, 1 - _LEAST_GAIN):
            # The best of several is partly luck, so it has to win again.
            before, after = self._times([default, executors[best]], _DUELS)
            ratio = statistics.median(after) / statistics.median(before)
            if beats_noise(before, after) and ratio < self.ratio:
                self.winner, self.ratio = best, ratio

    def _attempt(self, candidate: Candidate) -> Compiled | None:
        try:
            return self.compile(candidate)
        except Error:
            return None

    def _checked(self, compiled: Compiled, feeds: Mapping[str, Array], expected: Array) -> Executor | None:
        try:
            executor = self.engine.executor(compiled)
            rounds = self.group.may_round or self.group.destination in self.group.halved
            tolerance = _HALF_TOLERANCE if rounds else _TOLERANCE
            return executor if _agree(executor.run(feeds, self.symbols)["result"], expected, tolerance) else None
        except Error:
            return None

    def _times(self, executors: Sequence[Executor], samples: int) -> list[list[float]]:
        repeats = max(1, min(_MOST_REPEATS, int(_PASS_SECONDS / max(self.default_seconds or 1.0, 1e-6))))
        groups = [executor.replay.commands * repeats for executor in executors]
        rounds = [timing.time_groups(self.engine.gpu, groups) for _ in range(samples)]
        return [[seconds / repeats for seconds in own] for own in zip(*rounds)]

    def _synthetic(self, port: Port) -> Array:
        shape, dtype = [resolve(size, self.symbols) for size in port.shape], np.dtype(port.dtype)
        random = np.random.default_rng(int(port.name))
        if dtype.kind == "f":
            return np.asarray(random.standard_normal(shape, np.float32), dtype)
        # Where integers may be indices, only 0 is sure to be in range.
        indexes = any(node.is_a(ir.Indexing) for node in (self.group.root, *self.group.inlined))
        return np.asarray(random.integers(0, 2 if dtype.kind == "b" else 1 if indexes else 100, shape), dtype)


def beats_noise(before: Sequence[float], after: Sequence[float]) -> bool:
    return bool(np.quantile(after, 0.75) < (1 - _LEAST_GAIN) * np.quantile(before, 0.25))


def _agree(got: Array, expected: Array, tolerance: float) -> bool:
    if expected.dtype.kind != "f":
        return bool(np.array_equal(got, expected))
    tolerance = max(tolerance, 4 * float(np.finfo(expected.dtype).eps))
    scale = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    return bool(np.allclose(got, expected, 0, tolerance * scale, equal_nan=True))
