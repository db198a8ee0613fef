"""What the runtime needs of a WebGPU library. Features, limits and usages have WebGPU's names."""

import abc
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygpu.codegen.target import MatrixShape, Target
from anygpu.errors import DeviceError
from anygpu.graph.dtypes import Array
from anygpu.plan import Layout

_KINDS = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_SOFTWARE_NAMES = ("llvmpipe", "softpipe", "swiftshader", "basic render")
# By whether the host writes.
STAGING_USAGES = {True: ("MapWrite", "CopySrc"), False: ("MapRead", "CopyDst")}


@dataclass(frozen=True, eq=False)
class Buffer:
    """`memory` is there if the buffer lies in the host's own memory, where it needs no mapping."""

    size: int
    handle: Any
    memory: Array | None = None


class Binding(NamedTuple):
    buffer: Buffer
    offset: int
    size: int


class Call(NamedTuple):
    """A dispatch, with what `Driver.create_pipeline` and `Driver.create_bind_group` gave."""

    pipeline: Any
    bind_group: Any
    grid: tuple[int, int]


class Copy(NamedTuple):
    source: Buffer
    source_offset: int
    destination: Buffer
    destination_offset: int
    size: int


Command = Call | Copy


class Driver(abc.ABC):
    """A device that a library has opened.

    Any thread may call any method, and Ctrl-C may end any. A failure is a DeviceError, or an OutOfMemoryError. What a
    method makes is freed with its last reference, except in a forked child, which must make no call to the library.
    """

    # Whether the next run's commands may be recorded during this one. They are dropped if that run needs others.
    records_ahead: bool

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_lost = False
        self.has_run_out_of_memory = False
        # Taken for each submission, so a thread that holds it has the queue to itself.
        self.lock = threading.RLock()

    def loss(self) -> DeviceError:
        """Note that the device is lost, and give the error to raise."""
        self.is_lost = True
        cause = ", as it ran out of memory" if self.has_run_out_of_memory else ""
        return DeviceError(f"{self.name} was lost{cause}. Load the model again.")

    def discard(self) -> None:  # noqa: B027
        """Free a lost device's memory, whatever still refers to it. No thread may be compiling, or in mapped memory."""

    def execute(self, recording: object) -> float:
        """Submit and wait, with no other thread's work in between. Gives the seconds that this took."""
        with self.lock:
            start = time.perf_counter()
            self.submit(recording)
            self.poll(wait=True)
            return time.perf_counter() - start

    @abc.abstractmethod
    def create_buffer(self, size: int, *usages: str) -> Buffer:
        """Usages are such as "Storage" and "CopySrc"."""

    def create_staging_buffer(self, size: int, for_writing: bool) -> Buffer:
        """One for `map`, through which the host writes or reads."""
        return self.create_buffer(size, *STAGING_USAGES[for_writing])

    @abc.abstractmethod
    def write(self, buffer: Buffer, offset: int, data: Array | bytes) -> None:
        """It takes effect after what has been submitted, and before what is submitted next."""

    @abc.abstractmethod
    def create_pipeline(self, code: str, layout: Layout) -> object:
        """Compile WGSL whose entry point is `main`."""

    @abc.abstractmethod
    def create_bind_group(self, layout: Layout, bindings: Sequence[Binding]) -> object: ...

    @abc.abstractmethod
    def record(self, commands: Sequence[Command], layers: int = 1, is_queued: bool = False) -> object:
        """A recording, which can be submitted once. Each grid is repeated `layers` times along z.

        One that `is_queued` follows other work, so its first dispatches need not reach the GPU early.
        """

    @abc.abstractmethod
    def execute_timed(self, passes: Sequence[Sequence[Command]], timestamps: Buffer) -> None:
        """A pass has only calls or only copies. One of calls adds its start and end to `timestamps`, as int64."""

    @abc.abstractmethod
    def timestamp_period(self) -> float:
        """Nanoseconds a tick."""

    @abc.abstractmethod
    def submit(self, recording: Any) -> None: ...

    @abc.abstractmethod
    def map(self, buffer: Buffer, for_writing: bool, notify: Callable[[bool], None]) -> None:
        """Map a buffer once the work submitted so far is done.

        `notify` is told whether that succeeded, on any thread, and perhaps twice.
        """

    @abc.abstractmethod
    def mapped(self, buffer: Buffer) -> Array:
        """The bytes of a buffer that has been mapped."""

    @abc.abstractmethod
    def unmap(self, buffer: Buffer) -> None: ...

    @abc.abstractmethod
    def poll(self, wait: bool = False) -> None:
        """Send the notifications that are due. With `wait`, first wait for all submitted work."""

    @abc.abstractmethod
    def require_alive(self) -> None:
        """Raise if the device is lost."""


@dataclass(frozen=True)
class Adapter:
    """`open` takes the device's name for messages, its features and its limits."""

    library: str
    name: str
    vendor: str
    vendor_id: int
    description: str
    backend: str
    kind: str
    features: frozenset[str]
    limits: Mapping[str, int]
    open: Callable[[str, Collection[str], Mapping[str, int]], Driver]
    matrix_shapes: tuple[MatrixShape, ...] = ()
    subgroup_sizes: tuple[int, int] = Target.subgroup_sizes
    # Only Dawn tells these two, and only on Vulkan. `pci` is domain:bus:device.function, which sorts as text.
    uuid: str | None = None
    pci: str | None = None

    @property
    def is_hardware(self) -> bool:
        return self.kind != "CPU" and not any(name in self.name.lower() for name in _SOFTWARE_NAMES)

    @property
    def is_opengl(self) -> bool:
        return self.backend.startswith("OpenGL")

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """Lower is better."""
        return not self.is_hardware, self.is_opengl, _KINDS.index(self.kind if self.kind in _KINDS else "Unknown")
