"""Operators that pass tensors on, choose between them, or repeat a graph."""

from collections.abc import Sequence

from anygpu.errors import InputError, ModelError, UnsupportedError, quoted
from anygpu.frontends.onnx.calls import Subgraph
from anygpu.frontends.onnx.loops import Trip, iterate
from anygpu.frontends.onnx.operators.operands import at_least_rank, one_size, scalar
from anygpu.frontends.onnx.registry import operator
from anygpu.frontends.onnx.values import Value, require_tensor
from anygpu.frontends.source import TensorInfo
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT64
from anygpu.graph.expr import Dim
from anygpu.graph.ir.control import cond_step


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Dropout", since=10)
def dropout(
    x: Node, ratio: Node | None = None, training_mode: Node | None = None, *, seed: int = 0
) -> tuple[Node, Node]:
    training = training_mode is not None and ir.value_of(training_mode).any()
    if training and (ratio is None or ir.value_of(ratio).any()):
        raise UnsupportedError("training mode, which drops values at random, is unsupported.")
    return x, ir.full(x.shape, True, BOOL)


@operator("Dropout")
def dropout_with_float_mask(x: Node, ratio: Node | None = None) -> tuple[Node, Node]:
    return x, ir.full(x.shape, 1, x.dtype)


@operator("If")
def if_(condition: Node, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    """Only a choice between tensors can be a step of the plan."""
    condition = scalar(condition, "the condition")
    if (results := cond_step(condition, lambda: _tensors(then_branch()), lambda: _tensors(else_branch()))) is not None:
        return results
    return then_branch() if ir.value_of(condition) else else_branch()


@operator("Loop")
def loop(limit: Value, condition: Value, *state: Value, body: Subgraph) -> list[Value]:
    """As in ONNX Runtime, the body's condition counts even where the node has none."""

    def trip(number: Node, before: Sequence[Value]) -> Trip:
        going, *results = body(number, ir.constant(True), *before, trip=number)
        return Trip(require_tensor(going), results[: len(state)], _tensors(results[len(state) :]))

    limit = None if limit is None else scalar(require_tensor(limit), "the trip count")
    last, stacks = iterate(trip, state, limit, None if condition is None else require_tensor(condition))
    return [*last, *(map(_no_rows, body.declared_outputs[1 + len(state) :]) if stacks is None else stacks)]


@operator("Scan", since=9)
def scan(
    *inputs: Node,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> list[Node]:
    state, scanned = _state_and_scanned(inputs, num_scan_inputs, body)
    axes = _one_each(scan_input_axes, scanned, "scan_input_axes")
    scanned = _directed([ir.moveaxis(x, axis, 0) for x, axis in zip(scanned, axes)], scan_input_directions)
    last, stacks = _scanned(body, state, scanned)
    axes = _one_each(scan_output_axes, stacks, "scan_output_axes")
    return [*last, *(ir.moveaxis(x, 0, axis) for x, axis in zip(_directed(stacks, scan_output_directions), axes))]


@operator("Scan", since=8)
def scan_with_batches(
    lengths: Node | None, *inputs: Node, body: Subgraph, num_scan_inputs: int, directions: tuple[int, ...] = ()
) -> list[Node]:
    """Every tensor has a batch axis first. Outputs are 0 beyond an entry's length."""
    state, scanned = _state_and_scanned(inputs, num_scan_inputs, body)
    at_least_rank(scanned[0], 2)
    batch, most = _common_length([*inputs, *([] if lengths is None else [lengths])]), scanned[0].shape[1]

    def entry(number: Node, _: Sequence[Value]) -> Trip:
        length = most if lengths is None else one_size(ir.take(lengths, number), "a length")
        if not 0 <= length <= most:
            raise InputError(f"a length of {length} does not fit inputs of {most} steps.")
        rows = _directed([ir.take(x, number)[:length] for x in scanned], directions)
        last, stacks = _scanned(body, [ir.take(x, number) for x in state], rows, number * ir.sizes(most))
        return Trip(None, (), [*last, *(ir.pad(x, [(0, most - length), *[(0, 0)] * (x.ndim - 1)]) for x in stacks)])

    if (results := iterate(entry, (), ir.sizes(batch))[1]) is None:
        raise InputError("the batch is empty.")
    return results


def _scanned(
    body: Subgraph, state: Sequence[Node], scanned: Sequence[Node], first_trip: Node | int = 0
) -> tuple[list[Node], list[Node]]:
    length = _common_length(scanned)

    def trip(number: Node, before: Sequence[Value]) -> Trip:
        # With no trip to make, zeros show what shapes the outputs have.
        rows = [ir.full(x.shape[1:], 0, x.dtype) if length == 0 else ir.take(x, number, trusted=True) for x in scanned]
        results = _tensors(body(*before, *rows, trip=number + first_trip))
        return Trip(None, results[: len(state)], results[len(state) :])

    last, stacks = iterate(trip, state, ir.sizes(length, INT64))
    return _tensors(last), list(map(_no_rows, body.declared_outputs[len(state) :])) if stacks is None else stacks


def _state_and_scanned(inputs: Sequence[Node], count: int, body: Subgraph) -> tuple[list[Node], list[Node]]:
    if not 0 < count <= len(inputs) or len(body.declared_outputs) < len(inputs) - count:
        raise ModelError(
            f"num_scan_inputs is {count}, which does not fit {len(inputs)} input(s) "
            f"and a body with {len(body.declared_outputs)} output(s)."
        )
    return list(inputs[:-count]), list(inputs[-count:])


def _common_length(tensors: Sequence[Node]) -> Dim:
    if any(x.ndim == 0 or x.shape[0] != tensors[0].shape[0] for x in tensors):
        raise InputError(f"shapes {', '.join(str(x.shape) for x in tensors)} differ along the scanned axis.")
    return tensors[0].shape[0]


def _one_each(values: tuple[int, ...], tensors: Sequence[Node], name: str) -> tuple[int, ...]:
    if values and len(values) != len(tensors):
        raise ModelError(f"{name} has {len(values)} values for {len(tensors)} tensors.")
    return values or (0,) * len(tensors)


def _directed(tensors: Sequence[Node], directions: tuple[int, ...]) -> list[Node]:
    backwards = _one_each(directions, tensors, "a list of directions")
    return [ir.flip(x, 0) if reverse else x for x, reverse in zip(tensors, backwards)]


def _no_rows(info: TensorInfo) -> Node:
    """A scan output of a loop that makes no trip. As in ONNX Runtime, a size that is not declared is 0."""
    if info.dtype is None:
        raise UnsupportedError(f"the loop makes no trip, and its body declares no type for {quoted(info.name)}.")
    return ir.full((0, *(size if isinstance(size, int) else 0 for size in info.shape or ())), 0, info.dtype)


def _tensors(values: Sequence[Value]) -> list[Node]:
    return [require_tensor(value) for value in values]
