"""Branches, loops and variables."""

import functools
from collections.abc import Sequence

import numpy as np

from anygpu import operations as ops
from anygpu.dtypes import UINT8
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.formats.tflite.registry import Subgraph, Variables, operator
from anygpu.operations import Tensor


def variable_name(container: str, shared_name: str) -> str:
    return f"variable {container}/{shared_name}"


def _name_in(handle: Tensor) -> str:
    if handle.op != "constant" or handle.dtype != UINT8:
        raise ModelError("its variable is not one that VAR_HANDLE names.")
    return ops.value_of(handle).tobytes().decode(errors="replace")


@operator("VAR_HANDLE", raw=True)
def var_handle(*, container: str = "", shared_name: str = "") -> Tensor:
    return ops.constant(np.frombuffer(variable_name(container, shared_name).encode(), UINT8))


@operator("READ_VARIABLE", raw=True)
def read_variable(handle: Tensor, *, variables: Variables) -> Tensor:
    if (name := _name_in(handle)) not in variables:
        raise ModelError(f"{quoted(name)} is read before anything assigns it.")
    return variables[name]


@operator("ASSIGN_VARIABLE", raw=True)
def assign_variable(handle: Tensor, value: Tensor, *, variables: Variables) -> list[Tensor]:
    variables[_name_in(handle)] = value
    return []


@operator("CALL_ONCE", raw=True)
def call_once(*, init_subgraph_index: Subgraph) -> list[Tensor]:
    """The reader has run the subgraph, to find the variables' first values."""
    return []


def _changed(variables: Variables, *subgraphs: Subgraph) -> list[str]:
    """The variables that must pass through a branch or a loop beside its own tensors."""
    return [name for name in variables if any(name in subgraph.assigned for subgraph in subgraphs)]


@operator("IF", raw=True, on_complex=True)
def if_(
    condition: Tensor,
    *arguments: Tensor,
    then_subgraph_index: Subgraph,
    else_subgraph_index: Subgraph,
    variables: Variables,
) -> list[Tensor]:
    names = _changed(variables, then_subgraph_index, else_subgraph_index)

    def branch(subgraph: Subgraph) -> list[Tensor]:
        inner = dict(variables)
        results = subgraph.trace(arguments, inner)
        return [*(inner[name] for name in names), *results]

    then, otherwise = (functools.partial(branch, part) for part in (then_subgraph_index, else_subgraph_index))
    results = ops.cond(ops.reshape(condition, ()), then, otherwise)
    variables.update(zip(names, results))
    return results[len(names) :]


@operator("WHILE", raw=True, on_complex=True)
def while_(
    *arguments: Tensor, cond_subgraph_index: Subgraph, body_subgraph_index: Subgraph, variables: Variables
) -> list[Tensor]:
    if cond_subgraph_index.assigned:
        raise UnsupportedError("a loop whose condition assigns variables is unsupported.")
    counts = {len(arguments), len(body_subgraph_index.parameters), len(body_subgraph_index.outputs)}
    if len(counts) > 1 or len(cond_subgraph_index.outputs) != 1:
        raise ModelError(f"it needs one result from its condition, and a body that takes and gives {len(arguments)}.")
    names = _changed(variables, body_subgraph_index)
    # What the body hands on unchanged, such as weights and handles, stays outside the loop's state.
    pairs = enumerate(zip(body_subgraph_index.parameters, body_subgraph_index.outputs, strict=True))
    carried = [index for index, (before, after) in pairs if before is not after and before.type != "resource"]

    def unpacked(state: list[Tensor]) -> tuple[list[Tensor], Variables]:
        changed = dict(zip(carried, state))
        inner = variables | dict(zip(names, state[len(carried) :]))
        return [changed.get(index, x) for index, x in enumerate(arguments)], inner

    def packed(values: Sequence[Tensor], inner: Variables) -> list[Tensor]:
        return [*(values[index] for index in carried), *(inner[name] for name in names)]

    def condition(state: list[Tensor]) -> Tensor:
        (holds,) = cond_subgraph_index.trace(*unpacked(state))
        return ops.reshape(holds, ())

    def body(state: list[Tensor]) -> list[Tensor]:
        values, inner = unpacked(state)
        return packed(body_subgraph_index.trace(values, inner), inner)

    results, final = unpacked(ops.while_loop(condition, body, packed(arguments, variables)))
    variables.update(final)
    return results


@operator("STABLEHLO_COMPOSITE", raw=True, on_complex=True)
def composite(
    *arguments: Tensor,
    decomposition_subgraph_index: Subgraph,
    name: str = "",
    version: int = 0,
    composite_attributes: Sequence[int] = (),
    variables: Variables,
) -> list[Tensor]:
    """The name and the attributes describe what the decomposition spells out."""
    return decomposition_subgraph_index.trace(arguments, variables)
