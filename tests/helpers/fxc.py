"""Compiles shaders with FXC, under Wine, whose Direct3D 12 computes only zeros. scripts/windows.py runs this.

python fxc.py families LIBRARY [every]   Each family of kernels, and with `every` the other forms of each too
python fxc.py model LIBRARY FILE         Prints the CPU seconds that a text model's shaders take. Any release will do
"""

import ctypes
import os
import sys
import uuid
from ctypes import POINTER, c_long, c_ulong, c_void_p

import numpy as np

import anygpu

_ID3D12DEVICE = uuid.UUID("189819f1-1db6-4b57-be54-1821339b85f7")
_FEATURE_LEVEL_11, _CREATE_SHARED_HANDLE, _READ_WRITE = 0xB000, 31, 4


@ctypes.WINFUNCTYPE(c_long, c_void_p, c_void_p, c_void_p, c_ulong, c_void_p, POINTER(c_void_p))
def _create_shared_handle(device, shared, attributes, access, name, handle):
    handle[0] = ctypes.windll.kernel32.CreateEventW(None, 0, 0, None)
    return 0


def direct3d(library):
    if not hasattr(anygpu.Device, "library"):
        return "d3d12"
    # Dawn opens no device without a method that Wine lacks. It never uses the handle that the method gives.
    device = c_void_p()
    ctypes.oledll.d3d12.D3D12CreateDevice(None, _FEATURE_LEVEL_11, _ID3D12DEVICE.bytes_le, ctypes.byref(device))
    methods = ctypes.cast(device, POINTER(POINTER(c_void_p)))[0]
    ctypes.windll.kernel32.VirtualProtect(methods, 8 * _CREATE_SHARED_HANDLE + 8, _READ_WRITE, ctypes.byref(c_ulong()))
    methods[_CREATE_SHARED_HANDLE] = ctypes.cast(_create_shared_handle, c_void_p)
    from anygpu.runtime.devices import each_device

    return next(x for x in each_device(library) if x.backend == "D3D12")


def seconds():
    """The CPU time that FXC has taken so far. scripts/wine.py builds the library that counts it."""
    return ctypes.c_int64.in_dll(ctypes.cdll.d3dcompiler_47, "fxc_time").value / 1e7


def families(library, every=""):
    from anygpu.profiling.doctor import examination, kernels, promises
    from anygpu.runtime.engine import GpuEngine

    def choose(node, candidates):
        if every and wanted is None:
            forms.extend(name for name in examination._other_forms(candidates) if name not in forms)
        return next((x for x in candidates if x.name == wanted), candidates[0])

    os.environ["ANYGPU_GPU_CLASS"] = "laptop"
    device, passed, failed = direct3d(library), 0, 0
    for check in kernels.kernel_checks() + promises.promise_checks():
        forms = [None]
        for wanted in forms:
            start, engine = seconds(), GpuEngine(check, device, check.precision, choose)
            feeds = {name: engine.upload(x) if check.is_on_device else x for name, x in check.feeds.items()}
            try:
                engine.variant_for(feeds, check.names)
                passed, outcome = passed + 1, f"{seconds() - start:.1f} s"
            except anygpu.Error as error:
                failed, outcome = failed + 1, f"FAILED: {error}"
            print(f"{library}: {check.name}{f' ({wanted})' if wanted else ''}: {outcome}")
    print(f"{passed} passed, {failed} failed")
    sys.exit(failed > 0)


def model(library, path):
    with anygpu.load(path, device=direct3d(library)) as loaded:
        shaders = loaded.statistics({x.name: np.ones((1, 128), x.dtype) for x in loaded.inputs}).shaders
        print(f"{library}: FXC took {seconds():.2f} CPU seconds for {shaders} shaders")


if __name__ == "__main__":
    os.environ["ANYGPU_PLAN_CACHE_MB"] = "0"
    globals()[sys.argv[1]](*sys.argv[2:])
