"""Builds the Vulkan driver in stand_in_driver.c, and tells it when to fail."""

import contextlib
import ctypes
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

from folders import HELPERS, ROOT

LOSSES = ("before a submission", "during a submission", "after a submission", "in a query", "anywhere")
SHORTAGES = ("no memory once", "no memory", "full")
FAULTS = (None, *LOSSES, *SHORTAGES)


def build(folder):
    """Gives the variables under which a process has this driver alone, over lavapipe."""
    (listing,) = (ROOT / ".lavapipe/share/vulkan/icd.d").glob("lvp_icd*.json")
    described, library = json.loads(listing.read_text()), folder / "stand_in.so"
    real = f"-DREAL_DRIVER={json.dumps(described['ICD']['library_path'])}"
    subprocess.run(["cc", "-shared", "-fPIC", real, HELPERS / "stand_in_driver.c", "-o", library], check=True)
    described["ICD"]["library_path"] = str(library)
    (listing := folder / "stand_in.json").write_text(json.dumps(described))
    return {"VK_ICD_FILENAMES": str(listing), "VK_ADD_DRIVER_FILES": ""}


def devices_alive():
    return _library().stand_in_devices()


@contextlib.contextmanager
def failing(fault, after):
    """The fault strikes `after` so many calls that it could strike. What this gives then says if it `struck`."""
    plan, outcome = _library().stand_in_plan, SimpleNamespace(struck=False)
    plan(FAULTS.index(fault), after)
    try:
        yield outcome
    finally:
        outcome.struck = bool(plan(0, 0))


def _library():
    return ctypes.CDLL(str(Path(os.environ["VK_ICD_FILENAMES"]).with_suffix(".so")))
