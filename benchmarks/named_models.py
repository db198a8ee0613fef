"""The command line of the benchmarks that time PyTorch's models by name."""

import argparse
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from benchmarks import command, page
from benchmarks.engines import Settings
from benchmarks.results import Results


def main(
    module: str,
    description: str | None,
    models: Collection[str],
    measure: Callable[[list[str], Settings, float, Results], None],
    sections: Callable[[Results], Mapping[str, str]],
) -> int:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only the models whose names start like this")
    parser.add_argument("--models", type=Path, default=command.BUILD / "benchmark-models", metavar="FOLDER")
    command.add_shared_options(parser, f"{module}.json", timeout=600)
    options = parser.parse_args()
    if options.from_json:
        with command.reporting_bad_files(parser, options):
            page.rewrite(options.page, sections(Results.load(options.from_json)))
        return 0
    starts = tuple(start.lower() for start in options.only or [""])
    if not (names := [name for name in models if name.lower().startswith(starts)]):
        parser.error(f"the models are: {'; '.join(models)}")
    settings = Settings(options.models, options.quick, options.device or ("webgpu" if options.quick else "gpu"))
    results = Results(command.spelled(f"benchmarks.{module}", options, "only"), command.host_facts())
    with command.isolated():
        measure(names, settings, options.timeout, results)
    results.save(options.json)
    print(*sections(results).values())
    if not options.quick and not options.only:
        page.rewrite(options.page, sections(results))
    return int(results.has_failure)
