"""Time exports under Node or in Chromium: beside TensorFlow.js, ONNX Runtime's WebGPU provider and Python."""

import argparse
import functools
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from pathlib import Path

import anygpu
from benchmarks import command, language_twins, page, tables, worker
from benchmarks.cases import CASES, Case, Detector, Operator
from benchmarks.clock import Clock
from benchmarks.engines import EXPORT, Settings, dawn
from benchmarks.engines.export_engine import module_in
from benchmarks.language_twins import TINY, TWINS, Twin
from benchmarks.results import Cell, Results, Row
from benchmarks.runner import Runner
from benchmarks.worker import Worker, WorkerError, stop_all

# Graph capture is ONNX Runtime's faster mode on every model.
_PEERS = {"tfjs": "TensorFlow.js", "ort-web": "onnxruntime-web", "ort-captured": "ORT captured"}
_FACTS = ("Node", "Chromium", "export device", *_PEERS.values(), "onnxruntime", "onnxruntime-ep-webgpu")
_TWINS = {name: TWINS[name] for name in ("135M", "1B")}
_CONTEXT, _TOKENS, _ROUNDS = 4096, 128, 4
# With these, Dawn has what it has in Python: half precision on NVIDIA's cards, and matrix units.
_TOGGLES = ("allow_unsafe_apis", "use_vulkan_memory_model", "vulkan_enable_f16_on_nvidia")
# In deviations of the logits: how far below Python's best a token may be, since the kernels round differently.
_MOST_SHORTFALL = 0.05


def _export_twin(twin: Twin, path: Path) -> None:
    language_twins.write(twin, path)
    with anygpu.LanguageModel(path, "numpy", context=_CONTEXT) as model:
        model.export(path.with_suffix(""))


def _generating(path: Path, settings: Settings) -> dict[str, float]:
    """Tokens a second from an empty cache, in the best round."""
    count, rounds = (4, 1) if settings.quick else (_TOKENS, _ROUNDS)

    def speed(generate: Callable[[list[int], int], tuple[list[int], float]]) -> float:
        generate([3], count)
        worker.pause()
        runs = [generate([4 + number], count) for number in range(rounds)]
        tokens = runs[0][0]
        for token, scores in zip(tokens, model.logits([4, *tokens[:-1]])):
            if len(tokens) != count or scores.max() - scores[token] > _MOST_SHORTFALL * scores.std():
                raise RuntimeError(f"it generated token {token} and not {scores.argmax()}")
        return count / min(seconds for _, seconds in runs)

    def in_python(prompt: list[int], count: int) -> tuple[list[int], float]:
        start = time.perf_counter()
        return list(model.generate(prompt, count, temperature=0)), time.perf_counter() - start

    def as_export(prompt: list[int], count: int) -> tuple[list[int], float]:
        answer = script.ask("generate", prompt=prompt, count=count)
        return answer["tokens"], answer["seconds"]

    host = dawn.start("export.mjs", settings, toggles=_TOGGLES)
    with anygpu.LanguageModel(path, settings.device, _CONTEXT) as model, host as script:
        figures = {"python": speed(in_python)}
        dawn.adapter_name(script.ask("adapter"), settings)
        features = script.ask("loadLanguage", file=script.address(module_in(path.with_suffix(""))))
        figures |= {"export": speed(as_export), "features": len(features)}
    return figures


def _applies(name: str, case: Case) -> bool:
    return name == EXPORT or (name == "tfjs") == isinstance(case, Detector)


def _measure(
    cases: Sequence[Case], twins: Mapping[str, Twin], settings: Settings, options: argparse.Namespace
) -> Results:
    results = Results(command.spelled("benchmarks.exports", options, "only") + " --chromium" * bool(settings.chromium))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        workers = {name: Worker(options.timeout) for name in twins}
        stack.callback(stop_all, *workers.values())
        threads = stack.enter_context(ThreadPoolExecutor())
        made = {x: threads.submit(workers[x].call, _export_twin, twins[x], folder / f"{x}.gguf") for x in twins}
        peers = [name for name in _PEERS if settings.chromium or name != "ort-web"]
        with closing(Runner(cases, [EXPORT, *peers], settings, options.timeout, _applies)) as runner:
            results.environment = runner.describe()
            # Nothing is timed while they are being made.
            failures = {name: future.exception() for name, future in made.items()}
            for results.rows in runner.rows():
                results.save(options.json)
        clock = stack.enter_context(closing(Clock(settings, options.timeout)))
        for name in twins:
            try:
                if failure := failures[name]:
                    raise failure
                cell = Cell(*clock.finish(workers[name].begin(_generating, folder / f"{name}.gguf", settings)))
            except WorkerError as error:
                command.say(f"{name}: {error}", error.details)
                cell = Cell(failure=str(error))
            workers[name].stop()
            command.say(f"{name}: {cell.failure or cell.figures}")
            results.rows.append(Row(name, "sweep", "", {EXPORT: cell}))
            results.save(options.json)
    return results


def _speed_in_a_loop(peer: str, row: Row) -> float | None:
    ours, theirs = row.figure(EXPORT, name="loop_seconds"), row.figure(peer, name="loop_seconds") or row.figure(peer)
    return theirs / ours if ours and theirs else None


def sections(results: Results) -> dict[str, str]:
    def share(row: Row) -> float | None:
        export, python = (row.figure(EXPORT, name=name) for name in ("export", "python"))
        return export / python if export and python else None

    name: dict[str, tables.Column] = {"Model": lambda row: row.name}
    parts = []
    for peer, title in _PEERS.items():
        kinds = {row.kind for row in results.rows if peer in row.cells}
        if rows := [row for row in results.rows if row.kind in kinds]:
            gain = tables.speed(EXPORT, peer)
            times = {"Export ms": tables.figure(EXPORT, 1e3, ".2f"), f"{title} ms": tables.figure(peer, 1e3, ".2f")}
            # In Python, ONNX Runtime is always timed in a loop, and its captured mode has no first result.
            scripted = {"Export": EXPORT} | ({title: peer} if peer != "ort-captured" else {})
            loops = {f"{x} in a loop ms": tables.figure(scripted[x], 1e3, ".2f", "loop_seconds") for x in scripted}
            loop_gain = functools.partial(_speed_in_a_loop, peer)
            loops["Speed in a loop"] = tables.shown(loop_gain)
            waits = {f"{x} first result s": tables.figure(scripted[x], 1, ".2f", "first_seconds") for x in scripted}
            parts += [tables.table_of(rows, name | times | {"Speed": tables.shown(gain)} | loops | waits, 1)]
            parts += [tables.means(rows, {f"speed against {title}": gain, "in a loop": loop_gain})]
    if rows := [row for row in results.rows if row.kind == "sweep"]:
        titles = {"export": "Export", "python": "Python"}
        rates = {f"{title} tokens/s": tables.figure(EXPORT, 1, ",.0f", key) for key, title in titles.items()}
        parts += [tables.table_of(rows, name | rates | {"Speed against Python": tables.shown(share)}, 1)]
    marker = "web-chromium" if "Chromium" in results.environment else "web"
    return {marker: tables.section(results, _FACTS, *parts, tables.notes(results.rows))}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.exports", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="CASE", help="names or patterns of models and twins")
    add("--models", type=Path, default=command.BUILD / "benchmark-models", metavar="FOLDER", help="where models are")
    browser = "run in Chromium, which this command starts. Default: chromium"
    add("--chromium", nargs="?", const="chromium", default="", metavar="COMMAND", help=browser)
    add("--phases", action="store_true", help="also print where each export's time goes")
    command.add_shared_options(parser, "exports.json", timeout=180)
    options = parser.parse_args()
    if options.from_json:
        with command.reporting_bad_files(parser, options):
            page.rewrite(options.page, sections(Results.load(options.from_json)))
        return 0

    def is_wanted(name: str) -> bool:
        return any(fnmatch(name, pattern) for pattern in options.only or ["*"])

    cases = [x.shrunk() if options.quick else x for x in CASES if not isinstance(x, Operator) and is_wanted(x.name)]
    twins = {name: twin for name, twin in ({"tiny": TINY} if options.quick else _TWINS).items() if is_wanted(name)}
    if not cases and not twins:
        parser.error("--only matches nothing")
    device, models = options.device or ("webgpu" if options.quick else "gpu"), options.models.resolve()
    with command.isolated():
        profiles, chromium = models if options.phases else None, tuple(shlex.split(options.chromium))
        settings = Settings(models, options.quick, device, profiles=profiles, chromium=chromium)
        results = _measure(cases, twins, settings, options)
    for row in results.rows if options.phases else ():
        print(row.name, row.cells[EXPORT].details)
    print(*sections(results).values())
    if not options.quick and not options.only and not results.has_failure:
        page.rewrite(options.page, sections(results))
    return int(results.has_failure)


if __name__ == "__main__":
    sys.exit(main())
