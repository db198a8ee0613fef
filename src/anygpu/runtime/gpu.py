"""An open device, with the pipelines that all its models share."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import wgpu

from anygpu.dtypes import Array
from anygpu.errors import DeviceError
from anygpu.runtime import native
from anygpu.runtime.devices import Device, adapters
from anygpu.target import Target

_MOST_PIPELINES = 4096
# Weights are uploaded through memory that wgpu holds until a submission, so one is made this often.
_UPLOAD_BATCH = 256 << 20


class Layout(NamedTuple):
    reads: int
    writes: int
    has_uniform: bool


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
        features = sorted(description.features & {"timestamp-query"})
        try:
            adapter = adapters()[description.index]
            self.device = adapter.request_device_sync(required_features=features, required_limits=dict(limits))
        except (RuntimeError, IndexError, wgpu.GPUError) as error:
            raise DeviceError(f"{description} could not be opened: {error}") from error
        self.shaders_compiled = 0
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._pipelines: dict[str, Any] = {}
        self._layouts: dict[Layout, tuple[Any, Any]] = {}
        self._pending_bytes = 0

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        if os.getpid() != self._process:
            raise DeviceError('a GPU cannot be used after a fork. Start worker processes with the "spawn" method.')
        with self._lock:
            try:
                yield
            except wgpu.GPUError as error:
                raise DeviceError(f"{self.description} failed: {error}") from error

    def pipelines(self, shaders: Sequence[tuple[str, Layout]]) -> list[Any]:
        """Shaders that differ only in their header of comments share a pipeline."""
        keys = [text.partition("\n\n")[2] for text, _ in shaders]
        missing = {key: shader for key, shader in zip(keys, shaders) if key not in self._pipelines}
        jobs = [(text, self._layout(layout)[1]) for text, layout in missing.values()]
        # An OpenGL context serves one thread at a time.
        workers = 1 if self.description.backend.startswith("OpenGL") else min(len(jobs), os.cpu_count() or 1)
        if workers > 1:
            with ThreadPoolExecutor(workers) as pool:
                self._pipelines.update(zip(missing, pool.map(self._compile, jobs)))
        else:
            self._pipelines.update(zip(missing, map(self._compile, jobs)))
        self.shaders_compiled += len(missing)
        found = [self._pipelines[key] for key in keys]
        while len(self._pipelines) > _MOST_PIPELINES:
            del self._pipelines[next(iter(self._pipelines))]
        return found

    def bind(self, layout: Layout, resources: Sequence[dict[str, Any]]) -> Any:
        entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
        return self.device.create_bind_group(layout=self._layout(layout)[0], entries=entries)

    def allocate(self, size: int, usage: str = "STORAGE") -> Any:
        return self.device.create_buffer(size=size, usage=f"{usage}|COPY_SRC|COPY_DST")

    def upload(self, data: Array, size: int) -> Any:
        buffer = self.allocate(size)
        raw = data.reshape(-1).view("u1")
        self.device.queue.write_buffer(buffer, 0, raw if raw.size % 4 == 0 else raw.tobytes() + bytes(-raw.size % 4))
        self._pending_bytes += size
        if self._pending_bytes > _UPLOAD_BATCH:
            self.flush()
        return buffer

    def flush(self) -> None:
        """Finish what is pending, and let go of the buffers that nothing refers to."""
        self._pending_bytes = 0
        self.device.queue.submit([])
        native.wait_idle(self.device)

    def _compile(self, job: tuple[str, Any]) -> Any:
        module = self.device.create_shader_module(code=job[0])
        return self.device.create_compute_pipeline(layout=job[1], compute={"module": module, "entry_point": "main"})

    def _layout(self, layout: Layout) -> tuple[Any, Any]:
        if layout not in self._layouts:
            kinds = (
                ["read-only-storage"] * layout.reads + ["storage"] * layout.writes + ["uniform"] * layout.has_uniform
            )
            entries = [
                {"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}} for i, kind in enumerate(kinds)
            ]
            group = self.device.create_bind_group_layout(entries=entries)
            self._layouts[layout] = group, self.device.create_pipeline_layout(bind_group_layouts=[group])
        return self._layouts[layout]


_open: dict[Device, Gpu] = {}
_opening = threading.Lock()


def open_gpu(description: Device) -> Gpu:
    with _opening:
        if description not in _open:
            if any(gpu._process != os.getpid() for gpu in _open.values()):
                raise DeviceError('a GPU cannot be opened after a fork. Start worker processes with "spawn".')
            _open[description] = Gpu(description)
        return _open[description]
