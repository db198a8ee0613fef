"""Time LanguageModel beside llama.cpp on Vulkan, on Llama-shaped twins with Q4_0 weights, and check it with NumPy."""

import argparse
import json
import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import anygpu
from benchmarks import command, engines, language_twins, page, tables, worker
from benchmarks.cases import Array
from benchmarks.clock import Clock
from benchmarks.engines import Settings
from benchmarks.language_twins import TINY, TWINS, Twin
from benchmarks.results import Cell, Results, Row
from benchmarks.worker import Worker, WorkerError, stop_all

_PEER = "llama.cpp"
_CHECKED = [3, 141, 59, 265, 358, 97]
_MOST_ERROR = 1e-2


class _Sizes(NamedTuple):
    prompt: int
    generated: int
    depth: int
    prompts: int
    rounds: int


_FULL, _QUICK = _Sizes(512, 128, 4096, 50, 3), _Sizes(32, 4, 64, 5, 1)
_TESTS = ("prompt", "generating", "deep")


class _Subject:
    """A twin on anygpu, in a worker of its own."""

    def __init__(self, path: Path, settings: Settings, sizes: _Sizes) -> None:
        engines.disable_shader_caches()
        self._sizes, self._prompts = sizes, 0
        start = time.perf_counter()
        self._model = anygpu.LanguageModel(path, settings.device, context=sizes.depth + 2 * sizes.generated)
        self._seconds(self._new_prompt(16), 1)
        self.first_seconds = time.perf_counter() - start

    def prepare(self) -> tuple[int, Array, list[int]]:
        """Gives the plans compiled for prompts of many lengths, then the logits and greedy tokens to check."""
        for length in np.linspace(2, 2 * self._sizes.prompt, self._sizes.prompts, dtype=int):
            self._seconds(self._new_prompt(length), 3)
        assert self._model.generation is not None
        plans = self._model.generation.plans
        tokens = list(self._model.generate(_CHECKED, 3, temperature=0))
        return plans, self._model.logits(_CHECKED + tokens[:-1]), tokens

    def measure(self) -> dict[str, float]:
        """Tokens a second. Generating counts a step for the prompt's last token, which is all that is not cached."""
        sizes = self._sizes
        speeds = {"prompt": sizes.prompt / self._best(lambda: self._seconds(self._new_prompt(sizes.prompt), 1))}
        speeds["generating"] = sizes.generated / self._best(lambda: self._seconds(self._new_prompt(1), sizes.generated))
        deep = self._new_prompt(sizes.depth + 1)
        self._seconds(deep, 2)
        speeds["deep"] = sizes.generated / self._best(lambda: self._seconds(deep, sizes.generated, sizes.depth))
        return speeds

    def _best(self, seconds: Callable[[], float]) -> float:
        worker.pause()
        return min(seconds() for _ in range(1 + self._sizes.rounds))

    def _new_prompt(self, length: int) -> list[int]:
        """Its first token is new, so none of it is in the cache."""
        self._prompts += 1
        others = np.random.default_rng(self._prompts).integers(self._model.vocabulary, size=length - 1)
        return [_CHECKED[0] + self._prompts, *others.tolist()]

    def _seconds(self, prompt: list[int], count: int, reused: int = 0) -> float:
        start = time.perf_counter()
        tokens = list(self._model.generate(prompt, count, temperature=0))
        seconds, figures = time.perf_counter() - start, self._model.generation
        if figures is None or (len(tokens), figures.reused_tokens) != (count, reused):
            raise RuntimeError(f"it should give {count} tokens and take {reused} from the cache, but has {figures}")
        return seconds


_subjects: list[_Subject] = []


def _load(path: Path, settings: Settings, sizes: _Sizes) -> float:
    _subjects.append(_Subject(path, settings, sizes))
    return _subjects[0].first_seconds


def _job(name: str) -> Any:
    return getattr(_subjects[0], name)()


def _checked(twin: Twin, path: Path, subject: Worker, pool: ProcessPoolExecutor) -> dict[str, float]:
    plans, logits, tokens = subject.call(_job, "prepare")
    expected = language_twins.logits(twin, path, _CHECKED + tokens[:-1], pool)
    deviation = float(np.max(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    if not deviation <= _MOST_ERROR:
        raise WorkerError(f"its logits are off by {deviation:.1e}")
    # Steps have kernels of their own. Rounding may pick another token than the best, but only one that is as good.
    for token, scores in zip(tokens, expected[-len(tokens) :]):
        if scores.max() - scores[token] > 5 * _MOST_ERROR * scores.std():
            raise WorkerError(f"it generated token {token} and not {scores.argmax()}")
    return {"plans": plans, "deviation": deviation}


def _peer(program: str, path: Path, sizes: _Sizes, timeout: float, results: Results) -> Cell:
    """llama-bench's first tests in a process read low, so depth 0 runs again at the end, and the best round counts."""
    options = {"-m": path, "-fa": 1, "-p": sizes.prompt, "-n": sizes.generated, "-d": f"0,{sizes.depth},0"}
    options |= {"-r": sizes.rounds, "-o": "json"}
    words = [program, *(str(word) for option in options.items() for word in option)]
    try:
        tests = json.loads(subprocess.run(words, capture_output=True, check=True, text=True, timeout=timeout).stdout)
    except subprocess.CalledProcessError as error:
        return Cell(failure=f"llama-bench ended with status {error.returncode}: {error.stderr[-300:]}")
    except (subprocess.TimeoutExpired, OSError, ValueError) as error:
        return Cell(failure=str(error))
    if "Vulkan" not in tests[0]["backends"] or not tests[0]["gpu_info"]:
        return Cell(failure="llama-bench found no GPU on Vulkan")
    results.environment |= {_PEER: tests[0]["build_commit"], f"{_PEER} device": tests[0]["gpu_info"]}

    def best(generates: bool, depth: int) -> float:
        alike = [test for test in tests if (test["n_gen"] > 0, test["n_depth"]) == (generates, depth)]
        return float(max(speed for test in alike for speed in test["samples_ts"]))

    return Cell(dict(zip(_TESTS, (best(False, 0), best(True, 0), best(True, sizes.depth)))))


def _measure(twins: Mapping[str, Twin], settings: Settings, program: str, timeout: float, results: Results) -> None:
    """Whatever is timed has the machine to itself. The rest runs side by side."""
    sizes, paths = _QUICK if settings.quick else _FULL, {name: settings.models / f"{name}.gguf" for name in twins}
    workers, cells = {name: Worker(timeout) for name in twins}, {name: Cell() for name in twins}

    def attempt(name: str, work: Callable[[str], Mapping[str, float]]) -> None:
        try:
            cells[name].figures |= {} if cells[name].failure else work(name)
        except WorkerError as error:
            cells[name] = Cell(failure=str(error))
            command.say(f"{name}: {error}", error.details)

    def timed(name: str) -> Mapping[str, float]:
        speeds, cells[name].notes = clock.finish(workers[name].begin(_job, "measure"))
        return dict(speeds)

    with ExitStack() as stack:
        stack.callback(stop_all, *workers.values())
        clock = stack.enter_context(closing(Clock(settings, timeout)))
        with ThreadPoolExecutor(len(twins) + 1) as threads:
            threads.submit(clock.raise_to_full)
            list(threads.map(language_twins.write, twins.values(), paths.values()))
        command.say("wrote the twins")
        for name in twins:
            attempt(name, lambda name: {"first_seconds": workers[name].call(_load, paths[name], settings, sizes)})
        command.say("timed the first tokens")
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(mp_context=spawn) as pool, ThreadPoolExecutor(len(twins)) as threads:
            checks = [lambda name: _checked(twins[name], paths[name], workers[name], pool)] * len(twins)
            list(threads.map(attempt, twins, checks))
        command.say("checked the results")
        for name in twins:
            attempt(name, timed)
            with suppress(WorkerError):
                if "card" not in results.environment:
                    results.environment |= workers[name].call(engines.describe, "anygpu", settings)
            workers[name].stop()
            clock.raise_to_full()
            both = {"anygpu": cells[name], _PEER: _peer(program, paths[name], sizes, timeout, results)}
            results.rows.append(Row(name, "network", "", both))
            for engine, cell in both.items():
                command.say(f"{name}, {engine}: {cell.failure or cell.figures}")


def _sections(results: Results) -> Mapping[str, str]:
    def speeds(test: str, title: str) -> dict[str, tables.Column]:
        return {
            f"{title}: anygpu": tables.figure("anygpu", 1, ",.0f", test),
            f"{title}: {_PEER}": tables.figure(_PEER, 1, ",.0f", test),
            f"{title}: speed": tables.shown(lambda row: row.ratio("anygpu", _PEER, name=test)),
        }

    name: dict[str, tables.Column] = {"Twin": lambda row: row.name}
    rates = name | speeds("prompt", "Prompt") | speeds("generating", "Generating") | speeds("deep", "At depth")
    others = name | {
        "First token s": tables.figure("anygpu", 1, ".1f", "first_seconds"),
        "Plans": tables.figure("anygpu", 1, ".0f", "plans"),
        "Error": tables.figure("anygpu", 1, ".1e", "deviation"),
    }
    parts = *(tables.table_of(results.rows, columns, 1) for columns in (rates, others)), tables.notes(results.rows)
    return {"language": tables.section(results, (_PEER, f"{_PEER} device"), *parts)}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.language", description=__doc__)
    parser.add_argument("--only", nargs="+", type=str.upper, choices=list(TWINS), help="only these twins")
    parser.add_argument("--llama-bench", default="llama-bench", metavar="PROGRAM", help="llama.cpp's, built for Vulkan")
    command.add_shared_options(parser, "language.json", timeout=300)
    options = parser.parse_args()
    if options.from_json:
        with command.reporting_bad_files(parser, options):
            page.rewrite(options.page, _sections(Results.load(options.from_json)))
        return 0
    if not (program := shutil.which(options.llama_bench)):
        parser.error(f"there is no program {options.llama_bench}. Name llama.cpp's with --llama-bench.")
    twins = {"tiny": TINY} if options.quick else {name: TWINS[name] for name in options.only or TWINS}
    results = Results(command.spelled("benchmarks.language", options, "only"))
    with command.isolated(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = Settings(Path(folder), options.quick, options.device or ("webgpu" if options.quick else "gpu"))
        _measure(twins, settings, program, options.timeout, results)
    results.environment |= command.host_facts()
    results.save(options.json)
    print(*_sections(results).values())
    if not options.quick and not options.only:
        page.rewrite(options.page, _sections(results))
    return int(results.has_failure)


if __name__ == "__main__":
    sys.exit(main())
