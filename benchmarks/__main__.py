"""Time anygpu beside ONNX Runtime's WebGPU provider, PyTorch and TensorFlow.js, and check every result.

A run of everything at full size rewrites the tables in docs/performance.md. The status is 1 if a cell failed.
"""

import argparse
import os
import shlex
import sys
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import tables
from benchmarks.cases import CASES, Case, kind_of
from benchmarks.engines import ENGINES, Settings
from benchmarks.results import Results

ROOT = Path(__file__).resolve().parent.parent
_GROUPS = {"operator": "operators", "network": "models", "detector": "detectors"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Cases: {', '.join(case.name for case in CASES)}."
    )
    add = parser.add_argument
    add("--only", nargs="+", metavar="CASE", help='case names or patterns, "operators", "models" or "detectors"')
    add("--engines", nargs="+", choices=[*ENGINES, "ort"], help='"ort" is both of its modes')
    add("--device", help="anygpu's device (default: the best GPU)")
    add("--quick", action="store_true", help="small shapes, on software adapters too: tests the benchmark, not speed")
    add("--models", type=Path, default=ROOT / "build/benchmark-models", metavar="FOLDER", help="where models are kept")
    add("--json", type=Path, default=ROOT / "build/benchmark.json", metavar="FILE", help="where results are saved")
    add("--from-json", type=Path, metavar="FILE", help="measure nothing, and rewrite the page from saved results")
    add("--page", type=Path, default=ROOT / "docs/performance.md", metavar="FILE", help="the page to rewrite")
    add("--timeout", type=float, default=180, metavar="SECONDS", help="the most that one measurement may take")
    return parser


def _matches(case: Case, pattern: str) -> bool:
    return fnmatch(case.name, pattern) or pattern == _GROUPS[kind_of(case)]


def _command(options: argparse.Namespace) -> str:
    """The command, with only those options that bear on the figures."""
    words = ["python", "-m", "benchmarks"]
    words += ["--only", *options.only] if options.only else []
    words += ["--engines", *options.engines] if options.engines else []
    words += ["--device", options.device] if options.device else []
    return shlex.join([*words, "--quick"] if options.quick else words)


def _measure(cases: list[Case], options: argparse.Namespace) -> Results:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from benchmarks.runner import Runner

    names = [name for name in ENGINES if name.startswith(tuple(options.engines or ENGINES))]
    settings = Settings(options.models.resolve(), options.quick, options.device)
    with closing(Runner(cases, names, settings, options.timeout)) as runner:
        results = Results(_command(options), runner.describe())
        for row in runner.rows():
            results.rows.append(row)
            # Saved as it grows, so that a run that is cut short leaves what it had.
            results.save(options.json)
    return results


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.from_json:
        try:
            tables.rewrite_page(options.page, Results.load(options.from_json))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"cannot rewrite {options.page} from {options.from_json}: {error}")
        print(f"Rewrote {options.page}")
        return 0

    patterns = options.only or ["*"]
    for pattern in patterns:
        if not any(_matches(case, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}; --help lists them")
    cases = [case for case in CASES if any(_matches(case, pattern) for pattern in patterns)]
    results = _measure([case.shrunk() for case in cases] if options.quick else cases, options)
    print("", *tables.sections(results).values(), f"Saved {options.json}", sep="\n\n")

    cells = [cell for row in results.rows for cell in row.cells.values()]
    if not (options.only or options.engines or options.quick) and "card" in results.environment:
        tables.rewrite_page(options.page, results)
        print(f"Rewrote {options.page}")
    return 1 if any(cell.failure for cell in cells) else 0


if __name__ == "__main__":
    sys.exit(main())
