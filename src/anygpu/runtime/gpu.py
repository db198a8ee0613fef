"""An open device, with the pipelines that all its models share."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import wgpu

from anygpu.codegen.target import Target
from anygpu.errors import DeviceError, OutOfMemoryError
from anygpu.graph.dtypes import Array
from anygpu.plan import Layout
from anygpu.runtime import native
from anygpu.runtime.devices import Device, adapters
from anygpu.support.threads import Outcome, Workers, after_fork, new_lock

_MOST_PIPELINES = 1024
# Weights are uploaded through memory that wgpu holds until a submission, so one is made this often.
_UPLOAD_BATCH = 64 << 20


class Gpu:
    """Its methods serve any thread. Other calls to wgpu hold `lock`, or `turn` if they may run beside each other."""

    # Kept here, as modules lose their names during the exit.
    _is_finalizing = staticmethod(sys.is_finalizing)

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
        self.lock = new_lock()
        # An OpenGL context serves one thread at a time, and wgpu aborts if another has to wait long for it.
        self._is_single = description.backend.startswith("OpenGL")
        self.turn: contextlib.AbstractContextManager[Any] = self.lock if self._is_single else contextlib.nullcontext()
        # The threads that are using the device, and a way to wake each that waits for it.
        self.users: list[None] = []
        self.alarms: list[threading.Lock] = []
        self._is_lost = False
        self._pipelines: dict[str, Outcome[Any]] = {}
        self._layouts: dict[Layout, tuple[Any, Any]] = {}
        self._layout_lock = new_lock()
        self._pending_bytes = 0
        # The driver opens the device and compiles shaders while Python writes the next ones.
        self._workers = Workers(0 if self._is_single else os.cpu_count() or 1)
        self.opening = self._workers.start(self._open)

    @functools.cached_property
    def device(self) -> Any:
        return self.opening.result()

    @functools.cached_property
    def probe(self) -> Any:
        return self._owned(self.device.create_buffer(size=4, usage="COPY_DST"))

    @property
    def has_failed(self) -> bool:
        return self._is_lost or self.opening.error is not None

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Every use is inside this, which turns wgpu's errors into anygpu's."""
        _require_unforked()
        try:
            self.users.append(None)
            yield
        except wgpu.GPUError as error:
            cause = " ".join(str(error).rpartition("Caused by:")[2].split())
            self._is_lost = self._is_lost or "device is lost" in cause
            if self._is_lost:
                raise DeviceError(f"{self.description} was lost. Load the model again.") from None
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "Not enough memory" in cause:
                raise OutOfMemoryError(f"{self.description} is out of memory.") from None
            raise DeviceError(f"{self.description} failed: {cause}") from error
        finally:
            self.users.pop()

    def release(self, function: Callable[[Any], None], handle: Any) -> None:
        """Called by the collector, on any thread. At the exit, a thread that was stopped may hold the lock."""
        if not (self._is_finalizing() or _has_forked):
            with self.turn:
                function(handle)

    def begin_compiling(self, code: str, layout: Layout) -> Outcome[Any]:
        """Pipelines are shared by their code."""
        with self.reporting(), self.lock:
            if (job := self._pipelines.pop(code, None)) is None:
                job = self._workers.start(functools.partial(self._compile, code, layout))
                self.shaders_compiled += 1
            self._pipelines[code] = job
            return job

    def pipelines(self, shaders: Sequence[tuple[str, Layout]]) -> list[Any]:
        """Each shader's text begins with a header of comments, which is left out."""
        codes = [text.partition("\n\n")[2] for text, _ in shaders]
        jobs = [self.begin_compiling(code, layout) for code, (_, layout) in zip(codes, shaders)]
        with self.lock:
            # Only now, or a plan with more shaders than this would compile them twice.
            for code in list(self._pipelines)[:-_MOST_PIPELINES]:
                del self._pipelines[code]
        for code, job in zip(codes, jobs):
            job.wait()
            if job.error is not None:
                # It may have lacked only memory.
                with self.lock:
                    self._pipelines.pop(code, None)
        with self.reporting():
            return [job.result() for job in jobs]

    def bind(self, layout: Layout, resources: Sequence[dict[str, Any]]) -> Any:
        entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
        with self.reporting(), self.lock:
            return self._owned(self.device.create_bind_group(layout=self._layout(layout)[0], entries=entries))

    def allocate(self, size: int, usage: str = "STORAGE") -> Any:
        return self.new_buffer(size, f"{usage}|COPY_SRC|COPY_DST")

    def new_buffer(self, size: int, usage: str) -> Any:
        with self.reporting(), self.lock:
            return self._owned(self.device.create_buffer(size=size, usage=usage))

    def write(self, buffer: Any, offset: int, data: Array | bytes) -> None:
        """It takes effect after what has been submitted, and before what is submitted next."""
        with self.reporting(), self.lock:
            self.device.queue.write_buffer(buffer, offset, data)

    def upload(self, data: Array, size: int) -> Any:
        buffer = self.allocate(size)
        raw = data.reshape(-1).view("u1")
        for start in range(0, raw.size, _UPLOAD_BATCH):
            part = raw[start : start + _UPLOAD_BATCH]
            if self._pending_bytes + part.size > _UPLOAD_BATCH:
                self.flush()
            self.write(buffer, start, part.tobytes() + bytes(-part.size % 4) if part.size % 4 else part)
            self._pending_bytes += part.size
        return buffer

    def flush(self) -> None:
        """Finish what is pending, and let go of the buffers that nothing refers to."""
        with self.reporting(), self.lock:
            self._pending_bytes = 0
            native.Commands(self, []).submit()
            native.wait_idle(self.device)

    def _owned(self, made: Any) -> Any:
        native.add_pointer(made)
        if self._is_single:
            native.release_through(made, self.release)
        return made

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
        return self._owned(self.device.create_compute_pipeline(layout=self._layout(layout)[1], compute=stage))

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
_opening = new_lock()
_has_forked = False


def open_gpu(description: Device) -> Gpu:
    _require_unforked()
    with _opening:
        if description not in _open or _open[description].has_failed:
            _open[description] = Gpu(description)
        return _open[description]


def _require_unforked() -> None:
    if _has_forked:
        raise DeviceError('a GPU cannot be used after a fork. Start worker processes with the "spawn" method.')


def _leave_to_parent() -> None:
    """The driver's threads are not in the child, so any call would hang, even one that frees a buffer."""
    global _has_forked
    if _open:
        _has_forked = True
        native.stop_releasing()


after_fork(_leave_to_parent)
