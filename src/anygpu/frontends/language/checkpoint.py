"""A language model of any format, with what generating text needs beside its graph."""

import fnmatch
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygpu import sources
from anygpu.errors import InputError, ModelError, quoted
from anygpu.frontends.disk import read_whole
from anygpu.frontends.finding import find_model, format_of
from anygpu.frontends.folder import Fetch
from anygpu.frontends.language.architectures import builder_for
from anygpu.frontends.language.reader import read_gguf, read_safetensors
from anygpu.frontends.language.rope import ORIGINAL_CONTEXT, rope_parameters
from anygpu.frontends.language.settings import Settings, json_settings
from anygpu.frontends.program import Program, Scope, Step
from anygpu.frontends.source import Source
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32_MAX

_CONFIGS = ("config.json", "genai_config.json")
_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    # The most tokens that the model allows. An ONNX file with no config.json sets no limit.
    context: int
    vocabulary: int
    # Where the tokenizer and the configs lie, if there are any. GGUF has those in `metadata`.
    folder: Path | None
    metadata: Mapping[str, Any]
    weight_bytes: int


def read_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Find, fetch and read a GGUF file, a folder of safetensors, or ONNX from Optimum or onnxruntime-genai."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a language model is a path or an hf:// address, not {type(source).__name__}.")
    found = find_model(source)
    if isinstance(found, str) and sources.is_on_hub(found) and not found.lower().endswith(".gguf"):
        _fetch_companions(found)
    return sources.read(found, lambda model, fetch: _checkpoint(Path(os.fsdecode(model)), fetch))


def _checkpoint(model: Path, fetch: Fetch) -> Checkpoint:
    if model.is_dir():
        raise ModelError(
            f"{quoted(model)} holds no GGUF file, model.safetensors, model.onnx or config.json with weights."
        )
    if (format := format_of(model)) not in ("gguf", "safetensors"):
        return _onnx_checkpoint(model, fetch)
    read, folder = (read_gguf, None) if format == "gguf" else (read_safetensors, model.parent)
    source = read(model, None, fetch)
    return Checkpoint(source, source.context, source.vocabulary, folder, source.header, source.stored_bytes)


def _onnx_checkpoint(model: Path, fetch: Fetch) -> Checkpoint:
    from anygpu.frontends.onnx.reader import OnnxSource, read_onnx

    source = read_onnx(model, None, fetch)
    logits = next((info for info in source.outputs if info.name == "logits"), None)
    if logits is None or not any(info.name == "input_ids" for info in source.inputs):
        raise ModelError(
            f'{quoted(model)} is not a language model: it needs an input "input_ids" and an output "logits".'
        )
    assert isinstance(source, OnnxSource)
    folder = model.absolute().parent
    if folder.name == "onnx" and not any((folder / name).exists() for name in _CONFIGS):
        folder = folder.parent
    config, genai = (_settings(folder / name) for name in _CONFIGS)
    config, genai = config.section("text_config").over(config.values), genai.section("model")
    context = config.count("max_position_embeddings", config.count("n_positions", INT32_MAX))
    context = genai.count("context_length", context)
    if (rope := rope_parameters(config)).has("long_factor"):
        # Such a graph changes its rates midway, and would then misread the keys in its cache.
        context = min(context, config.count(ORIGINAL_CONTEXT, rope.count(ORIGINAL_CONTEXT, context)))
    context = min([context, *_rotary_switches(source.program)])
    size = logits.shape[-1] if logits.shape else None
    vocabulary = size if isinstance(size, int) else (genai if genai.has("vocab_size") else config).count("vocab_size")
    return Checkpoint(source, context, vocabulary, folder, {}, source.stored_bytes)


def _rotary_switches(program: Program[str]) -> Iterator[int]:
    """The lengths past which a graph picks other rotary tables. onnxruntime-genai writes LongRoPE so, in no config."""
    makers: dict[object, Step[str]] = {key: step for step in program.steps for key in step.outputs}
    turning = [step for step in program.steps if step.op_type.endswith(("Attention", "RotaryEmbedding"))]
    for branch in (makers[key] for step in turning for key in step.inputs if key in makers):
        if branch.op_type == "If" and (test := makers.get(branch.inputs[0])) and test.op_type == "Greater":
            limit = program.weights.get(key) if isinstance(key := test.inputs[1], str) else key
            if key in makers and makers[key].op_type == "Constant":
                (limit,) = makers[key].function([], Scope())
            if isinstance(limit, Node) and (length := ir.scalar_of(limit)) is not None and length >= 1:
                yield int(length)


def _settings(path: Path) -> Settings:
    try:
        return json_settings(read_whole(path), quoted(path))
    except FileNotFoundError:
        return Settings({}, quoted(path))
    except OSError as error:
        raise ModelError(f"{quoted(path)} cannot be read: {error.strerror}.") from None


def _fetch_companions(model: str) -> None:
    """They are small, so they come first, and a model that would be refused is not downloaded."""
    folder, _, name = model.rpartition("/")
    files = sources.files_in(folder)
    if folder.endswith("/onnx") and folder.count("/") > 3 and not set(_CONFIGS).intersection(files):
        files = sources.files_in(folder := folder.removesuffix("/onnx"))
    templates = fnmatch.filter(files, "additional_chat_templates/*.jinja")
    for file in filter(files.__contains__, (*_CONFIGS, *_TEXT_FILES, *templates)):
        path = sources.resolve(f"{folder}/{file}")
        if file == "config.json" and ".safetensors" in name:
            builder_for(_settings(path))
