"""The calls of a run, made straight to wgpu's C interface.

wgpu-py's wrappers cost several microseconds a call, and wake a thread for each wait. A small model makes
hundreds of calls in a fraction of a millisecond.
"""

import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from anygpu.dtypes import Array
from anygpu.errors import DeviceError

# A sleeping thread takes some 50 microseconds to wake, so a wait on hardware begins by polling for this long.
POLLING_SECONDS = 0.003


class Call(NamedTuple):
    pipeline: Any
    bindings: Any
    grid: tuple[int, int]


class Copy(NamedTuple):
    source: Any
    source_offset: int
    destination: Any
    destination_offset: int
    size: int


class Commands:
    """A recorded command buffer, which can be submitted once."""

    def __init__(self, device: Any, commands: Sequence[Call | Copy]) -> None:
        self._queue = device.queue
        encoder = ffi.gc(lib.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL), lib.wgpuCommandEncoderRelease)
        for kind, run in itertools.groupby(commands, type):
            if kind is Copy:
                _copy(encoder, run)
                continue
            compute = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
            _dispatch(compute, run)
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)
        # The checked call: an error found here raises, where one found in `submit` would abort the process.
        self._buffer = ffi.gc(libf.wgpuCommandEncoderFinish(encoder, ffi.NULL), lib.wgpuCommandBufferRelease)

    def submit(self) -> None:
        buffer, self._buffer = self._buffer, None
        lib.wgpuQueueSubmit(self._queue._internal, 1, [buffer])


def _copy(encoder: Any, copies: Iterable[Any]) -> None:
    for source, start, destination, offset, size in copies:
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source._internal, start, destination._internal, offset, size)


def _dispatch(compute: Any, calls: Iterable[Any]) -> None:
    for pipeline, bindings, (x, y) in calls:
        lib.wgpuComputePassEncoderSetPipeline(compute, pipeline._internal)
        lib.wgpuComputePassEncoderSetBindGroup(compute, 0, bindings._internal, 0, ffi.NULL)
        lib.wgpuComputePassEncoderDispatchWorkgroups(compute, x, y, 1)


def record(compute_pass: Any, calls: Sequence[Call]) -> None:
    """Add dispatches to a pass that wgpu-py began."""
    _dispatch(compute_pass._internal, calls)


def timestamp_period(device: Any) -> float:
    """Nanoseconds a tick: 1 on NVIDIA, and far from 1 on Intel."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal))


def wait_idle(device: Any) -> None:
    lib.wgpuDevicePoll(device._internal, True, ffi.NULL)


_finished: dict[int, int] = {}


@ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)")  # type: ignore[untyped-decorator]
def _on_mapped(status: int, message: Any, ticket: Any, unused: Any) -> None:
    _finished[int(ffi.cast("intptr_t", ticket))] = status


class Staging:
    """A buffer that the host can map. It is kept between runs."""

    def __init__(self, device: Any, size: int, upload: bool) -> None:
        self._device, self.size, self._upload = device, size, upload
        self.buffer = device.create_buffer(size=size, usage="MAP_WRITE|COPY_SRC" if upload else "MAP_READ|COPY_DST")
        self._ticket = int(ffi.cast("intptr_t", self.buffer._internal))
        self._request = ffi.new("WGPUBufferMapCallbackInfo *")
        self._request.mode, self._request.callback = lib.WGPUCallbackMode_AllowProcessEvents, _on_mapped
        self._request.userdata1 = ffi.cast("void *", self._ticket)

    def request(self) -> None:
        """Ask for the buffer to be mapped once the work submitted so far is done."""
        _finished.pop(self._ticket, None)
        mode = lib.WGPUMapMode_Write if self._upload else lib.WGPUMapMode_Read
        libf.wgpuBufferMapAsync(self.buffer._internal, mode, 0, self.size, self._request[0])

    def wait(self, polling_seconds: float = 0) -> Array:
        """The mapped bytes. They must not be touched after `release`."""
        deadline = time.perf_counter() + polling_seconds
        while self._ticket not in _finished:
            if time.perf_counter() < deadline:
                lib.wgpuDevicePoll(self._device._internal, False, ffi.NULL)
            else:
                wait_idle(self._device)
        if _finished.pop(self._ticket) != lib.WGPUMapAsyncStatus_Success:
            raise DeviceError("the GPU did not finish a run; the device may have been lost.")
        address = lib.wgpuBufferGetMappedRange(self.buffer._internal, 0, self.size)
        return np.frombuffer(ffi.buffer(address, self.size), np.uint8)

    def release(self) -> None:
        lib.wgpuBufferUnmap(self.buffer._internal)
