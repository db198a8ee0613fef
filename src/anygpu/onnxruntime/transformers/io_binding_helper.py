"""Converts the types that a session reports. Optimum imports it."""

import importlib
from typing import Any

import ml_dtypes
import numpy as np

from anygpu.api.session.descriptions import type_name
from anygpu.errors import quoted

_SCALARS = (np.bool_, np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
_FLOATS = (np.float16, np.float32, np.float64, ml_dtypes.bfloat16)
_TYPES = {type_name(np.dtype(kind)): kind for kind in (*_SCALARS, *_FLOATS)}


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        if ort_type not in _TYPES:
            raise ValueError(f"NumPy has no type for {quoted(ort_type)}.")
        return _TYPES[ort_type]

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name)

    @staticmethod
    def get_io_numpy_type_map(ort_session: Any) -> dict[str, Any]:
        tensors = (*ort_session.get_inputs(), *ort_session.get_outputs())
        return {tensor.name: TypeHelper.ort_type_to_numpy_type(tensor.type) for tensor in tensors}
