"""What wgpu and Dawn have in common: both implement webgpu.h, and are called through cffi.

Their Python wrappers cost several microseconds a call, where a small model makes hundreds of calls in a fraction of a
millisecond. The wrappers' finalizers could not be kept from running in a forked child, either.
"""

import abc
import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any

import numpy as np

from anygpu.graph.dtypes import Array
from anygpu.plan import Layout
from anygpu.runtime.drivers.base import Binding, Buffer, Command, Copy, Driver

# WGPUMapAsyncStatus_Success and WGPUQueueWorkDoneStatus_Success.
SUCCESS = 1


class NativeDriver(Driver):
    """A subclass opens `_device` and `_queue`, submits, waits, and turns the library's reports into errors."""

    _device: Any
    _queue: Any
    # Whether objects may still be freed while the interpreter exits.
    _frees_at_exit: bool

    def __init__(self, name: str, ffi: Any, lib: Any, takes_one_thread: bool = False) -> None:
        super().__init__(name)
        self._ffi, self._lib, self._process = ffi, lib, os.getpid()
        self._turn: contextlib.AbstractContextManager[Any] = self.lock if takes_one_thread else contextlib.nullcontext()
        self._layouts: dict[Layout, tuple[Any, Any]] = {}
        # What is chained to each shader's source.
        self._shader_options: Any = ffi.NULL
        self._main = ffi.from_buffer(b"main")
        self._on_mapped = callback(ffi, "WGPUBufferMapCallback", on_news)
        self._dispatching = [
            _keeping_interpreter(self._address(ffi.addressof(lib, f"wgpuComputePassEncoder{action}")))
            for action in ("SetPipeline", "SetBindGroup", "DispatchWorkgroups")
        ]

    def create_buffer(self, size: int, *usages: str) -> Buffer:
        with self.lock:
            return Buffer(size, self._create("Buffer", size=size, usage=self._usage(usages)))

    def write(self, buffer: Buffer, offset: int, data: Array | bytes) -> None:
        raw = self._ffi.from_buffer(data)
        with self.lock:
            self._checked(self._lib.wgpuQueueWriteBuffer, self._queue, buffer.handle, offset, raw, len(raw))

    def create_pipeline(self, code: str, layout: Layout) -> object:
        ffi, text = self._ffi, self._ffi.from_buffer(code.encode())
        chain = [self._shader_options, self._lib.WGPUSType_ShaderSourceWGSL]
        source = ffi.new("WGPUShaderSourceWGSL *", [chain, [text, len(text)]])
        module = self._create("ShaderModule", nextInChain=ffi.addressof(source.chain))
        stage = {"module": module, "entryPoint": [self._main, len(self._main)]}
        return self._with_pointer(self._create("ComputePipeline", layout=self._layout(layout)[1], compute=stage))

    def create_bind_group(self, layout: Layout, bindings: Sequence[Binding]) -> object:
        listed = [
            {"binding": number, "buffer": buffer.handle, "offset": offset, "size": size}
            for number, (buffer, offset, size) in enumerate(bindings)
        ]
        entries, group = self._ffi.new("WGPUBindGroupEntry[]", listed), self._layout(layout)[0]
        with self.lock:
            return self._with_pointer(self._create("BindGroup", layout=group, entryCount=len(entries), entries=entries))

    def execute_timed(self, passes: Sequence[Sequence[Command]], timestamps: Buffer) -> None:
        ffi, lib = self._ffi, self._lib
        queries = self._create("QuerySet", type=lib.WGPUQueryType_Timestamp, count=timestamps.size // 8)
        with self._turn:
            encoder, written = self._new_encoder(), 0
            for run in passes:
                if isinstance(run[0], Copy):
                    self._copy(encoder, run)
                    continue
                writes = ffi.new("WGPUPassTimestampWrites *", [ffi.NULL, queries, written, written + 1])
                descriptor = self._descriptor(lib.wgpuCommandEncoderBeginComputePass, timestampWrites=writes)
                self._dispatch(encoder, run, 1, descriptor)
                written += 2
        self.execute(self._recording(encoder))
        if written:
            # Only now. Metal may resolve timestamps before the work that is queued ahead has written them.
            with self._turn:
                encoder = self._new_encoder()
                lib.wgpuCommandEncoderResolveQuerySet(encoder, queries, 0, written, timestamps.handle, 0)
            self.submit(self._recording(encoder))

    def map(self, buffer: Buffer, for_writing: bool, notify: Callable[[bool], None]) -> None:
        mode = self._lib.WGPUMapMode_Write if for_writing else self._lib.WGPUMapMode_Read
        request = self._request(self._on_mapped, notify)
        with self.lock:
            self._checked(self._lib.wgpuBufferMapAsync, buffer.handle, mode, 0, buffer.size, request)

    def unmap(self, buffer: Buffer) -> None:
        with self._turn:
            self._checked(self._lib.wgpuBufferUnmap, buffer.handle)

    @abc.abstractmethod
    def _checked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the library, and raise the error that it reports meanwhile."""

    @abc.abstractmethod
    def _recording(self, encoder: Any) -> object:
        """What `submit` takes."""

    def _bytes_at(self, address: Any, size: int) -> Array:
        return np.frombuffer(self._ffi.buffer(address, size), np.uint8)

    def _usage(self, usages: Iterable[str]) -> int:
        return sum(getattr(self._lib, f"WGPUBufferUsage_{usage}") for usage in usages)

    def _request(self, function: Any, notify: Callable[[bool], None]) -> list[Any]:
        """The callback information of an asynchronous call, which a later `poll` answers."""
        null = self._ffi.NULL
        return [null, self._lib.WGPUCallbackMode_AllowProcessEvents, function, ticket(self._ffi, notify), null]

    def _encoded(self, commands: Sequence[Command], layers: int) -> Any:
        with self._turn:
            encoder = self._new_encoder()
            for kind, run in itertools.groupby(commands, type):
                if kind is Copy:
                    self._copy(encoder, run)
                else:
                    self._dispatch(encoder, run, layers, self._ffi.NULL)
        return encoder

    def _new_encoder(self) -> Any:
        return self._owned("CommandEncoder", self._lib.wgpuDeviceCreateCommandEncoder(self._device, self._ffi.NULL))

    def _dispatch(self, encoder: Any, calls: Iterable[Any], layers: int, descriptor: Any) -> None:
        set_pipeline, set_bind_group, launch = self._dispatching
        handle = self._lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
        try:
            _, compute = self._with_pointer(handle)
            present = None
            for (_, pipeline), (_, bind_group), (x, y) in calls:
                if pipeline is not present:
                    set_pipeline(compute, present := pipeline)
                set_bind_group(compute, 0, bind_group, None, None)
                launch(compute, x, y, layers)
            self._lib.wgpuComputePassEncoderEnd(handle)
        finally:
            self._lib.wgpuComputePassEncoderRelease(handle)

    def _copy(self, encoder: Any, copies: Iterable[Any]) -> None:
        copy = self._lib.wgpuCommandEncoderCopyBufferToBuffer
        for source, start, destination, offset, size in copies:
            copy(encoder, source.handle, start, destination.handle, offset, size)

    def _layout(self, layout: Layout) -> tuple[Any, Any]:
        """The layouts of a bind group and of a pipeline."""
        if layout not in self._layouts:
            kinds = ["ReadOnlyStorage"] * layout.reads + ["Storage"] * layout.writes + ["Uniform"] * layout.has_uniform
            types = [getattr(self._lib, f"WGPUBufferBindingType_{kind}") for kind in kinds]
            listed = [
                {"binding": number, "visibility": self._lib.WGPUShaderStage_Compute, "buffer": {"type": kind}}
                for number, kind in enumerate(types)
            ]
            entries = self._ffi.new("WGPUBindGroupLayoutEntry[]", listed)
            group = self._create("BindGroupLayout", entryCount=len(entries), entries=entries)
            groups = self._ffi.new("WGPUBindGroupLayout[]", [group])
            pipeline = self._create("PipelineLayout", bindGroupLayoutCount=1, bindGroupLayouts=groups)
            self._layouts.setdefault(layout, (group, pipeline))
        return self._layouts[layout]

    def _create(self, kind: str, **fields: Any) -> Any:
        create = getattr(self._lib, f"wgpuDeviceCreate{kind}")
        with self._turn:
            return self._owned(kind, self._checked(create, self._device, self._descriptor(create, **fields)))

    def _descriptor(self, function: Any, **fields: Any) -> Any:
        """The struct that a function takes last. To name its type in a string can take cffi 20 ms to parse."""
        return self._ffi.new(self._ffi.typeof(function).args[-1], fields)

    def _address(self, pointer: Any) -> int:
        return int(self._ffi.cast("uintptr_t", pointer))

    def _with_pointer(self, handle: Any) -> tuple[Any, Any]:
        """A handle, and its form for the three calls of a dispatch."""
        return handle, ctypes.c_void_p.from_param(self._address(handle))

    def _owned(self, kind: str, handle: Any) -> Any:
        return self._ffi.gc(handle, functools.partial(self._free, getattr(self._lib, f"wgpu{kind}Release")))

    def _release(self, kind: str, owned: Any) -> None:
        """Free an object now, and not in its finalizer, in which Python would drop a Ctrl-C."""
        self._ffi.gc(owned, None)
        getattr(self._lib, f"wgpu{kind}Release")(owned)

    # Kept here, as modules lose their names during the exit.
    _getpid, _is_finalizing = staticmethod(os.getpid), staticmethod(sys.is_finalizing)

    def _free(self, release: Callable[[Any], None], handle: Any) -> None:
        """Called by the collector, on any thread."""
        if self._getpid() == self._process and (self._frees_at_exit or not self._is_finalizing()):
            with self._turn:
                release(handle)


def _keeping_interpreter(address: int) -> Any:
    """cffi lets another thread run during each call. For one that only adds to a list, that takes far longer.

    Declared types would double the time of a call, so pointers and sizes must come from `_with_pointer`, or be None.
    """
    direct: Any = ctypes.PYFUNCTYPE(None)(address)
    direct.argtypes = None
    return direct


class _Interruption(threading.local):
    error: BaseException | None = None


_interruption = _Interruption()
_numbers = itertools.count(1)
_notifications: dict[Any, Callable[[bool], None]] = {}


def ticket(ffi: Any, notify: Callable[[bool], None]) -> Any:
    """A pointer that stands for `notify`, which is held until `on_news` gets that pointer."""
    _notifications[pointer := ffi.NULL + next(_numbers)] = notify
    return pointer


def on_news(status: int, message: Any, pointer: Any, unused: Any) -> None:
    if (notify := _notifications.get(pointer)) is not None:
        notify(status == SUCCESS)
        _notifications.pop(pointer, None)


@functools.cache
def callback(ffi: Any, kind: str, function: Callable[..., None]) -> Any:
    """A function for C to call, which must bear being called twice.

    Ctrl-C inside it would be lost, and the news with it, for which some thread would wait for ever. So the call is
    repeated, and the exception is kept for `raise_interruption`.
    """

    def on_interrupted(_: type[BaseException], error: BaseException, trace: TracebackType) -> None:
        code = function.__code__
        function(*(trace.tb_frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]))
        _interruption.error = error

    return ffi.callback(kind, function, None, on_interrupted)


def raise_interruption() -> None:
    """Follows the calls in which a library runs its callbacks."""
    if (error := _interruption.error) is not None:
        _interruption.error = None
        raise error
