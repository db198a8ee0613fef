"""Reads GGUF or safetensors into a Source with the inputs and outputs of Optimum's ONNX export, less the mask."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anygpu.errors import InputError, ModelError, quoted
from anygpu.frontends.finding import PART
from anygpu.frontends.folder import Fetch, Folder
from anygpu.frontends.language.architectures import builder_for
from anygpu.frontends.language.gguf_file import read_header
from anygpu.frontends.language.gguf_terms import translated
from anygpu.frontends.language.layers import Transformer, cache_names
from anygpu.frontends.language.parts import Parts
from anygpu.frontends.language.safetensors_file import read_weights
from anygpu.frontends.language.settings import Settings, json_settings
from anygpu.frontends.language.weights import Weights
from anygpu.frontends.reading import FileSource, metadata, output_list, unknown_tensor
from anygpu.frontends.source import TensorInfo
from anygpu.graph import Node
from anygpu.graph.dtypes import FLOAT32, INT32_MAX, INT64
from anygpu.support.display import bytes_text

_TOKENS = ("batch_size", "sequence_length")


@dataclass(eq=False, kw_only=True)
class LanguageSource(FileSource):
    transformer: Transformer
    context: int
    vocabulary: int
    # GGUF's keys and values, which hold its tokenizer.
    header: Mapping[str, Any]

    def _results(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        with self._budget(inputs):
            results = self.transformer(inputs)
        return {info.name: results[info.name] for info in self.outputs}


def read_gguf(model: Path | bytes, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> LanguageSource:
    """`model` may be any part of a split file."""
    if isinstance(model, bytes):
        raise InputError(
            "a GGUF model's weights stay in its file, so it cannot be given as bytes. Load it from its path."
        )
    folder, subject = Folder(model, fetch), quoted(model)
    header = read_header(folder.held_open(model.name, f"the model is in {subject}")[1], subject)
    keys, tensors = header
    if (count := Settings(keys, subject).count("split.count", 1, least=0)) > 1:
        if (part := PART.fullmatch(model.name)) is None or int(part["count"]) != count:
            expected = f"NAME-00001-of-{count:05}.gguf"
            raise ModelError(f"{subject} is one of {count} parts, which must have names such as {expected}.")
        tensors = {}
        for number in range(count):
            name = f"{part['stem']}-{number + 1:05}-of-{count:05}.gguf"
            shown = quoted(model.parent / name)
            file = folder.held_open(name, f"{subject} has a part in {quoted(name)}")[1]
            found = header if name == model.name else read_header(file, shown)
            if found.metadata.get("split.no") != number or found.tensors.keys() & tensors.keys():
                raise ModelError(f"{shown} is not part {number + 1} of the same model as {subject}.")
            keys, tensors = found.metadata if number == 0 else keys, tensors | found.tensors
    name, config, weights = translated(keys, tensors, subject)
    return _source("gguf", name, config, weights, outputs, keys)


def read_safetensors(model: Path, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> LanguageSource:
    folder = Folder(model, fetch)
    data = folder.read("config.json", f'{quoted(model)} holds only weights, and needs "config.json"').tobytes()
    config = json_settings(data, quoted(model.parent / "config.json"))
    # Refuse a model before its shards are downloaded.
    builder_for(config)
    return _source("safetensors", config.text("model_type"), config, read_weights(model, folder), outputs, {})


def _source(
    format: str, name: str, config: Settings, weights: Weights, wanted: Sequence[str] | None, header: Mapping[str, Any]
) -> LanguageSource:
    builder, config = builder_for(config)
    transformer = builder(parts := Parts(config, weights))
    weights.require_all_used()
    if transformer.head.weights is transformer.embedding and weights.has("embed_tokens.weight"):
        weights.used.discard(weights.spelling("lm_head.weight"))
    sizes = Counter[str]()
    for tensor in map(weights.tensors.__getitem__, weights.used):
        sizes[tensor.layout] += tensor.bytes
    ropes = {block.attention.rope for block in transformer.blocks}
    context = min(max(parts.context, *(rope.context for rope in ropes)), INT32_MAX)
    if len(short_contexts := {rope.short_context for rope in ropes} - {None}) > 1:
        config.refuse("rope_parameters", "All layers must change their rates at the same length.")

    def caches(when: str, positions: str) -> list[TensorInfo]:
        shape = (_TOKENS[0], parts.key_heads, positions, parts.features)
        return [TensorInfo(cache, FLOAT32, shape) for layer in parts.layers for cache in cache_names(when, layer)]

    tokens = [TensorInfo(each, INT64, _TOKENS) for each in ("input_ids", "position_ids")]
    inputs = (*tokens, *caches("past_key_values", "past_sequence_length"))
    logits = TensorInfo("logits", FLOAT32, (*_TOKENS, parts.vocabulary))
    outputs = {info.name: info for info in (logits, *caches("present", "total_sequence_length"))}
    for output in (chosen := outputs if wanted is None else dict.fromkeys(output_list(wanted, outputs))):
        if output not in outputs:
            raise unknown_tensor(output, outputs, outputs)
    formats = ", ".join(f"{bytes_text(size)} of {layout.upper()}" for layout, size in sizes.most_common())
    summary = (
        f"Architecture: {name}, with {len(parts.layers)} layers of width {parts.width:,}\n"
        f"Context: {context:,} tokens, from a vocabulary of {parts.vocabulary:,}\nWeights: {formats}"
    )
    facts = {"architecture": name, "context": str(context), "vocabulary": str(parts.vocabulary)}
    return LanguageSource(
        format=format,
        inputs=inputs,
        signature=inputs,
        outputs=tuple(outputs[output] for output in chosen),
        short_context=next(iter(short_contexts), None),
        operators=dict(parts.counts.most_common()),
        metadata=metadata(graph_name=name, custom_metadata_map=facts),
        summary=summary,
        stored_bytes=sizes.total(),
        transformer=transformer,
        context=context,
        vocabulary=parts.vocabulary,
        header=header,
    )
