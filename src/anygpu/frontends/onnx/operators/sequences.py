"""Sequences of tensors, and optionals. Both exist only while tracing, so most of these operators cost nothing."""

from collections.abc import Sequence

from anygpu.errors import InputError, ModelError
from anygpu.frontends.onnx.calls import Subgraph
from anygpu.frontends.onnx.loops import Trip, iterate
from anygpu.frontends.onnx.operators.operands import scalar
from anygpu.frontends.onnx.registry import operator
from anygpu.frontends.onnx.values import TensorSequence, Value, require_sequence, require_tensor
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, DType


@operator("SequenceEmpty")
def sequence_empty(*, dtype: DType = FLOAT32) -> TensorSequence:
    return TensorSequence(dtype)


@operator("SequenceConstruct")
def sequence_construct(*items: Node) -> TensorSequence:
    return TensorSequence(items[0].dtype).appended(*items)


@operator("SequenceLength")
def sequence_length(sequence: Value) -> Node:
    return ir.sizes(require_sequence(sequence).length)


@operator("SequenceAt")
def sequence_at(sequence: Value, position: Value) -> Node:
    return require_sequence(sequence).at(_position(position))


@operator("SequenceInsert")
def sequence_insert(sequence: Value, item: Value, position: Value = None) -> TensorSequence:
    sequence, item = require_sequence(sequence), require_tensor(item)
    if position is None:
        return sequence.appended(item)
    place = sequence.place_of(_position(position), sequence.length)
    return sequence.part(0, place).appended(item).extended(sequence.part(place, sequence.length).blocks)


@operator("SequenceErase")
def sequence_erase(sequence: Value, position: Value = None) -> TensorSequence:
    sequence = require_sequence(sequence)
    place = sequence.place_of(ir.constant(-1) if position is None else _position(position), sequence.length - 1)
    return sequence.part(0, place).extended(sequence.part(place + 1, sequence.length).blocks)


@operator("SplitToSequence")
def split_to_sequence(x: Node, split: Node | None = None, *, axis: int = 0, keepdims: bool = True) -> TensorSequence:
    axis, empty = ir.normal_axis(axis, x.ndim), TensorSequence(x.dtype)
    if split is None and not keepdims:
        return empty.extended([ir.moveaxis(x, axis, 0)])
    if split is not None and split.ndim > 0:
        return empty.appended(*ir.split(x, ir.sizes_of(split), axis))
    size = 1 if split is None else int(ir.sizes_of(split)[0])
    if size < 1:
        raise InputError(f"split is {size}, but must be positive.")
    count, rest = x.shape[axis] // size, x.shape[axis] % size
    whole, last = ir.split(x, [count * size, rest], axis)
    block = ir.moveaxis(ir.reshape(whole, (*x.shape[:axis], count, size, *x.shape[axis + 1 :])), axis, 0)
    return empty.extended([block] if rest == 0 else [block, last[None]])


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: bool = False) -> Node:
    if not (blocks := require_sequence(sequence).blocks):
        raise InputError("the sequence is empty.")
    axis = ir.normal_axis(axis, blocks[0].ndim - (not new_axis))
    parts = [ir.moveaxis(block, 0, axis) for block in blocks]
    if not new_axis:
        parts = [
            ir.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])) for x in parts
        ]
    return ir.concat(parts, axis)


@operator("SequenceMap")
def sequence_map(first: Value, *others: Value, body: Subgraph) -> list[TensorSequence]:
    length = require_sequence(first).length
    if any(isinstance(other, TensorSequence) and other.length != length for other in others):
        raise InputError("the sequences differ in length.")

    def results_of(number: Node) -> list[Node]:
        items = [value.at(number) if isinstance(value, TensorSequence) else value for value in (first, *others)]
        return [require_tensor(result) for result in body(*items, trip=number)]

    def trip(number: Node, before: Sequence[Value]) -> Trip:
        return Trip(None, [require_sequence(old).appended(new) for old, new in zip(before, results_of(number))])

    dtypes = [info.dtype for info in body.declared_outputs if info.dtype is not None]
    if len(dtypes) < len(body.declared_outputs):
        if length == 0:
            raise ModelError("the sequence is empty, and the body does not declare the types of its outputs.")
        dtypes = [result.dtype for result in results_of(ir.constant(0))]
    return [
        require_sequence(x) for x in iterate(trip, [TensorSequence(dtype) for dtype in dtypes], ir.sizes(length))[0]
    ]


@operator("Optional")
def optional(value: Value = None, *, type: object = None) -> Value:
    """Nothing can be computed from an empty optional, so its type makes no difference."""
    return value


@operator("OptionalHasElement")
def optional_has_element(value: Value = None) -> Node:
    return ir.constant(value is not None)


@operator("OptionalGetElement")
def optional_get_element(value: Value) -> Value:
    if value is None:
        raise InputError("the optional is empty.")
    return value


def _position(value: Value) -> Node:
    position = scalar(require_tensor(value), "the position")
    if position.dtype.kind != "i":
        raise InputError(f"the position must be an integer, not {position.dtype}.")
    return position
