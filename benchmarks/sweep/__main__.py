"""Time seeded shapes of single operators beside PyTorch, check every result, and list them worst first.

A whole sweep rewrites its section of docs/performance.md. The status is 1 if a shape failed, or none was timed.
"""

import argparse
import sys
import time
from contextlib import closing

from benchmarks import command, page
from benchmarks.cases import Operator
from benchmarks.engines import Settings
from benchmarks.results import Results, Row
from benchmarks.sweep import report, shapes
from benchmarks.sweep.runner import Runner

COUNT, _QUICK_COUNT = 216, 24
_SAVE_SECONDS = 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--count", type=int, help=f"how many shapes to draw (default: {COUNT}, or {_QUICK_COUNT} with --quick)")
    add("--only", nargs="+", choices=list(shapes.FAMILIES), metavar="FAMILY", help="keep only these of: %(choices)s")
    add("--seconds", type=float, default=300, help="after this long, report what there is")
    add("--half", action="store_true", help="compare half precision with float32, in place of PyTorch")
    command.add_shared_options(parser, "sweep.json", timeout=30)
    return parser


def _measure(cases: list[Operator], options: argparse.Namespace) -> Results:
    settings = Settings(command.BUILD, options.quick, options.device, warm_up_seconds=0, timing_seconds=0)
    spelled = command.spelled("benchmarks.sweep", options, "seed", "count", "only") + " --half" * options.half
    limits = options.timeout, options.seconds
    with command.isolated(), closing(Runner(cases, settings, *limits, options.half)) as runner:
        results = Results(spelled, runner.prepare(), [Row(case.name, "sweep", case.description) for case in cases])
        saved = time.perf_counter()
        try:
            for done, (row, cells) in enumerate(zip(results.rows, runner.cells()), 1):
                row.cells = cells
                if time.perf_counter() > saved + _SAVE_SECONDS:
                    results.save(options.json)
                    command.say(f"Timed {done}")
                    saved = time.perf_counter()
        finally:
            results.save(options.json)
    return results


def _publish(results: Results, options: argparse.Namespace) -> None:
    marker = "half-sweep" if report.is_half(results) else "sweep"
    page.rewrite(options.page, {marker: report.section(results)})
    print(f"Rewrote in {options.page}: {marker}")


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    if options.from_json:
        with command.reporting_bad_files(parser, options):
            _publish(Results.load(options.from_json), options)
        return 0

    count = (_QUICK_COUNT if options.quick else COUNT) if options.count is None else options.count
    families = options.only or shapes.FAMILIES
    cases = [case for case in shapes.draw(options.seed, count) if shapes.family_of(case.name) in families]
    if not cases:
        parser.error("there is no shape to time; raise --count")
    results = _measure([case.shrunk() for case in cases] if options.quick else cases, options)
    print("", report.worst_first(results), report.section(results), f"Saved {options.json}", sep="\n\n")
    is_whole = not options.only and count >= COUNT and all(row.cells for row in results.rows)
    if is_whole and not options.quick and (options.half or "torch" in results.environment):
        _publish(results, options)
    return int(results.has_failure or not any(row.cells for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
