"""Names constants by their data and by how they were made, so that all plans of a model find the same weights.

That holds for plans from another process too: a key either comes from content alone, or is this process's own.
"""

import dataclasses
import enum
import functools
import hashlib
import os
import weakref

import numpy as np

from anygpu.graph import Node, ancestors, ir
from anygpu.graph.dtypes import Array, DType
from anygpu.graph.reference import evaluate
from anygpu.support.digests import digest_of

_PLAIN = (type(None), int, float, str, bytes, range, slice, enum.Enum, np.dtype, np.generic)
_SALT = os.urandom(16).hex()
_keys: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()


def weight_key(weight: Node) -> str:
    for node in ancestors([weight], stop=_keys.__contains__):
        if node not in _keys:
            attributes = ", ".join(map(_spelled, vars(node.primitive).items()))
            recipe = (
                node.primitive.name,
                dtype_name(node.dtype),
                node.shape,
                attributes,
                [_keys[x] for x in node.inputs],
            )
            _keys[node] = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
    return _keys[weight]


def weight_data(weight: Node, stored: DType) -> Array:
    value = weight.primitive.value if isinstance(weight.primitive, ir.Constant) else evaluate([weight], {})[0]
    return np.asarray(value, stored, order="C")


@functools.cache
def dtype_name(dtype: DType) -> str:
    """NumPy takes longer to spell it than a small weight takes to hash."""
    return str(dtype)


def _spelled(value: object) -> str:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spelled, value))})"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        # What is broadcast is not worth copying out.
        distinct = value[(*(slice(None if stride else 1) for stride in value.strides), ...)]
        return f"{dtype_name(value.dtype)} {value.shape} {distinct.shape} {digest_of(distinct.ravel().view('u1'))}"
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + _spelled([getattr(value, field.name) for field in dataclasses.fields(value)])
    # A file may have a digest. An address or a serial number means something else in the next process.
    return getattr(value, "digest", "") or f"{_SALT} {os.getpid()} {value!r}"
