"""`OrtValue`: an input or a result that can be changed in place, on the host or on the GPU."""

import ctypes
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from anygpu.api.session.descriptions import dtype_named, type_name
from anygpu.api.session.errors import InvalidArgument, RuntimeException
from anygpu.api.tensors import Tensor, execution
from anygpu.api.tensors.expression import value_of
from anygpu.errors import UnsupportedError, quoted
from anygpu.graph.dtypes import FLOAT32, Array
from anygpu.runtime import Device

# All but the first mean the device of the session that uses the value.
_DEVICE_TYPES = ("cpu", "webgpu", "gpu", "cuda", "dml", "cann", "npu")

# WebGPU has no addresses, so `data_ptr` gives out numbers that only `at_address` knows.
_handles: "weakref.WeakValueDictionary[int, OrtValue]" = weakref.WeakValueDictionary()
_next_handle = itertools.count(1)


def device_named(device_type: str) -> str:
    if str(device_type).lower() not in _DEVICE_TYPES:
        raise InvalidArgument(f"there is no device type {quoted(device_type)}. Use one of {', '.join(_DEVICE_TYPES)}.")
    return device_type.lower()


def on_host(data: Any) -> Any:
    """A tensor, a sequence of them or an empty optional, with arrays for its Tensors."""
    if isinstance(data, list):
        return [*map(on_host, data)]
    return data.numpy() if isinstance(data, Tensor) else data


def is_value(given: object) -> bool:
    """ONNX Runtime's own values count too."""
    return hasattr(given, "is_tensor_sequence")


def fed(given: Any, device: Device) -> Any:
    """What a model on this device takes in the place of a feed that may be an OrtValue."""
    if not isinstance(given, OrtValue):
        return given.numpy() if is_value(given) else given
    if given._device_type != "cpu" and isinstance(given._data, np.ndarray):
        given._data = Tensor(value_of(execution.upload(given._data, device), device))
    return given._data


class OrtValue:
    """On "cpu" it shares its array's memory. One for the GPU is uploaded when a session first uses it, and stays."""

    def __init__(self, data: Any, device_type: str = "cpu") -> None:
        self._device_type = device_named(device_type)
        self._data = on_host(data) if self._device_type == "cpu" else data
        self._handle = next(_next_handle)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        if type(numpy_obj) is np.ma.MaskedArray or not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgument(f"an OrtValue is made from a NumPy array, not from {type(numpy_obj).__name__}.")
        if numpy_obj.dtype.kind in "OSUMmc":
            raise InvalidArgument(f"an OrtValue holds real numbers or booleans, not {numpy_obj.dtype}.")
        copy = None if device_named(device_type) == "cpu" else True
        return cls(np.array(numpy_obj, numpy_obj.dtype.newbyteorder("="), copy=copy, order="C"), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> Self:
        """The array's bits, as elements of another type of the same width, such as bfloat16."""
        dtype = dtype_named(onnx_element_type)
        if dtype.itemsize != data.itemsize or dtype.name.startswith(("int4", "uint4", "int2", "uint2", "float4")):
            raise InvalidArgument(f"an array of {data.dtype} cannot be read as {dtype}. Pass an array of that type.")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        return cls(np.zeros(_checked(shape), dtype_named(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> Self:
        """Shares the memory of a tensor on the CPU, such as PyTorch's."""
        return cls(data, "webgpu") if isinstance(data, Tensor) else cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Any:
        """The shared array of a value on the CPU, or a copy of one on the GPU."""
        is_private = self._device_type != "cpu" and isinstance(self._data, np.ndarray)
        return self._data.copy() if is_private else on_host(self._data)

    def update_inplace(self, data: Any) -> None:
        """Takes an array or an OrtValue with as many elements of the same type."""
        if isinstance(data, OrtValue):
            data = data._data
        elif is_value(data):
            data = data.numpy()
        mine = self._tensor()
        if not isinstance(data, np.ndarray | Tensor):
            raise InvalidArgument(f"an OrtValue is updated from an array or an OrtValue, not {type(data).__name__}.")
        if (data.dtype, data.size) != (mine.dtype, mine.size):
            raise RuntimeException(
                f"an OrtValue of {mine.dtype} with shape {mine.shape} cannot hold {data.dtype} with shape {data.shape}."
            )
        data = data if data.shape == mine.shape else data.reshape(mine.shape)
        if self._device_type == "cpu":
            np.copyto(self._data, on_host(data))
        else:
            self._data = data if isinstance(data, Tensor) else np.array(data, order="C")

    def move_to_host(self) -> Any:
        """Makes this a value on the CPU, and gives the array that it shares from now on."""
        self._data, self._device_type = on_host(self._data), "cpu"
        return self._data

    def data_ptr(self) -> int:
        """The address of a value on the CPU. For one on the GPU, a handle that only a binding understands."""
        if self._device_type == "cpu":
            return int(np.asarray(self._tensor()).ctypes.data)
        _handles[self._handle] = self
        return self._handle

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        if isinstance(self._data, list):
            return type_name(self._data[0].dtype if self._data else FLOAT32, is_sequence=True)
        return type_name(self._tensor().dtype)

    def element_type(self) -> int:
        from onnx import helper

        return helper.np_dtype_to_tensor_dtype(self._tensor().dtype)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor().size * self._tensor().dtype.itemsize

    def has_value(self) -> bool:
        return self._data is not None

    def is_tensor(self) -> bool:
        return isinstance(self._data, np.ndarray | Tensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._data, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Always the CPU, to which a value on the GPU is copied."""
        return np.empty(0).__dlpack_device__()

    def _tensor(self) -> Array | Tensor:
        if not isinstance(self._data, np.ndarray | Tensor):
            raise RuntimeException(f"the OrtValue is {'empty' if self._data is None else 'a sequence'}, not a tensor.")
        return self._data


def at_address(device_type: str, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    """The value that a `data_ptr` stands for. As in ONNX Runtime, the caller keeps its memory alive."""
    dtype, shape = dtype_named(element_type), _checked(shape)
    if not math.prod(shape):
        return OrtValue(np.zeros(shape, dtype), device_type)
    if device_named(device_type) != "cpu":
        if (value := _handles.get(address)) is None:
            raise UnsupportedError(
                f"WebGPU cannot reach another library's memory on {quoted(device_type)}. "
                "Bind an OrtValue, or a tensor on the CPU."
            )
        if (value._tensor().dtype, value._tensor().shape) != (dtype, shape):
            raise RuntimeException(f"the bound OrtValue is not {dtype} with shape {shape}.")
        return value
    if not address or address in _handles or dtype.hasobject:
        raise RuntimeException(f"there is no array of {dtype} at address {address} on the CPU.")
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(shape))


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise InvalidArgument(f"cannot copy {len(src)} value(s) into {len(dst)}.")
    for source, target in zip(src, dst):
        target.update_inplace(source)


def _checked(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise InvalidArgument(f"a value's shape must be whole numbers, not {list(shape)}.")
    return tuple(map(int, shape))
