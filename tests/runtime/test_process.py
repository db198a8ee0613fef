"""anygpu leaves the process, and other libraries, as it found them."""

import os
import subprocess
import sys

import pytest
from serving_models import PICTURES

from anygpu.runtime import select

SCRIPT = """
import asyncio, atexit, gc, logging, os, signal, subprocess, sys, threading, types, warnings
from concurrent.futures import ThreadPoolExecutor
import cffi, ml_dtypes, numpy, onnx, wgpu.backends.wgpu_native, wgpudawn.backends.dawn

LIBRARIES = ("wgpu", "wgpudawn", "cffi", "numpy", "onnx", "threading", "concurrent")
modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] in LIBRARIES}

def attributes():
    owners = {**modules, "ffi": wgpu.backends.wgpu_native.ffi, "parser": wgpu.backends.wgpu_native.ffi._parser}
    for name, module in modules.items():
        owners |= {f"{name}.{key}": value for key, value in vars(module).items() if isinstance(value, type)}
    # protobuf adds a constant to a message's class when it is first read.
    owners = {name: owner for name, owner in owners.items() if type(owner) is not type(onnx.TensorProto)}
    # Importing a submodule adds it to its package, and Python keeps notes of its own in classes and modules.
    return {
        f"{name}.{key}": value
        for name, owner in owners.items()
        for key, value in vars(owner).items()
        if not isinstance(value, types.ModuleType) and key not in ("__slotnames__", "__warningregistry__")
    }

def settings():
    return {
        "hooks": (sys.unraisablehook, sys.excepthook, threading.excepthook, sys.getprofile(), sys.gettrace()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "os.environ": dict(os.environ),
        "the environment of C": subprocess.check_output([sys.executable, "-c", "import os; print(os.environ)"]),
        "collector": (gc.isenabled(), gc.get_threshold(), sys.getswitchinterval()),
        "logging": (logging.root.level, [*logging.root.handlers], warnings.showwarning, numpy.geterr()),
    }

def spying(register):
    def spy(*arguments, **keywords):
        if sys._getframe(1).f_globals["__name__"].startswith("anygpu"):
            print("called", register.__name__)
        return register(*arguments, **keywords)
    return spy

atexit.register = spying(atexit.register)
if hasattr(os, "register_at_fork"):
    os.register_at_fork = spying(os.register_at_fork)
before, set_before = attributes(), settings()

import anygpu

model = anygpu.load(*sys.argv[1:])
feeds = {info.name: numpy.zeros(info.shape, info.dtype) for info in model.inputs}
model.run(feeds), list(model.map([feeds] * 3)), asyncio.run(model.run_async(feeds))

after, set_after = attributes(), settings()
print(*[name for name in set_before if set_before[name] != set_after[name]], sep="\\n")
print(*[name for name in before | after if before.get(name, ...) is not after.get(name, ...)], sep="\\n")
"""


@pytest.mark.parametrize("library", ["dawn", "wgpu"])
def test_importing_loading_and_running_change_nothing(tmp_path, library):
    (path := tmp_path / "model.onnx").write_bytes(PICTURES)
    # As on a server, where Mesa complains unless it is shown such a folder.
    environment = {name: value for name, value in os.environ.items() if name != "XDG_RUNTIME_DIR"}
    command = [sys.executable, "-c", SCRIPT, path, library]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
    assert ended.returncode == 0 and "XDG_RUNTIME_DIR" not in ended.stderr, ended.stderr
    # wgpu makes its instance when it is first asked for adapters.
    is_asked = library == "wgpu" or not select("dawn").is_hardware
    assert ended.stdout.split() == ["wgpu.backends.wgpu_native._helpers._the_instance"] * is_asked, ended.stdout
