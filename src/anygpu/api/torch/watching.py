"""Notices when weights have changed since they were uploaded.

PyTorch counts the writes to a tensor, but not those through `.data` or NumPy, nor any to an inference tensor. So values
are compared too: all of them, but for pages that the system knows have not been written to.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from anygpu.frontends.torch.values import INTEGERS
from anygpu.support import pages
from anygpu.support.digests import digests_of

# Comparing fewer bytes is as quick as asking the system about them.
_FEWEST_WATCHED = 1 << 14
# Fewer are not worth waking a thread for.
_PART_BYTES = 1 << 22


class Snapshot:
    """It keeps the tensors' memory alive, so that no other can come to lie at the same address."""

    def __init__(self, tensors: Iterable[Any], compares_values: bool = True) -> None:
        self._stamps = _stamps(tensors := list(tensors))
        self._tensors = [x.detach() for x in tensors]
        # Weights that are tied lie at one place.
        distinct = {(x.device, *stamp): x for x, stamp in zip(self._tensors, self._stamps) if x.numel()}
        bits = list(map(_bits, distinct.values())) if compares_values else []
        in_memory = [x.is_cpu and x.is_contiguous() and not x.is_pinned() for x in bits]
        self._values = (
            _Memory([np.from_dlpack(x.view(-1)).view(np.uint8) for x, is_plain in zip(bits, in_memory) if is_plain]),
            _Copies([x for x, is_plain in zip(bits, in_memory) if not is_plain]),
        )

    def holds_for(self, tensors: Iterable[Any]) -> bool:
        """The stamps come first: a tensor that has moved may have left views of freed memory."""
        return _stamps(tensors) == self._stamps and all(values.are_unchanged() for values in self._values)


class _Memory:
    """Bytes on the host. Large stretches are known by their hashes, and what lies around them by a copy."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self._scraps: list[memoryview] = []
        self._parts: list[memoryview] = []
        spans = []
        for array in arrays:
            view, address = memoryview(array), array.ctypes.data
            start, end = pages.whole_pages(address, address + len(view))
            if end - start < _FEWEST_WATCHED:
                self._scraps.append(view)
                continue
            spans.append((start, end))
            self._scraps += view[: start - address], view[end - address :]
            inner = view[start - address : end - address]
            self._parts += (inner[at : at + _PART_BYTES] for at in range(0, len(inner), _PART_BYTES))
        self._watch = pages.Watch(spans)
        self._mark = self._watch.mark()
        self._copy, self._hashes = b"".join(self._scraps), self._hashed()

    def are_unchanged(self) -> bool:
        # The mark comes first, so that a write during the hashing shows in the next one.
        mark = self._watch.mark()
        if (mark is None or mark != self._mark) and self._hashed() != self._hashes:
            return False
        self._mark = mark
        return b"".join(self._scraps) == self._copy

    def _hashed(self) -> list[bytes]:
        threads = sum(map(len, self._parts)) // _PART_BYTES
        return digests_of(self._parts, lambda part: xxhash.xxh3_128(part).digest(), threads)


class _Copies:
    """Tensors that a device holds or can write to, and those with gaps. Each is compared where it lies."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._pairs = defaultdict(list)
        for x in tensors:
            self._pairs[x.device].append((x, x.clone()))

    def are_unchanged(self) -> bool:
        return not any(torch.stack([(a != b).any() for a, b in pairs]).any() for pairs in self._pairs.values())


def _stamps(tensors: Iterable[Any]) -> list[tuple[Any, ...]]:
    return [(x.data_ptr(), x.is_inference() or x._version, x.dtype, x.shape, x.stride()) for x in tensors]


def _bits(tensor: Any) -> Any:
    """A view as integers, in the order of memory, without the repeats of an expanded axis."""
    x = tensor.conj() if tensor.is_conj() else tensor
    x = torch.view_as_real(x) if x.is_complex() else x
    axes = sorted((axis for axis in zip(x.stride(), x.shape) if axis[0]), reverse=True)
    return x.view(INTEGERS[x.element_size()]).as_strided([size for _, size in axes], [step for step, _ in axes])
