"""A model and a folder for batches, and a way to run one in a watched process."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
from command_line import HEADER

BATCH = [sys.executable, "-m", "anygpu", "batch"]
AFFINE = (
    "affine (float[n, 3] x) => (float[n, 3] y) <float k = {%s}, float one = {1}> { t = Mul(x, k)  y = Add(t, one) }"
)


def save_affine(factor=2):
    onnx.save(onnx.parser.parse_model(HEADER + AFFINE % factor), "affine.onnx")


def save_inputs(count):
    Path("in").mkdir()
    for number in range(count):
        np.save(f"in/{number:03}.npy", np.array([[number, 0, -number]], np.float32))


def names_in(folder):
    """Every file but the record and the lock."""
    found = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith(".anygpu-batch"))
    return sorted(path.relative_to(folder).as_posix() for path in found)


def result(path, name="y"):
    with np.load(path) as archive:
        return archive[name].tolist()


def assert_complete(count, folder="out", factor=2):
    assert names_in(folder) == [f"{number:03}.npy.npz" for number in range(count)]
    for number in range(count):
        assert result(f"{folder}/{number:03}.npy.npz") == [[factor * number + 1, 1, 1 - factor * number]]


def watched(cue="", signal=0):
    """The environment in which `watched/sitecustomize.py` is at work, with its logs in the current folder."""
    paths = [str(Path(__file__).with_name("watched")), *filter(None, [os.environ.get("PYTHONPATH")])]
    watch = {"WATCH_FOLDER": str(Path.cwd()), "WATCH_CUE": cue, "WATCH_SIGNAL": str(int(signal))}
    return {**os.environ, **watch, "PYTHONPATH": os.pathsep.join(paths)}


def writes():
    """The process and the name of each result that a watched batch put in place."""
    return [tuple(line.split()) for line in Path("written").read_text().splitlines()]
