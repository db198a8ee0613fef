"""Parses the flatbuffer, and checks that each position in it refers to something."""

import functools
import re
import struct
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import tflite
from flatbuffers import flexbuffers

from anygpu import limits
from anygpu.errors import ModelError, quoted
from anygpu.frontends.disk import read_whole
from anygpu.frontends.tflite.structure import Call, Declaration, File, Graph, Level, Quantisation, Signature, Sparsity
from anygpu.graph.dtypes import FLOAT32, INT64, Array

_VERSION = 3
# What the generated accessors raise when an offset leads nowhere.
_DAMAGE = (struct.error, AssertionError, AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError)
_RENAMED = {"fused_activation_function": "activation"}
_ENUMS = {
    "activation": tflite.ActivationFunctionType,
    "padding": tflite.Padding,
    "reduce_function": tflite.ReduceWindowFunction,
    "mode": tflite.MirrorPadMode,
    "kernel_type": tflite.LSTMKernelType,
    "weights_format": tflite.FullyConnectedOptionsWeightsFormat,
}


def described(model: Path | bytes) -> str:
    return quoted(model) if isinstance(model, Path) else "the model given as bytes"


def parse_file(model: Path | bytes) -> File:
    try:
        data = read_whole(model) if isinstance(model, Path) else bytes(model)
    except OSError as error:
        raise ModelError(f"{described(model)} cannot be read: {error.strerror}.") from None
    if data[4:8] != b"TFL3":
        raise ModelError(f'{described(model)} is not a TFLite model: it lacks the identifier "TFL3".')
    try:
        return _file(tflite.Model.GetRootAs(data), data)
    except ModelError as error:
        raise ModelError(f"{described(model)} is damaged: {error}") from None
    except _DAMAGE as error:
        raise ModelError(f"{described(model)} is truncated or damaged: its flatbuffer cannot be parsed.") from error


def parse_flexbuffer(data: bytes) -> dict[str, Any]:
    """The map in which most custom operators keep their options."""
    try:
        return dict(flexbuffers.GetRoot(data).AsMap.Value)
    except (*_DAMAGE, RecursionError) as error:
        raise ModelError("its options are not a FlexBuffer map.") from error


@functools.cache
def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


def _length(table: Any, field: str) -> int:
    length: int = getattr(table, f"{field}Length")()
    if 4 * length > len(table._tab.Bytes):
        raise ModelError(f"it lists {length:,} {field.lower()}, which is more than the file has room for.")
    return length


def _tables(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(index) for index in range(_length(table, field))]


def _vector(table: Any, field: str) -> Array:
    values = getattr(table, f"{field}AsNumpy")()
    return values if isinstance(values, np.ndarray) else np.zeros(0, INT64)


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _position(index: int, count: int, noun: str, least: int = 0) -> int:
    if not least <= index < count:
        raise ModelError(f"it refers to {noun} {index}, but has {count}.")
    return index


def _positions(table: Any, field: str, count: int, least: int = 0) -> list[int]:
    return [_position(index, count, "tensor", least) for index in _vector(table, field).tolist()]


def _union(kind: str, table: Any) -> Any:
    member = getattr(tflite, kind)()
    member.Init(table.Bytes, table.Pos)
    return member


def _file(model: Any, data: bytes) -> File:
    if model.Version() != _VERSION:
        raise ModelError(f"its schema version is {model.Version()}, not {_VERSION}.")
    buffers = [_buffer(buffer, data) for buffer in _tables(model, "Buffers")]
    codes = [_operator_name(code) for code in _tables(model, "OperatorCodes")]
    tables = _tables(model, "Subgraphs")
    limits.require_nodes(sum(_length(graph, "Operators") for graph in tables))
    graphs = [_graph(graph, buffers, codes, data) for graph in tables]
    if not graphs:
        raise ModelError("it has no subgraph.")
    signatures = [_signature(signature, graphs) for signature in _tables(model, "SignatureDefs")]
    return File(model.Version(), _text(model.Description()), graphs, signatures, len(data))


def _buffer(buffer: Any, data: bytes) -> Array | None:
    # Files above 2 GB keep their data after the flatbuffer.
    outside = buffer.Offset() > 1
    values = np.frombuffer(data, np.uint8, buffer.Size(), buffer.Offset()) if outside else _vector(buffer, "Data")
    return values if values.size else None


def _operator_name(code: Any) -> tuple[str, bool]:
    # The generated BuiltinCode() ignores the wide field wherever the narrow one could hold the number.
    wide = code._tab.GetSlot(10, 0, flatbuffers.number_types.Int32Flags)
    number = max(wide, code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return _text(code.CustomCode()), True
    return _names(tflite.BuiltinOperator).get(number, f"number {number}"), False


def _graph(graph: Any, buffers: Sequence[Array | None], codes: Sequence[tuple[str, bool]], data: bytes) -> Graph:
    tensors = _tables(graph, "Tensors")
    inputs, outputs = (_positions(graph, field, len(tensors)) for field in ("Inputs", "Outputs"))
    names: dict[int, str] = {}
    taken: set[str] = set()
    for index in dict.fromkeys((*inputs, *outputs, *range(len(tensors)))):
        name = _text(tensors[index].Name()) or f"tensor_{index}"
        while name in taken:
            name += f"_{index}"
        names[index] = name
        taken.add(name)
    declarations = [_declaration(tensor, names[index], buffers) for index, tensor in enumerate(tensors)]
    calls = [_call(call, codes, len(tensors), data) for call in _tables(graph, "Operators")]
    return Graph(_text(graph.Name()), declarations, calls, inputs, outputs)


def _declaration(tensor: Any, name: str, buffers: Sequence[Array | None]) -> Declaration:
    shape = tuple(_vector(tensor, "Shape").tolist())
    signature = tuple(_vector(tensor, "ShapeSignature").tolist()) or shape
    data = buffers[_position(tensor.Buffer(), len(buffers), "buffer")] if tensor.Buffer() else None
    if min(shape, default=0) < 0 and (data is not None or tensor.IsVariable()):
        raise ModelError(f"tensor {quoted(name)} has a negative size in its shape {shape}.")
    kind = _names(tflite.TensorType).get(tensor.Type(), f"number {tensor.Type()}").lower()
    parameters = tensor.Quantization()
    if parameters is not None and parameters.DetailsType():
        kind = f"{kind} with blockwise or custom quantisation"
    return Declaration(
        name=name,
        type=kind,
        shape=shape,
        # Older converters never set has_rank, so a scalar and a tensor of unknown rank may look alike.
        signature=signature if signature or tensor.HasRank() else None,
        data=data,
        quantisation=_quantisation(parameters, name, shape) if parameters is not None and "int" in kind else None,
        sparsity=None if (sparsity := tensor.Sparsity()) is None else _sparsity(sparsity),
        is_variable=tensor.IsVariable(),
        is_resizable=not _length(tensor, "ShapeSignature"),
    )


def _quantisation(parameters: Any, name: str, shape: tuple[int, ...]) -> Quantisation | None:
    scales, zero_points = _vector(parameters, "Scale").astype(FLOAT32), _vector(parameters, "ZeroPoint")
    if not scales.any():
        return None
    # Some converters give a bias the axis of its filter.
    axis = parameters.QuantizedDimension() if len(shape) > 1 else 0
    fits = scales.size == 1 or (0 <= axis < len(shape) and shape[axis] == scales.size)
    if not fits or zero_points.size not in (0, 1, scales.size):
        raise ModelError(
            f"tensor {quoted(name)} of shape {shape} has {scales.size} scales and {zero_points.size} zero points "
            f"along axis {axis}."
        )
    return Quantisation(scales, zero_points if zero_points.any() else np.zeros(1, INT64), axis)


def _sparsity(sparsity: Any) -> Sparsity:
    def indices(level: Any, field: str) -> Array | None:
        if level.Format() == tflite.DimensionType.DENSE:
            return None
        kind = _names(tflite.SparseIndexVector)[getattr(level, f"{field}Type")()]
        return _vector(_union(kind, getattr(level, field)()), "Values").astype(INT64)

    levels = [
        Level(level.DenseSize(), indices(level, "ArraySegments"), indices(level, "ArrayIndices"))
        for level in _tables(sparsity, "DimMetadata")
    ]
    return Sparsity(_vector(sparsity, "TraversalOrder").tolist(), _vector(sparsity, "BlockMap").tolist(), levels)


def _call(call: Any, codes: Sequence[tuple[str, bool]], tensor_count: int, data: bytes) -> Call:
    name, is_custom = codes[_position(call.OpcodeIndex(), len(codes), "operator code")]
    options: dict[str, Any] = {}
    for field in ("BuiltinOptions", "BuiltinOptions2"):
        kind = _names(getattr(tflite, field)).get(getattr(call, f"{field}Type")())
        if kind != "NONE" and (table := getattr(call, field)()) is not None:
            options |= _options(kind, table) if kind else {"of an unknown kind": True}
    start = call.LargeCustomOptionsOffset()
    custom = data[start : start + call.LargeCustomOptionsSize()] if start > 1 else _vector(call, "CustomOptions")
    inputs, outputs = _positions(call, "Inputs", tensor_count, -1), _positions(call, "Outputs", tensor_count)
    return Call(name, is_custom, inputs, outputs, options, bytes(custom))


@functools.cache
def _layout(kind: str) -> tuple[dict[str, str], int]:
    """The accessor of each field of an options table, by the option's name, and the table's number of slots."""
    module, prefix = sys.modules[getattr(tflite, kind).__module__], f"{kind}Add"
    fields = [name.removeprefix(prefix) for name in vars(module) if name.startswith(prefix)]
    names = [re.sub("(?<!^)(?=[A-Z])", "_", field).lower() for field in fields]
    builder = flatbuffers.Builder(0)
    module.Start(builder)
    return {_RENAMED.get(name, name): field for name, field in zip(names, fields)}, len(builder.current_vtable)


def _options(kind: str, table: Any) -> dict[str, Any]:
    member, (fields, slots) = _union(kind, table), _layout(kind)
    options: dict[str, Any] = {}
    for name, field in fields.items():
        value = _vector(member, field).tolist() if hasattr(member, f"{field}AsNumpy") else getattr(member, field)()
        if name in _ENUMS:
            value = _names(_ENUMS[name]).get(value, value)
        options[name] = _text(value) if value is None or isinstance(value, bytes) else value
    if table.Offset(4 + 2 * slots):
        options["from a newer schema"] = True
    return options


def _signature(signature: Any, graphs: Sequence[Graph]) -> Signature:
    graph = _position(signature.SubgraphIndex(), len(graphs), "subgraph")
    count = len(graphs[graph].tensors)
    inputs, outputs = (
        {_text(entry.Name()): _position(entry.TensorIndex(), count, "tensor") for entry in _tables(signature, field)}
        for field in ("Inputs", "Outputs")
    )
    return Signature(_text(signature.SignatureKey()), graph, inputs, outputs)
