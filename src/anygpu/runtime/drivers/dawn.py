"""Lists Dawn's adapters, and opens them.

They belong to an instance of our own, so the toggles below do not reach a program's own use of wgpudawn. Its Python
interface would also list several cards of one model as one.
"""

import contextlib
import functools
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from wgpudawn.backends.dawn import ffi, lib

from anygpu.codegen.target import MatrixShape, Target
from anygpu.errors import DeviceError
from anygpu.plan import Feature
from anygpu.runtime.drivers.base import Adapter
from anygpu.runtime.drivers.dawn_driver import DawnDriver, text_of

# Each is read when the adapters are listed, and again when one is opened. Dawn takes those of that stage.
ENABLED_TOGGLES = [
    # Matrix units and buffers on host memory are experimental.
    "allow_unsafe_apis",
    "use_vulkan_memory_model",
    "vulkan_enable_f16_on_nvidia",
    # No kernel counts on zeros in workgroup memory.
    "disable_workgroup_init",
]
DISABLED_TOGGLES = [
    "timestamp_quantization",
    # It checks only the output of Dawn's own compiler.
    "enable_spirv_validation",
]
# The kinds of adapter whose staging buffers lie in this process's own pages, where they allow that. A discrete card
# would have to pin those, which is not known to be safe in a sandbox. It gets mapped buffers from its driver.
SHARING_HOST_MEMORY = ("IntegratedGPU", "CPU")

# In order of preference. Direct3D 11 and Dawn's backend that does nothing are left out.
_BACKENDS = ("Vulkan", "Metal", "D3D12")
_FEATURES = {
    "timestamp-query": lib.WGPUFeatureName_TimestampQuery,
    Feature.F16.value: lib.WGPUFeatureName_ShaderF16,
    Feature.SUBGROUPS.value: lib.WGPUFeatureName_Subgroups,
    Feature.MATRICES.value: lib.WGPUFeatureName_ChromiumExperimentalSubgroupMatrix,
}
# By the types of the operands and of the result.
_OPERANDS: dict[tuple[str, str], Literal["f16", "i8", "u8"]] = {
    ("F16", "F32"): "f16",
    ("I8", "I32"): "i8",
    ("U8", "U32"): "u8",
}
# The fields of WGPULimits, by names such as "max-texture-dimension-1d".
_LIMITS = {re.sub(r"(?<=[a-z])(?=[A-Z\d])", "-", name).lower(): name for name, _ in ffi.typeof("WGPULimits").fields[1:]}


def adapters() -> list[Adapter]:
    """The instance and its adapters last as long as the process."""
    wanted = [lib.WGPUInstanceFeatureName_TimedWaitAny, lib.WGPUInstanceFeatureName_MultipleDevicesPerAdapter]
    features = ffi.new("WGPUInstanceFeatureName[]", wanted)
    with _toggles() as toggles:
        instance = lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", [toggles, len(features), features]))
        if not instance:
            return []
        options, handles = ffi.new("WGPURequestAdapterOptions *", [toggles]), ffi.new("WGPUAdapter[]", 256)
        count = min(lib.wgpu_dawn_enumerate_adapters(instance, options, handles, len(handles)), len(handles))
    found = [_described(instance, handle) for handle in handles[0:count]]
    return [adapter for backend in _BACKENDS for adapter in found if adapter.backend == backend]


def _described(instance: Any, handle: Any) -> Adapter:
    features = frozenset(name for name, number in _FEATURES.items() if lib.wgpuAdapterHasFeature(handle, number))
    info, limits = ffi.new("WGPUAdapterInfo *"), ffi.new("WGPULimits *")
    lib.wgpuAdapterGetInfo(handle, info)
    lib.wgpuAdapterGetLimits(handle, limits)
    name, backend = text_of(info.device), _name("WGPUBackendType", info.backendType)
    vendor, description = driver_names(backend, text_of(info.description))
    lib.wgpuAdapterInfoFreeMembers(info[0])
    has_subgroups, uuids = Feature.SUBGROUPS in features, ffi.new("uint8_t[32]")
    has_uuid = backend == "Vulkan" and lib.wgpu_dawn_vulkan_uuids(handle, uuids)
    kind = _name("WGPUAdapterType", info.adapterType)
    return Adapter(
        library="dawn",
        name=name,
        vendor=vendor,
        vendor_id=info.vendorID,
        description=description,
        backend=backend,
        kind=kind,
        features=features,
        limits={limit: getattr(limits, field) for limit, field in _LIMITS.items()},
        open=functools.partial(_open, instance, handle, backend, kind),
        matrix_shapes=_matrix_shapes(handle) if Feature.MATRICES in features else (),
        subgroup_sizes=(info.subgroupMinSize, info.subgroupMaxSize) if has_subgroups else Target.subgroup_sizes,
        uuid=str(uuid.UUID(bytes=bytes(uuids)[:16])) if has_uuid else None,
        pci=_pci_address(handle),
    )


def driver_names(backend: str, description: str) -> tuple[str, str]:
    """The vendor and the driver as wgpu gives them, since tuning results are stored under those."""
    if backend == "Vulkan":
        vendor, _, details = description.partition(": ")
        # Dawn appends the version if the driver spells it otherwise, as in "NVIDIA: 580.95.05 580.95.5.0".
        return vendor, re.sub(r"^(.*\d.*) \d+(\.\d+)+$", r"\1", details)
    return (description.rpartition(" ")[2] if backend == "D3D12" else ""), ""


def _matrix_shapes(handle: Any) -> tuple[MatrixShape, ...]:
    if not (listed := _properties(handle, "SubgroupMatrixConfigs")):
        return ()
    shapes, name = [], functools.partial(_name, "WGPUSubgroupMatrixComponentType")
    for x in (listed.configs[number] for number in range(listed.configCount)):
        if operands := _OPERANDS.get((name(x.componentType), name(x.resultComponentType))):
            shapes.append(MatrixShape(operands, x.M, x.N, x.K, x.maxSubgroupSize))
    lib.wgpuAdapterPropertiesSubgroupMatrixConfigsFreeMembers(listed[0])
    return tuple(dict.fromkeys(shapes))


def _pci_address(handle: Any) -> str | None:
    """Linux links a card's render node to its place on the bus."""
    node = lib.wgpuAdapterHasFeature(handle, lib.WGPUFeatureName_AdapterPropertiesDrm) and _properties(handle, "Drm")
    if not node or not node.hasRender:
        return None
    place = Path(f"/sys/dev/char/{node.renderMajor}:{node.renderMinor}/device").resolve().name
    return place if re.fullmatch(r"\w{4}:\w\w:\w\w\.\w", place) else None


def _properties(handle: Any, kind: str) -> Any:
    """One of Dawn's extensions to an adapter's information, or None."""
    properties = ffi.new(
        f"WGPUAdapterProperties{kind} *", [{"sType": getattr(lib, f"WGPUSType_AdapterProperties{kind}")}]
    )
    info = ffi.new("WGPUAdapterInfo *", [ffi.addressof(properties.chain)])
    if lib.wgpuAdapterGetInfo(handle, info) != lib.WGPUStatus_Success:
        return None
    lib.wgpuAdapterInfoFreeMembers(info[0])
    return properties


def _open(
    instance: Any, handle: Any, backend: str, kind: str, name: str, features: Collection[str], limits: Mapping[str, int]
) -> DawnDriver:
    required = ffi.new("WGPULimits *")
    lib.wgpuAdapterGetLimits(handle, required)
    for limit in limits.keys() & _LIMITS.keys():
        setattr(required, _LIMITS[limit], limits[limit])
    # Without the first, a device serves one thread only.
    numbers = [lib.WGPUFeatureName_ImplicitDeviceSynchronization, *(_FEATURES[feature] for feature in features)]
    if backend != "Vulkan" and lib.wgpuAdapterHasFeature(handle, lib.WGPUFeatureName_ShaderModuleCompilationOptions):
        numbers.append(lib.WGPUFeatureName_ShaderModuleCompilationOptions)
    with _toggles() as toggles:
        opened = functools.partial(DawnDriver, instance, handle, name, toggles, required)
        if kind in SHARING_HOST_MEMORY and lib.wgpuAdapterHasFeature(handle, lib.WGPUFeatureName_HostMappedPointer):
            # A sandbox may refuse to pin memory, which Dawn takes for the loss of the device.
            with contextlib.suppress(DeviceError):
                return opened([*numbers, lib.WGPUFeatureName_HostMappedPointer])
        return opened(numbers)


@contextlib.contextmanager
def _toggles() -> Iterator[Any]:
    """A struct to chain to a descriptor. The block keeps its strings alive."""
    strings = [[ffi.new("char[]", name.encode()) for name in names] for names in (ENABLED_TOGGLES, DISABLED_TOGGLES)]
    enabled, disabled = (ffi.new("const char *[]", names) for names in strings)
    chain = {"sType": lib.WGPUSType_DawnTogglesDescriptor}
    toggles = ffi.new("WGPUDawnTogglesDescriptor *", [chain, len(enabled), enabled, len(disabled), disabled])
    yield ffi.addressof(toggles.chain)


def _name(enumeration: str, value: int) -> str:
    return str(ffi.string(ffi.cast(enumeration, value))).removeprefix(f"{enumeration}_")
