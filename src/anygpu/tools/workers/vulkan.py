"""Asks the Vulkan loader what wgpu does not tell: each card's UUID and PCI address."""

import ctypes
import sys
import uuid
from ctypes import POINTER, byref, c_char, c_char_p, c_uint8, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from anygpu.runtime.drivers import starting_mesa

_LOADER = "vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"
_VERSION_1_1 = 1 << 22 | 1 << 12
_KINDS = {1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
# Values of VkStructureType.
_APPLICATION, _INSTANCE, _PROPERTIES, _IDENTITY, _BUS = 0, 1, 1000059001, 1000071004, 1000212000


@dataclass(frozen=True)
class Card:
    """`pci` is domain:bus:device.function, with fixed widths so that it sorts, or None if the driver does not say."""

    name: str
    vendor_id: int
    kind: str
    uuid: str
    pci: str | None


_CHAINED = (("type", c_uint32), ("next", c_void_p))


class _Application(ctypes.Structure):
    _fields_ = (
        *_CHAINED,
        ("name", c_char_p),
        ("version", c_uint32),
        ("engine", c_char_p),
        ("engine_version", c_uint32),
        ("api_version", c_uint32),
    )


class _Instance(ctypes.Structure):
    _fields_ = (
        *_CHAINED,
        ("flags", c_uint32),
        ("application", POINTER(_Application)),
        ("layer_count", c_uint32),
        ("layers", c_void_p),
        ("extension_count", c_uint32),
        ("extensions", c_void_p),
    )


class _Properties(ctypes.Structure):
    _fields_ = (
        *_CHAINED,
        ("api_version", c_uint32),
        ("driver_version", c_uint32),
        ("vendor_id", c_uint32),
        ("device_id", c_uint32),
        ("kind", c_uint32),
        ("name", c_char * 256),
        # Room for the limits, which take about half of it.
        ("rest", c_uint64 * 128),
    )


class _Identity(ctypes.Structure):
    _fields_ = (*_CHAINED, ("uuid", c_uint8 * 16), ("rest", c_uint32 * 8))


class _Bus(ctypes.Structure):
    _fields_ = (*_CHAINED, ("domain", c_uint32), ("bus", c_uint32), ("device", c_uint32), ("function", c_uint32))


class _Extension(ctypes.Structure):
    _fields_ = (("name", c_char * 256), ("version", c_uint32))


@starting_mesa()
def vulkan_cards() -> list[Card]:
    """In the loader's order. Empty without Vulkan 1.1."""
    try:
        loader = ctypes.CDLL(_LOADER)
    except OSError:
        return []
    request = _Instance(_INSTANCE, application=ctypes.pointer(_Application(_APPLICATION, api_version=_VERSION_1_1)))
    instance = c_void_p()
    if loader.vkCreateInstance(byref(request), None, byref(instance)):
        return []
    try:
        handles = _listed(loader.vkEnumeratePhysicalDevices, c_void_p, instance)
        return [_card(loader, c_void_p(handle)) for handle in handles]
    finally:
        loader.vkDestroyInstance(instance, None)


def _listed(function: Any, item: Any, *arguments: object) -> list[Any]:
    count = c_uint32()
    if function(*arguments, byref(count), None) < 0:
        return []
    items = (item * count.value)()
    return [] if function(*arguments, byref(count), items) < 0 else list(items[: count.value])


def _card(loader: ctypes.CDLL, handle: c_void_p) -> Card:
    extensions = _listed(loader.vkEnumerateDeviceExtensionProperties, _Extension, handle, None)
    on_bus = any(extension.name == b"VK_EXT_pci_bus_info" for extension in extensions)
    bus = _Bus(_BUS)
    identity = _Identity(_IDENTITY, ctypes.addressof(bus) if on_bus else None)
    properties = _Properties(_PROPERTIES, ctypes.addressof(identity))
    loader.vkGetPhysicalDeviceProperties2(handle, byref(properties))
    return Card(
        properties.name.decode(errors="replace"),
        properties.vendor_id,
        _KINDS.get(properties.kind, "other"),
        str(uuid.UUID(bytes=bytes(identity.uuid))),
        f"{bus.domain:08x}:{bus.bus:02x}:{bus.device:02x}.{bus.function:x}" if on_bus else None,
    )
