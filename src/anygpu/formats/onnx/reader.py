"""Reads an ONNX model into a Source."""

import difflib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, TensorShapeProto, ValueInfoProto

from anygpu import ir
from anygpu.dtypes import Array, DType
from anygpu.errors import InputError, ModelError, UnsupportedError, quoted
from anygpu.formats.folder import Fetch, Folder
from anygpu.formats.onnx.files import parse_model
from anygpu.formats.onnx.functions import inline_functions
from anygpu.formats.onnx.parser import Parser
from anygpu.formats.onnx.program import RUN_COUNT, Program
from anygpu.formats.onnx.registry import DEFAULT_DOMAINS, NEWEST_OPSET, find_operator
from anygpu.formats.onnx.structure import defined_names, stored_tensors, text
from anygpu.formats.onnx.weights import dtype_of
from anygpu.formats.source import Source, TensorInfo
from anygpu.operations import Tensor
from anygpu.operations.masks import sparing_reads


@dataclass(eq=False)
class OnnxSource:
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    signature: tuple[TensorInfo, ...]
    unused_inputs: tuple[TensorInfo, ...]
    optional_inputs: tuple[TensorInfo, ...]
    operators: Mapping[str, int]
    unsupported: tuple[str, ...]
    metadata: Mapping[str, object]
    program: Program
    format: str = "onnx"
    aliases: Mapping[str, str] = field(default_factory=dict)
    state: Mapping[str, Array] = field(default_factory=dict)
    _read_counts: set[str] = field(default_factory=set)

    def trace(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if self.unsupported:
            raise UnsupportedError(f"the model needs what anygpu lacks: {'; '.join(self.unsupported)}.")
        for info in self.inputs:
            if info.name not in inputs:
                raise InputError(f"input {quoted(info.name)} is missing.")
        # Else the first node to read an input would be named as its source.
        ir.attribute(inputs.values(), [])
        trace = functools.partial(self.program.trace, inputs)
        has_masks = "NonZero" in self.operators and "ScatterND" in self.operators
        values = sparing_reads(trace, inputs.values(), self._read_counts) if has_masks else trace()
        results = dict(zip(self.program.outputs, values))
        return results | {name: inputs[name] + 1 for name in self.state}


def read_onnx(model: Path | bytes, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> Source:
    """Parse a model, keeping what `outputs` need. What anygpu lacks is listed in the result, and not raised."""
    proto, data = parse_model(model)
    inline_functions(proto)
    graph = proto.graph
    opset = _opset(proto)
    parser = Parser(opset, Folder(model.parent if isinstance(model, Path) else None, fetch, data))
    program = parser.program(graph, _wanted(graph, outputs))

    declared = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
    needed, stored = set(program.reads), stored_tensors(graph)
    names = list(dict.fromkeys(value.name for value in graph.input))
    inputs = [name for name in names if name in needed and name not in stored]
    for noun, group in (("input", inputs), ("output", program.outputs)):
        for name in filter(declared.__contains__, group):
            try:
                _declared_dtype(declared[name])
            except UnsupportedError as lack:
                parser.refuse(str(lack), noun, name)
    too_new = [f"opset {opset} (the newest supported is {NEWEST_OPSET})"] if opset > NEWEST_OPSET else []
    return OnnxSource(
        inputs=tuple(_info(declared[name]) for name in inputs),
        outputs=tuple(_info(declared.get(name, ValueInfoProto(name=name))) for name in program.outputs),
        signature=tuple(_info(declared[name]) for name in (names if outputs is None else inputs) if name not in stored),
        unused_inputs=tuple(_info(declared[name]) for name in names if name not in needed),
        optional_inputs=tuple(_info(declared[name]) for name in names if name in needed and name in stored),
        operators=dict(parser.operators.most_common()),
        unsupported=(*too_new, *parser.unsupported()),
        metadata=_metadata(proto),
        program=program,
        state={RUN_COUNT: np.zeros((), np.uint32)} if RUN_COUNT in needed else {},
    )


def _opset(model: ModelProto) -> int:
    """The version of the standard operators. A model may leave it to its functions to import them."""
    imports = [
        (owner, int(entry.version))
        for owner in (model, *model.functions)
        for entry in owner.opset_import
        if entry.domain in DEFAULT_DOMAINS
    ]
    opset = imports[0][1] if imports else NEWEST_OPSET
    for owner, version in imports:
        for node in owner.node if isinstance(owner, FunctionProto) else ():
            if find_operator(node.op_type, version) is not find_operator(node.op_type, opset):
                raise ModelError(
                    f"function {quoted(owner.name)} has opset {version} and the model {opset}, "
                    f"between which {node.op_type} changes its meaning."
                )
    return opset


def _wanted(graph: GraphProto, outputs: Sequence[str] | None) -> list[str]:
    declared = [value.name for value in graph.output]
    if outputs is None:
        if not declared:
            raise ModelError("the model declares no outputs. Name the tensors to compute with `outputs`.")
        return list(dict.fromkeys(declared))
    wanted = [outputs] if isinstance(outputs, str) else list(dict.fromkeys(outputs))
    choices = f"Its outputs are {', '.join(map(quoted, declared))}."
    if not wanted:
        raise InputError(f"`outputs` names no tensor of the model. {choices}")
    defined = defined_names(graph)
    for name in wanted:
        if name not in defined:
            close = difflib.get_close_matches(str(name), sorted(defined))
            hint = f" Did you mean {' or '.join(map(quoted, close))}?" if close else ""
            raise InputError(f"the model has no tensor named {quoted(name)}.{hint} {choices}")
    return wanted


def _declared_dtype(value: ValueInfoProto) -> DType | None:
    kind = value.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"type {kind.removesuffix('_type')}")
    element_type = value.type.tensor_type.elem_type
    return dtype_of(element_type) if element_type else None


def _info(value: ValueInfoProto) -> TensorInfo:
    try:
        dtype = _declared_dtype(value)
    except UnsupportedError:
        dtype = None
    tensor = value.type.tensor_type
    return TensorInfo(value.name, dtype, tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None)


def _size(dim: TensorShapeProto.Dimension) -> int | str:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or "?"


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
