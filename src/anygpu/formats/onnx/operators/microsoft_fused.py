"""ONNX Runtime's activations, and the products that it has fused with one. They are taken apart, and fuse again."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from anygpu import operations as ops
from anygpu.errors import InputError
from anygpu.formats.onnx.operators import activations
from anygpu.formats.onnx.operators.linear import gemm
from anygpu.formats.onnx.operators.operands import at_least_rank, widened
from anygpu.formats.onnx.operators.windows import AutoPad, conv
from anygpu.formats.onnx.registry import operator
from anygpu.operations import Tensor

ConvActivation: TypeAlias = Literal["", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "HardSwish", "Clip"]
GemmActivation: TypeAlias = Literal[
    "", "Relu", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu"
]

# Each activation, and the names of its parameters in order.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (lambda x, low, high: ops.clip(x, low, high), ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Relu": (lambda x: ops.elementwise("relu", x), ()),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (lambda x: ops.elementwise("sigmoid", x), ()),
    "Softplus": (lambda x: ops.elementwise("softplus", x), ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (lambda x: ops.elementwise("tanh", x), ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


@operator("com.microsoft.Gelu")
def gelu(x: Tensor) -> Tensor:
    return ops.gelu(x)


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return ops.gelu(x + bias)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.cast(ops.gelu(widened(x) if bias is None else widened(x) + bias, approximate=True), x.dtype)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    at_least_rank(x, 1)
    value, gate = ops.split(x + bias, [x.shape[-1] // 2] * 2, -1)
    return value * ops.gelu(gate)


@operator("com.microsoft.BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: ConvActivation = "",
    activation_params: Sequence[float] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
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
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """The filter has its channels last too."""
    y = conv(
        ops.moveaxis(x, -1, 1), ops.moveaxis(w, -1, 1), bias, auto_pad=auto_pad, dilations=dilations, group=group,
        kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    return ops.moveaxis(y, 1, -1)


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: GemmActivation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Tensor:
    function, names = _ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return function(y, **{name: given[name] for name in names if given[name] is not None})


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Tensor:
    return ops.matmul(_turned(a, transBatchA, transA), _turned(b, transBatchB, transB)) * alpha


def _turned(x: Tensor, rows_first: bool, transposed: bool) -> Tensor:
    """With `rows_first`, the batch axes lie between the matrix's two."""
    if x.ndim < 2:
        return x
    x = ops.moveaxis(x, 0, -2) if rows_first else x
    return ops.moveaxis(x, -1, -2) if transposed else x
