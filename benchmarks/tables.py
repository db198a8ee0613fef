"""Results as Markdown tables, and their places in a page."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.results import Results, Row

_ORT_MODES = ("ort-default", "ort-captured")
_ABSENT = "-"


def _figure(row: Row, engines: Sequence[str], name: str = "seconds") -> float | None:
    """The best of these engines' figures."""
    values = [row.cells[engine].figures.get(name) for engine in engines if engine in row.cells]
    return min((value for value in values if value is not None), default=None)


def _cell(row: Row, engine: str, name: str, scale: float, decimals: int) -> str:
    if engine in row.cells and row.cells[engine].failure:
        return "failed"
    value = _figure(row, [engine], name)
    return _ABSENT if value is None else f"{value * scale:.{decimals}f}"


def _speed_against(row: Row, engines: Sequence[str]) -> str:
    ours, theirs = _figure(row, ["anygpu"]), _figure(row, engines)
    return f"{theirs / ours:.2f}x" if ours and theirs else _ABSENT


def _table(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def _notes(rows: Sequence[Row]) -> str:
    lines = [
        f"- {row.name}, {engine}: {note}"
        for row in rows
        for engine, cell in row.cells.items()
        for note in (*cell.notes, *([f"failed: {cell.failure}"] if cell.failure else []))
    ]
    return "\n\n" + "\n".join(lines) if lines else ""


def _setup(results: Results) -> str:
    return _table(["Setting", "Value"], [*results.environment.items(), ("command", f"`{results.command}`")], 2)


def _operators(rows: Sequence[Row]) -> str:
    header = ["Case", "Shape", "anygpu µs", "ORT µs", "PyTorch µs", "Speed against ORT", "Speed against PyTorch"]
    lines = [
        [
            row.name,
            row.description,
            *(_cell(row, engine, "seconds", 1e6, 1) for engine in ("anygpu", "ort-captured", "torch")),
            _speed_against(row, _ORT_MODES),
            _speed_against(row, ["torch"]),
        ]
        for row in rows
    ]
    return _table(header, lines, 2) + _notes(rows)


def _models(rows: Sequence[Row]) -> str:
    header = ["Model", "Input", "anygpu ms", "ORT default ms", "ORT captured ms", "PyTorch eager ms"]
    header += ["PyTorch CUDA graph ms", "Speed against ORT's best"]
    lines = [
        [
            row.name,
            row.description,
            *(_cell(row, engine, "seconds", 1e3, 2) for engine in ("anygpu", *_ORT_MODES)),
            *(_cell(row, "torch", name, 1e3, 2) for name in ("eager_seconds", "graph_seconds")),
            _speed_against(row, _ORT_MODES),
        ]
        for row in rows
    ]
    return _table(header, lines, 2) + _notes(rows)


def _start_up(rows: Sequence[Row]) -> str:
    columns = {
        "anygpu first result s": ("anygpu", "first_seconds", 1.0, 2),
        "ORT first result s": ("ort-default", "first_seconds", 1.0, 2),
        "anygpu dispatches": ("anygpu", "dispatches", 1.0, 0),
        "ORT GPU nodes": ("ort-captured", "gpu_nodes", 1.0, 0),
        "anygpu GPU ms": ("anygpu", "gpu_seconds", 1e3, 2),
        "anygpu activations MB": ("anygpu", "activation_bytes", 1e-6, 1),
    }
    lines = [[row.name, *(_cell(row, *column) for column in columns.values())] for row in rows]
    return _table(["Model", *columns], lines, 1)


def _detectors(rows: Sequence[Row], results: Results) -> str:
    """With its own set-up, so that it can be measured apart from the other tables."""
    header = ["Model", "Input", "anygpu ms", "TensorFlow.js ms", "Speed", "anygpu first result s"]
    header += ["TensorFlow.js first result s", "anygpu dispatches", "anygpu GPU ms"]
    lines = [
        [
            row.name,
            row.description,
            *(_cell(row, engine, "seconds", 1e3, 2) for engine in ("anygpu", "tfjs")),
            _speed_against(row, ["tfjs"]),
            *(_cell(row, engine, "first_seconds", 1.0, 2) for engine in ("anygpu", "tfjs")),
            _cell(row, "anygpu", "dispatches", 1.0, 0),
            _cell(row, "anygpu", "gpu_seconds", 1e3, 2),
        ]
        for row in rows
    ]
    names = ("card", "driver", "TensorFlow.js", "TensorFlow.js device", "Node")
    facts = ", ".join(f"{name} {results.environment[name]}" for name in names if name in results.environment)
    return f"{_table(header, lines, 2)}{_notes(rows)}\n\nMeasured by `{results.command}`: {facts}."


def sections(results: Results) -> dict[str, str]:
    """The tables that these results can fill, by the names of their markers."""
    operators = [row for row in results.rows if row.kind == "operator"]
    networks = [row for row in results.rows if row.kind == "network"]
    detectors = [row for row in results.rows if row.kind == "detector"]
    tables = {"setup": _setup(results)} if operators or networks else {}
    if operators:
        tables["operators"] = _operators(operators)
    if networks:
        tables.update({"models": _models(networks), "start-up": _start_up(networks)})
    if detectors:
        tables["detectors"] = _detectors(detectors, results)
    return tables


def rewrite_page(page: Path, results: Results) -> None:
    """Tables that share the set-up are replaced together, so that none is left under that of another run."""
    tables = sections(results)
    markers = re.compile(r"(<!-- begin (\S+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)
    text = page.read_text(encoding="utf-8")
    if missing := set(tables) - {match[2] for match in markers.finditer(text)}:
        raise ValueError(f"{page} has no markers for: {', '.join(sorted(missing))}")
    if "setup" in tables:
        tables = {**dict.fromkeys(("operators", "models", "start-up"), "Not measured."), **tables}
    text = markers.sub(
        lambda match: f"{match[1]}\n{tables[match[2]]}\n\n{match[3]}" if match[2] in tables else match[0], text
    )
    page.write_text(text, encoding="utf-8")
