"""A profile as tables for a terminal."""

import textwrap
from collections.abc import Mapping
from typing import Any

from anygpu.errors import printable
from anygpu.profiling.findings import Profile
from anygpu.profiling.phases import in_order
from anygpu.support.display import bytes_text, counted, flops_text, shortened, table, time_text

_KERNELS_SHOWN = 15
_WIDTH = 116


def render(profile: Profile) -> str:
    device, memory = profile["device"], profile["memory"]
    spread = f"{time_text(profile['fastest_ms'])} to {time_text(profile['slowest_ms'])}"
    sections = [
        [
            printable(f"{profile['title']} on {device['name']} ({device['backend']})"),
            *map(printable, profile["notes"]),
            f"A run takes {time_text(profile['wall_ms'])} ({counted(profile['runs'], 'run')}, from {spread}). "
            f"GPU: {time_text(profile['gpu_ms'])} in {counted(profile['dispatches'], 'dispatch')}, "
            f"with {counted(profile['syncs'], 'read-back')}.",
        ],
        _phases(profile),
    ]
    if profile["kernels"]:
        ceilings = profile["ceilings"]
        rates = ceilings and f"{flops_text(ceilings['flops_per_s'])} and {bytes_text(ceilings['bytes_per_s'])}/s"
        sections += [
            _totals(profile),
            _kernels(profile),
            [
                *_wrapped(profile["gpu_timing"]["summary"]),
                f"Ceilings: {rates or 'not measured'}.",
                f"Memory: {bytes_text(memory['weight_bytes'])} of weights, {bytes_text(memory['activation_bytes'])} "
                f"of activations at the peak, {bytes_text(memory['input_bytes'])} of inputs, "
                f"{bytes_text(memory['staging_bytes'])} for staging.",
            ],
        ]
    findings = [line for finding in profile["findings"] for line in _wrapped(finding["text"], "- ")]
    sections.append(["Findings", *findings] if findings else ["Nothing stands out."])
    return "\n\n".join("\n".join(section) for section in sections)


def nodes_cell(nodes: list[str]) -> str:
    return shortened(nodes[0] if nodes else "") + (f" +{len(nodes) - 1}" if len(nodes) > 1 else "")


def phase_cell(name: str) -> str:
    start, quote, node = name.partition('"')
    return start + quote + shortened(node)


def _wrapped(text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text), _WIDTH, initial_indent=bullet, subsequent_indent=" " * len(bullet), break_long_words=False
    )


def _phases(profile: Profile) -> list[str]:
    runs = {"Load": profile["load"], "First run": profile["first_run"], "Steady": profile}
    shown = {title: run for title, run in runs.items() if run}
    rows = []
    for name in in_order(name for run in shown.values() for name in run["phases"]):
        times = [time_text(run["phases"][name]) if run["phases"].get(name) else "-" for run in shown.values()]
        rows.append([phase_cell(name), *times, f"{profile['phases'].get(name, 0) / profile['wall_ms']:.1%}"])
    rows.append(["in all", *(time_text(run["wall_ms"]) for run in shown.values()), "100.0%"])
    return table(["Phase", *shown, "Share"], rows, [*shown, "Share"])


def _totals(profile: Profile) -> list[str]:
    header = ["Operator | kernel", "Dispatches", "GPU time", "Share"]
    rows = [
        [total["name"], total["dispatches"], time_text(total["gpu_ms"]), f"{total['percent']:.1f}%"]
        for total in profile["totals"]
    ]
    return table(header, rows, header[1:])


def _kernels(profile: Profile) -> list[str]:
    def row(kernel: Mapping[str, Any]) -> list[str]:
        rates = f"{kernel['flops_per_s'] / 1e9:,.1f}", f"{kernel['bytes_per_s'] / 1e9:,.1f}"
        share = "-" if kernel["ceiling_share"] is None else f"{kernel['ceiling_share']:.0%}"
        figures = time_text(kernel["gpu_ms"]), f"{kernel['percent']:.1f}%", *rates, share
        output = "x".join(map(str, kernel["outputs"][0])) if kernel["outputs"] else ""
        return [kernel["name"], *figures, output, nodes_cell(kernel["nodes"])]

    kernels = sorted(profile["kernels"], key=lambda kernel: -kernel["gpu_ms"])
    header = ["Slowest kernels", "GPU time", "Share", "GFLOP/s", "GB/s", "Ceiling", "Output", "Nodes"]
    lines = table(header, map(row, kernels[:_KERNELS_SHOWN]), header[1:6])
    if rest := kernels[_KERNELS_SHOWN:]:
        lines.append(f"and {len(rest)} more, which take {time_text(sum(kernel['gpu_ms'] for kernel in rest))}")
    return lines
