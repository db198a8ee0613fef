"""A Ctrl-C that Python would drop arrives all the same, and nothing else changes."""

import subprocess
import sys

import pytest

PRELUDE = """
import atexit, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.unraisablehook = lambda dropped: print("dropped", dropped.exc_type.__name__)
import anygpu

def press():
    signal.raise_signal(signal.SIGINT)

class Finalizer:
    def __init__(self, action):
        self.action = action
    def __del__(self):
        self.action()
"""
IN_A_FINALIZER = """
try:
    Finalizer(press)
    time.sleep(60)
except KeyboardInterrupt:
    print("arrived")
time.sleep(0.1)
"""
IN_WGPU_CALLBACK = """
from anygpu.runtime import native

def interrupt(frame, event, argument):
    if frame.f_code is native._on_mapped.__code__:
        press()

try:
    sys.setprofile(interrupt)
    native._ON_MAPPED(1, [native.ffi.NULL, 0], native.ffi.NULL, native.ffi.NULL)
    time.sleep(60)
except KeyboardInterrupt:
    print("arrived")
"""
UNDER_ANOTHER_HANDLER = """
def handler(*_):
    print("handled")
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, handler)
Finalizer(press)
time.sleep(0.1)
"""
AT_THE_EXIT = """
atexit.register(lambda: (time.sleep(0.1), print("cleaned up")))
atexit.register(press)
"""


@pytest.mark.parametrize(
    ("program", "lines"),
    [
        pytest.param(IN_A_FINALIZER, ["arrived"], id="finalizer"),
        pytest.param(IN_WGPU_CALLBACK, ["arrived"], id="callback"),
        pytest.param(UNDER_ANOTHER_HANDLER, ["handled", "dropped KeyboardInterrupt"], id="another handler"),
        pytest.param(AT_THE_EXIT, ["dropped KeyboardInterrupt", "cleaned up"], id="exit"),
        pytest.param("Finalizer(lambda: 1 / 0)", ["dropped ZeroDivisionError"], id="another error"),
    ],
)
def test_what_python_cannot_raise(program, lines):
    ended = subprocess.run([sys.executable, "-c", PRELUDE + program], capture_output=True, text=True, timeout=50)
    assert (ended.returncode, ended.stdout.splitlines(), ended.stderr) == (0, lines, "")
