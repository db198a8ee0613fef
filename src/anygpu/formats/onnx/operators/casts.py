"""Changes of element type."""

from anygpu import operations as ops
from anygpu.dtypes import DType
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor


# `saturate` and `round_mode` apply only to the float8 types, which are refused.
@operator("Cast")
def cast(x: Tensor, *, to: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return ops.cast(x, to)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    return ops.cast(x, like.dtype)
