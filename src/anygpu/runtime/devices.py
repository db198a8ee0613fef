"""Lists the adapters, and picks one."""

import dataclasses
import os
import platform
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from anygpu.codegen.target import MatrixShape, Target
from anygpu.errors import AnygpuWarning, DeviceError, quoted
from anygpu.runtime.drivers import LIBRARIES, adapters

_BROWSER_LIMITS = {
    "max-storage-buffers-per-shader-stage": Target.storage_buffers,
    "max-storage-buffer-binding-size": Target.binding_bytes,
    "max-buffer-size": 256 << 20,
    "max-compute-workgroup-storage-size": Target.workgroup_bytes,
    "max-compute-invocations-per-workgroup": Target.workgroup_threads,
    "max-compute-workgroups-per-dimension": 65535,
    "min-uniform-buffer-offset-alignment": 256,
}
# What other libraries call their devices.
_OTHER_NAMES = {
    **dict.fromkeys(
        ("cuda", "mps", "rocm", "xpu", "dml"),
        '\nanygpu reaches every card through WebGPU: use device="gpu", or an index such as device=0.',
    ),
    "cpu": '\nTo compute on the CPU, use device="numpy".',
}


@dataclass(frozen=True)
class Device:
    """A WebGPU adapter, or the NumPy evaluator. One card is listed once for each backend that can drive it.

    `library` is "dawn" or "wgpu". A card that both can drive has the same index in either.
    """

    index: int
    name: str
    vendor: str
    driver: str
    backend: str
    is_hardware: bool
    features: frozenset[str] = field(default=frozenset(), repr=False)
    limits: Mapping[str, int] = field(default_factory=dict, repr=False, hash=False)
    library: str = ""
    matrix_shapes: tuple[MatrixShape, ...] = field(default=(), repr=False)
    subgroup_sizes: tuple[int, int] = field(default=Target.subgroup_sizes, repr=False)
    uuid: str | None = field(default=None, repr=False)

    def with_browser_limits(self) -> "Device":
        """The same adapter, held to the limits that every browser grants, with no optional feature."""
        limits = {**self.limits, **{name: value for name, value in _BROWSER_LIMITS.items() if name in self.limits}}
        return dataclasses.replace(
            self, features=frozenset(), limits=limits, matrix_shapes=(), subgroup_sizes=Target.subgroup_sizes
        )

    def __str__(self) -> str:
        return self.name if self.backend == "NumPy" else f"{self.name} ({self.backend})"


DeviceChoice: TypeAlias = Device | str | int | None

NUMPY = Device(-1, "NumPy", "", "", "NumPy", is_hardware=False)


def devices() -> list[Device]:
    """The WebGPU adapters of this machine, best first."""
    return list(each_device())


def each_device(library: str | None = None) -> Iterator[Device]:
    """A caller that stops at Dawn's hardware spares the process the import of wgpu."""
    for index, x in adapters(library):
        described = x.name, x.vendor, x.description, x.backend, x.is_hardware, x.features, dict(x.limits)
        yield Device(index, *described, x.library, x.matrix_shapes, x.subgroup_sizes, x.uuid)


def driver_advice() -> str:
    """How to get a GPU driver on this system."""
    if sys.platform == "darwin":
        return "Metal is part of macOS: update the system, and note that a virtual machine may hide the GPU."
    if sys.platform == "win32":
        return "Install your graphics card's current driver from NVIDIA, AMD or Intel."
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    family = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}"
    commands = {
        "debian": "sudo apt install mesa-vulkan-drivers libvulkan1",
        "fedora": "sudo dnf install mesa-vulkan-drivers vulkan-loader",
        "arch": "sudo pacman -S vulkan-icd-loader vulkan-intel vulkan-radeon",
        "suse": "sudo zypper install libvulkan1 libvulkan_intel libvulkan_radeon",
    }
    how = next((f"`{command}`" for name, command in commands.items() if name in family), "Mesa's Vulkan packages")
    return (
        f"Install a Vulkan driver: {how} for Intel and AMD, or NVIDIA's own driver and the Vulkan loader "
        "(in a container, with NVIDIA_DRIVER_CAPABILITIES=all)."
    )


def or_default(choice: DeviceChoice) -> DeviceChoice:
    """ANYGPU_DEVICE stands in for None."""
    return (os.environ.get("ANYGPU_DEVICE", "").strip() or None) if choice is None else choice


def select(choice: DeviceChoice) -> Device:
    if choice is None and (default := or_default(None)) is not None:
        try:
            return select(default)
        except DeviceError as error:
            raise DeviceError(f"ANYGPU_DEVICE is {quoted(default)}, but {error}") from None
    if isinstance(choice, Device):
        return choice
    wanted = choice.strip().lower() if isinstance(choice, str) else choice
    if wanted == "numpy":
        return NUMPY
    if wanted is None:
        best = next(each_device(), NUMPY)
        if not best.is_hardware:
            fallback = f"the software adapter {best}" if best is not NUMPY else "NumPy"
            message = f"No GPU was found, so anygpu runs on {fallback}, which is slow. {driver_advice()}"
            warnings.warn(message, AnygpuWarning, stacklevel=3)
        return best
    library = str(wanted) if wanted in LIBRARIES else None
    for device in each_device(library):
        if library or _matches(device, wanted):
            return device
    listing = "; ".join(f"{device.index}: {device}" for device in devices()) or "none"
    if library:
        raise DeviceError(f"{library} lists no adapter (adapters: {listing}). {driver_advice()}")
    if wanted in ("gpu", "webgpu"):
        missing = "hardware GPU" if wanted == "gpu" else "WebGPU adapter"
        raise DeviceError(f"no {missing} was found (adapters: {listing}). {driver_advice()}")
    hint = _OTHER_NAMES.get(str(wanted).partition(":")[0], "")
    raise DeviceError(f'no device matches {quoted(choice)}. Adapters: {listing}. There is also "numpy".{hint}')


def _matches(device: Device, wanted: object) -> bool:
    if wanted in ("gpu", "webgpu"):
        return device.is_hardware or wanted == "webgpu"
    if isinstance(wanted, str) and wanted and not wanted.isdecimal():
        return wanted in f"{device} {device.vendor}".lower()
    return str(wanted) == str(device.index)
