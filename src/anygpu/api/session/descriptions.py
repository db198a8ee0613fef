"""How ONNX Runtime describes a model, its inputs and outputs, and their types."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anygpu.api.session.errors import InvalidArgument
from anygpu.frontends.source import TensorInfo
from anygpu.graph.dtypes import DType

# ONNX's names for element types, where they are not NumPy's.
_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}


def type_name(dtype: DType | None, is_sequence: bool = False) -> str:
    element = "undefined" if dtype is None else _ONNX_TYPE_NAMES.get(dtype.name, dtype.name.replace("_", ""))
    return f"seq(tensor({element}))" if is_sequence else f"tensor({element})"


def dtype_named(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for one."""
    from onnx import helper

    try:
        return np.dtype(
            helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type
        )
    except (KeyError, TypeError) as error:
        raise InvalidArgument(f"{element_type!r} is neither a NumPy type nor ONNX's number for one.") from error


class NodeArg:
    """An input or output. A size that is not fixed is its name, or None.

    `inferred` gives what the file and its graph add to the declaration. It reads the file again, so it comes last.
    """

    def __init__(self, declared: TensorInfo, inferred: Callable[[], Mapping[str, TensorInfo]]) -> None:
        self.name, self._declared, self._inferred = declared.name, declared, inferred

    @property
    def type(self) -> str:
        info = self._declared if self._declared.dtype is not None else self._inferred().get(self.name, self._declared)
        kind = type_name(info.dtype, info.is_sequence)
        return f"optional({kind})" if info.is_optional else kind

    @property
    def shape(self) -> list[Any]:
        shape = self._declared.shape
        is_open = shape is None or any(isinstance(size, str) for size in shape)
        if is_open and (info := self._inferred().get(self.name)):
            return [None if size == "" else size for size in info.shape or ()]
        return [None if size in ("?", "") else size for size in shape or ()]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeArg) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)
