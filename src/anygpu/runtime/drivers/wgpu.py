"""The driver for wgpu. wgpu-py lists the adapters and opens a device, and the rest goes to its C library, by webgpu.h.

Two private things are read, which is why the release is pinned: the handles in `_internal`, and `error_handler`.

wgpuQueueSubmit and wgpuDevicePoll abort the process at any error. A loss that wgpu knows of is kept from them, but
nothing can be done about one that the system's driver first reports there.
"""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import ffi, lib
from wgpu.backends.wgpu_native._api import error_handler

from anygpu.codegen.target import Target
from anygpu.errors import DeviceError, OutOfMemoryError
from anygpu.graph.dtypes import Array
from anygpu.plan import Feature
from anygpu.runtime.drivers.base import Adapter, Buffer, Command
from anygpu.runtime.drivers.native import NativeDriver, raise_interruption


def adapters() -> list[Adapter]:
    return [
        Adapter(
            library="wgpu",
            name=adapter.info["device"],
            vendor=adapter.info["vendor"],
            vendor_id=adapter.info["vendor_id"],
            description=adapter.info["description"],
            backend=adapter.info["backend_type"],
            kind=adapter.info["adapter_type"],
            # wgpu refuses `enable subgroups;`, and cannot turn on the matrix units that it lists.
            features=frozenset(adapter.features) - {Feature.SUBGROUPS, Feature.MATRICES},
            limits=dict(adapter.limits),
            open=functools.partial(WgpuDriver, adapter),
        )
        for adapter in wgpu.gpu.enumerate_adapters_sync()
        if _can_compute(adapter)
    ]


def _can_compute(adapter: Any) -> bool:
    """Compute shaders came with OpenGL 4.3. NVIDIA's driver gives wgpu a 3.3 context, whatever the card."""
    version = re.match(r"(\d)\.(\d)", adapter.info["description"])
    if adapter.info["backend_type"] == "OpenGL" and version and version.groups() < ("4", "3"):
        return False
    return bool(adapter.limits["max-storage-buffers-per-shader-stage"] >= Target.storage_buffers)


class WgpuDriver(NativeDriver):
    # A recording is an encoder that has not been finished, which wgpu does free. See `submit`.
    records_ahead = True

    def __init__(self, adapter: Any, name: str, features: Collection[str], limits: Mapping[str, int]) -> None:
        # An OpenGL context serves one thread at a time, and wgpu aborts if another has to wait long for it.
        is_opengl = adapter.info["backend_type"].startswith("OpenGL")
        super().__init__(name, ffi, lib, takes_one_thread=is_opengl)
        # A thread that the exit has stopped may hold OpenGL's turn.
        self._frees_at_exit = not is_opengl
        try:
            # It holds the callback that reports errors.
            self._opened = adapter.request_device_sync(required_features=sorted(features), required_limits=dict(limits))
        except (RuntimeError, wgpu.GPUError) as error:
            raise DeviceError(f"{name} could not be opened: {error}") from error
        # With references of our own, wgpu-py's finalizers free nothing, which in a forked child would hang.
        lib.wgpuDeviceAddRef(self._opened._internal)
        lib.wgpuQueueAddRef(self._opened.queue._internal)
        self._device = self._owned("Device", self._opened._internal)
        self._queue = self._owned("Queue", self._opened.queue._internal)
        self._probe = self.create_buffer(4, "CopyDst")

    def record(self, commands: Sequence[Command], layers: int = 1, is_queued: bool = False) -> object:
        return self._encoded(commands, layers)

    def timestamp_period(self) -> float:
        """It is 1 on NVIDIA, and far from 1 on Intel."""
        return float(lib.wgpuQueueGetTimestampPeriod(self._queue))

    def submit(self, recording: Any) -> None:
        """wgpu 29 never frees a command buffer that was not submitted, nor the buffers that it uses.

        So the encoder is finished only now, and what is finished is submitted, even after a Ctrl-C.
        """
        finished: list[Any] = []
        with self._turn:
            error_handler.capture("finish")
            try:
                # In one call, so that Ctrl-C cannot come between getting the result and storing it.
                finished.extend(map(lib.wgpuCommandEncoderFinish, [recording], [ffi.NULL]))
            finally:
                # An error that is found here raises, where one found in a submission would abort the process.
                self._raise_reported(error_handler.release("finish"))
                self._submit_finished(finished)
            self._release("CommandEncoder", recording)
        raise_interruption()

    def mapped(self, buffer: Buffer) -> Array:
        with self._turn:
            # On a lost device, the next call would abort the process.
            self.require_alive()
            address = lib.wgpuBufferGetMappedRange(buffer.handle, 0, buffer.size)
        return self._bytes_at(address, buffer.size)

    def poll(self, wait: bool = False) -> None:
        with self._turn:
            lib.wgpuDevicePoll(self._device, wait, ffi.NULL)
        raise_interruption()

    def require_alive(self) -> None:
        """wgpu-py only logs a loss, but an empty write reports it."""
        if self.is_lost:
            raise self.loss()
        with self._turn:
            self._checked(lib.wgpuQueueWriteBuffer, self._queue, self._probe.handle, 0, self._main, 0)

    def _recording(self, encoder: Any) -> object:
        return encoder

    def _submit_finished(self, finished: list[Any]) -> None:
        with self.lock:
            # On a lost device, a submission would abort the process.
            self.require_alive()
            for commands in finished:
                try:
                    lib.wgpuQueueSubmit(self._queue, 1, [commands])
                finally:
                    lib.wgpuCommandBufferRelease(commands)

    def _checked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """wgpu reports an error to a callback of wgpu-py's, which only logs it unless this thread is capturing."""
        error_handler.capture("call")
        try:
            return function(*arguments)
        finally:
            self._raise_reported(error_handler.release("call"))

    def _raise_reported(self, report: tuple[str, str] | None) -> None:
        """A loss, and some lacks of memory, come as validation errors that only their text tells apart."""
        if report is None:
            return
        kind, cause = report[0], " ".join(report[1].rpartition("Caused by:")[2].split())
        if self.is_lost or "device is lost" in cause:
            raise self.loss()
        if kind == "OutOfMemory" or "Not enough memory" in cause:
            raise OutOfMemoryError(f"{self.name} is out of memory.")
        raise DeviceError(f"{self.name} failed: {cause}")
