"""Times commands on the GPU: with timestamp queries where there are any, and otherwise on the host's clock."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from anygpu.runtime import native
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.native import Call, Commands, Copy

Group = Sequence[Call | Copy]

# A query set holds 4,096 timestamps at most.
_MOST_PASSES = 2048
# Long enough to keep the GPU busy most of the time, and so its clock up.
_PASS_SECONDS = 0.02
_MOST_REPEATED = 2000


def has_timestamps(gpu: Gpu) -> bool:
    return "timestamp-query" in gpu.description.features


def time_groups(gpu: Gpu, groups: Sequence[Group]) -> list[float]:
    """Run the groups in order, and give the seconds that each one's dispatches took."""
    with gpu.reporting(), gpu.lock:
        return _by_timestamps(gpu, groups) if has_timestamps(gpu) else [_by_host(gpu, group) for group in groups]


def sample_whole(gpu: Gpu, commands: Group, seconds: float) -> list[float]:
    """Times of the commands in one pass, taken for a while. Short ones are repeated in it, to hide its own cost."""
    deadline = time.perf_counter() + seconds
    samples = time_groups(gpu, [commands])
    repeats = max(1, min(int(_PASS_SECONDS / max(samples[0], 1e-6)), _MOST_REPEATED // max(len(commands), 1)))
    samples = samples if repeats == 1 else []
    while not samples or time.perf_counter() < deadline:
        samples.append(time_groups(gpu, [[*commands] * repeats])[0] / repeats)
    return samples


def _by_host(gpu: Gpu, group: Group) -> float:
    commands = Commands(gpu, group)
    start = time.perf_counter()
    commands.submit()
    native.wait_idle(gpu.device)
    return time.perf_counter() - start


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


def _submit(gpu: Gpu, stretches: Sequence[Sequence[Any]], passes: int) -> list[float]:
    device, count = gpu.device, 2 * max(passes, 1)
    queries, ticks = device.create_query_set(type="timestamp", count=count), gpu.allocate(8 * count, "QUERY_RESOLVE")
    encoder, written = device.create_command_encoder(), 0
    for run in stretches:
        if isinstance(run[0], Copy):
            for copy in run:
                encoder.copy_buffer_to_buffer(*copy)
            continue
        stamps = {
            "query_set": queries,
            "beginning_of_pass_write_index": written,
            "end_of_pass_write_index": written + 1,
        }
        compute = encoder.begin_compute_pass(timestamp_writes=stamps)
        native.record(compute, run)
        compute.end()
        written += 2
    if written:
        encoder.resolve_query_set(queries, 0, written, ticks, 0)
    device.queue.submit([encoder.finish()])
    starts, ends = np.frombuffer(device.queue.read_buffer(ticks), np.int64)[:written].reshape(-1, 2).T
    # A counter that is reset between two timestamps makes a pass seem to end before it began.
    durations: list[float] = (np.maximum(ends - starts, 0) * native.timestamp_period(device) * 1e-9).tolist()
    return durations
