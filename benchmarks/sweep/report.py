"""The sweep's results as tables: a summary by family, and the shapes worst first."""

import statistics
from collections import Counter
from collections.abc import Sequence

from benchmarks import tables
from benchmarks.page import table
from benchmarks.results import Results, Row
from benchmarks.sweep.shapes import family_of

_FACTOR, _SLACK_SECONDS = 3, 10e-6
_MOST_NOTES = 10


def _share_of_limit(row: Row) -> float | None:
    """Above 1, the shape is a cliff."""
    ours, theirs = row.figure("anygpu"), row.figure("torch")
    return None if ours is None or theirs is None else ours / (_FACTOR * theirs + _SLACK_SECONDS)


def _summary(name: str, rows: Sequence[Row]) -> list[str]:
    ratios = [ratio for row in rows if (ratio := row.ratio("anygpu", "torch"))]
    shares = [share for row in rows if (share := _share_of_limit(row)) is not None]
    failed = sum(any(cell.failure for cell in row.cells.values()) for row in rows)
    counts = len(shares), failed, sum(share > 1 for share in shares)
    median = statistics.median(ratios) if ratios else None
    return [name, *map(str, counts), tables.times(median), tables.times(max(shares, default=None))]


def _kernels(row: Row, mode: str = "anygpu") -> str:
    counts = Counter(row.cells[mode].details.get("kernels", []))
    return "; ".join(name if count == 1 else f"{name} ({count} times)" for name, count in counts.items())


def is_half(results: Results) -> bool:
    return any("anygpu-f16" in row.cells for row in results.rows)


def _half_time(row: Row) -> float | None:
    return row.ratio("anygpu-f16", "anygpu")


def _half_worst_first(results: Results, most: int | None) -> str:
    columns: dict[str, tables.Column] = {
        "Case": lambda row: row.name,
        "Shape": lambda row: row.description,
        "f16 kernels": lambda row: _kernels(row, "anygpu-f16"),
        "f16 µs": tables.figure("anygpu-f16", 1e6, ".1f"),
        "float32 µs": tables.figure("anygpu", 1e6, ".1f"),
        "Time against float32's": tables.shown(_half_time),
    }
    timed = filter(_half_time, results.rows)
    return tables.table_of(sorted(timed, key=lambda row: -(_half_time(row) or 0))[:most], columns, 3)


def _half_summary(name: str, rows: Sequence[Row]) -> list[str]:
    ratios = [ratio for row in rows if (ratio := _half_time(row))]
    failed = sum(any(cell.failure for cell in row.cells.values()) for row in rows)
    spread = (min(ratios), statistics.median(ratios), max(ratios)) if ratios else [None] * 3
    return [name, str(len(ratios)), str(failed), *map(tables.times, spread)]


def worst_first(results: Results, most: int | None = None) -> str:
    if is_half(results):
        return _half_worst_first(results, most)
    timed = [row for row in results.rows if row.figure("anygpu") is not None]
    columns: dict[str, tables.Column] = {
        "Case": lambda row: row.name,
        "Shape": lambda row: row.description,
        "anygpu's kernels": _kernels,
        "anygpu µs": tables.figure("anygpu", 1e6, ".1f"),
        "PyTorch µs": tables.figure("torch", 1e6, ".1f"),
        "Time against PyTorch's": lambda row: tables.times(row.ratio("anygpu", "torch")),
        "Time against the limit": lambda row: tables.times(_share_of_limit(row)),
    }
    return tables.table_of(sorted(timed, key=lambda row: -(_share_of_limit(row) or 0))[:most], columns, 3)


def _notes(rows: Sequence[Row]) -> str:
    cells = [(row, engine, cell) for row in rows for engine, cell in row.cells.items()]
    failures = [
        f"- {row.name} ({row.description}), {engine}: failed: {cell.failure}"
        for row, engine, cell in cells
        if cell.failure
    ]
    lines = failures[:_MOST_NOTES] + [f"- {len(failures) - _MOST_NOTES} more failed."] * (len(failures) > _MOST_NOTES)
    doubts = Counter((engine, note) for _, engine, cell in cells for note in cell.notes)
    lines += [f"- {engine}, on {count} of the shapes: {note}" for (engine, note), count in doubts.items()]
    if unreached := sum(not row.cells for row in rows):
        lines.append(f"- The run ended before {unreached} of the {len(rows)} shapes.")
    return "\n".join(lines)


def section(results: Results) -> str:
    rows = results.rows
    if not rows or any(row.kind != "sweep" for row in rows):
        raise ValueError("these are not the results of a sweep")
    families = dict.fromkeys(family_of(row.name) for row in rows)
    summarised, worst = (_half_summary, 5) if is_half(results) else (_summary, 10)
    lines = [summarised(family, [row for row in rows if family_of(row.name) == family]) for family in families]
    header = ["Family", "Compared", "Failed", "Cliffs", "Median time against PyTorch's", "Worst time against the limit"]
    if is_half(results):
        header[3:] = "Best time against float32's", "Median", "Worst"
    summary = table(header, [*lines, summarised("all", rows)], 1)
    return tables.section(results, tables.TORCH_FACTS, summary, "The worst:", worst_first(results, worst), _notes(rows))
