"""Finds the UUID of the NVIDIA card that an entry of CUDA_VISIBLE_DEVICES stands for."""

import os
import re
import subprocess
import sys

_TIMEOUT_SECONDS = 60
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# CUDA reads the variable once, and stays loaded, so it is asked in a process of its own. Version 2 of the call gives
# a MIG slice its own UUID, which keeps it from passing for the whole card.
_ASK_CUDA = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
card, found = ctypes.c_int(), ctypes.create_string_buffer(16)
if not (cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(card), 0) or cuda.cuDeviceGetUuid_v2(found, card)):
    print(uuid.UUID(bytes=found.raw))
"""


def cuda_uuid(gpu_id: str) -> str | None:
    """The card that a CUDA program would use, given this id."""
    return _printed_uuid([sys.executable, "-I", "-S", "-c", _ASK_CUDA], CUDA_VISIBLE_DEVICES=gpu_id)


def nvml_uuid(gpu_id: str) -> str | None:
    """The card of this id for NVML, by which Ray counts. It serves containers that lack CUDA."""
    return _printed_uuid(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader", f"--id={gpu_id}"])


def _printed_uuid(command: list[str], **variables: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT_SECONDS, env={**os.environ, **variables})
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = _UUID.search(done.stdout.decode(errors="replace"))
    return found[0] if found and not done.returncode else None
