"""Values as they were at one time, and a quick test of whether they still are."""

import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any

import numpy as np

from anygpu.api.tensors.core import Tensor
from anygpu.graph.dtypes import Array

MISSING = object()
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})


class _Contents:
    """A copy of an array. Nothing tells of a write to one, so only comparing finds it."""

    def __init__(self, array: Array) -> None:
        self._layout, self._bytes = (array.shape, array.dtype), bytearray(_bytes_of(array))

    def match(self, array: Array) -> bool:
        # A bytearray compares with memcmp, and makes no temporary.
        return (array.shape, array.dtype) == self._layout and self._bytes == _bytes_of(array)


# By the id of their owner, so that all signatures of a function share one copy of its weights.
_copies: weakref.WeakValueDictionary[int, _Contents] = weakref.WeakValueDictionary()


class Snapshot:
    """Each method that notes something returns its present value. A `label` is what a message calls it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any, str]] = {}
        self._readings: list[tuple[Callable[[], Sequence[Any]], Sequence[Any], str]] = []
        self._arrays: list[tuple[Callable[[], Array], _Contents, str]] = []
        self._spoilt: str | None = None

    def entry(self, label: str, namespace: Mapping[str, Any], name: str, owner: object = None) -> Any:
        """`owner` identifies a namespace that is a new view each time, as a class's is."""
        value = namespace.get(name, MISSING)
        self._entries.setdefault((id(namespace if owner is None else owner), name), (namespace, name, value, label))
        return value

    def reading(self, label: str, read: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        self._readings.append((read, values := read(), label))
        return values

    def array(self, label: str, owner: object, read: Callable[[], Array]) -> None:
        array, contents = read(), _copies.get(id(owner))
        if contents is None or not contents.match(array):
            contents = _copies[id(owner)] = _Contents(array)
        self._arrays.append((read, contents, label))

    def spoil(self, label: str) -> None:
        """From now on, this counts as changed."""
        self._spoilt = label

    def change(self) -> str | None:
        """The label of something that is no longer as it was."""
        if self._spoilt is not None:
            return self._spoilt
        for namespace, name, value, label in self._entries.values():
            if (now := namespace.get(name, MISSING)) is not value and not _same(now, value):
                return label
        for read, values, label in self._readings:
            now = read()
            if len(now) != len(values) or not (all(map(operator.is_, now, values)) or all(map(_same, now, values))):
                return label
        for read_array, contents, label in self._arrays:
            if not contents.match(read_array()):
                return label
        return None


def alike(a: Any, b: Any) -> bool:
    """Whether two settings that compare equal also agree in what their `==` may leave out."""
    if _same(a, b):
        return True
    if type(a) is not type(b) or type(a) in ATOMS or type(a).__hash__ is None or hash(a) != hash(b) or a != b:
        return False
    first, second = ([*(x if isinstance(x, tuple) else ()), *own_attributes(x).values()] for x in (a, b))
    return len(first) == len(second) and all(map(alike, first, second))


def namespace_of(value: object) -> dict[str, Any]:
    """An object's `__dict__`, without running its `__getattr__`. One that has none gets the same empty one."""
    try:
        found = type(value).__getattribute__(value, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES
    return found if isinstance(found, dict) else _NO_ATTRIBUTES


def own_attributes(value: object) -> dict[str, Any]:
    slots = {
        name: slot_value(slot, value)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, slot in vars(kind).items()
        if isinstance(slot, MemberDescriptorType)
    }
    return slots | namespace_of(value)


def slot_value(slot: MemberDescriptorType, value: object) -> Any:
    try:
        return slot.__get__(value)
    except AttributeError:
        return MISSING


_NO_ATTRIBUTES: dict[str, Any] = {}


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        # What a trace left behind has no value, so no later trace can have used it.
        return bool(a._value.traced and b._value.traced)
    # The text tells 0.0 from -0.0, and finds NaN equal to itself.
    return repr(a) == repr(b) if isinstance(a, float | complex | np.number) else type(a) in ATOMS and bool(a == b)


def _bytes_of(array: Array) -> memoryview:
    # A transposed array is read as it lies.
    return array.ravel("A").view(np.uint8).data
