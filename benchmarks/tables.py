"""Results as Markdown tables. Each section ends with its own set-up, so that it can be measured apart."""

import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from benchmarks.engines import VARIANTS
from benchmarks.page import table
from benchmarks.results import Results, Row

_ORT = ("ort-default", "ort-captured")
_ABSENT = "-"
_COMMON_FACTS = ("card", "backend", "driver", "anygpu", "wgpudawn", "wgpu", "system", "Python")
ORT_FACTS = ("onnxruntime", "onnxruntime-ep-webgpu")
TORCH_FACTS = ("torch", "cuDNN", "torch device")
_TFJS_FACTS = ("TensorFlow.js", "TensorFlow.js device", "Node")

Column = Callable[[Row], str]
_Ratio = Callable[[Row], float | None]


def figure(engine: str, scale: float, form: str, name: str = "seconds") -> Column:
    def column(row: Row) -> str:
        if engine in row.cells and row.cells[engine].failure:
            return "failed"
        value = row.figure(engine, name=name)
        return _ABSENT if value is None else format(value * scale, form)

    return column


def _milliseconds(engine: str, name: str = "seconds") -> Column:
    return figure(engine, 1e3, ".2f", name)


def times(value: float | None) -> str:
    return _ABSENT if value is None else f"{value:.2f}x"


def speed(ours: str, *theirs: str) -> _Ratio:
    return lambda row: 1 / ratio if (ratio := row.ratio(ours, *theirs)) else None


def _gain(variant: str) -> _Ratio:
    def ratio(row: Row) -> float | None:
        plain, own = row.figure(variant, name="plain_seconds"), row.figure(variant)
        return plain / own if plain and own else None

    return ratio


def _share(name: str, ours: str, theirs: str) -> _Ratio:
    return lambda row: row.ratio(ours, theirs, name=name)


def shown(ratio: _Ratio) -> Column:
    return lambda row: times(ratio(row))


def table_of(rows: Sequence[Row], columns: Mapping[str, Column], text_columns: int) -> str:
    return table(list(columns), [[column(row) for column in columns.values()] for row in rows], text_columns)


def means(rows: Sequence[Row], ratios: Mapping[str, _Ratio]) -> str:
    parts = []
    for label, ratio in ratios.items():
        if values := [value for row in rows if (value := ratio(row))]:
            some = f" ({len(values)} of {len(rows)} models)" if len(values) < len(rows) else ""
            parts.append(f"{label} {times(statistics.geometric_mean(values))}{some}")
    return f"Geometric mean: {'; '.join(parts)}." if parts else ""


def notes(rows: Sequence[Row]) -> str:
    return "\n".join(
        f"- {row.name}, {engine}: {' '.join(note.split())}"
        for row in rows
        for engine, cell in row.cells.items()
        for note in (*cell.notes, *([f"failed: {cell.failure}"] if cell.failure else []))
    )


def section(results: Results, peer_facts: Sequence[str], *parts: str) -> str:
    facts = [f"{name} {value}" for name, value in results.environment.items() if name in (*_COMMON_FACTS, *peer_facts)]
    return "\n\n".join([*filter(None, parts), f"Measured by `{results.command}`: {', '.join(facts)}."])


def _target(row: Row) -> str:
    gain = speed("anygpu", "torch")(row)
    if row.target is None:
        return _ABSENT
    return f"{row.target:g}x" + ("" if gain is None else ", met" if gain >= row.target else ", missed")


def _operators(rows: Sequence[Row]) -> list[str]:
    columns: dict[str, Column] = {
        "Case": lambda row: row.name,
        "Shape": lambda row: row.description,
        "anygpu µs": figure("anygpu", 1e6, ".1f"),
        "ORT µs": figure("ort-captured", 1e6, ".1f"),
        "PyTorch µs": figure("torch", 1e6, ".1f"),
        "Speed against ORT": shown(speed("anygpu", *_ORT)),
        "Speed against PyTorch": shown(speed("anygpu", "torch")),
        "Target against PyTorch": _target,
    }
    return [table_of(rows, columns, 2), notes(rows)]


def _variants(rows: Sequence[Row], peer: str, *peers: str) -> list[str]:
    """A second table, if the run tuned or used float16."""
    if not any(name in row.cells for row in rows for name in VARIANTS):
        return []
    tuned, half = _gain("anygpu-tuned"), _gain("anygpu-f16")
    weights = _share("weight_bytes", "anygpu-f16", "anygpu")
    columns: dict[str, Column] = {
        "Model": lambda row: row.name,
        "Tuned ms": _milliseconds("anygpu-tuned"),
        "Tuned speed": shown(tuned),
        "f16 ms": _milliseconds("anygpu-f16"),
        "f16 speed": shown(half),
        "float32 weights MB": figure("anygpu", 1e-6, ".2f", "weight_bytes"),
        "f16 weights MB": figure("anygpu-f16", 1e-6, ".2f", "weight_bytes"),
        "f16 weights against float32": shown(weights),
        "float32 error": figure("anygpu", 1, ".1e", "deviation"),
        "f16 error": figure("anygpu-f16", 1, ".1e", "deviation"),
    }
    ratios = {"tuned speed": tuned, f"tuned speed against {peer}": speed("anygpu-tuned", *peers), "f16 speed": half}
    return [table_of(rows, columns, 1), means(rows, ratios)]


def _models(rows: Sequence[Row]) -> list[str]:
    gain = speed("anygpu", *_ORT)
    columns: dict[str, Column] = {
        "Model": lambda row: row.name,
        "Input": lambda row: row.description,
        "anygpu ms": _milliseconds("anygpu"),
        "ORT default ms": _milliseconds("ort-default"),
        "ORT captured ms": _milliseconds("ort-captured"),
        "PyTorch eager ms": _milliseconds("torch", "eager_seconds"),
        "PyTorch CUDA graph ms": _milliseconds("torch", "graph_seconds"),
        "Speed against ORT's best": shown(gain),
    }
    mean = means(rows, {"speed against ORT's best": gain})
    return [table_of(rows, columns, 2), mean, *_variants(rows, "ORT's best", *_ORT), notes(rows)]


def _start_up(rows: Sequence[Row]) -> list[str]:
    wait, later = (_share(name, "anygpu", "ort-default") for name in ("first_seconds", "second_process_seconds"))
    columns: dict[str, Column] = {
        "Model": lambda row: row.name,
        "anygpu first result s": figure("anygpu", 1, ".2f", "first_seconds"),
        "ORT first result s": figure("ort-default", 1, ".2f", "first_seconds"),
        "Time against ORT's": shown(wait),
        "anygpu second process s": figure("anygpu", 1, ".2f", "second_process_seconds"),
        "ORT second process s": figure("ort-default", 1, ".2f", "second_process_seconds"),
        "Second process against ORT's": shown(later),
        "Plans compiled in it": figure("anygpu", 1, ".0f", "second_process_plans"),
        "anygpu dispatches": figure("anygpu", 1, ".0f", "dispatches"),
        "ORT GPU nodes": figure("ort-captured", 1, ".0f", "gpu_nodes"),
        "anygpu GPU ms": _milliseconds("anygpu", "gpu_seconds"),
        "anygpu activations MB": figure("anygpu", 1e-6, ".1f", "activation_bytes"),
    }
    ratios = {"time to the first result against ORT's": wait, "in a second process": later}
    return [table_of(rows, columns, 1), means(rows, ratios)]


def _detectors(rows: Sequence[Row]) -> list[str]:
    gain = speed("anygpu", "tfjs")
    columns: dict[str, Column] = {
        "Model": lambda row: row.name,
        "Input": lambda row: row.description,
        "anygpu ms": _milliseconds("anygpu"),
        "TensorFlow.js ms": _milliseconds("tfjs"),
        "Speed": shown(gain),
        "anygpu first result s": figure("anygpu", 1, ".2f", "first_seconds"),
        "TensorFlow.js first result s": figure("tfjs", 1, ".2f", "first_seconds"),
        "anygpu dispatches": figure("anygpu", 1, ".0f", "dispatches"),
        "anygpu GPU ms": _milliseconds("anygpu", "gpu_seconds"),
    }
    mean = means(rows, {"speed against TensorFlow.js": gain})
    return [table_of(rows, columns, 2), mean, *_variants(rows, "TensorFlow.js", "tfjs"), notes(rows)]


_SECTIONS: dict[str, tuple[str, Callable[[Sequence[Row]], list[str]], Sequence[str]]] = {
    "operators": ("operator", _operators, ORT_FACTS + TORCH_FACTS),
    "models": ("network", _models, ORT_FACTS + TORCH_FACTS),
    "start-up": ("network", _start_up, ORT_FACTS),
    "detectors": ("detector", _detectors, _TFJS_FACTS),
}


def markers_of(kinds: Collection[str]) -> set[str]:
    return {marker for marker, (kind, _, _) in _SECTIONS.items() if kind in kinds}


def sections(results: Results) -> dict[str, str]:
    """The sections that these results can fill, by the names of their markers."""
    return {
        marker: section(results, facts, *parts(rows))
        for marker, (kind, parts, facts) in _SECTIONS.items()
        if (rows := [row for row in results.rows if row.kind == kind])
    }
