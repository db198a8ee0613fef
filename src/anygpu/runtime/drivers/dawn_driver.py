"""The driver for Dawn, which goes to wgpudawn's C library by webgpu.h and Dawn's extensions to it.

Dawn compiles a pipeline outside its device's lock, so the threads that call `create_pipeline` work in parallel.
"""

import functools
import itertools
import mmap
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from wgpudawn.backends.dawn import ffi, lib

from anygpu.errors import DeviceError, OutOfMemoryError
from anygpu.graph.dtypes import Array
from anygpu.runtime.drivers.base import STAGING_USAGES, Buffer, Call, Command, Copy
from anygpu.runtime.drivers.native import SUCCESS, NativeDriver, callback, on_news, raise_interruption, ticket

# Dawn translates a command buffer inside `submit`, and only then does the GPU start. So a run goes in parts, each as
# long as can be submitted while the GPU works on those before it. These are rough microseconds for that.
SUBMITTING, TRANSLATING, RUNNING, COPYING_A_BYTE = 40, 2.2, 3.7, 1e-4
# A shorter part would take longer to submit than to run.
FEWEST_DISPATCHES = 28

# How long a wait stays in C, where Ctrl-C is not noticed.
_WAIT_NANOSECONDS = 50_000_000
# The type of WGPUShaderModuleCompilationOptions, a chain and then `strictMath`. wgpudawn does not declare that struct.
_COMPILATION_OPTIONS = 0x00050019


class DawnDriver(NativeDriver):
    # A recording is a list of finished command buffers.
    records_ahead = True
    # A thread that the exit has stopped inside a callback may hold one of Dawn's locks.
    _frees_at_exit = False

    def __init__(self, instance: Any, adapter: Any, name: str, toggles: Any, limits: Any, features: list[int]) -> None:
        super().__init__(name, ffi, lib)
        self._instance = instance
        self._on_done = callback(ffi, "WGPUQueueWorkDoneCallback", on_news)
        self._device = self._requested(adapter, toggles, limits, ffi.new("WGPUFeatureName[]", features))
        # Never freed: after a loss, that can abort the process. The device's memory goes with the device all the same.
        self._queue = lib.wgpuDeviceGetQueue(self._device)
        self._loss = lib.wgpuDeviceGetLostFuture(self._device)
        if lib.WGPUFeatureName_ShaderModuleCompilationOptions in features:
            self._shader_options = strict_math()
        # The alignment of host memory that a buffer may lie in, or 0 if none may.
        self._page = 0
        if lib.WGPUFeatureName_HostMappedPointer in features:
            host = ffi.new("WGPUDawnHostMappedPointerLimits *", [{"sType": lib.WGPUSType_DawnHostMappedPointerLimits}])
            lib.wgpuDeviceGetLimits(self._device, ffi.new("WGPULimits *", [ffi.addressof(host.chain)]))
            self._page, self._largest = host.hostMappedPointerAlignment, limits.maxBufferSize
            # A refusal must come now, while another device can be opened in this one's place.
            self.create_staging_buffer(4, for_writing=True), self.create_staging_buffer(4, for_writing=False)

    def create_staging_buffer(self, size: int, for_writing: bool) -> Buffer:
        if not self._page or (whole := size + -size % self._page) > self._largest:
            return super().create_staging_buffer(size, for_writing)
        try:
            # Metal and Direct3D need pages of their own. Being shared, they are not moved by a fork either.
            pages = np.frombuffer(mmap.mmap(-1, whole + self._page), np.uint8)
        except OSError as error:
            raise OutOfMemoryError(f"{self.name} is out of memory.") from error
        memory = pages[-pages.ctypes.data % self._page :][:whole]
        # Submitted work may outlive the buffer, so the ticket holds the pages until Dawn gives them back.
        held, on_disposed = ticket(ffi, functools.partial(_hold, memory)), callback(ffi, "WGPUCallback", _on_disposed)
        chain, usage = {"sType": lib.WGPUSType_BufferHostMappedPointer}, self._usage(STAGING_USAGES[for_writing])
        host = ffi.new("WGPUBufferHostMappedPointer *", [chain, ffi.from_buffer(memory), on_disposed, held])
        try:
            handle = self._create("Buffer", nextInChain=ffi.addressof(host.chain), size=whole, usage=usage)
        except DeviceError:
            _on_disposed(held)
            raise
        return Buffer(size, handle, memory[:size])

    def record(self, commands: Sequence[Command], layers: int = 1, is_queued: bool = False) -> object:
        # Layers come from a stream of runs, which keeps the GPU busy as it is.
        parts = [commands] if is_queued or layers > 1 else _parts(commands)
        return [self._finished(self._encoded(part, layers)) for part in parts]

    def timestamp_period(self) -> float:
        """Dawn converts ticks as it resolves them."""
        return 1.0

    def submit(self, recording: Any) -> None:
        lists = [[commands] for commands in recording]
        with self.lock:
            # In one call, so that Ctrl-C cannot leave a run half done.
            self._checked(list, map(lib.wgpuQueueSubmit, itertools.repeat(self._queue), itertools.repeat(1), lists))
        while recording:
            self._release("CommandBuffer", recording.pop())

    def map(self, buffer: Buffer, for_writing: bool, notify: Callable[[bool], None]) -> None:
        if buffer.memory is None:
            super().map(buffer, for_writing, notify)
        else:
            lib.wgpuQueueOnSubmittedWorkDone(self._queue, self._request(self._on_done, notify))

    def mapped(self, buffer: Buffer) -> Array:
        if buffer.memory is not None:
            # Dawn reports the work of a lost device as done, and only then the loss. This waits for a thread that is
            # between the two, by taking the device's lock.
            self._checked(lib.wgpuDeviceTick, self._device)
            return buffer.memory
        self.require_alive()
        is_readable = lib.wgpuBufferGetUsage(buffer.handle) & lib.WGPUBufferUsage_MapRead
        get_range = lib.wgpuBufferGetConstMappedRange if is_readable else lib.wgpuBufferGetMappedRange
        if not (address := self._checked(get_range, buffer.handle, 0, buffer.size)):
            raise DeviceError(f"{self.name} failed: a buffer could not be mapped.")
        return self._bytes_at(address, buffer.size)

    def unmap(self, buffer: Buffer) -> None:
        if buffer.memory is None:
            super().unmap(buffer)

    def poll(self, wait: bool = False) -> None:
        if wait:
            done = lib.wgpuQueueOnSubmittedWorkDone(self._queue, self._request(self._on_done, lambda _: None))
            while not self._has_come(done, _WAIT_NANOSECONDS):
                self.require_alive()
        self._checked(lib.wgpuInstanceProcessEvents, self._instance)

    def require_alive(self) -> None:
        if self.is_lost or self._has_come(self._loss, 0):
            # Dawn gives a device up if memory runs out anywhere but in making a buffer or a query set.
            cause, _report.loss = _report.loss, ""
            self.has_run_out_of_memory |= bool(re.search(r"out_?of_?(\w+_)?memory|out of memory", cause, re.IGNORECASE))
            raise self.loss()

    def discard(self) -> None:
        lib.wgpuDeviceDestroy(self._device)

    def _requested(self, adapter: Any, toggles: Any, limits: Any, features: Any) -> Any:
        on_lost = callback(ffi, "WGPUDeviceLostCallback", _on_lost)
        descriptor = {
            "nextInChain": toggles,
            "requiredFeatureCount": len(features),
            "requiredFeatures": features,
            "requiredLimits": limits,
            # A loss is read from its future, so that no callback can come during the exit.
            "deviceLostCallbackInfo": {"mode": lib.WGPUCallbackMode_WaitAnyOnly, "callback": on_lost},
            "uncapturedErrorCallbackInfo": {"callback": callback(ffi, "WGPUUncapturedErrorCallback", _on_error)},
        }
        answer: list[Any] = []
        on_opened, held = callback(ffi, "WGPURequestDeviceCallback", _on_opened), ffi.new_handle(answer)
        request = [ffi.NULL, lib.WGPUCallbackMode_WaitAnyOnly, on_opened, held, ffi.NULL]
        opened = lib.wgpuAdapterRequestDevice(adapter, ffi.new("WGPUDeviceDescriptor *", descriptor), request)
        while not self._has_come(opened, _WAIT_NANOSECONDS):
            pass
        device, message = answer
        if not device:
            raise DeviceError(f"{self.name} could not be opened: {message}")
        return self._owned("Device", device)

    def _recording(self, encoder: Any) -> object:
        return [self._finished(encoder)]

    def _finished(self, encoder: Any) -> Any:
        commands = self._owned("CommandBuffer", self._checked(lib.wgpuCommandEncoderFinish, encoder, ffi.NULL))
        self._release("CommandEncoder", encoder)
        return commands

    def _has_come(self, future: Any, nanoseconds: int) -> bool:
        waited = ffi.new("WGPUFutureWaitInfo *", [future])
        status = lib.wgpuInstanceWaitAny(self._instance, 1, waited, nanoseconds)
        raise_interruption()
        if status == lib.WGPUWaitStatus_Error:
            raise DeviceError(f"{self.name} failed: it could not be waited for.")
        return bool(waited.completed)

    def _checked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Dawn reports an error during the call, on the caller's thread. Once a device is lost, it reports none."""
        _report.error = None
        result = function(*arguments)
        error = _report.error
        self.require_alive()
        if error is None:
            return result
        if error[0] == lib.WGPUErrorType_OutOfMemory:
            raise OutOfMemoryError(f"{self.name} is out of memory.")
        raise DeviceError(f"{self.name} failed: {error[1]}")


def _parts(commands: Sequence[Command]) -> Iterator[Sequence[Command]]:
    """Copies at either end go with their neighbours, but for a long upload. No short part is left over."""
    uploads = list(itertools.takewhile(lambda command: type(command) is not Call, commands))
    lead = COPYING_A_BYTE * sum(copy.size for copy in uploads if isinstance(copy, Copy))
    start, end = 0, len(uploads) + FEWEST_DISPATCHES * (lead < SUBMITTING)
    lead += RUNNING * (end - len(uploads))
    while end + FEWEST_DISPATCHES < len(commands):
        yield commands[start:end]
        length = max(FEWEST_DISPATCHES, int((lead - SUBMITTING) / TRANSLATING))
        start, end, lead = end, end + length, max(lead - SUBMITTING - TRANSLATING * length, 0) + RUNNING * length
    yield commands[start:]


def strict_math() -> Any:
    """Options for a shader that turn Metal's fast math off. The flag lies at the start of a second element."""
    options = ffi.new("WGPUChainedStruct[2]", [{"sType": _COMPILATION_OPTIONS}])
    ffi.cast("uint32_t *", options + 1)[0] = True
    return options


def text_of(view: Any) -> str:
    """A WGPUStringView, on one line."""
    if not view.data:
        return ""
    raw = ffi.string(view.data) if view.length == lib.WGPU_STRLEN else ffi.unpack(view.data, view.length)
    return " ".join(raw.decode(errors="replace").split())


class _Report(threading.local):
    """The kind and the text of the first error in this thread's call, and the cause of a loss that it has found."""

    error: tuple[int, str] | None = None
    loss = ""


_report = _Report()


def _on_error(device: Any, kind: int, message: Any, first: Any, second: Any) -> None:
    _report.error = _report.error or (kind, text_of(message))


def _on_lost(device: Any, reason: int, message: Any, first: Any, second: Any) -> None:
    _report.loss = text_of(message)


def _on_opened(status: int, device: Any, message: Any, answer: Any, unused: Any) -> None:
    ffi.from_handle(answer)[:] = device, text_of(message)


def _on_disposed(pointer: Any) -> None:
    on_news(SUCCESS, None, pointer, None)


def _hold(memory: Array, succeeded: bool) -> None:
    """A notification that only keeps its first argument alive."""
