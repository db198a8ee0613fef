"""Parses a model file, or says what it seems to be instead."""

import re
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto

from anygpu import limits
from anygpu.errors import ModelError, quoted
from anygpu.frontends.disk import read_whole
from anygpu.frontends.onnx.wire import without_weights

_FOREIGN = {
    rb"version https://git-lfs": "a git-LFS pointer, which `git lfs pull` replaces with the real file",
    rb"\x89PNG": "a PNG picture",
    rb"\xff\xd8\xff": "a JPEG picture",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint, a Keras model or an .npz file",
    rb"\x80[\x02-\x05]": "a Python pickle, such as a PyTorch checkpoint",
    rb"\x1f\x8b": "a gzip archive",
    rb"\x89HDF": "an HDF5 file, such as a Keras model",
    rb"\x93NUMPY": "a NumPy array",
    rb"GGUF": "a GGUF model",
    rb".{4}ORTM": "a model in ONNX Runtime's own .ort format",
    rb'.{4}\0{4}\{"': "a safetensors file, which holds weights but no graph",
    rb"\s*<(?i:!doctype html|html|head)": "an HTML page, perhaps saved in place of a download",
    rb'\s*[{\[]\s*["{]': "a JSON file",
    rb"[\t\n\r -~]+\Z": "a text file",
}
_EXPECTED = "expected an ONNX, TensorFlow.js or TFLite model"
# Field 1, the IR version, which writers put first.
_ONNX_START = b"\x08"


def parse_model(model: Path | bytes) -> tuple[ModelProto, dict[str, memoryview | None], int]:
    """The model, the raw data that was cut out of its large initializers, and the file's size."""
    subject = quoted(model) if isinstance(model, Path) else "the data given"
    data = _contents(model) if isinstance(model, Path) else model
    if not data:
        raise ModelError(f"{subject} is empty; {_EXPECTED}.")
    proto = ModelProto()
    try:
        rest, cut = without_weights(data)
        proto.ParseFromString(rest)
    except DecodeError as error:
        # Protobuf gives up at 100 messages inside each other, and a graph in a graph takes three.
        if "depth" in str(error).lower() and data.startswith(_ONNX_START):
            limits.refuse(f"{subject} nests graphs too deeply to be parsed", limits.NESTING, "NESTING")
        proto.Clear()
    # The opset is stored after the graph, so a file cut between the two still parses.
    if proto.HasField("graph") and proto.opset_import:
        return proto, {tensor.name: raw for tensor, raw in zip(proto.graph.initializer, cut)}, len(data)
    for pattern, kind in _FOREIGN.items():
        if re.match(pattern, data[:4096], re.DOTALL):
            raise ModelError(f"{subject} seems to be {kind}; {_EXPECTED}.")
    if data.startswith(_ONNX_START):
        raise ModelError(f"{subject} starts like an ONNX model, but is truncated or damaged ({len(data):,} bytes).")
    raise ModelError(f"{subject} is in no format that anygpu knows; {_EXPECTED}.")


def _contents(path: Path) -> bytes:
    try:
        if path.is_dir():
            found = ", ".join(quoted(file.name) for file in sorted(path.glob("*.onnx"))[:5])
            hint = f" It holds {found}." if found else ""
            raise ModelError(f"{quoted(path)} is a folder; {_EXPECTED}.{hint}")
        return read_whole(path)
    except FileNotFoundError:
        raise ModelError(f"{quoted(path)} does not exist; {_EXPECTED}.") from None
    except OSError as error:
        raise ModelError(f"{quoted(path)} cannot be read: {error.strerror}.") from None
