"""Time Whisper's decoder and Piper beside ONNX Runtime's WebGPU provider, and check both against its CPU provider."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import anygpu
from anygpu.sources import resolve
from benchmarks import command, engines, page, tables
from benchmarks.cases import Array
from benchmarks.engines import Settings, anygpu_engine
from benchmarks.results import Cell, Results, Row
from benchmarks.worker import Worker, WorkerError

WHISPER = "hf://Xenova/whisper-tiny/onnx/decoder_model_merged.onnx"
PIPER = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PROMPT = [[50258, 50259, 50359, 50363]]
# "The quick brown fox jumps over the lazy dog", in Piper's phonemes.
_SENTENCE = [41, 59, 3, 23, 35, 120, 74, 23, 3, 15, 88, 120, 14, 100, 26, 3, 19, 120, 52, 23, 31, 3, 17, 108, 120, 102]
_SENTENCE += [25, 28, 31, 3, 121, 59, 100, 34, 59, 3, 41, 59, 3, 24, 120, 18, 74, 38, 21, 3, 17, 120, 52, 66, 3]
_ORT_MODES = {"ort-default": {}, "ort-unchecked": {"validationMode": "disabled"}}
_ROUNDS = 3


def sentence(phonemes: int) -> dict[str, Array]:
    """Without noise, so that results can be compared."""
    ids = [number for phoneme in [1, *np.resize(_SENTENCE, phonemes), 10] for number in (phoneme, 0)] + [2]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array([0, 1, 0], np.float32)}


def greedy_tokens(session: Any, heard: Array, count: int, device: str = "cpu") -> list[int]:
    """Whisper on ONNX Runtime, with the cache bound on `device`."""
    import onnxruntime as ort

    on_host = ort.OrtValue.ortvalue_from_numpy
    presents = [output.name for output in session.get_outputs() if output.name.startswith("present")]
    pasts = [name.replace("present", "past_key_values") for name in presents]
    cache = dict.fromkeys(pasts, on_host(np.zeros((1, 6, 0, 64), np.float32)))
    states = on_host(heard)
    if device != "cpu":
        states = session.create_ortvalue_from_shape_and_type(list(heard.shape), np.float32, device)
        states.update_inplace(heard)
    tokens: list[int] = []
    while len(tokens) < count:
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", np.array([tokens[-1:]] if tokens else PROMPT))
        binding.bind_cpu_input("use_cache_branch", np.array([bool(tokens)]))
        for name, value in {**cache, "encoder_hidden_states": states}.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_output("logits", "cpu")
        for name in presents:
            binding.bind_output(name, device)
        session.run_with_iobinding(binding)
        logits, *values = binding.get_outputs()
        cache |= {name: value for name, value in zip(pasts, values) if not tokens or ".decoder." in name}
        tokens.append(int(logits.numpy()[0, -1].argmax()))
    return tokens


def _session(engine: str, path: Path, settings: Settings) -> Any:
    if engine == "cpu":
        import onnxruntime as ort

        return ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    from benchmarks.engines.onnxruntime_engine import session_of

    return session_of(str(path), settings, _ORT_MODES[engine])


def _timed(engine: str, work: Callable[[], list[Array]], settings: Settings) -> tuple[float, list[Array]]:
    """The first round compiles, and the second lets the GPU raise its clock."""
    seconds = []
    for _ in range(1 if engine == "cpu" or settings.quick else 2 + _ROUNDS):
        start = time.perf_counter()
        results = work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[-_ROUNDS:]), results


def _whisper(engine: str, path: Path, settings: Settings) -> tuple[dict[str, float], list[Array]]:
    heard, count = np.random.default_rng(0).standard_normal((1, 1500, 384), np.float32), 4 if settings.quick else 100
    if engine == "anygpu":
        decoder = anygpu.Decoder(anygpu.load(path, settings.device, tuned=False))

        def generate() -> list[Array]:
            first = decoder.start(PROMPT, {"encoder_hidden_states": heard})
            return [np.concatenate([first, *(decoder.step() for _ in range(count - 1))])]
    else:
        session = _session(engine, path, settings)

        def generate() -> list[Array]:
            return [np.array(greedy_tokens(session, heard, count, "cpu" if engine == "cpu" else "webgpu"))]

    seconds, results = _timed(engine, generate, settings)
    return {"seconds": seconds / count}, results


def _piper(engine: str, path: Path, settings: Settings) -> tuple[dict[str, float], list[Array]]:
    feeds = [sentence(length) for length in ((3, 5) if settings.quick else (51, 20, 87, 33, 140, 12, 64, 108, 42, 75))]
    if engine != "anygpu":
        session = _session(engine, path, settings)
        seconds, results = _timed(engine, lambda: [session.run(None, one)[0] for one in feeds], settings)
        return {"seconds": seconds / len(feeds)}, results
    model = anygpu.load(path, settings.device, tuned=False)
    seconds, results = _timed(engine, lambda: [model.run(one)["output"] for one in feeds], settings)
    read_backs = max(model.statistics(one).read_backs for one in feeds)
    return {"seconds": seconds / len(feeds), "read_backs": read_backs}, results


def _deviation(results: list[Array], expected: list[Array]) -> float:
    if [x.shape for x in results] != [x.shape for x in expected]:
        return np.inf
    if expected[0].dtype.kind == "i":
        return 0 if np.array_equal(results, expected) else np.inf
    return max(float(np.linalg.norm(x - y) / np.linalg.norm(y)) for x, y in zip(results, expected))


def _measured(function: Callable[..., Any], *arguments: object, timeout: float) -> Any:
    worker = Worker(timeout)
    try:
        return worker.call(function, *arguments)
    finally:
        worker.stop()


def _row(name: str, measure: Callable[..., Any], path: Path, settings: Settings, timeout: float) -> Row:
    row, (_, expected) = Row(name, "network", ""), measure("cpu", path, settings)
    for engine in ("anygpu", *_ORT_MODES):
        try:
            figures, results = _measured(measure, engine, path, settings, timeout=timeout)
            wrong = (deviation := _deviation(results, expected)) > 0.01
            row.cells[engine] = Cell(failure=f"its result is off by {deviation:.1e}") if wrong else Cell(figures)
        except WorkerError as error:
            row.cells[engine] = Cell(failure=str(error))
        command.say(f"{name}, {engine}: {row.cells[engine].failure or row.cells[engine].figures}")
    return row


def _sections(results: Results) -> Mapping[str, str]:
    columns: dict[str, tables.Column] = {
        "Model": lambda row: row.name,
        "anygpu ms": tables.figure("anygpu", 1e3, ".2f"),
        "ORT default ms": tables.figure("ort-default", 1e3, ".2f"),
        "ORT unchecked ms": tables.figure("ort-unchecked", 1e3, ".2f"),
        "Speed against ORT's best": tables.shown(tables.speed("anygpu", *_ORT_MODES)),
        "Read-backs in a run": tables.figure("anygpu", 1, ".0f", "read_backs"),
    }
    parts = tables.table_of(results.rows, columns, 1), tables.notes(results.rows)
    return {"speech": tables.section(results, tables.ORT_FACTS, *parts)}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.speech", description=__doc__)
    parser.add_argument("--whisper", default=WHISPER, metavar="MODEL")
    parser.add_argument("--piper", default=PIPER, metavar="MODEL")
    command.add_shared_options(parser, "speech.json", timeout=300)
    options = parser.parse_args()
    if options.from_json:
        with command.reporting_bad_files(parser, options):
            page.rewrite(options.page, _sections(Results.load(options.from_json)))
        return 0
    with command.isolated():
        device = options.device or ("webgpu" if options.quick else "gpu")
        settings = Settings(command.BUILD, options.quick, device, anygpu_engine.has_native_gpu())
        facts = anygpu_engine.describe(settings)
        facts |= _measured(engines.describe, "ort-default", settings, timeout=options.timeout)
        results = Results(command.spelled("benchmarks.speech", options), facts | command.host_facts())
        results.rows = [
            _row("Whisper-tiny's decoder, a token", _whisper, resolve(options.whisper), settings, options.timeout),
            _row("Piper, a sentence", _piper, resolve(options.piper), settings, options.timeout),
        ]
    results.save(options.json)
    print(*_sections(results).values())
    if not options.quick:
        page.rewrite(options.page, _sections(results))
    return int(results.has_failure)


if __name__ == "__main__":
    sys.exit(main())
