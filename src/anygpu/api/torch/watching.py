"""Notices when weights have changed since they were uploaded.

PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to an inference tensor. So values
are compared too. For a large model, comparing them all would take far longer than a run.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from anygpu.frontends.torch.values import INTEGERS

# A model or a tensor of up to so many elements is compared in full.
SMALL_MODEL, _SMALL_TENSOR = 1 << 20, 1 << 12


class Snapshot:
    """It keeps the tensors' memory alive, so that no other can come to lie at the same address."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._stamps = _stamps(tensors := list(tensors))
        is_small = sum(x.numel() for x in tensors) <= SMALL_MODEL
        groups = defaultdict(list)
        for x in tensors:
            if x.numel():
                probe = _probe(x, is_small or x.numel() <= _SMALL_TENSOR)
                # On the host, PyTorch would wake its threads for this, which takes longer than the work.
                groups[probe.dtype, probe.device].append(np.from_dlpack(probe) if probe.is_cpu else probe)
        self._probes = list(groups.values())
        self._values = list(map(_read, self._probes))

    def holds_for(self, tensors: Iterable[Any]) -> bool:
        """The stamps come first: a tensor that has moved may have left its probe pointing at freed memory."""
        return _stamps(tensors) == self._stamps and list(map(_read, self._probes)) == self._values


def _read(probes: list[Any]) -> bytes:
    joined = np.concatenate(probes) if isinstance(probes[0], np.ndarray) else torch.cat(probes).cpu().numpy()
    return bytes(joined.data)


def _stamps(tensors: Iterable[Any]) -> list[tuple[Any, ...]]:
    return [(x.data_ptr(), x.is_inference() or x._version, x.dtype, x.shape, x.stride()) for x in tensors]


def _probe(tensor: Any, is_whole: bool) -> Any:
    """A view of all its bits, or of a diagonal that meets every row."""
    x = tensor.detach()
    x = torch.view_as_real(x.conj() if x.is_conj() else x) if x.is_complex() else x
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
    row = max((stride for size, stride in zip(x.shape, x.stride()) if size > 1), default=1)
    step = 1 if is_whole else max(min(row, span // 64) - 1, 1)
    return x.view(INTEGERS[x.element_size()]).as_strided((-(-span // step),), (step,))
