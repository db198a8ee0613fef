"""Lets every operator take bfloat16, float8, int4 and the like: it computes in a wider dtype, and then rounds."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnx import defs

from anygpu.frontends.registry import F
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import DType, format_of, is_float
from anygpu.graph.primitives.quantised import plain

_TAKE_ANY_FORMAT: set[Callable[..., Any]] = set()


def takes_any_format(function: F) -> F:
    """Marks an operator that is given such inputs as they are."""
    _TAKE_ANY_FORMAT.add(function)
    return function


def call(op_type: str, function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    if not any(map(_is_narrow, inputs)) or function in _TAKE_ANY_FORMAT or _only_passes_on(op_type):
        return function(*inputs, **attributes)
    returned: Any = function(*(plain(x) if _is_narrow(x) else x for x in inputs), **attributes)
    results = [returned] if isinstance(returned, Node) else returned
    narrowed = []
    for place, result in enumerate(results):
        dtype = None if result is None else _result_dtype(op_type, place, result, inputs, attributes)
        narrowed.append(result if dtype is None or format_of(dtype) is None else ir.cast(result, dtype))
    return narrowed


def _is_narrow(value: object) -> bool:
    return isinstance(value, Node) and format_of(value.dtype) is not None


@functools.cache
def _only_passes_on(op_type: str) -> bool:
    """Whether an operator is one of control flow, sequences or optionals, which never look at an element."""
    if not defs.has(op_type):
        return False
    schema = defs.get_schema(op_type)
    allowed = [name for constraint in schema.type_constraints for name in constraint.allowed_type_strs]
    has_body = any(attribute.type == defs.OpSchema.AttrType.GRAPH for attribute in schema.attributes.values())
    return has_body or not all(name.startswith("tensor") for name in allowed)


def _result_dtype(
    op_type: str, place: int, result: Node, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> DType | None:
    """The dtype of the input that the specification ties an output to."""
    if not defs.has(op_type):
        floats = [x.dtype for x in inputs if x is not None and is_float(x.dtype)]
        return floats[0] if floats and result.dtype.kind == "f" else None
    schema = defs.get_schema(op_type)
    wanted = schema.outputs[min(place, len(schema.outputs) - 1)].type_str
    tied = [x for formal, x in zip(schema.inputs, inputs) if x is not None and formal.type_str == wanted]
    if not tied and "dtype" in schema.attributes and "dtype" not in attributes:
        tied = [inputs[0]]
    return tied[0].dtype if tied else None
