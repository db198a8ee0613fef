"""`anygpu devices`."""

import dataclasses
from typing import Annotated

import typer

import anygpu
from anygpu.errors import DeviceError
from anygpu.runtime import Device, driver_advice
from anygpu.tools.cli import console
from anygpu.tools.cli.options import JsonOption
from anygpu.tools.workers import cards, nvidia

# The features that change which kernels or timings anygpu can offer.
_NOTABLE_FEATURES = {
    "shader-f16": "f16",
    "subgroups": "subgroups",
    "timestamp-query": "timing",
}


def devices(
    as_json: JsonOption = False,
    ray: Annotated[bool, typer.Option("--ray", help="Show which adapter each GPU id of Ray leads to.")] = False,
) -> None:
    """List the WebGPU adapters, best first."""
    found = anygpu.devices()
    if ray:
        _show_ray_ids(as_json)
        return
    if as_json:
        console.print_json([_record(device) for device in found])
        return
    if found:
        header = ["Index", "Name", "Backend", "Library", "Kind", "Features", "Matrices", "Driver"]
        console.print_table(header, map(_row, found), ["Index"])
    if not any(device.is_hardware for device in found):
        if found:
            console.say()
        console.say("No GPU was found, so models run on the CPU, " + ("in software." if found else "in NumPy."))
        for line in driver_advice().splitlines():
            console.say(line)


def _show_ray_ids(as_json: bool) -> None:
    """This needs no Ray."""
    listed = cards.vulkan_cards()
    count = max(1, cards.count_discrete(listed))
    ids = [_ray_id(str(number)) for number in range(count)]
    if as_json:
        console.print_json({"vulkan": [dataclasses.asdict(card) for card in listed], "ids": ids})
        return
    rows = [[card.name, card.kind, card.uuid or "-", card.pci or "-"] for card in listed]
    console.print_table(["Vulkan's card", "Kind", "UUID", "PCI address"], rows)
    console.say()
    header = ["Ray's id", "CUDA's UUID", "NVML's UUID", "Adapter", "Error"]
    console.print_table(header, [["-" if cell is None else cell for cell in entry.values()] for entry in ids])


def _ray_id(gpu_id: str) -> dict[str, object]:
    seen = {"id": gpu_id, "cuda_uuid": nvidia.cuda_uuid(gpu_id), "nvml_uuid": nvidia.nvml_uuid(gpu_id)}
    try:
        return {**seen, "adapter": cards.assigned_device(gpu_id).index, "error": None}
    except DeviceError as error:
        return {**seen, "adapter": None, "error": str(error)}


def _row(device: Device) -> list[object]:
    features = ", ".join(label for name, label in _NOTABLE_FEATURES.items() if name in device.features)
    kind = "hardware" if device.is_hardware else "software"
    shapes = ", ".join(f"{x.operands} {x.rows}x{x.columns}x{x.depth}" for x in device.matrix_shapes)
    described = [device.index, device.name, device.backend, device.library, kind]
    return [*described, features or "-", shapes or "-", device.driver]


def _record(device: Device) -> dict[str, object]:
    return {
        "index": device.index,
        **console.device_record(device),
        "vendor": device.vendor,
        "driver": device.driver,
        "library": device.library,
        "uuid": device.uuid,
        "features": sorted(device.features),
        "matrix_shapes": [shape._asdict() for shape in device.matrix_shapes],
        "limits": dict(device.limits),
    }
