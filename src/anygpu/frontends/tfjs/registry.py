"""TensorFlow.js's table of operators. `frontends/registry.py` says how a signature is read.

The keyword `noise` is no attribute, but a key for random numbers, which differs for each node and each run.
"""

import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.registry import Operator, Registry, permits
from anygpu.frontends.tfjs.attributes import DataType
from anygpu.frontends.tfjs.graph import NodeDef
from anygpu.frontends.tfjs.values import Complex, OpenList, Value

# These repeat what the inputs show, or only steer TensorFlow's own kernels and checks.
_WITHOUT_EFFECT = frozenset(
    {"N", "num_args", "num_host_args", "use_cudnn_on_gpu", "useCudnnOnGpu", "validate_indices", "sorted"}
    | {"incompatible_shape_error", "grad_a", "grad_b", "grad_x", "grad_y", "clear_after_read", "tensor_array_name"}
    | {"identical_element_shapes", "element_shape_except0", "exponential_avg_factor"}
)


@dataclass(frozen=True)
class TfjsOperator(Operator):
    """A `linear` one treats the real and imaginary parts of complex inputs alike, and is called for each."""

    linear: bool = False

    def bind(self, node: NodeDef) -> dict[str, Any]:
        """The keyword arguments for a node. Raises UnsupportedError with all that the function does not read."""
        spec, count = self.spec, len(node.inputs)
        if count < self.fewest_inputs or (count > len(spec.args) and not spec.varargs):
            raise ModelError(f"{node} has {count} inputs, but takes {', '.join(spec.args) or 'none'}.")
        keywords, lacks = {}, []
        for name, value in node.attributes.items():
            if name in self.attributes:
                keywords[name] = value
                lacks += _lacks(node, name, value, self.attributes[name])
            elif not (name in _WITHOUT_EFFECT or value in ((), "") or _is_type(value)):
                lacks.append(f"attribute {quoted(name)}")
        if lacks:
            raise UnsupportedError(f"{node.op} with {' and '.join(lacks)}")
        if missing := self.missing(*keywords, "noise"):
            raise ModelError(f"{node} lacks the attribute {quoted(missing)}.")
        return keywords

    def apply(self, inputs: Sequence[Value], keywords: Mapping[str, Any]) -> list[Value]:
        if self.linear and any(isinstance(x, Complex) for x in inputs):
            real: list[Any] = self.apply([x.real if isinstance(x, Complex) else x for x in inputs], keywords)
            imag: list[Any] = self.apply([x.imag if isinstance(x, Complex) else x for x in inputs], keywords)
            return list(map(Complex, real, imag))
        inputs = list(inputs)
        for place, (name, x) in enumerate(zip([*self.spec.args, *[self.spec.varargs or ""] * len(inputs)], inputs)):
            if isinstance(x, OpenList) and not isinstance(x, self.spec.annotations[name]):
                inputs[place] = x = x.settled()
            if not isinstance(x, self.spec.annotations[name]):
                kind = "complex" if isinstance(x, Complex) else f"a {type(x).__name__}"
                raise UnsupportedError(f"its input {quoted(name)} cannot be {kind}.")
        results = self.function(*inputs, **keywords)
        return list(results) if isinstance(results, Sequence) else [results]


# The reader itself takes these apart, so they have no function.
STRUCTURAL = (
    *("Const", "Placeholder", "NoOp", "Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch"),
    *("If", "StatelessIf", "While", "StatelessWhile"),
)
OPERATORS = Registry(TfjsOperator)
OPERATORS.update({name: [] for name in STRUCTURAL})
operator = OPERATORS.register

_REASONS = {
    "strings are not tensors of numbers": "StaticRegexReplace StringNGrams StringSplit StringToHashBucketFast",
    "hash tables are not tensors of numbers": "HashTable HashTableV2 InitializeTable InitializeTableV2 LookupTableFind "
    "LookupTableFindV2 LookupTableImport LookupTableImportV2 LookupTableSize LookupTableSizeV2",
    "its tensors are ragged": "RaggedGather RaggedRange RaggedTensorToTensor",
    "its result is sparse": "SparseFillEmptyRows SparseReshape",
    "pictures must be decoded before the model": "DecodeBmp DecodeGif DecodeImage DecodeJpeg DecodePng",
    "decision forests are not tensors of numbers": "SimpleMLCreateModelResource SimpleMLInferenceOpWithHandle "
    "SimpleMLLoadModelFromPathWithHandle",
}
REFUSED: dict[str, str] = {name: reason for reason, names in _REASONS.items() for name in names.split()}


def _is_type(value: object) -> bool:
    return all(isinstance(item, DataType) for item in (value if isinstance(value, tuple) else (value,)))


def _lacks(node: NodeDef, name: str, value: Any, annotation: Any) -> list[str]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return [] if permits(annotation, value) else [f"{name} {quoted(value)}"]
    if origin is Sequence and isinstance(value, tuple):
        return [lack for item in value for lack in _lacks(node, name, item, arguments[0])]
    if origin is Sequence or not isinstance(value, int | float if annotation is float else annotation):
        raise ModelError(f"{node} has the wrong kind of value, {quoted(value)}, for the attribute {quoted(name)}.")
    if isinstance(value, DataType) and not (node.op == "Cast" and value.name.startswith("complex")):
        try:
            _ = value.dtype
        except UnsupportedError as lack:
            return [str(lack)]
    return []
