"""The file that `enable_profiling` writes: a list of events in the Trace Event Format, as ONNX Runtime names them."""

import json
import os
import threading
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from anygpu.api.model import Model
from anygpu.api.tensors.copies import copied
from anygpu.support import files

WEBGPU, CPU = "WebGpuExecutionProvider", "CPUExecutionProvider"


class Profile:
    """Every run is timed as it happens. Kernels are timed at the end, by replaying the last run."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter()
        self._path = Path(f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json").absolute()
        files.require_folder(self._path)
        self._events: list[dict[str, Any]] = []
        self._last_run: tuple[float, Mapping[str, Any]] | None = None

    def add_load(self) -> None:
        self._add("Session", "session_initialization", self._origin, time.perf_counter() - self._origin)

    def add_run(self, start: float, feeds: Mapping[str, Any]) -> None:
        self._add("Session", "model_run", start, time.perf_counter() - start)
        self._last_run = start, copied(feeds)

    def add_kernels(self, model: Model) -> None:
        if self._last_run is None:
            return
        start, feeds = self._last_run
        report = model.profile(feeds, runs=1).to_dict()
        for span in report["gpu_timeline"]:
            kernel = report["kernels"][span["kernel"]]
            name = f"{next(iter(kernel['nodes']), kernel['operator'])}_kernel_time"
            details = {"op_name": kernel["operator"], "provider": WEBGPU, "nodes": kernel["nodes"]}
            self._add("Node", name, start + span["start_ms"] / 1e3, span["ms"] / 1e3, kernel=kernel["name"], **details)

    def save(self) -> str:
        with files.replacing(self._path) as file:
            file.write(json.dumps(self._events).encode())
        return str(self._path)

    def _add(self, category: str, name: str, start: float, seconds: float, **details: object) -> None:
        place = {"pid": os.getpid(), "tid": threading.get_native_id() if category == "Session" else 0}
        times = {"ts": round((start - self._origin) * 1e6), "dur": round(seconds * 1e6)}
        self._events.append({"cat": category, "name": name, "ph": "X", **place, **times, "args": details})
