"""Finds how wide and how fast a GPU is. That is measured once for each adapter and driver, and kept in a file.

An idle GPU runs at a fifth of its clock, and there is no time to warm it up. So kernels are chosen by ratios that the
clock does not lower. The rates themselves only decide where submissions are cut, and there a low one is safe.
"""

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anygpu.codegen.target import GPU_CLASSES, GpuClass, gpu_class
from anygpu.errors import DeviceError, InputError
from anygpu.frontends.disk import open_regular
from anygpu.plan import Layout, grid
from anygpu.plan.pacing import Speed
from anygpu.runtime.devices import Device
from anygpu.runtime.drivers.base import Binding, Call
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.timing import time_groups
from anygpu.support import files
from anygpu.support.threads import new_lock

FORMAT, VERSION = "anygpu-calibration", 1
VARIABLE = "ANYGPU_GPU_CLASS"

# The first that matches an adapter's name and vendor.
_CLASSES = {
    r"nvidia g?[abh][1-9]00\b|instinct": "server",
    r"mali|immortalis|adreno|qualcomm|powervr|xclipse|v3d|tegra|apple a\d": "phone",
    r"apple|radeon(\(tm\))? (graphics|\d+m|vega)|geforce mx": "laptop",
    r"nvidia|radeon|\barc(\(tm\))? (pro )?[ab]\d": "desktop",
    r"intel": "laptop",
}
# No GPU lies outside these. A figure that does comes from a faulty clock or a damaged file.
_LEAST, _MOST = Speed(1, 1e8, 1e7), Speed(4096, 1e16, 1e15)
_LARGEST_FILE = 1 << 12

_THREADS, _PRODUCTS_A_TURN = 256, 128
# Some software drivers end a loop after 65,535 turns.
_FIRST_TURNS, _MOST_TURNS = 256, 1 << 15
_ONE_WORKGROUP_SECONDS = 0.0002
_WAVES, _MOST_WORKGROUPS = 8, 1 << 14
_ROUNDS = 4
# More than a unit's share of the cache.
_BYTES_A_UNIT, _LEAST_BYTES = 1 << 20, 16 << 20

_HEAD = f"""// calibration

@group(0) @binding(0) var<storage, read_write> data: array<vec4f>;

@compute @workgroup_size({_THREADS})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {{
"""
# Sixteen independent chains keep a unit busy from one workgroup. Their values stay zero, which no compiler can know.
_COMPUTING = f"""{_HEAD}\
    let addend = data[thread + 1];
    var a = addend; var b = data[thread + 2]; var c = data[thread + 3]; var d = data[thread + 4];
    for (var turn = i32(data[0].x); turn > 0; turn--) {{
        {" ".join(f"{x} = fma({x}, {x}, addend);" for x in "abcd" * (_PRODUCTS_A_TURN // 16))}
    }}
    if (a.x < 0.0) {{ data[thread + 1] = a + b + c + d; }}
}}
"""
_MOVING = f"""{_HEAD}\
    let place = group.x * {_THREADS} + thread;
    data[place] += vec4f(f32(place));
}}
"""
_LAYOUT = Layout(reads=0, writes=1, has_uniform=False)


class Calibration(NamedTuple):
    """`origin` says where the figures come from, in words."""

    gpu: GpuClass
    origin: str


# A software adapter ranks kernels by their loads, and has no watchdog.
FOR_SOFTWARE = Calibration(GPU_CLASSES["server"], "assumed for a software adapter")

_known: dict[tuple[str, ...], Calibration] = {}
_lock = new_lock()


def calibration(gpu: Gpu, anew: bool = False) -> Calibration:
    """With `anew`, it measures again and replaces what was stored."""
    device = gpu.description
    if given := given_class():
        return Calibration(given, f"set by {VARIABLE}")
    if not device.is_hardware:
        return FOR_SOFTWARE
    with _lock:
        if anew or _adapter(device) not in _known:
            _known[_adapter(device)] = _calibrated(gpu, anew)
        return _known[_adapter(device)]


def given_class() -> GpuClass | None:
    name = os.environ.get(VARIABLE, "").strip()
    return gpu_class(name, VARIABLE) if name else None


def _calibrated(gpu: Gpu, anew: bool) -> Calibration:
    device = gpu.description
    guess = GPU_CLASSES[name := guessed_class(device)]
    if not anew and (speed := _read(device)) is not None:
        return Calibration(guess._replace(speed=speed), "measured earlier")
    try:
        speed = measure(gpu)
    except DeviceError:
        # Such as a lack of memory, which the model itself may not meet.
        if gpu.has_failed:
            raise
        speed = None
    if speed is None:
        return Calibration(guess, f"assumed for a {name} GPU, as nothing could be measured")
    _write(device, speed)
    return Calibration(guess._replace(speed=speed), "measured")


def guessed_class(device: Device) -> str:
    """By vendor, or else by limits: a phone's binding is little larger than the least that WebGPU allows."""
    text = f"{device.name} {device.vendor}".lower()
    by_limits = "phone" if device.limits["max-storage-buffer-binding-size"] <= 256 << 20 else "laptop"
    return next((name for pattern, name in _CLASSES.items() if re.search(pattern, text)), by_limits)


def measure(gpu: Gpu) -> Speed | None:
    """One workgroup runs on one unit. So the width is how many of them take no longer than one does."""
    with gpu.in_use():
        computing, moving = gpu.pipelines([(_COMPUTING, _LAYOUT), (_MOVING, _LAYOUT)])
        probe = _Probe(gpu, computing, 16 * (_THREADS + 4))
        # The first use of a pipeline and of a buffer is slow. With no turns yet, this is a launch alone.
        (launch,) = probe.fastest([1], 2)

        def seconds(workgroups: list[int], rounds: int = 1) -> list[float]:
            return [time - launch for time in probe.fastest(workgroups, rounds)]

        turns = _FIRST_TURNS
        while True:
            gpu.driver.write(probe.buffer, 0, np.array([turns], np.float32))
            if (one := seconds([1])[0]) >= max(_ONE_WORKGROUP_SECONDS, 4 * launch) or turns == _MOST_TURNS:
                break
            turns = min(4 * turns, _MOST_TURNS)
        if one <= 0:
            return None
        workgroups = 4 * _WAVES
        while workgroups < _MOST_WORKGROUPS:
            one, many = seconds([1, workgroups], 2)
            if many >= 0.75 * _WAVES * one:
                break
            workgroups *= 4 if many < 2 * one else 2
        one, many = seconds([1, workgroups], _ROUNDS)
        if min(one, many) <= 0:
            return None
        units = max(round(workgroups * one / many), 1)
        size = min(max(units * _BYTES_A_UNIT, _LEAST_BYTES), gpu.target.binding_bytes, 128 << 20)
        (copying,) = _Probe(gpu, moving, size).fastest([size // (16 * _THREADS)], _ROUNDS)
    flops = 2 * _PRODUCTS_A_TURN * turns * _THREADS * workgroups
    return _plausible(Speed(units, flops / many, 2 * size / max(copying - launch, copying / 2, 1e-12)))


class _Probe:
    def __init__(self, gpu: Gpu, pipeline: object, size: int) -> None:
        self._gpu, self._pipeline, self.buffer = gpu, pipeline, gpu.allocate(size)
        self._group = gpu.driver.create_bind_group(_LAYOUT, [Binding(self.buffer, 0, size)])

    def fastest(self, workgroups: list[int], rounds: int) -> list[float]:
        """The counts take turns, so that a change of the clock meets all alike. Other work only ever adds time."""
        groups = [[Call(self._pipeline, self._group, grid(count))] for count in workgroups]
        times = time_groups(self._gpu, groups * rounds)
        return [min(times[place :: len(groups)]) for place in range(len(groups))]


def _plausible(speed: Speed) -> Speed | None:
    return speed if all(least <= x <= most for least, x, most in zip(_LEAST, speed, _MOST)) else None


def _adapter(device: Device) -> tuple[str, ...]:
    return device.name, device.vendor, device.driver, device.backend


def _path(device: Device) -> Path:
    # With the version in the name, releases that share a cache do not overwrite each other.
    digest = hashlib.sha256(json.dumps(_adapter(device)).encode()).hexdigest()[:24]
    return files.cache_folder() / "devices" / f"{digest}.v{VERSION}.json"


def _read(device: Device) -> Speed | None:
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        with open_regular(_path(device)) as file:
            record = json.loads(file.read(_LARGEST_FILE))
        if (record["format"], record["version"], record["adapter"]) == (FORMAT, VERSION, list(_adapter(device))):
            return _plausible(Speed(int(record["units"]), float(record["flops_per_s"]), float(record["bytes_per_s"])))
    return None


def _write(device: Device, speed: Speed) -> None:
    """Where the folder takes no file, each process measures for itself."""
    record = {"format": FORMAT, "version": VERSION, "adapter": _adapter(device), **speed._asdict()}
    with contextlib.suppress(OSError, InputError):
        _path(device).parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(_path(device)) as file:
            file.write(json.dumps(record, indent=1).encode())
