"""Copies the arguments of a call that runs later, so that the caller may reuse its arrays at once."""

import array
import contextlib
import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from anygpu.api.feeds import host_array, is_torch_tensor
from anygpu.api.tensors.core import Tensor
from anygpu.errors import InputError


def copied(value: Any) -> Any:
    """What is no array stays the same object. So does a bad array, which the call itself then reports."""
    if isinstance(value, int | float | type | np.generic | Tensor):
        return value
    if isinstance(value, np.ndarray):
        return value.copy()
    if is_torch_tensor(value) and hasattr(value, "clone"):
        return value.detach().clone()
    # As NumPy arrays these would gain a dtype, and their integers could then not feed floats.
    if isinstance(value, array.array | bytearray) or hasattr(value, "iloc"):
        return copy.deepcopy(value)
    if isinstance(value, Mapping):
        return {name: copied(item) for name, item in value.items()}
    if isinstance(value, list | deque):
        return [copied(item) for item in value]
    if isinstance(value, tuple):
        return type(value)(*map(copied, value)) if hasattr(value, "_fields") else tuple(map(copied, value))
    if isinstance(value, memoryview) or hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        with contextlib.suppress(InputError, ValueError, TypeError, RuntimeError):
            return host_array(value).copy()
    return value
