"""A model's files with inputs for it, and how one is tried."""

import math
import re
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import anygpu
from anygpu.errors import LimitError

MODEL_FILES = {
    "onnx": "model.onnx",
    "tfjs": "model.json",
    "layers": "model.json",
    "tflite": "model.tflite",
    "gguf": "model.gguf",
    "safetensors": "model.safetensors",
    "shards": "model.safetensors.index.json",
}
RESULT, REFUSED, PAST_LIMIT, NET = "result", "refused", "past a limit", "refused by the net"
EXCEPTION, CRASH, TOO_SLOW, TOO_LARGE = "EXCEPTION", "CRASH", "TOO SLOW", "TOO LARGE"
FAILURES = (EXCEPTION, CRASH, TOO_SLOW, TOO_LARGE)

# A file that declares larger inputs is loaded, and then run on its seed's, which it refuses.
_LARGEST_INPUT = 4096
# What the readers say of an exception that no check of theirs foresaw.
_NET = re.compile(r"its attributes and inputs \(.*\) do not fit|a field holds the wrong kind of value")


class Sample(NamedTuple):
    name: str
    format: str
    files: dict[str, bytes]
    feeds: dict[str, object]
    outputs: list[str] | None = None

    def save(self, folder):
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        return folder / MODEL_FILES[self.format]


def outcome_of(sample, folder, device):
    """Loads and runs it. Returns the kind of outcome, and the details of any other than a result."""
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            anygpu.load(sample.save(folder), device=device, outputs=sample.outputs) as model,
        ):
            feeds = {info.name: _input(info, sample.feeds.get(info.name)) for info in model.inputs}
            model.run({name: value for name, value in feeds.items() if value is not None})
    except anygpu.DeviceError as error:
        # A shader that fails to compile, or a lost device, is no refusal.
        return EXCEPTION, _origin(error)
    except anygpu.Error as error:
        if _NET.search(str(error)):
            return NET, _origin(error)
        return PAST_LIMIT if isinstance(error, LimitError) else REFUSED, str(error)
    except Exception as error:
        return EXCEPTION, _origin(error)
    return RESULT, ""


def _input(info, given):
    """The seed's own value where that still fits, and otherwise a made-up one."""
    if not info.is_tensor or (given is not None and _fits(info, np.asarray(given))):
        return given
    shape = np.shape(given) if info.shape is None else [size if isinstance(size, int) else 2 for size in info.shape]
    if math.prod(max(size, 1) for size in shape) > _LARGEST_INPUT or len(shape) > 32:
        return given
    values = np.random.default_rng(0).uniform(0, 2, shape) if given is None else np.resize(given, shape)
    return np.asarray(values).astype(np.float64).astype(np.float32 if info.dtype is None else info.dtype)


def _fits(info, array):
    shape = array.shape if info.shape is None else info.shape
    sizes_fit = len(shape) == array.ndim and all(isinstance(a, str) or a == b for a, b in zip(shape, array.shape))
    return sizes_fit and (info.dtype is None or info.dtype == array.dtype)


def _origin(error):
    while error.__cause__ is not None:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(Path(anygpu.__file__).parent)] or frames
    places = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in own[:-4:-1])
    return f"{type(error).__name__} at {places}: {' '.join(str(error).split())[:200]}"
