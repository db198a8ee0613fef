"""The kernels, one family a file. Given a node, a family offers candidates."""

import math
from collections.abc import Callable

from anygpu.codegen.inline import LIGHT
from anygpu.codegen.target import Target
from anygpu.codegen.task import Candidate, Checks, Group, Task, stored_dtype
from anygpu.codegen.terms import FAMILIES as TERMS
from anygpu.codegen.wgsl.kernels import (
    attention,
    patches,
    pointwise,
    products,
    recurrent,
    reductions,
    scan,
    serial,
    sorting,
    suppression,
    transposed,
    windows,
)
from anygpu.graph import Node
from anygpu.graph.dtypes import is_wide
from anygpu.graph.expr import typical


def _convolution(node: Node, target: Target) -> list[Candidate]:
    *taps, inputs, channels = map(int, node.inputs[1].shape)
    direct, gemm = windows.direct(node, target), products.implicit_gemm(node, target)
    outputs = channels // node.attrs["groups"]
    thin = bool(direct) and math.prod(taps) > 1 and (outputs <= 4 or max(inputs, outputs) <= 8)
    # A few threads that each walk a long filter leave the GPU idle. A product can split that walk.
    thin = thin and not (inputs > 4 and math.prod(taps) * inputs >= 512 and typical(node.size) < 65536)
    patched, unlikely = patches.patches(node, target)
    better = [patched.pop(0)] if patched and (thin or patches.beats_product(node)) else []
    patched += unlikely
    # Unlike algorithms come early, so that a short tuning sees them too.
    if thin:
        rest = direct[:2] + patched + direct[2:] + gemm
    else:
        rest = gemm[:4] + patched[:2] + direct[:2] + gemm[4:] + patched[2:] + direct[2:]
    return windows.depthwise(node, target) + better + rest


_FAMILIES: dict[str, Callable[[Node, Target], list[Candidate]]] = {
    "matmul": products.matmul,
    "conv": _convolution,
    "conv_transpose": transposed.transposed,
    "attention": attention.attention,
    "pool": windows.pool,
    "reduce": reductions.reduction,
    "arg_reduce": reductions.reduction,
    "softmax": reductions.reduction,
    "normalize": reductions.reduction,
    "recurrent": recurrent.recurrent,
    "scan": scan.scan,
    "argsort": sorting.argsort,
    "scatter": pointwise.scatter,
    "suppress": suppression.suppress,
}
# The families that can come up with no candidate.
_MAY_DECLINE = ("attention", "pool")


def candidates(group: Group, target: Target) -> list[Candidate]:
    """The ways to compute a group, likely fastest first."""
    root = group.root
    if not group.is_heavy:
        return pointwise.pointwise(root, target)
    return (serial.serial if is_wide(root.dtype) and root.op in TERMS else _FAMILIES[root.op])(root, target)


def has_kernel(node: Node, target: Target) -> bool:
    """A composite that has none for this shape and target runs as its decomposition."""
    if node.op in _MAY_DECLINE and not is_wide(node.dtype):
        return bool(_FAMILIES[node.op](node, target))
    return node.op in LIGHT or node.op in _FAMILIES


__all__ = ["Candidate", "Checks", "Group", "Task", "candidates", "has_kernel", "stored_dtype"]
