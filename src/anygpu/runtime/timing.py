"""Times commands on the GPU: with timestamp queries where there are any, and otherwise on the host's clock."""

import itertools
import time
from collections.abc import Sequence

import numpy as np

from anygpu.runtime.drivers.base import Call, Command
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.pacing import in_parts
from anygpu.runtime.staging import download

Group = Sequence[Command]

# A query set holds 4,096 timestamps at most.
_MOST_PASSES = 2048
# Long enough to keep the GPU busy most of the time, and so its clock up.
_PASS_SECONDS = 0.02
_MOST_REPEATED = 2000


def has_timestamps(gpu: Gpu) -> bool:
    return "timestamp-query" in gpu.description.features


@in_parts
def time_groups(gpu: Gpu, groups: Sequence[Group]) -> list[float]:
    """Run the groups in order, and give the seconds that each one's dispatches took."""
    with gpu.in_use():
        if has_timestamps(gpu):
            return _by_timestamps(gpu, groups)
        return [gpu.driver.execute(gpu.driver.record(group)) for group in groups]


def sample_whole(gpu: Gpu, commands: Group, seconds: float) -> list[float]:
    """Times of the commands in one pass, taken for a while. Short ones are repeated in it, to hide its own cost."""
    deadline = time.perf_counter() + seconds
    samples = time_groups(gpu, [commands])
    repeats = max(1, min(int(_PASS_SECONDS / max(samples[0], 1e-6)), _MOST_REPEATED // max(len(commands), 1)))
    samples = samples if repeats == 1 else []
    while not samples or time.perf_counter() < deadline:
        samples.append(time_groups(gpu, [[*commands] * repeats])[0] / repeats)
    return samples


def _by_timestamps(gpu: Gpu, groups: Sequence[Group]) -> list[float]:
    """Timestamps exist only at the ends of a pass, and a copy ends one."""
    stretches = [
        (number, list(run)) for number, group in enumerate(groups) for _, run in itertools.groupby(group, type)
    ]
    seconds = [0.0] * len(groups)
    for first in range(0, len(stretches), _MOST_PASSES):
        batch = stretches[first : first + _MOST_PASSES]
        owners = [number for number, run in batch if isinstance(run[0], Call)]
        for number, duration in zip(owners, _submit(gpu, [run for _, run in batch], len(owners))):
            seconds[number] += duration
    return seconds


def _submit(gpu: Gpu, stretches: Sequence[Group], passes: int) -> list[float]:
    driver, ticks = gpu.driver, gpu.allocate(16 * max(passes, 1), "QueryResolve")
    driver.execute(driver.record_timed(stretches, ticks))
    starts, ends = download(gpu, ticks, ticks.size).view(np.int64).reshape(-1, 2)[:passes].T
    # A counter that is reset between two timestamps makes a pass seem to end before it began.
    durations: list[float] = (np.maximum(ends - starts, 0) * driver.timestamp_period() * 1e-9).tolist()
    return durations
