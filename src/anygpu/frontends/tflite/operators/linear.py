"""Matrix products."""

from typing import Literal

from anygpu.errors import UnsupportedError
from anygpu.frontends.tflite.operators.operands import Activation, activated, biased
from anygpu.frontends.tflite.registry import Declarations, operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32


@operator("FULLY_CONNECTED")
def fully_connected(
    x: Node,
    weights: Node,
    bias: Node | None,
    *,
    activation: Activation = "NONE",
    keep_num_dims: bool = False,
    weights_format: Literal["DEFAULT"] = "DEFAULT",
) -> Node:
    rows = x if keep_num_dims else ir.reshape(x, (-1, weights.shape[-1]))
    return activated(biased(ir.matmul(rows, ir.transpose(weights, (1, 0))), bias), activation)


@operator("BATCH_MATMUL")
def batch_matmul(a: Node, b: Node, *, adj_x: bool = False, adj_y: bool = False, results: Declarations) -> Node:
    if results[0].type == "int32" and results[0].quantisation is None and a.dtype.kind == "f":
        raise UnsupportedError("an int32 product of quantised tensors is unsupported.")
    if a.dtype.kind != "f":
        a, b = ir.cast(a, INT32), ir.cast(b, INT32)
    return ir.matmul(ir.moveaxis(a, -1, -2) if adj_x else a, ir.moveaxis(b, -1, -2) if adj_y else b)
