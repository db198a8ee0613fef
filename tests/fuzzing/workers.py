"""Tries samples in other processes, which are watched for crashes, time and memory. Needs Linux."""

import contextlib
import math
import multiprocessing
import os
import resource
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from fuzzing.samples import CRASH, TOO_LARGE, TOO_SLOW, Sample, outcome_of

SECONDS, BYTES = 10, 2 * 10**9

_WATCH_SECONDS = 0.05
# A driver's cache of shaders would otherwise count against later files.
_FILES_A_WORKER = 1000


class Trial(NamedTuple):
    """`peak` is the most memory that the worker has held so far."""

    key: object
    sample: Sample
    kind: str
    detail: str
    seconds: float
    peak: int
    processor_seconds: float


def trials(samples, device, jobs, seconds=SECONDS, most_bytes=BYTES):
    """`samples` gives pairs of a key and a sample. Trials come as they end."""
    samples = iter(samples)
    with tempfile.TemporaryDirectory() as root:
        workers = [_Worker(Path(root) / str(number), device, seconds, most_bytes) for number in range(jobs)]
        try:
            while True:
                for worker in workers:
                    if worker.task is None and (task := next(samples, None)):
                        worker.give(task)
                if not (busy := [worker for worker in workers if worker.task is not None]):
                    return
                wait([worker.pipe for worker in busy], _WATCH_SECONDS)
                yield from filter(None, [worker.ended() for worker in busy])
        finally:
            for worker in workers:
                worker.stop()


class _Worker:
    def __init__(self, folder, device, seconds, most_bytes):
        self._folder, self._device, self._seconds, self._most_bytes = folder, device, seconds, most_bytes
        self._process = self.pipe = self.task = self._start = None
        self._done = 0
        folder.mkdir()

    def give(self, task):
        self.task, self._start = task, time.monotonic()
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(far_end, self._folder, self._device), daemon=True)
            self._process.start()
            far_end.close()
            # The clock starts when the worker is ready.
            self._start, self._done = None, 0
        else:
            self.pipe.send(task[1])

    def ended(self):
        if self._start is None:
            if self.pipe.poll():
                self.pipe.recv()
                self.give(self.task)
            return None
        kind, detail, seconds, peak = None, "", time.monotonic() - self._start, self._resident()
        # A worker that is stopped does not say.
        processor_seconds = math.nan
        if self.pipe.poll():
            try:
                kind, detail, seconds, peak, processor_seconds = self.pipe.recv()
            except (EOFError, ConnectionError):
                self._process.join()
                kind, detail = CRASH, f"the process ended with status {self._process.exitcode}"
        kind = TOO_LARGE if peak > self._most_bytes else TOO_SLOW if seconds > self._seconds else kind
        if kind is None:
            return None
        trial, self.task = Trial(*self.task, kind, detail, seconds, peak, processor_seconds), None
        self._done += 1
        if kind in (CRASH, TOO_LARGE, TOO_SLOW) or self._done == _FILES_A_WORKER:
            self.stop()
        return trial

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self.pipe.close()
            self._process = None

    def _resident(self):
        with contextlib.suppress(OSError, IndexError):
            return int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]) * resource.getpagesize()
        return 0


def _serve(pipe, folder, device):
    import anygpu
    import anygpu.frontends.language
    import anygpu.frontends.onnx
    import anygpu.frontends.tfjs
    import anygpu.frontends.tflite

    os.environ["ANYGPU_CACHE"] = str(folder / "cache")
    if device != "numpy":
        (anygpu.tensor([0.0], device=device) + 1).numpy()
    pipe.send("ready")
    while True:
        sample, start, used = pipe.recv(), time.monotonic(), time.process_time()
        kind, detail = outcome_of(sample, folder, device)
        pipe.send((kind, detail, time.monotonic() - start, _peak(), time.process_time() - used))


def _peak():
    """`ru_maxrss` starts at the parent's size, so it serves only where the system lacks the other figure."""
    lines = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")]
    return 1024 * (int(lines[0].split()[1]) if lines else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
