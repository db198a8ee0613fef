"""Matrix products, and the steps that the converter fuses after a product or a convolution."""

from collections.abc import Sequence
from typing import Literal

from anygpu.errors import InputError
from anygpu.frontends.tfjs.operators.operands import along_channels
from anygpu.frontends.tfjs.registry import operator
from anygpu.graph import Node, ir

Fused = Sequence[Literal["NoOp", "BiasAdd", "Add", "Prelu", "LeakyRelu", "Relu", "Relu6", "Elu", "Sigmoid", "Tanh"]]


def fuse(x: Node, steps: Fused, operands: Sequence[Node], slope: float, layout: str = "NHWC") -> Node:
    remaining = [along_channels(operand, x, layout) for operand in operands]
    if len(remaining) != sum(step in ("BiasAdd", "Add", "Prelu") for step in steps):
        raise InputError(f"the fused steps {tuple(steps)} do not take {len(remaining)} more input(s).")
    for step in steps:
        if step in ("BiasAdd", "Add"):
            x = x + remaining.pop(0)
        elif step in ("Prelu", "LeakyRelu"):
            x = ir.leaky_relu(x, remaining.pop(0) if step == "Prelu" else slope)
        elif step == "Relu6":
            x = ir.clip(x, 0, 6)
        elif step == "Elu":
            x = ir.elu(x)
        elif step != "NoOp":
            x = ir.elementwise(step.lower(), x)
    return x


@operator("MatMul", "_FusedMatMul")
def matmul(
    a: Node,
    b: Node,
    *operands: Node,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: Fused = (),
    leakyrelu_alpha: float = 0.2,
    epsilon: float = 0,
) -> Node:
    """`epsilon` belongs to a fused batch norm, which TensorFlow.js does not have either."""
    return fuse(batch_matmul(a, b, adj_x=transpose_a, adj_y=transpose_b), fused_ops, operands, leakyrelu_alpha)


@operator("BatchMatMul", "BatchMatMulV2")
def batch_matmul(a: Node, b: Node, *, adj_x: bool = False, adj_y: bool = False) -> Node:
    return ir.matmul(ir.moveaxis(a, -1, -2) if adj_x else a, ir.moveaxis(b, -1, -2) if adj_y else b)


@operator("Einsum")
def einsum(*operands: Node, equation: str) -> Node:
    return ir.einsum(equation, *operands)
