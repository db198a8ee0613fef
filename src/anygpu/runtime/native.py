"""The calls of a run, made straight to wgpu's C interface.

wgpu-py's wrappers cost several microseconds a call, and wake a thread for each wait. A small model makes
hundreds of calls in a fraction of a millisecond.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from wgpu.backends.wgpu_native import _api
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from anygpu.errors import DeviceError
from anygpu.graph.dtypes import Array
from anygpu.support import interrupts

if TYPE_CHECKING:
    from anygpu.runtime.gpu import Gpu

# A sleeping thread takes some 50 microseconds to wake, so a wait on hardware begins by polling for this long.
_POLLING_SECONDS = 0.003
# wgpu's own wait would hold up other threads' submissions, and Ctrl-C. So a wait naps, for a share of its length.
_NAP_SHARE, _SHORTEST_NAP, _LONGEST_NAP = 0.01, 0.00005, 0.005

# wgpu-py's finalizers need these, which an object lacks if Ctrl-C came while it was being made.
_api.GPUObjectBase._internal, _api.GPUBuffer._mapped_memoryviews = None, ()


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
    """A recorded command buffer, which can be submitted once. Each grid is repeated `layers` times along z."""

    def __init__(self, gpu: "Gpu", commands: Sequence[Call | Copy], layers: int = 1) -> None:
        self._gpu = gpu
        with gpu.turn:
            encoder = lib.wgpuDeviceCreateCommandEncoder(gpu.device._internal, ffi.NULL)
            encoder = ffi.gc(encoder, functools.partial(gpu.release, lib.wgpuCommandEncoderRelease))
            for kind, run in itertools.groupby(commands, type):
                if kind is Copy:
                    _copy(encoder, run)
                    continue
                compute = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
                _dispatch(compute, run, layers)
                lib.wgpuComputePassEncoderEnd(compute)
                lib.wgpuComputePassEncoderRelease(compute)
            # The checked call: an error found here raises, where one found in `submit` would abort the process.
            buffer = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
            self._buffer = ffi.gc(buffer, functools.partial(gpu.release, _free_commands))

    def submit(self) -> None:
        buffer, self._buffer = self._buffer, None
        with self._gpu.lock:
            require_alive(self._gpu)
            before = _flag(buffer)[0]
            lib.wgpuQueueSubmit(self._gpu.device.queue._internal, 1, [buffer])
            _flag_changes.add((before, _flag(buffer)[0]))


_flag_changes: set[tuple[int, int]] = set()


def _flag(commands: Any) -> Any:
    """The byte after a command buffer's context and number."""
    return ffi.cast("uint8_t *", commands) + 16


def _free_commands(commands: Any) -> None:
    """wgpu 29 frees a command buffer only if a flag says that it was submitted. One that was recorded in vain would
    keep all its buffers for ever. So the flag is set here, provided that every submission was seen to do just that.
    """
    if _flag_changes == {(0, 1)}:
        _flag(commands)[0] = 1
    lib.wgpuCommandBufferRelease(commands)


def require_alive(gpu: "Gpu") -> None:
    """On a lost device, this empty write raises. Submitting, or reading a mapped buffer, would abort the process."""
    libf.wgpuQueueWriteBuffer(gpu.device.queue._internal, gpu.probe._internal, 0, _NOTHING, 0)


_NOTHING = ffi.new("char[4]")


def release_through(made: Any, release: Callable[[Any, Any], None]) -> None:
    """When one of wgpu-py's objects is collected, `release` gets the C function that frees it, and its handle."""
    made._release = functools.partial(release, type(made)._release_function, made._internal)


def stop_releasing() -> None:
    """wgpu-py takes this to mean that the interpreter is exiting, and then frees nothing."""
    _api.libf = None


def _copy(encoder: Any, copies: Iterable[Any]) -> None:
    for source, start, destination, offset, size in copies:
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source._internal, start, destination._internal, offset, size)


def _address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def _keeping_interpreter(function: Any) -> Any:
    """cffi lets another thread run during each call. For one that only adds to a list, that takes far longer.

    Declared types would double the time of a call, so pointers and sizes must be passed as `_pointer`s or None.
    """
    direct: Any = ctypes.PYFUNCTYPE(None)(_address(function))
    direct.argtypes = None
    return direct


def _pointer(handle: Any) -> Any:
    return ctypes.c_void_p.from_param(_address(handle))


_set_pipeline = _keeping_interpreter(lib.wgpuComputePassEncoderSetPipeline)
_set_bindings = _keeping_interpreter(lib.wgpuComputePassEncoderSetBindGroup)
_launch = _keeping_interpreter(lib.wgpuComputePassEncoderDispatchWorkgroups)


def add_pointer(made: Any) -> None:
    """A pipeline or a bind group needs this before it is in a `Call`."""
    made.pointer = _pointer(made._internal)


def _dispatch(compute: Any, calls: Iterable[Any], layers: int = 1) -> None:
    compute = _pointer(compute)
    for pipeline, bindings, (x, y) in calls:
        _set_pipeline(compute, pipeline.pointer)
        _set_bindings(compute, 0, bindings.pointer, None, None)
        _launch(compute, x, y, layers)


def record(compute_pass: Any, calls: Sequence[Call]) -> None:
    """Add dispatches to a pass that wgpu-py began."""
    _dispatch(compute_pass._internal, calls)


def timestamp_period(device: Any) -> float:
    """Nanoseconds a tick: 1 on NVIDIA, and far from 1 on Intel."""
    return float(lib.wgpuQueueGetTimestampPeriod(device.queue._internal))


def wait_idle(device: Any) -> None:
    lib.wgpuDevicePoll(device._internal, True, ffi.NULL)


class _Interruption(threading.local):
    error: BaseException | None = None


_interruption = _Interruption()
_tickets = itertools.count(1)
_stagings: weakref.WeakValueDictionary[int, "Staging"] = weakref.WeakValueDictionary()


def _ring(alarm: threading.Lock) -> None:
    # It may be ringing already.
    with contextlib.suppress(RuntimeError):
        alarm.release()


def _on_mapped(status: int, message: Any, ticket: Any, unused: Any) -> None:
    if (staging := _stagings.get(_address(ticket))) is not None:
        staging.status = status
        if (alarm := staging.alarm) is not None:
            _ring(alarm)


def _on_interrupted(kind: type[BaseException], error: BaseException, trace: TracebackType) -> None:
    """Ctrl-C inside a callback would be lost, and the news with it, for which some thread would wait for ever."""
    arguments = trace.tb_frame.f_locals
    _on_mapped(arguments["status"], None, arguments["ticket"], None)
    if not interrupts.repeated(error):
        _interruption.error = error


_ON_MAPPED = ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", _on_mapped, None, _on_interrupted)


class Staging:
    """A buffer that the host can map. It is kept between runs, and serves one at a time."""

    def __init__(self, gpu: "Gpu", size: int, upload: bool) -> None:
        self._gpu, self.size, self._upload = gpu, size, upload
        self.buffer = gpu.new_buffer(size, "MAP_WRITE|COPY_SRC" if upload else "MAP_READ|COPY_DST")
        self.status: int | None = None
        self.alarm: threading.Lock | None = None
        self._ticket = next(_tickets)
        _stagings[self._ticket] = self
        self._request = ffi.new("WGPUBufferMapCallbackInfo *")
        self._request.mode, self._request.callback = lib.WGPUCallbackMode_AllowProcessEvents, _ON_MAPPED
        self._request.userdata1 = ffi.cast("void *", self._ticket)
        if upload:
            self.request()

    def request(self) -> None:
        """Ask for the buffer to be mapped once the work submitted so far is done."""
        self.status = None
        mode = lib.WGPUMapMode_Write if self._upload else lib.WGPUMapMode_Read
        with self._gpu.lock:
            libf.wgpuBufferMapAsync(self.buffer._internal, mode, 0, self.size, self._request[0])

    def wait(self, is_urgent: bool = True) -> Array:
        """The mapped bytes. They must not be touched after `release`."""
        if self.status is None:
            self._poll(_POLLING_SECONDS if is_urgent and self._gpu.description.is_hardware else 0)
        if (error := _interruption.error) is not None:
            _interruption.error = None
            raise error
        with self._gpu.turn:
            require_alive(self._gpu)
            if self.status != lib.WGPUMapAsyncStatus_Success:
                raise DeviceError(f"{self._gpu.description} did not finish a run.")
            address = lib.wgpuBufferGetMappedRange(self.buffer._internal, 0, self.size)
        return np.frombuffer(ffi.buffer(address, self.size), np.uint8)

    def release(self) -> None:
        self.status = lib.WGPUMapAsyncStatus_Aborted
        with self._gpu.turn:
            libf.wgpuBufferUnmap(self.buffer._internal)

    def _poll(self, eager_seconds: float) -> None:
        """Of the threads that wait, the first polls for all. More would only fight over the interpreter."""
        gpu, start = self._gpu, time.perf_counter()
        # Not a SimpleQueue: in Python 3.11, its `get` may sleep for ever if the time-out is this short.
        (alarm := threading.Lock()).acquire()
        self.alarm = alarm
        try:
            # First in the block, as `remove` is in the next, so that Ctrl-C cannot come before either.
            gpu.alarms.append(alarm)
            while self.status is None and _interruption.error is None:
                nap = _LONGEST_NAP
                if gpu.alarms[0] is alarm:
                    with gpu.turn:
                        lib.wgpuDevicePoll(gpu.device._internal, False, ffi.NULL)
                    if (waited := time.perf_counter() - start) < eager_seconds and len(gpu.users) == 1:
                        continue
                    nap = min(max(waited * _NAP_SHARE, _SHORTEST_NAP), nap)
                if self.status is None:
                    alarm.acquire(timeout=nap)
        finally:
            gpu.alarms.remove(alarm)
            self.alarm = None
            for following in gpu.alarms[:1]:
                _ring(following)
