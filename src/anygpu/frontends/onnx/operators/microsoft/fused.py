"""ONNX Runtime's activations, and the products that it has fused with one. They are taken apart, and fuse again."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators import activations
from anygpu.frontends.onnx.operators.linear import gemm
from anygpu.frontends.onnx.operators.operands import at_least_rank, widened
from anygpu.frontends.onnx.operators.windows import AutoPad, conv
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir

ConvActivation: TypeAlias = Literal["", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip"]
GemmActivation: TypeAlias = Literal[
    "", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu"
]

# Each activation, and the names of its parameters in order.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (lambda x, low, high: ir.clip(x, low, high), ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Relu": (lambda x: ir.elementwise("relu", x), ()),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (lambda x: ir.elementwise("sigmoid", x), ()),
    "Softplus": (lambda x: ir.elementwise("softplus", x), ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (lambda x: ir.elementwise("tanh", x), ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


@operator("com.microsoft.Gelu")
def gelu(x: Node) -> Node:
    return ir.gelu(x)


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Node, bias: Node) -> Node:
    return ir.gelu(x + bias)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Node, bias: Node | None = None) -> Node:
    return ir.cast(ir.gelu(widened(x) if bias is None else widened(x) + bias, approximate=True), x.dtype)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Node, *, alpha: float = 1.702) -> Node:
    return activations.swish(x, alpha=alpha)


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Node, bias: Node) -> Node:
    at_least_rank(x, 1)
    value, gate = ir.split(x + bias, [x.shape[-1] // 2] * 2, -1)
    return value * ir.gelu(gate)


@operator("com.microsoft.BiasAdd")
def bias_add(x: Node, bias: Node, skip: Node) -> Node:
    return x + bias + skip


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Node,
    w: Node,
    bias: Node | None = None,
    addend: Node | None = None,
    *,
    activation: ConvActivation = "",
    activation_params: Sequence[float] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    function, names = _ACTIVATIONS[activation]
    if names and len(activation_params) != len(names):
        raise InputError(f"{activation} takes {len(names)} activation_params, not {len(activation_params)}.")
    y = conv(
        x, w, bias, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads,
        strides=strides,
    )  # fmt: skip
    return function(y if addend is None else y + addend, **dict(zip(names, activation_params)))


@operator("com.microsoft.NhwcConv")
def nhwc_conv(
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    """The filter has its channels last too."""
    y = conv(
        ir.moveaxis(x, -1, 1), ir.moveaxis(w, -1, 1), bias, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    return ir.moveaxis(y, 1, -1)


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    activation: GemmActivation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Node:
    function, names = _ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return function(y, **{name: given[name] for name in names if given[name] is not None})


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Node:
    return ir.matmul(_turned(a, transBatchA, transA), _turned(b, transBatchB, transB)) * alpha


def _turned(x: Node, rows_first: bool, transposed: bool) -> Node:
    """With `rows_first`, the batch axes lie between the matrix's two."""
    if x.ndim < 2:
        return x
    x = ir.moveaxis(x, 0, -2) if rows_first else x
    return ir.moveaxis(x, -1, -2) if transposed else x
