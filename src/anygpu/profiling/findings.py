"""Reads a profile, and says in plain words what costs time and what to do about it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from anygpu.errors import quoted
from anygpu.runtime import driver_advice
from anygpu.support import stopwatch
from anygpu.support.display import bytes_text, counted, flops_text, shape_text, shortened, time_text
from anygpu.support.stopwatch import Journal

Profile = Mapping[str, Any]

_MOST_OF_A_KIND = 3
_LARGE_OUTPUT_BYTES = 8_000_000
# A few plans are usual: one for the second size, and one for a much larger one.
_USUAL_COMPILES = 2


def find(profile: Profile) -> list[dict[str, str]]:
    return [{"kind": kind, "text": text} for kind, rule in _RULES.items() for text in rule(profile)]


def recompiling(journal: Journal) -> list[dict[str, str]]:
    compiles, runs = journal.recent_compiles()
    if len(compiles) <= _USUAL_COMPILES or 4 * len(compiles) < runs:
        return []
    seconds = sum(length for run in compiles for phase, _, length in run.spans() if phase in stopwatch.PREPARING)
    reason = Counter(run.reason for run in compiles).most_common(1)[0][0]
    text = (
        f"It recompiles: {len(compiles)} of the last {runs} calls traced or compiled again, for "
        f"{time_text(1e3 * seconds / len(compiles))} each, because {reason}."
    )
    return [{"kind": "recompile", "text": text}]


def _node(name: str) -> str:
    return quoted(shortened(name, 64))


def _nodes_text(nodes: list[str]) -> str:
    if not nodes:
        return "no node of the model"
    return _node(nodes[0]) + (f" and {len(nodes) - 1} more" if len(nodes) > 1 else "")


def _of_run(profile: Profile, ms: float) -> str:
    return f"{time_text(ms)}, {ms / profile['wall_ms']:.0%} of a run"


def _software(profile: Profile) -> Iterator[str]:
    device = profile["device"]
    if device["backend"] == "NumPy":
        yield f"This ran on NumPy, with no GPU, in {time_text(profile['wall_ms'])}. {driver_advice()}"
    elif not device["is_hardware"]:
        reach = f", and reaches {flops_text(profile['ceilings']['flops_per_s'])}" if profile["ceilings"] else ""
        yield (
            f"{device['name']} is a software adapter: it runs on the CPU{reach}, where a GPU reaches hundreds of "
            f"GFLOP/s or more. These times say little about a GPU. {driver_advice()}"
        )


def _unsteady(profile: Profile) -> Iterator[str]:
    if profile["gpu_ms"] > 1.1 * profile["wall_ms"] or profile["wall_ms"] > 1.5 * profile["fastest_ms"]:
        yield (
            f"The times are unsteady: runs took {time_text(profile['fastest_ms'])} to "
            f"{time_text(profile['slowest_ms'])}, and their kernels {time_text(profile['gpu_ms'])} when timed later. "
            "Another program may be using this machine, or the GPU's clock is changing."
        )


def _stall(profile: Profile) -> Iterator[str]:
    reads = sorted(profile["read_backs"], key=lambda read: -read["ms"])
    if reads:
        named = [f"{_node(read['node'])} ({read['count']}x, {time_text(read['ms'])})" for read in reads]
        rest = f" and {len(named) - _MOST_OF_A_KIND} more" if len(named) > _MOST_OF_A_KIND else ""
        yield (
            f"The run stalls for {counted(profile['syncs'], 'read-back')}, in which the host waits for the GPU to "
            f"learn a size or a condition: {_of_run(profile, sum(read['ms'] for read in reads))}, with the kernels "
            f"before them. They are forced by {', '.join(named[:_MOST_OF_A_KIND])}{rest}. Ask only for outputs that "
            "come before, with outputs=, or use operations whose results have a fixed size."
        )
    idle = profile["phases"].get(stopwatch.WAITING, 0) - profile["gpu_ms"]
    if idle > max(0.4 * profile["wall_ms"], 1):
        yield (
            f"The wait for the GPU is longer than its kernels by {_of_run(profile, idle)}. That time goes to "
            "copies over the bus, to the driver, to a clock that drops between runs, or to another program."
        )


def _transfers(profile: Profile) -> Iterator[str]:
    up, down = (profile["phases"].get(name, 0) for name in (stopwatch.UPLOAD, stopwatch.DOWNLOAD))
    moved = profile["memory"]["input_bytes"], sum(output["bytes"] for output in profile["outputs"])
    if up + down > max(profile["gpu_ms"], 0.25 * profile["wall_ms"]) and sum(moved) > 100_000:
        yield (
            f"Transfers take longer than the kernels: {time_text(up)} to upload {bytes_text(moved[0])} and "
            f"{time_text(down)} to download {bytes_text(moved[1])}, against {time_text(profile['gpu_ms'])}. With "
            "anygpu.jit, pictures can go up as uint8 and results be reduced before they come down. Between models, "
            "pass anygpu.Tensors, which stay on the GPU."
        )


def _large_output(profile: Profile) -> Iterator[str]:
    outputs = sorted(profile["outputs"], key=lambda output: -output["bytes"])
    total = sum(output["bytes"] for output in outputs)
    large = [output for output in outputs if output["bytes"] >= _LARGE_OUTPUT_BYTES]
    if len(outputs) > 1 and large:
        others = f", and {len(large) - 1} more are over {bytes_text(_LARGE_OUTPUT_BYTES)}" if len(large) > 1 else ""
        yield (
            f"Output {quoted(large[0]['name'])} has shape {shape_text(large[0]['shape'])} and takes "
            f"{bytes_text(large[0]['bytes'])} of the {bytes_text(total)} that come back{others}. The download takes "
            f"{_of_run(profile, profile['phases'].get(stopwatch.DOWNLOAD, 0))}. Drop what you do not use with "
            "outputs=: an output also has to be stored, which can keep kernels from fusing."
        )


def _slowest(profile: Profile, wanted: Callable[[Mapping[str, Any]], object]) -> list[Mapping[str, Any]]:
    return sorted(filter(wanted, profile["kernels"]), key=lambda kernel: -kernel["gpu_ms"])[:_MOST_OF_A_KIND]


def _kernel_text(kernel: Mapping[str, Any]) -> str:
    share = f"{time_text(kernel['gpu_ms'])}, {kernel['percent']:.0f}% of the GPU time"
    return f"{kernel['name']} for {_nodes_text(kernel['nodes'])} takes {share}"


def _missed_fusion(profile: Profile) -> Iterator[str]:
    for kernel in _slowest(profile, lambda kernel: kernel["unfused"] and kernel["percent"] >= 2):
        yield f"{_kernel_text(kernel)}. It is not fused, because {kernel['unfused']}."


def _is_small(profile: Profile, kernel: Mapping[str, Any]) -> bool:
    return bool(kernel["gpu_ms"] < 3 * kernel["calls"] * profile["ceilings"]["dispatch_ms"])


def _below_ceiling(profile: Profile) -> Iterator[str]:
    def is_slow(kernel: Mapping[str, Any]) -> bool:
        return kernel["ceiling_share"] < 0.1 and not _is_small(profile, kernel)

    for total in profile["totals"]:
        slow = [kernel for kernel in profile["kernels"] if kernel["name"] == total["name"] and is_slow(kernel)]
        if (percent := sum(kernel["percent"] for kernel in slow)) >= 10:
            kernel = max(slow, key=lambda kernel: kernel["gpu_ms"])
            rates = f"{flops_text(kernel['flops_per_s'])} and " * bool(kernel["flops"])
            alike = f" With {len(slow) - 1} more like it, that is {percent:.0f}%." if len(slow) > 1 else ""
            yield (
                f"{_kernel_text(kernel)}, at {kernel['ceiling_share']:.1%} of this device's ceiling "
                f"({rates}{bytes_text(kernel['bytes_per_s'])}/s).{alike} Its inputs are "
                f"{', '.join(map(shape_text, kernel['inputs'])) or 'none'}. Try `anygpu tune`, or a larger batch."
            )


def _small_kernels(profile: Profile) -> Iterator[str]:
    small = [kernel for kernel in profile["kernels"] if _is_small(profile, kernel)]
    if len(small) >= 10 and (percent := sum(kernel["percent"] for kernel in small)) >= 50:
        yield (
            f"{len(small)} kernels take little more than the {time_text(profile['ceilings']['dispatch_ms'])} of an "
            f"empty dispatch, and together {percent:.0f}% of the GPU time. Several inputs in one batch would cost "
            "little more than one."
        )


_RULES: dict[str, Callable[[Profile], Iterator[str]]] = {
    "software": _software,
    "unsteady": _unsteady,
    "stall": _stall,
    "large output": _large_output,
    "transfers": _transfers,
    "below ceiling": _below_ceiling,
    "missed fusion": _missed_fusion,
    "small kernels": _small_kernels,
}
