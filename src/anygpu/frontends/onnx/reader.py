"""Reads an ONNX model into a Source."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnx import GraphProto, ModelProto, ValueInfoProto, checker, shape_inference

from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.containers import item_name, output_names, packed_output, spare_suffix
from anygpu.frontends.folder import Fetch, Folder
from anygpu.frontends.onnx.declarations import declared_dtype, declared_info, settle_head_sizes
from anygpu.frontends.onnx.files import parse_model
from anygpu.frontends.onnx.functions import inline_functions, standard_opset
from anygpu.frontends.onnx.parser import Parser
from anygpu.frontends.onnx.registry import NEWEST_OPSET
from anygpu.frontends.onnx.structure import defined_names, stored_tensors, text
from anygpu.frontends.onnx.values import TensorSequence, Value, described
from anygpu.frontends.program import Program
from anygpu.frontends.reading import FileSource, output_list, unknown_tensor
from anygpu.frontends.source import Source, TensorInfo
from anygpu.graph import Node
from anygpu.graph.ir.masks import sparing_reads
from anygpu.graph.ir.noise import NOISE, first_noise


@dataclass(eq=False, kw_only=True)
class OnnxSource(FileSource):
    program: Program[str]
    folder: Folder
    _read_counts: set[str] = field(default_factory=set)

    def _results(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        self.folder.require_unchanged()
        given: dict[str, Value] = {**inputs, **{info.name: _input_value(info, inputs) for info in self.inputs}}

        def trace() -> list[Node]:
            return [x for part in map(_output_tensors, self.outputs, self.program.trace(given)) for x in part]

        has_masks = "NonZero" in self.operators and "ScatterND" in self.operators
        with self._budget(inputs):
            values = sparing_reads(trace, inputs.values(), self._read_counts) if has_masks else trace()
        return dict(zip((name for info in self.outputs for name in output_names(info)), values))


def read_onnx(model: Path | bytes, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> Source:
    """Parse a model, keeping what `outputs` need. What anygpu lacks is listed in the result, and not raised."""
    proto, cut, size = parse_model(model)
    inline_functions(proto)
    graph = proto.graph
    opsets = _opsets(proto)
    folder = Folder(model if isinstance(model, Path) else None, fetch, size)
    parser = Parser(opsets, folder, cut)
    program = parser.program(graph, _wanted(graph, outputs))

    declared = _declared(proto, program.outputs, parser.operators)
    needed, stored = set(program.reads), stored_tensors(graph)
    names = list(dict.fromkeys(value.name for value in graph.input))
    inputs = [name for name in names if name in needed and name not in stored]
    for noun, group in (("input", inputs), ("output", program.outputs)):
        for name in filter(declared.__contains__, group):
            try:
                declared_dtype(declared[name])
            except UnsupportedError as lack:
                parser.refuse(str(lack), noun, name)
    opset = max([opsets[""], *filter(None, map(standard_opset, proto.functions))])
    too_new = [f"opset {opset} (the newest supported is {NEWEST_OPSET})"] if opset > NEWEST_OPSET else []
    suffix = spare_suffix([*names, *program.outputs])

    def infos(chosen: Iterable[str]) -> tuple[TensorInfo, ...]:
        return tuple(declared_info(declared.get(name, ValueInfoProto(name=name)), suffix) for name in chosen)

    return OnnxSource(
        format="onnx",
        inputs=infos(inputs),
        outputs=infos(program.outputs),
        signature=infos(name for name in (names if outputs is None else inputs) if name not in stored),
        unused_inputs=infos(name for name in names if name not in needed),
        optional_inputs=infos(name for name in names if name in needed and name in stored),
        operators=dict(parser.operators.most_common()),
        unsupported=(*too_new, *parser.unsupported()),
        metadata=_metadata(proto),
        program=program,
        folder=folder,
        stored_bytes=folder.stored_bytes,
        state={NOISE: first_noise()} if NOISE in needed else {},
    )


def _opsets(model: ModelProto) -> dict[str, int]:
    """Each domain's version. A model may leave it to its functions to import the standard operators."""
    standard = filter(None, map(standard_opset, (model, *model.functions)))
    return {text(entry.domain): int(entry.version) for entry in model.opset_import} | {"": next(standard, NEWEST_OPSET)}


def _declared(model: ModelProto, outputs: Sequence[str], operators: Iterable[str]) -> dict[str, ValueInfoProto]:
    """An output with no type counts as a tensor. Where it may be something else, ONNX works the type out."""
    graph = model.graph
    declared = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
    if "com.microsoft.GroupQueryAttention" in operators:
        settle_head_sizes(graph, declared)
    untyped = {name for name in outputs if name not in declared or not declared[name].type.WhichOneof("value")}
    makes_containers = any("Sequence" in kind or "Optional" in kind for kind in operators)
    if untyped and (makes_containers or not all(declared_info(value).is_tensor for value in graph.input)):
        with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
            inferred = shape_inference.infer_shapes(model).graph
            declared |= {
                value.name: value for value in (*inferred.output, *inferred.value_info) if value.name in untyped
            }
    return declared


def _input_value(info: TensorInfo, inputs: Mapping[str, Node]) -> Value:
    if info.name not in inputs or not info.is_sequence:
        return inputs.get(info.name)
    names = itertools.takewhile(inputs.__contains__, (item_name(info, place) for place in itertools.count()))
    return TensorSequence(inputs[info.name].dtype).appended(*(inputs[name] for name in names))


def _output_tensors(info: TensorInfo, value: Value) -> list[Node]:
    if value is None and info.is_optional:
        return packed_output(None)
    if isinstance(value, TensorSequence) and info.is_sequence:
        return packed_output(value.blocks)
    if isinstance(value, Node) and not info.is_sequence:
        return packed_output([value[None]]) if info.is_optional else [value]
    raise ModelError(f"output {quoted(info.name)} is {described(value)}, which is not what the model declares.")


def _wanted(graph: GraphProto, outputs: Sequence[str] | None) -> list[str]:
    declared = [value.name for value in graph.output]
    if outputs is None:
        if not declared:
            raise ModelError("the model declares no outputs. Name the tensors to compute with `outputs`.")
        return list(dict.fromkeys(declared))
    wanted, defined = list(dict.fromkeys(output_list(outputs, declared))), defined_names(graph)
    for name in wanted:
        if name not in defined:
            raise unknown_tensor(name, defined, declared)
    return wanted


def _metadata(model: ModelProto) -> dict[str, object]:
    return {
        "producer_name": text(model.producer_name),
        "graph_name": text(model.graph.name),
        "graph_description": text(model.graph.doc_string),
        "domain": text(model.domain),
        "description": text(model.doc_string),
        "version": model.model_version,
        "custom_metadata_map": {text(entry.key): text(entry.value) for entry in model.metadata_props},
    }
