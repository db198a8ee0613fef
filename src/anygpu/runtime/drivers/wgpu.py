"""The driver for wgpu. wgpu-py lists the adapters and opens a device, and the rest goes to its C library, by webgpu.h.

wgpu-py's wrappers cost several microseconds a call, and wake a thread for each wait, where a small model makes hundreds
of calls in a fraction of a millisecond. Their finalizers could not be kept from running in a forked child, either.
Two private things are read, which is why the release is pinned: the handles in `_internal`, and `error_handler`.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import TracebackType
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import ffi, lib
from wgpu.backends.wgpu_native._api import error_handler

from anygpu.codegen.target import Target
from anygpu.errors import DeviceError, OutOfMemoryError
from anygpu.graph.dtypes import Array
from anygpu.plan import Layout
from anygpu.runtime.drivers.base import Adapter, Binding, Buffer, Command, Copy, Driver


def adapters() -> list[Adapter]:
    return [
        Adapter(
            name=adapter.info["device"],
            vendor=adapter.info["vendor"],
            description=adapter.info["description"],
            backend=adapter.info["backend_type"],
            kind=adapter.info["adapter_type"],
            features=frozenset(adapter.features),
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


class WgpuDriver(Driver):
    # A recording is an encoder that has not been finished, which wgpu does free. See `submit`.
    records_ahead = True

    def __init__(self, adapter: Any, name: str, features: Collection[str], limits: Mapping[str, int]) -> None:
        super().__init__(name)
        self._process = os.getpid()
        # An OpenGL context serves one thread at a time, and wgpu aborts if another has to wait long for it.
        self._is_opengl = adapter.info["backend_type"].startswith("OpenGL")
        self._turn: contextlib.AbstractContextManager[Any] = self.lock if self._is_opengl else contextlib.nullcontext()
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
        self._layouts: dict[Layout, tuple[Any, Any]] = {}
        self._probe = self.create_buffer(4, "CopyDst")

    def create_buffer(self, size: int, *usages: str) -> Buffer:
        usage = sum(getattr(lib, f"WGPUBufferUsage_{usage}") for usage in usages)
        with self.lock:
            return Buffer(size, self._create("Buffer", size=size, usage=usage))

    def write(self, buffer: Buffer, offset: int, data: Array | bytes) -> None:
        raw = ffi.from_buffer(data)
        with self.lock:
            self._checked(lib.wgpuQueueWriteBuffer, self._queue, buffer.handle, offset, raw, len(raw))

    def create_pipeline(self, code: str, layout: Layout) -> object:
        text = ffi.from_buffer(code.encode())
        source = ffi.new("WGPUShaderSourceWGSL *", [{"sType": lib.WGPUSType_ShaderSourceWGSL}, [text, len(text)]])
        module = self._create("ShaderModule", nextInChain=ffi.addressof(source.chain))
        stage = {"module": module, "entryPoint": [_MAIN, len(_MAIN)]}
        return _with_pointer(self._create("ComputePipeline", layout=self._layout(layout)[1], compute=stage))

    def create_bind_group(self, layout: Layout, bindings: Sequence[Binding]) -> object:
        listed = [
            {"binding": number, "buffer": buffer.handle, "offset": offset, "size": size}
            for number, (buffer, offset, size) in enumerate(bindings)
        ]
        entries, group = ffi.new("WGPUBindGroupEntry[]", listed), self._layout(layout)[0]
        with self.lock:
            return _with_pointer(self._create("BindGroup", layout=group, entryCount=len(entries), entries=entries))

    def record(self, commands: Sequence[Command], layers: int = 1) -> object:
        with self._turn:
            encoder = self._new_encoder()
            for kind, run in itertools.groupby(commands, type):
                if kind is Copy:
                    _copy(encoder, run)
                else:
                    _dispatch(encoder, run, layers, ffi.NULL)
        return encoder

    def record_timed(self, passes: Sequence[Sequence[Command]], timestamps: Buffer) -> object:
        queries = self._create("QuerySet", type=lib.WGPUQueryType_Timestamp, count=timestamps.size // 8)
        with self._turn:
            encoder, written = self._new_encoder(), 0
            for run in passes:
                if isinstance(run[0], Copy):
                    _copy(encoder, run)
                    continue
                writes = ffi.new("WGPUPassTimestampWrites *", [ffi.NULL, queries, written, written + 1])
                _dispatch(encoder, run, 1, _descriptor(lib.wgpuCommandEncoderBeginComputePass, timestampWrites=writes))
                written += 2
            if written:
                lib.wgpuCommandEncoderResolveQuerySet(encoder, queries, 0, written, timestamps.handle, 0)
        return encoder

    def timestamp_period(self) -> float:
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
            # Not left to the finalizer, in which Python would drop a Ctrl-C.
            ffi.gc(recording, None)
            lib.wgpuCommandEncoderRelease(recording)
        _raise_interruption()

    def map(self, buffer: Buffer, for_writing: bool, notify: Callable[[bool], None]) -> None:
        _notifications[ticket := next(_tickets)] = notify
        callback = [ffi.NULL, lib.WGPUCallbackMode_AllowProcessEvents, _ON_MAPPED, ffi.NULL + ticket, ffi.NULL]
        mode = lib.WGPUMapMode_Write if for_writing else lib.WGPUMapMode_Read
        with self.lock:
            self._checked(lib.wgpuBufferMapAsync, buffer.handle, mode, 0, buffer.size, callback)

    def mapped(self, buffer: Buffer) -> Array:
        with self._turn:
            # On a lost device, the next call would abort the process.
            self.require_alive()
            address = lib.wgpuBufferGetMappedRange(buffer.handle, 0, buffer.size)
        return np.frombuffer(ffi.buffer(address, buffer.size), np.uint8)

    def unmap(self, buffer: Buffer) -> None:
        with self._turn:
            self._checked(lib.wgpuBufferUnmap, buffer.handle)

    def poll(self, wait: bool = False) -> None:
        with self._turn:
            lib.wgpuDevicePoll(self._device, wait, ffi.NULL)
        _raise_interruption()

    def require_alive(self) -> None:
        """wgpu-py only logs a loss, but an empty write reports it."""
        if self.is_lost:
            raise self.loss()
        with self._turn:
            self._checked(lib.wgpuQueueWriteBuffer, self._queue, self._probe.handle, 0, _MAIN, 0)

    def _submit_finished(self, finished: list[Any]) -> None:
        with self.lock:
            # On a lost device, a submission would abort the process.
            self.require_alive()
            for commands in finished:
                try:
                    lib.wgpuQueueSubmit(self._queue, 1, [commands])
                finally:
                    lib.wgpuCommandBufferRelease(commands)

    def _new_encoder(self) -> Any:
        return self._owned("CommandEncoder", lib.wgpuDeviceCreateCommandEncoder(self._device, ffi.NULL))

    def _layout(self, layout: Layout) -> tuple[Any, Any]:
        """The layouts of a bind group and of a pipeline."""
        if layout not in self._layouts:
            kinds = ["ReadOnlyStorage"] * layout.reads + ["Storage"] * layout.writes + ["Uniform"] * layout.has_uniform
            types = [getattr(lib, f"WGPUBufferBindingType_{kind}") for kind in kinds]
            listed = [
                {"binding": number, "visibility": lib.WGPUShaderStage_Compute, "buffer": {"type": kind}}
                for number, kind in enumerate(types)
            ]
            entries = ffi.new("WGPUBindGroupLayoutEntry[]", listed)
            group = self._create("BindGroupLayout", entryCount=len(entries), entries=entries)
            groups = ffi.new("WGPUBindGroupLayout[]", [group])
            pipeline = self._create("PipelineLayout", bindGroupLayoutCount=1, bindGroupLayouts=groups)
            self._layouts.setdefault(layout, (group, pipeline))
        return self._layouts[layout]

    def _create(self, kind: str, **fields: Any) -> Any:
        create = getattr(lib, f"wgpuDeviceCreate{kind}")
        with self._turn:
            return self._owned(kind, self._checked(create, self._device, _descriptor(create, **fields)))

    def _owned(self, kind: str, handle: Any) -> Any:
        return ffi.gc(handle, functools.partial(self._free, getattr(lib, f"wgpu{kind}Release")))

    # Kept here, as modules lose their names during the exit.
    _getpid, _is_finalizing = staticmethod(os.getpid), staticmethod(sys.is_finalizing)

    def _free(self, release: Callable[[Any], None], handle: Any) -> None:
        """Called by the collector, on any thread. At the exit, a thread that was stopped may hold OpenGL's turn."""
        if self._getpid() == self._process and not (self._is_opengl and self._is_finalizing()):
            with self._turn:
                release(handle)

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


_MAIN = ffi.from_buffer(b"main")


def _descriptor(function: Any, **fields: Any) -> Any:
    """The struct that a function takes last. To name its type in a string would take cffi 20 ms to parse."""
    return ffi.new(ffi.typeof(function).args[-1], fields)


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


def _with_pointer(handle: Any) -> tuple[Any, Any]:
    """A pipeline or a bind group, ready for the three calls of a dispatch."""
    return handle, _pointer(handle)


_set_pipeline = _keeping_interpreter(lib.wgpuComputePassEncoderSetPipeline)
_set_bind_group = _keeping_interpreter(lib.wgpuComputePassEncoderSetBindGroup)
_launch = _keeping_interpreter(lib.wgpuComputePassEncoderDispatchWorkgroups)


def _dispatch(encoder: Any, calls: Iterable[Any], layers: int, descriptor: Any) -> None:
    handle = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    try:
        compute = _pointer(handle)
        for (_, pipeline), (_, bind_group), (x, y) in calls:
            _set_pipeline(compute, pipeline)
            _set_bind_group(compute, 0, bind_group, None, None)
            _launch(compute, x, y, layers)
        lib.wgpuComputePassEncoderEnd(handle)
    finally:
        lib.wgpuComputePassEncoderRelease(handle)


def _copy(encoder: Any, copies: Iterable[Any]) -> None:
    for source, start, destination, offset, size in copies:
        lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, source.handle, start, destination.handle, offset, size)


class _Interruption(threading.local):
    error: BaseException | None = None


_interruption = _Interruption()
_tickets = itertools.count(1)
_notifications: dict[int, Callable[[bool], None]] = {}


def _on_mapped(status: int, message: Any, ticket: Any, unused: Any) -> None:
    if (notify := _notifications.get(number := _address(ticket))) is not None:
        notify(status == lib.WGPUMapAsyncStatus_Success)
        del _notifications[number]


def _on_interrupted(kind: type[BaseException], error: BaseException, trace: TracebackType) -> None:
    """Ctrl-C inside a callback would be lost, and the news with it, for which some thread would wait for ever."""
    arguments = trace.tb_frame.f_locals
    _on_mapped(arguments["status"], None, arguments["ticket"], None)
    _interruption.error = error


def _raise_interruption() -> None:
    """Follows the calls in which wgpu runs its callbacks."""
    if (error := _interruption.error) is not None:
        _interruption.error = None
        raise error


_ON_MAPPED = ffi.callback("WGPUBufferMapCallback", _on_mapped, None, _on_interrupted)
