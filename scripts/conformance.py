"""Run ONNX's node tests through `anygpu.backend`, at their own tolerances, with strict dtypes and shapes.

A case that does not pass is `refused` (an anygpu error), `WRONG` or a `CRASH`. Needs anygpu installed.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import pickle
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

import anygpu
import anygpu.backend

# Generating the cases is slow. The file holds protobuf bytes, so it also serves where onnx is older.
CACHE = Path(__file__).resolve().parent.parent / "build" / "onnx-node-tests.pickle.gz"
PASS, REFUSED, WRONG, CRASH = "pass", "refused", "WRONG", "CRASH"


class Case(NamedTuple):
    """A value is a serialised tensor, a list of those, or None."""

    name: str
    model: bytes
    inputs: list[Any]
    outputs: list[Any]
    rtol: float
    atol: float


class Outcome(NamedTuple):
    status: str
    detail: str = ""
    seconds: float = 0


def load_cases() -> list[Case]:
    """The cases of the installed onnx, or the cached ones of a newer release."""
    release = [int(part) for part in re.findall(r"\d+", onnx.__version__)[:3]]
    cached, rows = pickle.loads(gzip.decompress(CACHE.read_bytes())) if CACHE.exists() else ([], [])
    if cached < release:
        rows = sorted(map(tuple, _generated()))
        CACHE.parent.mkdir(exist_ok=True)
        # Test workers may get here at the same time.
        partial = CACHE.with_suffix(f".{os.getpid()}")
        partial.write_bytes(gzip.compress(pickle.dumps((release, rows)), compresslevel=1))
        partial.replace(CACHE)
    return [Case(*row) for row in rows]


def _generated() -> Iterator[Case]:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        loaded = load_model_tests(kind="node")
    for case in loaded:
        assert case.model is not None and case.data_sets is not None
        ((inputs, outputs),) = case.data_sets
        yield Case(case.name, case.model.SerializeToString(), _packed(inputs), _packed(outputs), case.rtol, case.atol)


def _packed(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return [_packed(item) for item in value]
    tensor = value if isinstance(value, onnx.TensorProto) else numpy_helper.from_array(np.asarray(value))
    return tensor.SerializeToString()


def unpacked(value: Any) -> Any:
    if isinstance(value, list):
        return [unpacked(item) for item in value]
    return None if value is None else numpy_helper.to_array(onnx.TensorProto.FromString(value))


def run_case(case: Case, device: str) -> Outcome:
    start = time.perf_counter()
    try:
        with warnings.catch_warnings(action="ignore"):
            prepared = anygpu.backend.prepare(onnx.ModelProto.FromString(case.model), device)
            with prepared.model:
                results = list(prepared.run(unpacked(case.inputs)))
        detail = difference(results, unpacked(case.outputs), case.rtol, case.atol)
        status = WRONG if detail else PASS
    except anygpu.Error as error:
        # A shader that fails to compile, or a lost device, is no refusal.
        status, detail = CRASH if isinstance(error, anygpu.DeviceError) else REFUSED, f"{type(error).__name__}: {error}"
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        status, detail = CRASH, f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {error}"
    return Outcome(status, " ".join(detail.split()), time.perf_counter() - start)


def difference(got: Any, wanted: Any, rtol: float, atol: float) -> str:
    """How a result differs from the expected one, or "" if it does not. Only floats have a tolerance."""
    if type(got) is not type(wanted):
        return f"{type(got).__name__} instead of {type(wanted).__name__}"
    if wanted is None:
        return ""
    if isinstance(wanted, list):
        if len(got) != len(wanted):
            return f"{len(got)} values instead of {len(wanted)}"
        found = (difference(a, b, rtol, atol) for a, b in zip(got, wanted))
        return next((f"[{place}] {detail}" for place, detail in enumerate(found) if detail), "")
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype} {got.shape} instead of {wanted.dtype} {wanted.shape}"
    if "float" in wanted.dtype.name:
        # ONNX's runner allows bfloat16 two steps of its own precision.
        rtol = max(rtol, 2**-6) if wanted.dtype.name == "bfloat16" else rtol
        agree = np.isclose(got.astype(np.float64), wanted.astype(np.float64), rtol, atol, equal_nan=True)
    else:
        agree = got == wanted
    wrong = np.flatnonzero(~agree)
    if not wrong.size:
        return ""
    return f"{wrong.size} of {wanted.size} differ, first {got.flat[wrong[0]]} instead of {wanted.flat[wrong[0]]}"


def run_cases(cases: list[Case], device: str, jobs: int) -> Iterator[tuple[str, Outcome]]:
    """Workers are processes, so that a case that brings the driver down is reported like any other."""
    done = 0
    while done < len(cases):
        for outcome in _until_a_worker_dies(cases[done:], device, jobs):
            yield cases[done].name, outcome
            done += 1
        for case in cases[done : done + jobs]:
            alone = list(_until_a_worker_dies([case], device, 1))
            yield case.name, alone[0] if alone else Outcome(CRASH, "the process died")
            done += 1


def _until_a_worker_dies(cases: list[Case], device: str, jobs: int) -> Iterator[Outcome]:
    with ProcessPoolExecutor(min(jobs, len(cases)), multiprocessing.get_context("spawn")) as pool:
        try:
            yield from pool.map(run_case, cases, [device] * len(cases))
        except BrokenProcessPool:
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="regular expressions to search in case names")
    parser.add_argument("--device", default="webgpu", help="as in anygpu.load (default: the best WebGPU adapter)")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every case's outcome here")
    options = parser.parse_args()
    cases = [case for case in load_cases() if any(re.search(part, case.name) for part in options.patterns or [""])]
    if not cases or options.jobs < 1:
        parser.error("--jobs must be at least 1" if cases else "no case matches")
    if not anygpu.backend.supports_device(options.device):
        parser.error(f"there is no device {options.device!r}; `anygpu devices` lists them")
    outcomes = {}
    for name, outcome in run_cases(cases, options.device, options.jobs):
        outcomes[name] = outcome
        if outcome.status != PASS:
            print(f"{outcome.status:8}{name}: {outcome.detail[:240]}", flush=True)
    totals = Counter(outcome.status for outcome in outcomes.values())
    print(f"{len(cases)} cases:", ", ".join(f"{totals[status]} {status}" for status in (PASS, REFUSED, WRONG, CRASH)))
    if options.json:
        options.json.write_text(json.dumps({name: outcome._asdict() for name, outcome in outcomes.items()}, indent=1))
    return 1 if totals[WRONG] or totals[CRASH] else 0


if __name__ == "__main__":
    sys.exit(main())
