"""What changed between two profiles."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from anygpu.errors import printable
from anygpu.profiling.findings import Profile
from anygpu.profiling.text import nodes_cell, phase_cell
from anygpu.support.display import table, time_text

_KERNELS_SHOWN = 20
_SIDES = ("before", "after")


class Comparison:
    """Each row has `before_ms`, `after_ms` and `change_ms`. A time is None on the side that lacks the row."""

    def __init__(self, changes: Mapping[str, Any]) -> None:
        self._changes = changes

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self._changes))

    def __repr__(self) -> str:
        changes, kernels = self._changes, self._changes["kernels"]
        sections = [
            [printable(f"{side.capitalize()}: {changes[side]}") for side in _SIDES] + changes["notes"],
            _table("Run", changes["run"]),
            _table("Phase", changes["phases"]),
        ]
        if kernels:
            rest = f"and {len(kernels) - _KERNELS_SHOWN} more, which changed less"
            shown = _table("Kernel", kernels[:_KERNELS_SHOWN]) + [rest] * (len(kernels) > _KERNELS_SHOWN)
            sections += [_table("Operator | kernel", changes["totals"]), shown]
        return "\n\n".join("\n".join(section) for section in sections)


def compare(before: Profile, after: Profile) -> Comparison:
    pair = before, after
    notes = [f"The {key} differ." for key in ("inputs", "outputs") if before[key] != after[key]]
    notes += ["The devices differ."] * (before["device"] != after["device"])
    return Comparison(
        {
            **{
                side: f"{profile['title']} on {profile['device']['name']}, "
                f"{profile['dispatches']} dispatches and {profile['syncs']} read-backs"
                for side, profile in zip(_SIDES, pair)
            },
            "notes": notes,
            "run": [_row(name, before[key], after[key]) for name, key in (("wall", "wall_ms"), ("GPU", "gpu_ms"))],
            "phases": _rows(*({name: ms for name, ms in profile["phases"].items() if ms} for profile in pair)),
            "totals": _rows(*({total["name"]: total["gpu_ms"] for total in profile["totals"]} for profile in pair)),
            "kernels": _kernel_rows(before["kernels"], after["kernels"]),
        }
    )


def _row(name: str, before: float | None, after: float | None, **more: object) -> dict[str, Any]:
    return {"name": name, "before_ms": before, "after_ms": after, "change_ms": (after or 0) - (before or 0), **more}


def _rows(before: Mapping[str, float], after: Mapping[str, float]) -> list[dict[str, Any]]:
    return _largest_first([_row(name, before.get(name), after.get(name)) for name in {**before, **after}])


def _largest_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: -abs(row["change_ms"]))


def _kernel_rows(before: Sequence[Mapping[str, Any]], after: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Kernels are the same if they serve the same nodes, whichever algorithm they use and in however many parts."""
    sides = _by_nodes(before), _by_nodes(after)
    rows = []
    for key in {**sides[0], **sides[1]}:
        parts = [side.get(key, []) for side in sides]
        times = [sum(kernel["gpu_ms"] for kernel in own) if own else None for own in parts]
        ways = {
            f"{side}_kernel": f"{own[0]['algorithm']} {own[0]['variant']}".strip() if own else None
            for side, own in zip(_SIDES, parts)
        }
        rows.append(_row((parts[1] or parts[0])[0]["name"], times[0], times[1], nodes=list(key[1]), **ways))
    return _largest_first(rows)


def _by_nodes(kernels: Sequence[Mapping[str, Any]]) -> dict[tuple[str, tuple[str, ...], int], list[Mapping[str, Any]]]:
    """Names can repeat, as a jit function's do, so the key also counts occurrences."""
    found = defaultdict(list)
    seen: dict[tuple[str, tuple[str, ...]], int] = defaultdict(int)
    for kernel in kernels:
        key = kernel["operator"], tuple(kernel["nodes"])
        seen[key] += kernel["part"] == 1
        found[*key, seen[key]].append(kernel)
    return found


def _table(title: str, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    def cells(row: Mapping[str, Any]) -> list[str]:
        before, after, change = row["before_ms"], row["after_ms"], row["change_ms"]
        ratio = "new" if before is None else "gone" if after is None else f"{change / before:+.0%}" if before else ""
        times = ["-" if ms is None else time_text(ms) for ms in (before, after)]
        line = [phase_cell(row["name"]), *times, "+" * (change > 0) + time_text(change), ratio]
        if "nodes" in row:
            ways = row["before_kernel"], row["after_kernel"]
            line += [nodes_cell(row["nodes"]), " -> ".join(ways) if all(ways) and ways[0] != ways[1] else ""]
        return line

    header = [title, "Before", "After", "Change", "%"] + ["Nodes", "Algorithm"] * (title == "Kernel")
    return table(header, map(cells, rows), header[1:5])
