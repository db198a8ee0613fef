"""Ranks the algorithms for a convolution against each other."""

import math

from anygpu.codegen.target import Target
from anygpu.codegen.task import Group
from anygpu.codegen.wgsl.kernels import patches, products, windows
from anygpu.codegen.wgsl.kernels.matrix_gemm import on_matrix_units
from anygpu.codegen.wgsl.kernels.registry import Candidate, half_kernel, kernel
from anygpu.graph import Node, ir
from anygpu.graph.expr import typical


@kernel(ir.Conv)
def convolution(node: Node, target: Target) -> list[Candidate]:
    *taps, inputs, channels = map(int, node.inputs[1].shape)
    direct, gemm = windows.direct(node, target), products.tiled(products.implicit_gemm(node, 4), target)
    outputs = channels // ir.Conv.of(node).groups
    thin = bool(direct) and math.prod(taps) > 1 and (outputs <= 4 or max(inputs, outputs) <= 8)
    # A few threads that each walk a long filter leave the GPU idle. A product can split that walk.
    thin = thin and not (inputs > 4 and math.prod(taps) * inputs >= 512 and typical(node.size) < 65536 * target.width)
    patched, unlikely = patches.patches(node, target)
    better = [patched.pop(0)] if patched and (thin or patches.beats_product(node, target)) else []
    patched += unlikely
    # Unlike algorithms come early, so that a short tuning sees them too.
    if thin:
        rest = direct[:2] + patched + direct[2:] + gemm
    else:
        rest = gemm[:4] + patched[:2] + direct[:2] + gemm[4:] + patched[2:] + direct[2:]
    return windows.depthwise(node, target) + better + rest


@half_kernel(ir.Conv)
def half_convolution(group: Group, target: Target) -> list[Candidate]:
    return on_matrix_units(products.implicit_gemm, group, target)
