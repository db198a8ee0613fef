"""What a plan is compiled for."""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from anygpu.errors import InputError, quoted
from anygpu.plan import Feature
from anygpu.plan.pacing import Speed


class GpuClass(NamedTuple):
    """`registers` is how many 32-bit values a thread can hold before its compiler moves some to memory."""

    speed: Speed
    registers: int


# The first is the NVIDIA H100, to which the kernels' estimates are fitted. The others are modest members of their kind.
GPU_CLASSES = {
    "server": GpuClass(Speed(units=132, flops_per_s=60e12, bytes_per_s=2000e9), registers=256),
    "desktop": GpuClass(Speed(units=33, flops_per_s=8e12, bytes_per_s=250e9), registers=256),
    "laptop": GpuClass(Speed(units=8, flops_per_s=1e12, bytes_per_s=30e9), registers=128),
    "phone": GpuClass(Speed(units=4, flops_per_s=0.25e12, bytes_per_s=10e9), registers=64),
}
_FITTED = GPU_CLASSES["server"].speed


def gpu_class(name: object, option: str = "gpu") -> GpuClass:
    if not isinstance(name, str) or name.lower() not in GPU_CLASSES:
        raise InputError(f"{option} is {quoted(name)}, but the classes of GPU are {', '.join(GPU_CLASSES)}.")
    return GPU_CLASSES[name.lower()]


class MatrixShape(NamedTuple):
    """Matrix units multiply `rows` by `depth` with `depth` by `columns`, in a subgroup of up to `threads`.

    Sums of float16 operands are float32, and those of bytes are 32-bit integers.
    """

    operands: Literal["f16", "i8", "u8"]
    rows: int
    columns: int
    depth: int
    threads: int


@dataclass(frozen=True)
class Target:
    """Limits and features, as plain data. The defaults are what every browser grants."""

    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    workgroup_threads: int = 256
    features: frozenset[Feature] = frozenset()
    matrix_shapes: tuple[MatrixShape, ...] = ()
    # The least and the greatest, with `Feature.SUBGROUPS`. A shader may get any power of two between them.
    subgroup_sizes: tuple[int, int] = (4, 128)
    # WGSL's dot4I8Packed compiles, and is likely to be one instruction.
    has_packed_dots: bool = False
    # The GPU's width: its multiprocessors, or their like.
    units: int = _FITTED.units
    # Its bytes for each operation, beside those of the card that the estimates are fitted to.
    balance: float = 1.0
    registers: int = 256
    # A software adapter pays for each load and gains nothing from more threads, so it ranks kernels differently.
    is_software: bool = False
    # A browser compiles on two threads while its user waits, so it gets shorter shaders where they are nearly as fast.
    compiles_slowly: bool = False
    # Kernels are fragment shaders, which cannot choose where they write.
    is_webgl: bool = False
    # A page cannot measure its GPU, so its plans carry their times on one of this speed.
    paced_for: Speed | None = None

    def suited_to(self, gpu: GpuClass) -> "Target":
        """Figures are rounded to powers of two of the fitted card's, so that noise changes no kernel and no key.

        A low clock raises the balance, and few GPUs have more than that card. So it is never above 1.
        """
        units, flops, bandwidth = (own / fitted for own, fitted in zip(gpu.speed, _FITTED))
        width, balance = 2.0 ** round(math.log2(units)), 2.0 ** math.ceil(math.log2(bandwidth / flops))
        units = max(round(width * _FITTED.units), 1)
        return replace(self, units=units, balance=min(max(balance, 0.125), 1.0), registers=gpu.registers)

    @property
    def width(self) -> float:
        """Beside the fitted card's. Estimates are microseconds on a GPU whose units are each as fast as that one's."""
        return self.units / _FITTED.units

    @property
    def bandwidth(self) -> float:
        """Beside the fitted card's, on such a GPU."""
        return self.width * self.balance

    def matrix_shape(self, operands: str = "f16") -> MatrixShape | None:
        """The largest whose lines are whole vectors."""
        shapes = [x for x in self.matrix_shapes if x.operands == operands and x.columns % 8 == x.depth % 8 == 0]
        return max(shapes, key=lambda shape: shape.rows * shape.columns * shape.depth, default=None)


def browser_target(gpu: str | None) -> Target:
    """With kernels for a class of GPU, by default the largest. Anyone may open a page, so times are a phone's."""
    return Target(paced_for=GPU_CLASSES["phone"].speed).suited_to(gpu_class("server" if gpu is None else gpu))
