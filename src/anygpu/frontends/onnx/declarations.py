"""What a graph declares about its inputs and outputs."""

from collections.abc import Mapping

from onnx import GraphProto, TensorShapeProto, TypeProto, ValueInfoProto

from anygpu.errors import UnsupportedError
from anygpu.frontends.onnx.structure import text
from anygpu.frontends.onnx.weights import dtype_of
from anygpu.frontends.source import TensorInfo
from anygpu.graph.dtypes import DType


def declared_dtype(value: ValueInfoProto) -> DType | None:
    """Raises for a type that anygpu does not have."""
    inner = unwrapped(value.type)[0]
    kind = inner.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise UnsupportedError(f"type {'' if inner is value.type else 'nested '}{kind.removesuffix('_type')}")
    return dtype_of(inner.tensor_type.elem_type) if inner.tensor_type.elem_type else None


def declared_info(value: ValueInfoProto, part_suffix: str = "") -> TensorInfo:
    try:
        dtype = declared_dtype(value)
    except UnsupportedError:
        dtype = None
    inner, is_sequence, is_optional = unwrapped(value.type)
    shape = tuple(map(_size, inner.tensor_type.shape.dim)) if inner.tensor_type.HasField("shape") else None
    return TensorInfo(value.name, dtype, shape, is_sequence, is_optional, part_suffix=part_suffix)


def settle_head_sizes(graph: GraphProto, declared: Mapping[str, ValueInfoProto]) -> None:
    """onnxruntime-genai names the last size of its caches, though the attention that reads them allows only one."""

    def last_size(name: str) -> list[TensorShapeProto.Dimension]:
        return declared[name].type.tensor_type.shape.dim[-1:] if name in declared else []

    for node in graph.node:
        if node.op_type == "GroupQueryAttention" and node.output:
            heads = next((attribute.i for attribute in node.attribute if attribute.name == "num_heads"), 0)
            width = sum(size.dim_value for size in last_size(node.output[0]))
            for size in (size for name in (*node.input[3:5], *node.output[1:3]) for size in last_size(name)):
                if width > 0 and heads > 0 and not size.HasField("dim_value"):
                    size.dim_value = width // heads


def unwrapped(declared: TypeProto) -> tuple[TypeProto, bool, bool]:
    """The type of the tensors inside, whether they form a sequence, and whether the whole is optional."""
    if is_optional := declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    if is_sequence := declared.HasField("sequence_type"):
        declared = declared.sequence_type.elem_type
    return declared, is_sequence, is_optional


def _size(dim: TensorShapeProto.Dimension) -> int | str:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else text(dim.dim_param) or "?"
