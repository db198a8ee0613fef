"""Matrix products."""

from typing import Literal

from anygpu import operations as ops
from anygpu.dtypes import INT32
from anygpu.errors import UnsupportedError
from anygpu.formats.tflite.operators.operands import Activation, activated, biased
from anygpu.formats.tflite.registry import Declarations, operator
from anygpu.operations import Tensor


@operator("FULLY_CONNECTED")
def fully_connected(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    activation: Activation = "NONE",
    keep_num_dims: bool = False,
    weights_format: Literal["DEFAULT"] = "DEFAULT",
) -> Tensor:
    rows = x if keep_num_dims else ops.reshape(x, (-1, weights.shape[-1]))
    return activated(biased(ops.matmul(rows, ops.transpose(weights, (1, 0))), bias), activation)


@operator("BATCH_MATMUL")
def batch_matmul(a: Tensor, b: Tensor, *, adj_x: bool = False, adj_y: bool = False, results: Declarations) -> Tensor:
    if results[0].type == "int32" and results[0].quantisation is None and a.dtype.kind == "f":
        raise UnsupportedError("an int32 product of quantised tensors is unsupported.")
    if a.dtype.kind != "f":
        a, b = ops.cast(a, INT32), ops.cast(b, INT32)
    return ops.matmul(ops.moveaxis(a, -1, -2) if adj_x else a, ops.moveaxis(b, -1, -2) if adj_y else b)
