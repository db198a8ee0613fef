"""Operators that pass tensors on, choose between them, or repeat a graph."""

from collections.abc import Sequence

from anygpu import operations as ops
from anygpu.dtypes import BOOL, INT64
from anygpu.errors import InputError, ModelError, UnsupportedError, quoted
from anygpu.expr import Dim
from anygpu.formats.onnx.loops import Trip, iterate
from anygpu.formats.onnx.operators.operands import at_least_rank, one_size, scalar
from anygpu.formats.onnx.registry import Subgraph, operator
from anygpu.formats.onnx.values import Value, require_tensor
from anygpu.formats.source import TensorInfo
from anygpu.operations import Tensor
from anygpu.operations.control import cond_step


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Dropout", since=10)
def dropout(
    x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    training = training_mode is not None and ops.value_of(training_mode).any()
    if training and (ratio is None or ops.value_of(ratio).any()):
        raise UnsupportedError("training mode, which drops values at random, is unsupported.")
    return x, ops.full(x.shape, True, BOOL)


@operator("Dropout")
def dropout_with_float_mask(x: Tensor, ratio: Tensor | None = None) -> tuple[Tensor, Tensor]:
    return x, ops.full(x.shape, 1, x.dtype)


@operator("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    """Only a choice between tensors can be a step of the plan."""
    condition = scalar(condition, "the condition")
    if (results := cond_step(condition, lambda: _tensors(then_branch()), lambda: _tensors(else_branch()))) is not None:
        return results
    return then_branch() if ops.value_of(condition) else else_branch()


@operator("Loop")
def loop(limit: Value, condition: Value, *state: Value, body: Subgraph) -> list[Value]:
    """As in ONNX Runtime, the body's condition counts even where the node has none."""

    def trip(number: Tensor, before: Sequence[Value]) -> Trip:
        going, *results = body(number, ops.constant(True), *before, trip=number)
        return Trip(require_tensor(going), results[: len(state)], _tensors(results[len(state) :]))

    limit = None if limit is None else scalar(require_tensor(limit), "the trip count")
    last, stacks = iterate(trip, state, limit, None if condition is None else require_tensor(condition))
    return [*last, *(map(_no_rows, body.declared_outputs[1 + len(state) :]) if stacks is None else stacks)]


@operator("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> list[Tensor]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs, body)
    axes = _one_each(scan_input_axes, scanned, "scan_input_axes")
    scanned = _directed([ops.moveaxis(x, axis, 0) for x, axis in zip(scanned, axes)], scan_input_directions)
    last, stacks = _scanned(body, state, scanned)
    axes = _one_each(scan_output_axes, stacks, "scan_output_axes")
    return [*last, *(ops.moveaxis(x, 0, axis) for x, axis in zip(_directed(stacks, scan_output_directions), axes))]


@operator("Scan", since=8)
def scan_with_batches(
    lengths: Tensor | None, *inputs: Tensor, body: Subgraph, num_scan_inputs: int, directions: tuple[int, ...] = ()
) -> list[Tensor]:
    """Every tensor has a batch axis first. Outputs are 0 beyond an entry's length."""
    state, scanned = _state_and_scanned(inputs, num_scan_inputs, body)
    at_least_rank(scanned[0], 2)
    batch, most = _common_length([*inputs, *([] if lengths is None else [lengths])]), scanned[0].shape[1]

    def entry(number: Tensor, _: Sequence[Value]) -> Trip:
        length = most if lengths is None else one_size(ops.take(lengths, number), "a length")
        if not 0 <= length <= most:
            raise InputError(f"a length of {length} does not fit inputs of {most} steps.")
        rows = _directed([ops.take(x, number)[:length] for x in scanned], directions)
        last, stacks = _scanned(body, [ops.take(x, number) for x in state], rows, number * ops.sizes(most))
        return Trip(None, (), [*last, *(ops.pad(x, [(0, most - length), *[(0, 0)] * (x.ndim - 1)]) for x in stacks)])

    if (results := iterate(entry, (), ops.sizes(batch))[1]) is None:
        raise InputError("the batch is empty.")
    return results


def _scanned(
    body: Subgraph, state: Sequence[Tensor], scanned: Sequence[Tensor], first_trip: Tensor | int = 0
) -> tuple[list[Tensor], list[Tensor]]:
    length = _common_length(scanned)

    def trip(number: Tensor, before: Sequence[Value]) -> Trip:
        # With no trip to make, zeros show what shapes the outputs have.
        rows = [
            ops.full(x.shape[1:], 0, x.dtype) if length == 0 else ops.take(x, number, trusted=True) for x in scanned
        ]
        results = _tensors(body(*before, *rows, trip=number + first_trip))
        return Trip(None, results[: len(state)], results[len(state) :])

    last, stacks = iterate(trip, state, ops.sizes(length, INT64))
    return _tensors(last), list(map(_no_rows, body.declared_outputs[len(state) :])) if stacks is None else stacks


def _state_and_scanned(inputs: Sequence[Tensor], count: int, body: Subgraph) -> tuple[list[Tensor], list[Tensor]]:
    if not 0 < count <= len(inputs) or len(body.declared_outputs) < len(inputs) - count:
        raise ModelError(
            f"num_scan_inputs is {count}, which does not fit {len(inputs)} input(s) "
            f"and a body with {len(body.declared_outputs)} output(s)."
        )
    return list(inputs[:-count]), list(inputs[-count:])


def _common_length(tensors: Sequence[Tensor]) -> Dim:
    if any(x.ndim == 0 or x.shape[0] != tensors[0].shape[0] for x in tensors):
        raise InputError(f"shapes {', '.join(str(x.shape) for x in tensors)} differ along the scanned axis.")
    return tensors[0].shape[0]


def _one_each(values: tuple[int, ...], tensors: Sequence[Tensor], name: str) -> tuple[int, ...]:
    if values and len(values) != len(tensors):
        raise ModelError(f"{name} has {len(values)} values for {len(tensors)} tensors.")
    return values or (0,) * len(tensors)


def _directed(tensors: Sequence[Tensor], directions: tuple[int, ...]) -> list[Tensor]:
    backwards = _one_each(directions, tensors, "a list of directions")
    return [ops.flip(x, 0) if reverse else x for x, reverse in zip(tensors, backwards)]


def _no_rows(info: TensorInfo) -> Tensor:
    """A scan output of a loop that makes no trip. As in ONNX Runtime, a size that is not declared is 0."""
    if info.dtype is None:
        raise UnsupportedError(f"the loop makes no trip, and its body declares no type for {quoted(info.name)}.")
    return ops.full((0, *(size if isinstance(size, int) else 0 for size in info.shape or ())), 0, info.dtype)


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    return [require_tensor(value) for value in values]
