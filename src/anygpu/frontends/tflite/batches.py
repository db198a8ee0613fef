"""Runs a file on another batch than it declares.

The converter may have folded the declared batch into any constant, and the graph would then drop or mix rows without
failing. So it is traced for both batches, and each node has to pass the rows on.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from anygpu.errors import InputError, quoted
from anygpu.frontends.program import Step
from anygpu.frontends.tflite.program import Subgraph
from anygpu.frontends.tflite.registry import Variables
from anygpu.frontends.tflite.structure import Declaration
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, example

_READS_NO_ROWS = ("SHAPE", "RANK")


def has_batch(tensor: Declaration) -> bool:
    """A longer vector holds one example's features."""
    return tensor.is_resizable and (len(tensor.shape) > 1 or tensor.shape == (1,)) and min(tensor.shape) > 0


def trace_any_batch(
    program: Subgraph,
    arguments: Sequence[Node],
    variables: Variables,
    budget: Callable[[], AbstractContextManager[object]],
) -> list[Node]:
    """`Subgraph.call`, or an InputError if the graph cannot take the arguments' batch."""
    given = dict(zip(program.parameters, arguments))
    resized = {tensor: x for tensor, x in given.items() if has_batch(tensor) and x.shape[0] != tensor.shape[0]}
    if not resized:
        with budget():
            return program.call(arguments, variables)
    stand_ins = {tensor: _declared_rows(x, tensor) for tensor, x in resized.items()}
    with budget():
        usual = program.tensors(list((given | stand_ins).values()), dict(variables))
    try:
        with budget():
            values = program.tensors(arguments, variables)
        batches = [(tensor.shape[0], x.shape[0]) for tensor, x in resized.items()]
        for step in program.steps:
            _require_rows(step, usual, values, batches)
    except InputError as error:
        tensor, x = next(iter(resized.items()))
        raise InputError(
            f"input {quoted(tensor.name)} has shape {_shape(x)}, but the model cannot take another batch than that of "
            f"{tensor.shape}: {error}"
        ) from error
    return [values[tensor] for tensor in program.outputs]


def _declared_rows(x: Node, tensor: Declaration) -> Node:
    return ir.full(tensor.shape, 0, x.dtype) if x.is_constant and x.size == 0 else ir.broadcast_to(x[:1], tensor.shape)


def _require_rows(
    step: Step[Declaration],
    usual: Mapping[Declaration, Node],
    values: Mapping[Declaration, Node],
    batches: Sequence[tuple[int, Dim]],
) -> None:
    """`batches` has the declared and the present batch of each input that was resized."""

    def changed_axes(tensor: Declaration) -> list[int]:
        return [axis for axis, (a, b) in enumerate(zip(usual[tensor].shape, values[tensor].shape)) if a != b]

    def holds_rows(tensor: Declaration) -> bool:
        before, after = usual[tensor].shape, values[tensor].shape
        if len(before) != len(after) or len(axes := changed_axes(tensor)) != 1:
            return False
        (axis,) = axes
        # A reshape to (1, -1) keeps every number, but joins the rows into one.
        may_merge = axis == 0 or step.op_type != "RESHAPE"
        return any(
            after[axis] * declared == before[axis] * batch and (may_merge or before[axis] == declared)
            for declared, batch in batches
        )

    inputs, outputs = ([x for x in side if isinstance(x, Declaration)] for side in (step.inputs, step.outputs))
    if step.op_type in _READS_NO_ROWS or not any(map(changed_axes, inputs)):
        return
    # A loop's counter is among its results.
    kept = any if step.op_type in ("IF", "WHILE") else all
    if outputs and not kept(map(holds_rows, outputs)):
        shapes = ", ".join(str(_shape(values[tensor])) for tensor in outputs)
        raise InputError(f"{step} would drop or merge rows, and give shape {shapes}.")


def _shape(x: Node) -> tuple[int, ...]:
    return tuple(map(example, x.shape))
