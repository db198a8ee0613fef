"""Branches, loops and variables."""

import functools
from collections.abc import Sequence

import numpy as np

from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.tflite.program import Subgraph
from anygpu.frontends.tflite.registry import Variables, operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import UINT8


def variable_name(container: str, shared_name: str) -> str:
    return f"variable {container}/{shared_name}"


def _name_in(handle: Node) -> str:
    if not handle.is_a(ir.Constant) or handle.dtype != UINT8:
        raise ModelError("its variable is not one that VAR_HANDLE names.")
    return ir.value_of(handle).tobytes().decode(errors="replace")


@operator("VAR_HANDLE", raw=True)
def var_handle(*, container: str = "", shared_name: str = "") -> Node:
    return ir.constant(np.frombuffer(variable_name(container, shared_name).encode(), UINT8))


@operator("READ_VARIABLE", raw=True)
def read_variable(handle: Node, *, variables: Variables) -> Node:
    if (name := _name_in(handle)) not in variables:
        raise ModelError(f"{quoted(name)} is read before anything assigns it.")
    return variables[name]


@operator("ASSIGN_VARIABLE", raw=True)
def assign_variable(handle: Node, value: Node, *, variables: Variables) -> list[Node]:
    variables[_name_in(handle)] = value
    return []


@operator("CALL_ONCE", raw=True)
def call_once(*, init_subgraph_index: Subgraph) -> list[Node]:
    """The reader has run the subgraph, to find the variables' first values."""
    return []


def _changed(variables: Variables, *subgraphs: Subgraph) -> list[str]:
    """The variables that must pass through a branch or a loop beside its own tensors."""
    return [name for name in variables if any(name in subgraph.assigned for subgraph in subgraphs)]


@operator("IF", raw=True, on_complex=True)
def if_(
    condition: Node,
    *arguments: Node,
    then_subgraph_index: Subgraph,
    else_subgraph_index: Subgraph,
    variables: Variables,
) -> list[Node]:
    names = _changed(variables, then_subgraph_index, else_subgraph_index)

    def branch(subgraph: Subgraph) -> list[Node]:
        inner = dict(variables)
        results = subgraph.call(arguments, inner)
        return [*(inner[name] for name in names), *results]

    then, otherwise = (functools.partial(branch, part) for part in (then_subgraph_index, else_subgraph_index))
    results = ir.cond(ir.reshape(condition, ()), then, otherwise)
    variables.update(zip(names, results))
    return results[len(names) :]


@operator("WHILE", raw=True, on_complex=True)
def while_(
    *arguments: Node, cond_subgraph_index: Subgraph, body_subgraph_index: Subgraph, variables: Variables
) -> list[Node]:
    if cond_subgraph_index.assigned:
        raise UnsupportedError("a loop whose condition assigns variables is unsupported.")
    counts = {len(arguments), len(body_subgraph_index.parameters), len(body_subgraph_index.outputs)}
    if len(counts) > 1 or len(cond_subgraph_index.outputs) != 1:
        raise ModelError(f"it needs one result from its condition, and a body that takes and gives {len(arguments)}.")
    names = _changed(variables, body_subgraph_index)
    # What the body hands on unchanged, such as weights and handles, stays outside the loop's state.
    pairs = enumerate(zip(body_subgraph_index.parameters, body_subgraph_index.outputs, strict=True))
    carried = [index for index, (before, after) in pairs if before is not after and before.type != "resource"]

    def unpacked(state: list[Node]) -> tuple[list[Node], Variables]:
        changed = dict(zip(carried, state))
        inner = variables | dict(zip(names, state[len(carried) :]))
        return [changed.get(index, x) for index, x in enumerate(arguments)], inner

    def packed(values: Sequence[Node], inner: Variables) -> list[Node]:
        return [*(values[index] for index in carried), *(inner[name] for name in names)]

    def condition(state: list[Node]) -> Node:
        (holds,) = cond_subgraph_index.call(*unpacked(state))
        return ir.reshape(holds, ())

    def body(state: list[Node]) -> list[Node]:
        values, inner = unpacked(state)
        return packed(body_subgraph_index.call(values, inner), inner)

    results, final = unpacked(ir.while_loop(condition, body, packed(arguments, variables)))
    variables.update(final)
    return results


@operator("STABLEHLO_COMPOSITE", raw=True, on_complex=True)
def composite(
    *arguments: Node,
    decomposition_subgraph_index: Subgraph,
    name: str = "",
    version: int = 0,
    composite_attributes: Sequence[int] = (),
    variables: Variables,
) -> list[Node]:
    """The name and the attributes describe what the decomposition spells out."""
    return decomposition_subgraph_index.call(arguments, variables)
