"""An open device, with the pipelines that all its models share."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import wgpu

from anygpu.dtypes import Array
from anygpu.errors import DeviceError
from anygpu.plan import Layout
from anygpu.runtime import native
from anygpu.runtime.devices import Device, adapters
from anygpu.target import Target

_MOST_PIPELINES = 4096
# Weights are uploaded through memory that wgpu holds until a submission, so one is made this often.
_UPLOAD_BATCH = 64 << 20


class Gpu:
    """Hold `session()` around every use."""

    def __init__(self, description: Device) -> None:
        self.description = description
        limits = description.limits
        self.target = Target(
            # More would only make larger shaders.
            storage_buffers=min(limits["max-storage-buffers-per-shader-stage"], 16),
            # Offsets are 32-bit signed integers.
            binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 16),
            workgroup_bytes=limits["max-compute-workgroup-storage-size"],
            workgroup_threads=limits["max-compute-invocations-per-workgroup"],
            features=description.features & {"shader-f16", "subgroup"},
            is_software=not description.is_hardware,
        )
        self.shaders_compiled = 0
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._pipelines: dict[str, Future[Any]] = {}
        self._layouts: dict[Layout, tuple[Any, Any]] = {}
        self._layout_lock = threading.Lock()
        self._pending_bytes = 0
        # The driver opens the device and compiles shaders while Python writes the next ones.
        # An OpenGL context serves one thread at a time.
        self._workers = None if description.backend.startswith("OpenGL") else ThreadPoolExecutor(os.cpu_count())
        self.opening = self._start(self._open)

    @functools.cached_property
    def device(self) -> Any:
        return self.opening.result()

    @property
    def failed_to_open(self) -> bool:
        return self.opening.done() and self.opening.exception() is not None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError('a GPU cannot be used after a fork. Start worker processes with the "spawn" method.')
        with self._lock:
            try:
                yield
            except wgpu.GPUError as error:
                raise DeviceError(f"{self.description} failed: {error}") from error

    def begin_compiling(self, code: str, layout: Layout) -> "Future[Any]":
        """Pipelines are shared by their code."""
        with self.session():
            if code not in self._pipelines:
                if len(self._pipelines) >= _MOST_PIPELINES:
                    del self._pipelines[next(iter(self._pipelines))]
                self._pipelines[code] = self._start(functools.partial(self._compile, code, layout))
                self.shaders_compiled += 1
            return self._pipelines[code]

    def pipelines(self, shaders: Sequence[tuple[str, Layout]]) -> list[Any]:
        """Each shader's text begins with a header of comments, which is left out."""
        codes = [text.partition("\n\n")[2] for text, _ in shaders]
        jobs = [self.begin_compiling(code, layout) for code, (_, layout) in zip(codes, shaders)]
        for code, job in zip(codes, jobs):
            if job.exception() is not None:
                # It may have lacked only memory.
                self._pipelines.pop(code, None)
        return [job.result() for job in jobs]

    def bind(self, layout: Layout, resources: Sequence[dict[str, Any]]) -> Any:
        entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
        return self.device.create_bind_group(layout=self._layout(layout)[0], entries=entries)

    def allocate(self, size: int, usage: str = "STORAGE") -> Any:
        return self.device.create_buffer(size=size, usage=f"{usage}|COPY_SRC|COPY_DST")

    def upload(self, data: Array, size: int) -> Any:
        buffer = self.allocate(size)
        raw = data.reshape(-1).view("u1")
        for start in range(0, raw.size, _UPLOAD_BATCH):
            part = raw[start : start + _UPLOAD_BATCH]
            if self._pending_bytes + part.size > _UPLOAD_BATCH:
                self.flush()
            self.device.queue.write_buffer(
                buffer, start, part.tobytes() + bytes(-part.size % 4) if part.size % 4 else part
            )
            self._pending_bytes += part.size
        return buffer

    def flush(self) -> None:
        """Finish what is pending, and let go of the buffers that nothing refers to."""
        self._pending_bytes = 0
        self.device.queue.submit([])
        native.wait_idle(self.device)

    def _start(self, work: Callable[[], Any]) -> "Future[Any]":
        # The pool takes no more work once the interpreter has begun to exit, when other threads may still run models.
        with contextlib.suppress(RuntimeError):
            if self._workers is not None:
                return self._workers.submit(work)
        done: Future[Any] = Future()
        done.set_result(work())
        return done

    def _open(self) -> Any:
        description = self.description
        features = sorted(description.features & {"timestamp-query"})
        try:
            adapter = adapters()[description.index]
            return adapter.request_device_sync(required_features=features, required_limits=dict(description.limits))
        except (RuntimeError, IndexError, wgpu.GPUError) as error:
            raise DeviceError(f"{description} could not be opened: {error}") from error

    def _compile(self, code: str, layout: Layout) -> Any:
        stage = {"module": self.device.create_shader_module(code=code), "entry_point": "main"}
        return self.device.create_compute_pipeline(layout=self._layout(layout)[1], compute=stage)

    def _layout(self, layout: Layout) -> tuple[Any, Any]:
        with self._layout_lock:
            if layout not in self._layouts:
                kinds = ["read-only-storage"] * layout.reads + ["storage"] * layout.writes
                entries = [
                    {"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}}
                    for i, kind in enumerate(kinds + ["uniform"] * layout.has_uniform)
                ]
                group = self.device.create_bind_group_layout(entries=entries)
                self._layouts[layout] = group, self.device.create_pipeline_layout(bind_group_layouts=[group])
            return self._layouts[layout]


_open: dict[Device, Gpu] = {}
_opening = threading.Lock()


def open_gpu(description: Device) -> Gpu:
    with _opening:
        if description not in _open or _open[description].failed_to_open:
            if any(gpu._process != os.getpid() for gpu in _open.values()):
                raise DeviceError('a GPU cannot be opened after a fork. Start worker processes with "spawn".')
            _open[description] = Gpu(description)
        return _open[description]
