"""An open device, with the pipelines that all its models share."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from anygpu.codegen.target import Target
from anygpu.codegen.wgsl.fxc import for_fxc
from anygpu.errors import DeviceError
from anygpu.graph.dtypes import Array
from anygpu.plan import Feature, Layout
from anygpu.runtime.devices import NUMPY, Device, DeviceChoice, or_default, select
from anygpu.runtime.drivers import adapters, import_library
from anygpu.runtime.drivers.base import Buffer, Driver
from anygpu.support.pools import Future, Pool
from anygpu.support.threads import new_lock

_MOST_PIPELINES = 1024
# Weights are uploaded through memory that the driver holds until a submission, so one is made this often.
_UPLOAD_BATCH = 64 << 20


class Gpu:
    """Its methods serve any thread. Calls to `driver` are made inside `in_use`."""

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
            features=frozenset(feature for feature in Feature if feature in description.features),
            matrix_shapes=description.matrix_shapes,
            subgroup_sizes=description.subgroup_sizes,
            # Metal and FXC spell these products out, which is slower than unpacking each byte once.
            has_packed_dots=description.backend.lower() == "vulkan",
            is_software=not description.is_hardware,
            # Neither library comes with DXC.
            compiles_with_fxc=description.backend == "D3D12",
        )
        self.shaders_compiled = 0
        # Until they turn out to be zeros.
        self.trusts_timestamps = "timestamp-query" in description.features
        self.process = os.getpid()
        # The threads that are using the device, and a way to wake each that waits for it.
        self.users: list[None] = []
        self.alarms: list[threading.Lock] = []
        # A `Staging` that `download` keeps for its next call.
        self.spare_staging: list[Any] = []
        self._pipelines: dict[str, Future[object]] = {}
        self._lock = threading.RLock()
        self._pending_bytes = 0
        adapter = next((x for index, x in adapters(description.library or None) if index == description.index), None)
        if adapter is None:
            raise DeviceError(f"{description} could not be opened: this machine has no such adapter.")
        # The driver opens the device and compiles shaders while Python writes the next ones. OpenGL takes one thread.
        self._pool = Pool(0 if adapter.is_opengl else os.cpu_count() or 1)
        features = description.features & {"timestamp-query", *self.target.features}
        self.opening = self._pool.submit(functools.partial(adapter.open, str(description), features, limits))

    @functools.cached_property
    def driver(self) -> Driver:
        return self.opening.result()

    @property
    def has_failed(self) -> bool:
        return self.opening.done() and (self.opening.exception() is not None or self.opening.result().is_lost)

    def probe(self) -> None:
        """A device that is lost while it is idle, as when a laptop sleeps, says so only after its next submission."""
        if self.opening.done() and not self.has_failed:
            with contextlib.suppress(DeviceError), self.in_use():
                self.driver.submit(self.driver.record([]))
                self.driver.poll()

    def discard(self) -> None:
        """A lost device's memory would stay taken while any of its models exists, and its successor may need it."""
        with self._lock:
            if self.opening.exception() is None and not self.users and all(x.done() for x in self._pipelines.values()):
                self.driver.discard()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.require_unforked()
        try:
            self.users.append(None)
            yield
        finally:
            self.users.pop()

    def require_unforked(self) -> None:
        """The driver's threads are not in a child, so any call would hang."""
        if os.getpid() != self.process:
            raise DeviceError('a GPU cannot be used after a fork. Start worker processes with the "spawn" method.')

    def begin_compiling(self, code: str, layout: Layout) -> Future[object]:
        """Pipelines are shared by their code."""
        with self.in_use(), self._lock:
            # One that failed may have lacked only memory.
            if (job := self._pipelines.pop(code, None)) is None or (job.done() and job.exception()):
                job = self._pool.submit(functools.partial(self._compiled, code, layout))
                self.shaders_compiled += 1
            self._pipelines[code] = job
            return job

    def pipelines(self, shaders: Sequence[tuple[str, Layout]]) -> list[object]:
        """Each shader's text begins with a header of comments, which is left out."""
        jobs = [self.begin_compiling(text.partition("\n\n")[2], layout) for text, layout in shaders]
        with self._lock:
            # Only now, or a plan with more shaders than this would compile them twice.
            for code in list(self._pipelines)[:-_MOST_PIPELINES]:
                del self._pipelines[code]
        return [job.result() for job in jobs]

    def _compiled(self, code: str, layout: Layout) -> object:
        return self.opening.result().create_pipeline(for_fxc(code) if self.target.compiles_with_fxc else code, layout)

    def allocate(self, size: int, usage: str = "Storage") -> Buffer:
        with self.in_use():
            return self.driver.create_buffer(size, usage, "CopySrc", "CopyDst")

    def upload(self, data: Array, size: int) -> Buffer:
        buffer = self.allocate(size)
        raw = data.reshape(-1).view("u1")
        for start in range(0, raw.size, _UPLOAD_BATCH):
            part = raw[start : start + _UPLOAD_BATCH]
            if self._pending_bytes + part.size > _UPLOAD_BATCH:
                self.flush()
            self.driver.write(buffer, start, part.tobytes() + bytes(-part.size % 4) if part.size % 4 else part)
            self._pending_bytes += part.size
        return buffer

    def flush(self) -> None:
        """Finish what is pending, and let go of the buffers that nothing refers to."""
        with self.in_use():
            self._pending_bytes = 0
            # Dawn frees what one submission has finished with only during the next.
            for _ in range(2):
                self.driver.execute(self.driver.record([]))


_open: dict[Device, Gpu] = {}
_opening = new_lock()


def open_gpu(description: Device) -> Gpu:
    with _opening:
        for gpu in _open.values():
            gpu.require_unforked()
        if (known := _open.get(description)) is not None:
            known.probe()
            if not known.has_failed:
                return known
            known.discard()
        _open[description] = Gpu(description)
        return _open[description]


@contextlib.contextmanager
def opening_ahead(choice: DeviceChoice) -> Iterator[None]:
    """Starts the drivers, and opens the device, during the block. Once they are imported, that needs little Python."""
    choice = or_default(choice)
    if _open or choice == NUMPY or str(choice).strip().lower() == "numpy":
        yield
        return
    import_library("dawn")
    opening = Pool(1).submit(lambda: open_gpu(select("webgpu" if choice is None else choice)))
    try:
        yield
    finally:
        # What went wrong does so again when the device is needed.
        opening.exception()
