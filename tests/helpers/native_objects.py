"""A library's own count of its objects, which sees what Python has let go of but not freed."""

import gc

from wgpu.backends.wgpu_native._helpers import generate_report
from wgpudawn.backends.dawn import ffi, lib

from anygpu.runtime.drivers import dawn_driver, native


def native_objects(gpu):
    """Dawn tells only the bytes of its buffers, which its bind groups and command buffers keep alive."""
    gc.collect()
    gpu.flush()
    if gpu.description.library == "wgpu":
        return {kind: counts["kept"] for kind, counts in generate_report()["hub"].items()}
    lib.wgpu_dawn_memory_usage(gpu.driver._device, usage := ffi.new("uint64_t[7]"))
    held = [x for x in native._notifications.copy().values() if getattr(x, "func", None) is dawn_driver._hold]
    return {"buffers": usage[6], "hostMemory": len(held)}
