"""ONNX's element types, and its ways of storing a tensor."""

import math

import ml_dtypes
import numpy as np
from onnx import SparseTensorProto, TensorProto

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.disk import Span
from anygpu.frontends.folder import Folder
from anygpu.frontends.onnx.structure import text
from anygpu.graph import Node
from anygpu.graph.dtypes import INT64, UINT8, Array, DType, bits_of, is_float
from anygpu.graph.ir import constant, value_of
from anygpu.graph.primitives.constants import external

# Each element type, and the field that holds its values when they are not raw bytes.
_TYPES: dict[int, tuple[str | type, str]] = {
    TensorProto.BOOL: ("bool", "int32_data"),
    TensorProto.INT8: ("int8", "int32_data"),
    TensorProto.INT16: ("int16", "int32_data"),
    TensorProto.INT32: ("int32", "int32_data"),
    TensorProto.INT64: ("int64", "int64_data"),
    TensorProto.UINT8: ("uint8", "int32_data"),
    TensorProto.UINT16: ("uint16", "int32_data"),
    TensorProto.UINT32: ("uint32", "uint64_data"),
    TensorProto.UINT64: ("uint64", "uint64_data"),
    TensorProto.FLOAT16: ("float16", "int32_data"),
    TensorProto.FLOAT: ("float32", "float_data"),
    TensorProto.DOUBLE: ("float64", "double_data"),
}
# By name, since older versions of onnx lack some.
_NARROW = {
    "BFLOAT16": ml_dtypes.bfloat16,
    "FLOAT8E4M3FN": ml_dtypes.float8_e4m3fn,
    "FLOAT8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "FLOAT8E5M2": ml_dtypes.float8_e5m2,
    "FLOAT8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "FLOAT8E8M0": ml_dtypes.float8_e8m0fnu,
    "FLOAT6E2M3": ml_dtypes.float6_e2m3fn,
    "FLOAT6E3M2": ml_dtypes.float6_e3m2fn,
    "FLOAT4E2M1": ml_dtypes.float4_e2m1fn,
    "INT4": ml_dtypes.int4,
    "UINT4": ml_dtypes.uint4,
    "INT2": ml_dtypes.int2,
    "UINT2": ml_dtypes.uint2,
}
_TYPES |= {number: (_NARROW[name], "int32_data") for name, number in TensorProto.DataType.items() if name in _NARROW}


def dtype_of(element_type: int) -> DType:
    if element_type not in _TYPES:
        known = element_type in TensorProto.DataType.values()
        raise UnsupportedError(f"dtype {TensorProto.DataType.Name(element_type).lower() if known else element_type}")
    return np.dtype(_TYPES[element_type][0])


def read_tensor(
    proto: TensorProto | SparseTensorProto, name: str, folder: Folder, cut: memoryview | None = None
) -> Node:
    """A stored tensor, read-only. A large one in an external file stays there. `cut` is raw data that was cut out."""
    subject, shape = f"tensor {quoted(name)}", tuple(proto.dims[:])
    if min(shape, default=0) < 0:
        raise ModelError(f"{subject} has a negative size in its shape {shape}.")
    limits.require_axes(shape, subject)
    if isinstance(proto, SparseTensorProto):
        values, indices = (value_of(read_tensor(part, name, folder)) for part in (proto.values, proto.indices))
        limits.require_foldable(shape, folder.stored_bytes, f"sparse {subject}")
        array = _densified(values, indices, shape, subject)
    elif isinstance(flat := _flat_values(proto, subject, folder, cut), Span):
        return external(flat, shape, dtype_of(proto.data_type))
    else:
        array = flat.reshape(shape)
    array.flags.writeable = False
    return constant(array)


def _flat_values(proto: TensorProto, subject: str, folder: Folder, cut: memoryview | None) -> Array | Span:
    dtype, count = dtype_of(proto.data_type), math.prod(proto.dims[:])
    bits = bits_of(dtype)
    # Typed fields hold packed bytes too, unless codes would straddle those.
    if bits < 8 and (8 % bits == 0 or not proto.int32_data):
        length = -(-count * bits // 8)
        data = _stored(proto, UINT8, length, subject, folder, cut)
        return _codes(data.read(0, length) if isinstance(data, Span) else data, bits)[:count].view(dtype)
    return _stored(proto, dtype, count, subject, folder, cut)


def _codes(data: Array, bits: int) -> Array:
    """One byte for each code in a stream of them, lowest bits first."""
    group = math.lcm(bits, 8) // 8
    rows = np.pad(data, (0, -data.size % group)).reshape(-1, group)
    words = rows[:, 0] if group == 1 else sum(rows[:, i].astype(np.uint32) << (8 * i) for i in range(group))
    codes = [(words >> start) & (2**bits - 1) for start in range(0, 8 * group, bits)]
    return np.stack(codes, -1).astype(UINT8, copy=False).reshape(-1)


def _stored(
    proto: TensorProto, dtype: DType, count: int, subject: str, folder: Folder, cut: memoryview | None
) -> Array | Span:
    if cut is None and proto.data_location == TensorProto.EXTERNAL:
        return _external({entry.key: text(entry.value) for entry in proto.external_data}, dtype, count, subject, folder)
    if raw := cut or proto.raw_data:
        _check_length(len(raw), count * dtype.itemsize, "bytes", subject)
        return np.frombuffer(raw, dtype)
    values = np.array(getattr(proto, _TYPES[proto.data_type][1]))
    _check_length(len(values), count, "values", subject)
    as_bits = is_float(dtype) and dtype.itemsize < 4
    return values.astype(f"u{dtype.itemsize}").view(dtype) if as_bits else values.astype(dtype, copy=False)


def _check_length(stored: int, needed: int, unit: str, subject: str) -> None:
    if stored != needed:
        raise ModelError(f"{subject} holds {stored:,} {unit}, but its shape needs {needed:,}.")


def _external(entries: dict[str, str], dtype: DType, count: int, subject: str, folder: Folder) -> Array | Span:
    location = entries.get("location", "")
    stored = f"{subject} is stored in the external file {quoted(location)}"
    needed = count * dtype.itemsize
    offset, length = entries.get("offset", "0"), entries.get("length", str(needed))
    if not all(number.isdecimal() and len(number) < 20 for number in (offset, length)):
        raise ModelError(f"{stored}, at an invalid offset {quoted(offset)} or length {quoted(length)}.")
    _check_length(int(length), needed, "bytes", subject)
    data = folder.part(location, stored, int(offset), needed)
    return data if isinstance(data, Span) else data.view(dtype)


def _densified(values: Array, indices: Array, shape: tuple[int, ...], subject: str) -> Array:
    """Indices are flat offsets, or one row of coordinates a value."""
    dense = np.zeros(shape, values.dtype)
    target, rows = (dense.reshape(-1), indices[:, None]) if indices.ndim == 1 else (dense, indices)
    fits = indices.dtype == INT64 and values.ndim == 1 and rows.shape == (values.size, target.ndim)
    if not fits or ((rows < 0) | (rows >= target.shape)).any():
        raise ModelError(f"sparse {subject} has indices that do not fit its values or its shape {shape}.")
    target[tuple(rows.T)] = values
    return dense
