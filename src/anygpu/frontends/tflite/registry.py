"""TFLite's table of operators. `frontends/registry.py` says how a signature is read.

An input that is left out is None. Options go by the schema's names, except that `fused_activation_function` is
`activation`. The annotation `Subgraph` turns a subgraph's position into something to call. Three keywords are not
options: `operands` and `results` have the declarations of the inputs and the outputs, and `variables` the present value
of each variable.

A function sees a quantised input as the float32 values it stands for, and its results are brought to the types that
the file declares.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from anygpu.frontends.registry import Operator, Registry
from anygpu.frontends.tflite.structure import Declaration
from anygpu.graph import Node

Variables: TypeAlias = dict[str, Node]
Declarations: TypeAlias = Sequence[Declaration]


@dataclass(frozen=True)
class TfliteOperator(Operator):
    # It takes and gives a quantised tensor's integers, as it only moves them.
    raw: bool = False
    # The inputs that are variable tensors. Their new values follow the outputs among the function's results.
    updates: Sequence[int] = ()
    # For a custom operator, what turns its bytes into options.
    custom: Callable[[bytes], Mapping[str, Any]] | None = None
    # It takes or gives complex tensors, as a leading axis of their two parts.
    on_complex: bool = False


OPERATORS = Registry(TfliteOperator)
operator = OPERATORS.register
