"""Time anygpu beside ONNX Runtime's WebGPU provider, PyTorch and TensorFlow.js, and check every result.

Each table that is measured in full is rewritten in docs/performance.md. The status is 1 if a cell failed.
"""

import argparse
import sys
from collections.abc import Container
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import chart, command, page, tables
from benchmarks.cases import CASES, Case, kind_of
from benchmarks.engines import ENGINES, EXPORT, VARIANTS, Settings, applies
from benchmarks.results import Results

_GROUPS = {"operator": "operators", "network": "models", "detector": "detectors"}
# Exports have a command of their own.
_ENGINES = [name for name in ENGINES if name not in (EXPORT, "ort-web")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Cases: {', '.join(case.name for case in CASES)}."
    )
    add = parser.add_argument
    add("--only", nargs="+", metavar="CASE", help='case names or patterns, "operators", "models" or "detectors"')
    add("--engines", nargs="+", choices=[*_ENGINES, "ort"], help='"ort" is both of its modes')
    add("--tune-seconds", type=float, default=10, metavar="SECONDS", help="how long anygpu-tuned tunes each model")
    add("--profiles", type=Path, metavar="FOLDER", help="profile each model on anygpu, and save the profiles here")
    add("--models", type=Path, default=command.BUILD / "benchmark-models", metavar="FOLDER", help="where models are")
    command.add_shared_options(parser, "benchmark.json", timeout=180)
    return parser


def _matches(case: Case, pattern: str) -> bool:
    return fnmatch(case.name, pattern) or pattern == _GROUPS[kind_of(case)]


def engine_names(asked: list[str] | None) -> list[str]:
    return [name for name in _ENGINES if not asked or name in asked or (name.startswith("ort-") and "ort" in asked)]


def whole_sections(cases: list[Case], names: list[str]) -> set[str]:
    """The sections of which no case and no peer is left out. Less than that must not displace a table."""
    left_out = [name for name in _ENGINES if name not in (*names, *VARIANTS)]
    lacking = [case for case in CASES if case not in cases or any(applies(name, case) for name in left_out)]
    return tables.markers_of(set(_GROUPS) - {kind_of(case) for case in lacking})


def _measure(cases: list[Case], names: list[str], options: argparse.Namespace) -> Results:
    from benchmarks.runner import Runner

    profiles = options.profiles and options.profiles.resolve()
    settings = Settings(
        options.models.resolve(), options.quick, options.device, tune_seconds=options.tune_seconds, profiles=profiles
    )
    tunes = "anygpu-tuned" in names and any(applies("anygpu-tuned", case) for case in cases)
    spelled = command.spelled("benchmarks", options, "only", "engines", *["tune_seconds"] * tunes)
    with command.isolated(), closing(Runner(cases, names, settings, options.timeout)) as runner:
        results = Results(spelled, runner.describe())
        for results.rows in runner.rows():
            # Saved as it grows, so that a run that is cut short leaves what it had.
            results.save(options.json)
    return results


def publish(results: Results, path: Path, only: Container[str] | None = None) -> None:
    sections = {marker: text for marker, text in tables.sections(results).items() if only is None or marker in only}
    if sections:
        page.rewrite(path, sections)
        path.with_suffix(".svg").write_text(chart.draw(page.sections(path)), encoding="utf-8")
    print(f"Rewrote in {path}: {', '.join(sections) or 'nothing'}")


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.from_json:
        with command.reporting_bad_files(parser, options):
            publish(Results.load(options.from_json), options.page)
        return 0

    patterns = options.only or ["*"]
    for pattern in patterns:
        if not any(_matches(case, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}; --help lists them")
    cases = [case for case in CASES if any(_matches(case, pattern) for pattern in patterns)]
    names = engine_names(options.engines)
    results = _measure([case.shrunk() for case in cases] if options.quick else cases, names, options)
    print("", *tables.sections(results).values(), f"Saved {options.json}", sep="\n\n")
    if not options.quick and "card" in results.environment:
        publish(results, options.page, whole_sections(cases, names))
    return int(results.has_failure)


if __name__ == "__main__":
    sys.exit(main())
