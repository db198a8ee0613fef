"""What a graph declares about its inputs and outputs."""

from onnx import TensorShapeProto, TypeProto, ValueInfoProto

from anygpu.errors import UnsupportedError
from anygpu.frontends.onnx.structure import text
from anygpu.frontends.onnx.weights import dtype_of
from anygpu.frontends.source import TensorInfo
from anygpu.graph.dtypes import DType


def declared_dtype(value: ValueInfoProto) -> DType | None:
    """Raises for a type that anygpu does not have."""
    inner = _unwrapped(value.type)[0]
    kind = inner.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"type {'' if inner is value.type else 'nested '}{kind.removesuffix('_type')}")
    return dtype_of(inner.tensor_type.elem_type) if inner.tensor_type.elem_type else None


def declared_info(value: ValueInfoProto, part_suffix: str = "") -> TensorInfo:
    try:
        dtype = declared_dtype(value)
    except UnsupportedError:
        dtype = None
    inner, is_sequence, is_optional = _unwrapped(value.type)
    shape = tuple(map(_size, inner.tensor_type.shape.dim)) if inner.tensor_type.HasField("shape") else None
    return TensorInfo(value.name, dtype, shape, is_sequence, is_optional, part_suffix=part_suffix)


def _unwrapped(declared: TypeProto) -> tuple[TypeProto, bool, bool]:
    """The type of the tensors inside, whether they form a sequence, and whether the whole is optional."""
    if is_optional := declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if is_sequence := declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    return declared, is_sequence, is_optional


def _size(dim: TensorShapeProto.Dimension) -> int | str:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or "?"
