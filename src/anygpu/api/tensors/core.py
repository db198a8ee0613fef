"""The public `Tensor`, and `apply`, by which every operation makes one."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from anygpu.api.tensors import execution
from anygpu.api.tensors.arguments import Axes, as_array, is_sequence
from anygpu.api.tensors.expression import Operation, Value, record, value_of
from anygpu.errors import InputError
from anygpu.graph.dtypes import Array, DType
from anygpu.runtime import Device, DeviceChoice


def _operator(function: str, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return maths.UFUNCS[function](other, self) if swapped else maths.UFUNCS[function](self, other)

    return method


class Tensor:
    """An immutable array on a device. Make one with `anygpu.tensor`, and read it with `np.asarray`.

    Operations are noted, and run together when a result is read or given to a model.
    """

    __slots__ = ("_value",)

    def __init__(self, value: Value) -> None:
        if not isinstance(value, Value):
            raise InputError("make a Tensor with anygpu.tensor(array).")
        self._value = value

    @property
    def shape(self) -> tuple[int, ...]:
        if self._value.varies:
            raise InputError("this tensor's shape depends on data, so it is not known inside a jit function.")
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> Device | None:
        """None inside a jit function, and for a result of arrays alone that has not run yet."""
        return self._value.device

    @property
    def T(self) -> Tensor:
        return shapes.transpose(self)

    def to(self, device: DeviceChoice) -> Tensor:
        """This tensor on a device. Between devices it goes through the host."""
        return tensor(self, execution.chosen_device(device))

    def numpy(self) -> Array:
        """Run what is pending, and download. The caller owns the array."""
        data = execution.data_of(self._value)
        return data.copy() if isinstance(data, np.ndarray) else data.numpy()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def item(self) -> Any:
        if self.size != 1:
            raise InputError(f"a tensor of shape {self.shape} is not one number. Reduce it, as with any() or sum().")
        return self.numpy().item()

    def astype(self, dtype: DTypeLike) -> Tensor:
        return maths.astype(self, dtype)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return shapes.reshape(self, _spread(shape))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        return shapes.transpose(self, _spread(axes) if axes else None)

    def flatten(self) -> Tensor:
        return shapes.reshape(self, -1)

    ravel = flatten

    def squeeze(self, axis: Axes = None) -> Tensor:
        return shapes.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return shapes.swapaxes(self, axis1, axis2)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        return maths.clip(self, min, max)

    def round(self) -> Tensor:
        return maths.round(self)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.sum(self, axis, keepdims)

    def prod(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.prod(self, axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.mean(self, axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        return reductions.var(self, axis, keepdims, ddof)

    def std(self, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Tensor:
        return reductions.std(self, axis, keepdims, ddof)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.max(self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.min(self, axis, keepdims)

    def any(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.any(self, axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return reductions.all(self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return reductions.argmax(self, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return reductions.argmin(self, axis, keepdims)

    def cumsum(self, axis: int | None = None) -> Tensor:
        return reductions.cumsum(self, axis)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else maths.equal(self, other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return NotImplemented if other is None or isinstance(other, str) else maths.not_equal(self, other)

    def __neg__(self) -> Tensor:
        return maths.negative(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return maths.abs(self)

    def __invert__(self) -> Tensor:
        return maths.invert(self)

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.subscript(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise InputError("a tensor cannot be changed. Make a new one, as with ops.where or ops.concat.")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a tensor of rank 0 has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"a {self.dtype} tensor of rank {self.ndim} is not an integer.")
        return operator.index(self.item())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor cannot be read without a copy.")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """For `np.from_dlpack`, `torch.as_tensor` and the like. They get a copy on the host."""
        if copy is False:
            raise BufferError("a tensor cannot be read without a copy.")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`array + tensor` and `np.exp(tensor)` stay on the device. Other uses of NumPy read the tensor."""
        if method == "__call__" and not options and ufunc.__name__ in maths.UFUNCS:
            return maths.UFUNCS[ufunc.__name__](*inputs)
        return self.__array_function__(getattr(ufunc, method), (), inputs, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> Any:
        if holds_tensor(options.get("out")):
            raise InputError("a tensor cannot be changed, so it cannot be `out`.")
        return function(*map(_read, inputs), **{name: _read(option) for name, option in options.items()})

    def __deepcopy__(self, memo: Any = None) -> Tensor:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        """A device belongs to its process, so a pickled tensor goes to whichever one first needs it."""
        return as_tensor, ("unpickle", self.numpy())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __repr__(self) -> str:
        if self._value.traced:
            return f"<anygpu.Tensor {self.dtype} {self._value.shape} in a jit function>"
        numbers = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({numbers}, dtype={self.dtype}, device={self.device})"


Operand: TypeAlias = Tensor | ArrayLike | Sequence[Any]


def tensor(array: Operand, device: DeviceChoice = None) -> Tensor:
    """Copy an array to a device, which is chosen as for `anygpu.load`. float64 becomes float32."""
    if not holds_tensor(array):
        chosen = execution.chosen_device(device)
        return Tensor(value_of(execution.upload(as_array("tensor", array), chosen), chosen))
    given = as_tensor("tensor", array)
    if device is None or given._value.traced:
        return given
    chosen = execution.chosen_device(device)
    data = execution.data_of(given._value, chosen)
    return (
        given if given.device == chosen else Tensor(value_of(execution.upload(execution.on_host(data), chosen), chosen))
    )


def as_tensor(name: str, operand: Operand) -> Tensor:
    """An array is copied, since the caller may change it before the operation runs."""
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, list | tuple) and holds_tensor(operand):
        return shapes.stack(operand)
    return Tensor(value_of(np.array(as_array(name, operand))))


def apply_many(name: str, function: Callable[..., Any], *operands: Operand, **options: Any) -> list[Tensor]:
    """Note a call of `function` on the operands' graph nodes. Only `options` may say what it does to them."""
    operation = Operation(name, function, repr(options), options)
    results = record(operation, [as_tensor(name, operand)._value for operand in operands])
    execution.limit_pending(results[0])
    return [Tensor(result) for result in results]


def apply(name: str, function: Callable[..., Any], *operands: Operand, **options: Any) -> Tensor:
    return apply_many(name, function, *operands, **options)[0]


def holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and any(map(holds_tensor, value)))


def _read(value: Any) -> Any:
    if not holds_tensor(value):
        return value
    if isinstance(value, Tensor):
        return value.numpy()
    return [*map(_read, value)] if isinstance(value, list) else tuple(map(_read, value))


def _spread(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 and (values[0] is None or is_sequence(values[0])) else values


# These need `Tensor`, whose methods need them only when called.
from anygpu.api.tensors import indexing, maths, reductions, shapes  # noqa: E402
