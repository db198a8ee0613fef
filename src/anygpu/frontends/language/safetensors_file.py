"""Finds the tensors in a Hugging Face folder's safetensors files."""

import math
import re
from pathlib import Path

from anygpu.errors import ModelError, UnsupportedError, printable, quoted
from anygpu.frontends.disk import Span
from anygpu.frontends.finding import PART, SHARD_INDEX
from anygpu.frontends.folder import Folder
from anygpu.frontends.language.settings import json_settings
from anygpu.frontends.language.weights import FLOATS, StoredTensor, Weights, refuse_pointer

# Where the text model lies: in a causal model, in Gemma 3 with pictures as two versions save it, and on its own.
_PREFIXES = ("model.", "language_model.model.", "model.language_model.", "language_model.", "")
_HEADS = ("lm_head.weight", "language_model.lm_head.weight")
# The parts that see pictures, and tables that transformers once saved but never loads.
_NOT_FOR_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*\.rotary_emb\.inv_freq")


def read_weights(model: Path, folder: Folder) -> Weights:
    """`model` is the only file, the index of the shards, or one of those."""
    subject, name = quoted(model), model.name
    if part := PART.fullmatch(name):
        name = part["stem"] + SHARD_INDEX
    shards = [name]
    if name.endswith(SHARD_INDEX):
        data = folder.read(name, f"{subject} lists its shards in {quoted(name)}").tobytes()
        places = json_settings(data, quoted(model.parent / name)).section("weight_map")
        shards = sorted({places.text(key) for key in places.values})
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        found = _tensors_in(folder, shard, f"{subject} keeps weights in {quoted(shard)}", quoted(model.parent / shard))
        if twice := found.keys() & tensors.keys():
            raise ModelError(f"{subject} has the tensor {quoted(min(twice))} in two shards.")
        tensors |= found
    prefix = next((prefix for prefix in _PREFIXES if f"{prefix}norm.weight" in tensors), _PREFIXES[0])
    head = next((head for head in _HEADS if head in tensors), _HEADS[0])
    return Weights(tensors, subject, lambda wanted: head if wanted == _HEADS[0] else prefix + wanted)


def _tensors_in(folder: Folder, location: str, stored: str, subject: str) -> dict[str, StoredTensor]:
    from safetensors import SafetensorError, safe_open

    path, file = folder.held_open(location, stored)
    refuse_pointer(file, subject)
    try:
        with safe_open(path, "numpy") as opened:
            parts = {name: opened.get_slice(name) for name in opened.offset_keys()}
            entries = [(name, part.get_dtype(), tuple(part.get_shape())) for name, part in parts.items()]
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{subject} is truncated or damaged: {printable(str(error)[:300])}.") from None
    # The library gives no offsets, but it has checked that the tensors fill the rest of the file, in this order.
    tensors, end = {}, file.size
    for name, dtype, shape in reversed(entries):
        if dtype.lower() not in FLOATS:
            raise UnsupportedError(
                f"{subject} has the tensor {quoted(name)} as {dtype}, which anygpu does not support. "
                "It has F32, F16 and BF16."
            )
        end -= math.prod(shape) * FLOATS[dtype.lower()].itemsize
        if not _NOT_FOR_TEXT.fullmatch(name):
            tensors[name] = StoredTensor(Span(file, end), dtype.lower(), shape)
    return tensors
