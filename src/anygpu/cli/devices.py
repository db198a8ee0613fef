"""`anygpu devices`."""

import anygpu
from anygpu.cli import console
from anygpu.cli.options import JsonOption
from anygpu.runtime import Device, driver_advice

# The features that change which kernels or timings anygpu can offer.
_NOTABLE_FEATURES = {
    "shader-f16": "f16",
    "subgroup": "subgroups",
    "subgroups": "subgroups",
    "timestamp-query": "timing",
}


def devices(as_json: JsonOption = False) -> None:
    """List the WebGPU adapters, best first."""
    found = anygpu.devices()
    if as_json:
        console.print_json([_record(device) for device in found])
        return
    if found:
        console.print_table(["Index", "Name", "Backend", "Kind", "Features", "Driver"], map(_row, found), ["Index"])
    if not any(device.is_hardware for device in found):
        if found:
            console.say()
        console.say("No GPU was found, so models run on the CPU, " + ("in software." if found else "in NumPy."))
        for line in driver_advice().splitlines():
            console.say(line)


def _row(device: Device) -> list[object]:
    features = ", ".join(label for name, label in _NOTABLE_FEATURES.items() if name in device.features)
    kind = "hardware" if device.is_hardware else "software"
    return [device.index, device.name, device.backend, kind, features or "-", device.driver]


def _record(device: Device) -> dict[str, object]:
    return {
        "index": device.index,
        **console.device_record(device),
        "vendor": device.vendor,
        "driver": device.driver,
        "features": sorted(device.features),
        "limits": dict(device.limits),
    }
