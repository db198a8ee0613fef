"""Time WebGL exports beside TensorFlow.js in headless Chromium, or their shaders alone through EGL."""

import argparse
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import anygpu
from benchmarks import command, page, tables
from benchmarks.cases import Detector, Operator, kind_of
from benchmarks.results import Cell, Results, Row
from benchmarks.webgl.subjects import DETECTORS, OPERATORS, Subject, prepared

_CASES: list[Detector | Operator] = [*DETECTORS, *OPERATORS]
_TARGETS = {"detector": 2, "operator": 3}
_FACTS = ("renderer", "Chromium", "TensorFlow.js", "timed by")


@contextmanager
def _opened(options: argparse.Namespace) -> Iterator[tuple[dict[str, str], Callable[[Subject], dict[str, Cell]]]]:
    """Each way is imported only when wanted, since a machine may have the libraries for just one."""
    if options.egl:
        from benchmarks.webgl import shaders

        yield shaders.facts(), lambda subject: shaders.measure(subject, options.quick)
    else:
        from benchmarks.webgl import browser

        with browser.opened(options.quick) as bench:
            yield bench.facts(), bench.measure


def _target(row: Row) -> str:
    gain = tables.speed("anygpu", "tfjs")(row)
    return f"{row.target:g}x" + (
        "" if gain is None or row.target is None else ", met" if gain >= row.target else ", missed"
    )


_IN_BROWSER: dict[str, tables.Column] = {
    "Case": lambda row: row.name,
    "TensorFlow.js mode": lambda row: row.cells["tfjs"].details.get("mode", "-"),
    "anygpu ms": tables.figure("anygpu", 1e3, ".1f"),
    "TensorFlow.js ms": tables.figure("tfjs", 1e3, ".1f"),
    "Speed": tables.shown(tables.speed("anygpu", "tfjs")),
    "Target": _target,
    "anygpu draw calls": tables.figure("anygpu", 1, ".0f", "draws"),
    "TensorFlow.js draw calls": tables.figure("tfjs", 1, ".0f", "draws"),
    "anygpu first result s": tables.figure("anygpu", 1, ".2f", "first_seconds"),
    "TensorFlow.js first result s": tables.figure("tfjs", 1, ".2f", "first_seconds"),
}
_THROUGH_EGL: dict[str, tables.Column] = {
    "Case": lambda row: row.name,
    "Shape": lambda row: row.description,
    "GPU µs": tables.figure("anygpu-egl", 1e6, ".1f"),
    "Draw calls": tables.figure("anygpu-egl", 1, ".0f", "draws"),
}


def _sections(results: Results) -> Mapping[str, str]:
    is_egl = any("anygpu-egl" in row.cells for row in results.rows)
    table = tables.table_of(results.rows, _THROUGH_EGL if is_egl else _IN_BROWSER, 2)
    return {"webgl-egl" if is_egl else "webgl": tables.section(results, _FACTS, table, tables.notes(results.rows))}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.webgl", description=__doc__)
    add = parser.add_argument
    add("--egl", action="store_true", help="time the shaders on this machine's GPU, with no browser")
    add("--only", nargs="+", choices=[case.name for case in _CASES], metavar="CASE", help="leaves the page as it is")
    add("--models", type=Path, default=command.BUILD / "benchmark-models", metavar="FOLDER", help="where models are")
    add("--quick", action="store_true", help="small operators and single runs: tests the benchmark, not speed")
    add("--json", type=Path, default=command.BUILD / "webgl.json", metavar="FILE", help="where results are saved")
    add("--from-json", type=Path, metavar="FILE", help="measure nothing, and rewrite the page from saved results")
    add("--page", type=Path, default=command.BUILD.parent / "docs/performance.md", metavar="FILE")
    parser.set_defaults(device=None)
    return parser


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.from_json:
        with command.reporting_bad_files(parser, options):
            page.rewrite(options.page, _sections(Results.load(options.from_json)))
        return 0
    cases = [case for case in _CASES if not options.only or case.name in options.only]
    spelled = command.spelled("benchmarks.webgl", options, "only") + " --egl" * options.egl
    with command.isolated(), _opened(options) as (facts, measure):
        results = Results(spelled, facts | {"anygpu": anygpu.__version__} | command.host_facts())
        for case in [case.shrunk() for case in cases] if options.quick else cases:
            cells = measure(prepared(case, options.models))
            results.rows.append(Row(case.name, kind_of(case), case.description, cells, _TARGETS[kind_of(case)]))
            results.save(options.json)
            for engine, cell in cells.items():
                command.say(f"{case.name}, {engine}: {cell.failure or cell.figures}")
    print(*_sections(results).values())
    if not (options.quick or options.only):
        page.rewrite(options.page, _sections(results))
    return int(results.has_failure)


if __name__ == "__main__":
    sys.exit(main())
