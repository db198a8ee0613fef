"""TensorFlow.js's cpu backend, in one Node process that lasts as long as the tests.

Arrays travel as float32, int32 or bool, which are all that TensorFlow.js has.
"""

import atexit
import base64
import functools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
from folders import HELPERS, TESTS

_DTYPES = {"f": "float32", "i": "int32", "u": "int32", "b": "bool"}


class TfjsError(Exception):
    """TensorFlow.js refused a request."""


def call(name, *arguments):
    """Call a function of `tf`, such as "image.rotateWithOffset". Tensors come back as arrays, in lists or dicts too."""
    return _ask({"name": name, "parameters": arguments})


def execute(model, feeds, outputs, weights=b""):
    """A graph model's outputs by name. `model` is a path, or the parsed model.json with its shards in `weights`."""
    if isinstance(model, Path):
        path = model / "model.json" if model.is_dir() else model
        model = json.loads(path.read_bytes())
        shards = [shard for group in model["weightsManifest"] for shard in group["paths"]]
        weights = b"".join((path.parent / shard).read_bytes() for shard in shards)
    request = {"model": model, "weights": base64.b64encode(weights).decode(), "feeds": feeds, "outputs": list(outputs)}
    return dict(zip(outputs, _ask(request)))


def layers_model(description, runs):
    """Builds a model as tfjs_layers.cjs describes. Gives its model.json, its weights, and each run's outputs."""
    answer = _ask({"description": description, "runs": runs})
    return answer["document"], base64.b64decode(answer["weights"]), answer["results"]


def run_layers_model(document, weights, runs):
    """Each run's outputs, from a saved layers model with its shards end to end."""
    return _ask({"document": document, "weights": base64.b64encode(weights).decode(), "runs": runs})["results"]


@functools.cache
def _node():
    program = shutil.which("node") or shutil.which("nodejs")
    assert program, "Node was not found. scripts/check.py installs it."
    assert (TESTS / "node_modules").is_dir(), "TensorFlow.js was not found. scripts/check.py installs it."
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([program, HELPERS / "tfjs_oracle.cjs"], encoding="utf-8", **pipes)
    atexit.register(process.communicate)
    return process


def _ask(request):
    process = _node()
    print(json.dumps(request, default=_pack, allow_nan=False), file=process.stdin, flush=True)
    line = process.stdout.readline()
    assert line, "Node stopped without an answer."
    answer = json.loads(line, object_hook=_unpack)
    if "error" in answer:
        raise TfjsError(answer["error"])
    return answer["result"]


def _pack(value):
    if isinstance(value, np.generic):
        return value.item()
    array = np.asarray(value)
    dtype = _DTYPES[array.dtype.kind]
    return {"bytes": base64.b64encode(array.astype(dtype).tobytes()).decode(), "dtype": dtype, "shape": array.shape}


def _unpack(value):
    if "bytes" not in value:
        return value
    return np.frombuffer(base64.b64decode(value["bytes"]), value["dtype"]).reshape(value["shape"]).copy()
