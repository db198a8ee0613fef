"""Einstein summation, as transposes, sums and matrix products taken from left to right."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from anygpu.errors import InputError, quoted
from anygpu.graph.expr import Dim, product
from anygpu.graph.node import Node
from anygpu.graph.primitives.products import matmul
from anygpu.graph.primitives.reductions import reduce
from anygpu.graph.primitives.views import broadcast_shapes, reshape, transpose
from anygpu.graph.shapes import is_one

__all__ = ["einsum"]

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Labelled(NamedTuple):
    """A tensor with a label for each axis: a letter, or a number for those under an ellipsis."""

    tensor: Node
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Node:
        """The axes in this order, with one of size 1 for each label that it lacks."""
        sizes = dict(zip(self.labels, self.tensor.shape))
        moved = transpose(self.tensor, [self.labels.index(label) for label in labels if label in sizes])
        return reshape(moved, [sizes.get(label, 1) for label in labels])

    def summed_to(self, kept: Collection[str]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Labelled(reduce("sum", self.tensor, axes), [label for label in self.labels if label in kept])


def einsum(equation: str, *operands: Node) -> Node:
    """NumPy's einsum."""
    terms, output = _parse(equation, [x.ndim for x in operands])
    factors = [_diagonal(_Labelled(x, labels)) for x, labels in zip(operands, terms)]
    sizes: dict[str, Dim] = {}
    for factor in factors:
        for label, size in zip(factor.labels, factor.tensor.shape):
            sizes[label] = broadcast_shapes([sizes.get(label, 1)], [size])[0]
    result, *rest = (_without_broadcast_axes(factor, sizes) for factor in factors)
    while rest:
        factor = rest.pop(0)
        result = _contracted(result, factor, {*output, *(label for later in rest for label in later.labels)}, sizes)
    return result.summed_to(output).arranged(output)


def _parse(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    problem = f"einsum: equation {quoted(equation)} does not suit operands of ranks {ranks}."
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks) or not all(re.fullmatch(_TERM, text) for text in (*texts, right)):
        raise InputError(problem)
    hidden = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks)]
    terms = [_labels(text, count) for text, count in zip(texts, hidden)]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = _labels(right, max(hidden))
    if list(map(len, terms)) != ranks or len(set(output)) != len(output) or not set(output) <= set(counts):
        raise InputError(problem)
    return terms, output


def _labels(text: str, hidden: int) -> list[str]:
    """An ellipsis is numbered from the right, which is how its axes broadcast."""
    before, ellipsis, after = text.partition("...")
    return [*before, *(map(str, reversed(range(hidden))) if ellipsis else ()), *after]


def _diagonal(factor: _Labelled) -> _Labelled:
    """Merge the axes that share a label."""
    x, labels = factor
    while len(set(labels)) < len(labels):
        label = Counter(labels).most_common(1)[0][0]
        pair = [axis for axis, other in enumerate(labels) if other == label][:2]
        others = [axis for axis in range(x.ndim) if axis not in pair]
        size = x.shape[pair[0]]
        if size != x.shape[pair[1]]:
            raise InputError(f"einsum: the axes labelled {label} in shape {x.shape} differ in size.")
        x = reshape(transpose(x, others + pair), [*(x.shape[axis] for axis in others), size * size])
        x, labels = x[..., :: int(size) + 1], [*(labels[axis] for axis in others), label]
    return _Labelled(x, labels)


def _without_broadcast_axes(factor: _Labelled, sizes: dict[str, Dim]) -> _Labelled:
    pairs = zip(factor.labels, factor.tensor.shape)
    labels = [label for label, size in pairs if not is_one(size) and size == sizes[label]]
    return _Labelled(reshape(factor.tensor, [sizes[label] for label in labels]), labels)


def _contracted(a: _Labelled, b: _Labelled, kept: set[str], sizes: dict[str, Dim]) -> _Labelled:
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return _Labelled(a.arranged(labels) * b.arranged(labels), labels)

    def matrices(factor: _Labelled, first: list[str], second: list[str]) -> Node:
        merged = [product(sizes[label] for label in group) for group in (first, second)]
        return reshape(factor.arranged(batch + first + second), [sizes[label] for label in batch] + merged)

    result = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Labelled(reshape(result, [sizes[label] for label in labels]), labels)
