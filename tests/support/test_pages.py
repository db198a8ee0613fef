"""Where Linux can tell that pages are untouched, it is asked. test_torch_watching.py tests that no write is missed."""

import ctypes
import os
import platform
import re
import sys

import numpy as np

from anygpu.support import pages


def system_can_tell():
    if sys.platform != "linux" or [int(x) for x in re.findall(r"\d+", platform.release())[:2]] < [6, 7]:
        return False
    descriptor = ctypes.CDLL(None).syscall({"x86_64": 323, "aarch64": 282}[platform.machine()], 1)
    return descriptor >= 0 and not os.close(descriptor)


def test_a_mark_lasts_through_reads_and_ends_at_a_write():
    array = np.zeros(1 << 20, np.uint8)
    watch = pages.Watch([pages.whole_pages(array.ctypes.data, array.ctypes.data + array.nbytes)])
    first = watch.mark()
    assert (first is not None) == system_can_tell()
    assert not array.any()
    assert watch.mark() == first
    array[1 << 19] = 1
    second = watch.mark()
    assert (second != first) == system_can_tell()
    assert watch.mark() == second
