"""ONNX Runtime's mixtures of experts. Each token goes to the `k` experts with the largest router logits."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.microsoft.attention import refuse_inputs
from anygpu.frontends.onnx.operators.microsoft.blocks import Bits, from_cuda_order, packed_bytes
from anygpu.frontends.onnx.operators.operands import at_least_rank, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import DType
from anygpu.graph.expr import product
from anygpu.graph.primitives.quantised import fields

Activation: TypeAlias = Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"]
# The gate and what it multiplies are two layers, or alternate in one, or are its halves.
Fusion: TypeAlias = Literal[0, 1, 2]
# Phi-3.5-MoE's router ignores logits that lie further below the chosen one than this share of their size.
_MIXER_MARGIN = 0.02


class _Layer(NamedTuple):
    """`weights` is (experts, outputs, inputs)."""

    weights: Node
    bias: Node | None

    def __call__(self, x: Node, chosen: Node) -> Node:
        if self.bias is not None and self.bias.shape != self.weights.shape[:2]:
            raise InputError(f"a bias of shape {self.bias.shape} does not suit weights of {self.weights.shape}.")
        y = widened(ir.expert_product(ir.cast(x, self.weights.dtype), self.weights, chosen))
        return y if self.bias is None else y + ir.take(self.bias, chosen, trusted=True)


class _Nonlinearity(NamedTuple):
    kind: Activation
    fusion: Fusion
    alpha: float
    beta: float
    limit: float | None
    limits_after: bool

    def __call__(self, gate: Node, up: Node | None) -> Node:
        if up is None and self.kind in ("swiglu", "geglu"):
            # Files from before swiglu_fusion was an attribute alternate.
            gate, up = ir.split(gate, [gate.shape[-1] // 2] * 2, -1) if self.fusion == 2 else _alternate(gate)
        if up is None:
            return self._plain(gate)
        if self.kind != "swiglu":
            return self._plain(gate) * up
        if self.limit is not None:
            up = ir.clip(up, -self.limit, self.limit)
            gate = gate if self.limits_after else ir.minimum(gate, self.limit)
        gate *= ir.elementwise("sigmoid", self.alpha * gate)
        return (ir.minimum(gate, self.limit) if self.limits_after and self.limit is not None else gate) * (
            up + self.beta
        )

    def _plain(self, x: Node) -> Node:
        match self.kind:
            case "relu":
                return ir.maximum(x, 0)
            case "relu2":
                return ir.maximum(x, 0) ** 2
            case "gelu" | "geglu":
                return ir.gelu(x, approximate=True)
            case "silu":
                return x * ir.elementwise("sigmoid", x)
        return x


def _alternate(x: Node) -> list[Node]:
    return [x[..., 0::2], x[..., 1::2]]


@operator("com.microsoft.MoE")
def mixture_of_experts(
    x: Node,
    router: Node,
    fc1: Node,
    fc1_bias: Node | None,
    fc2: Node,
    fc2_bias: Node | None = None,
    fc3: Node | None = None,
    fc3_bias: Node | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Activation = "relu",
    k: int = 1,
    normalize_routing_weights: bool = False,
    swiglu_fusion: Fusion = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: bool = False,
    use_sparse_mixer: bool = False,
) -> Node:
    layers = [_Layer(w, bias) for w, bias in ((fc1, fc1_bias), (fc2, fc2_bias), (fc3, fc3_bias)) if w is not None]
    nonlinearity = _Nonlinearity(
        activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    )
    return _mixed(
        x, router, *_routed(router, None, k, normalize_routing_weights, use_sparse_mixer), layers, nonlinearity
    )


@operator("com.microsoft.QMoE")
def quantised_mixture_of_experts(
    x: Node,
    router: Node,
    fc1: Node,
    fc1_scales: Node,
    fc1_bias: Node | None,
    fc2: Node,
    fc2_scales: Node,
    fc2_bias: Node | None = None,
    fc3: Node | None = None,
    fc3_scales: Node | None = None,
    fc3_bias: Node | None = None,
    fc1_zeros: Node | None = None,
    fc2_zeros: Node | None = None,
    fc3_zeros: Node | None = None,
    router_weights: Node | None = None,
    fc1_global_scale: Node | None = None,
    fc2_global_scale: Node | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Activation = "relu",
    block_size: int = 0,
    expert_weight_bits: Bits = 4,
    fc1_expert_weight_bits: Bits | None = None,
    fc2_expert_weight_bits: Bits | None = None,
    fc3_expert_weight_bits: Bits | None = None,
    k: int = 1,
    normalize_routing_weights: bool = False,
    quant_type: Literal["int"] = "int",
    swiglu_fusion: Fusion = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: bool = False,
    use_sparse_mixer: bool = False,
    weights_prepacked: Literal[-1, 0, 1] = -1,
) -> Node:
    """`accuracy_level` only permits less precision. A file for CUDA is known by its weights' transposed shape."""
    refuse_inputs(fc1_global_scale=fc1_global_scale, fc2_global_scale=fc2_global_scale)
    given = [
        (fc1, fc1_scales, fc1_zeros, fc1_bias, fc1_expert_weight_bits or expert_weight_bits),
        (fc2, fc2_scales, fc2_zeros, fc2_bias, fc2_expert_weight_bits or expert_weight_bits),
        (fc3, fc3_scales, fc3_zeros, fc3_bias, fc3_expert_weight_bits or expert_weight_bits),
    ]
    if any(w is not None and (w.ndim != 3 or scales is None or scales.ndim not in (2, 3)) for w, scales, *_ in given):
        raise InputError("each layer needs weights of rank 3, and scales of rank 2 or 3.")
    is_transposed = fc1.shape[1] != fc1_scales.shape[1] or fc2.shape[1] != fc2_scales.shape[1]
    for_cuda = weights_prepacked == 1 or (weights_prepacked == -1 and is_transposed)
    layers = [
        _Layer(_dequantised(packed_bytes(w), scales, zeros, bits, block_size, for_cuda, x.dtype), bias)
        for w, scales, zeros, bias, bits in given
        if w is not None and scales is not None
    ]
    nonlinearity = _Nonlinearity(
        activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    )
    routes = _routed(router, router_weights, k, normalize_routing_weights, use_sparse_mixer)
    return _mixed(x, router, *routes, layers, nonlinearity)


def _dequantised(
    packed: Node, scales: Node, zeros: Node | None, bits: int, block_size: int, for_cuda: bool, dtype: DType
) -> Node:
    experts, outputs = map(int, scales.shape[:2])
    if for_cuda:
        packed = from_cuda_order(ir.reshape(packed, (experts, outputs, -1)), bits, interleaved=True)
    if scales.ndim == 2:
        # With one scale a row, the zero points of neighbouring rows share a byte.
        scales, block_size = scales[..., None], 0
        zeros = None if zeros is None else fields(packed_bytes(zeros), bits)[..., :outputs, None]
    elif block_size <= 0:
        block_size = int(packed.shape[2]) * 8 // bits // (int(scales.shape[2]) or 1)
    return ir.dequantise_blocks(packed, scales, zeros, bits=bits, block_size=block_size, dtype=dtype)


def _routed(logits: Node, weights: Node | None, k: int, normalise: bool, sparse_mixer: bool) -> tuple[Node, Node]:
    """Each token's experts, and the share of each. `weights` replace the softmax in the shares."""
    if logits.ndim != 2 or not 1 <= k <= logits.shape[1] or (weights is not None and weights.shape != logits.shape):
        raise InputError(
            f"the router has shape {logits.shape}, but needs (tokens, experts), with {k=} or more experts."
        )
    logits = widened(logits)
    best, chosen = ir.topk(logits, k)
    if weights is not None:
        shares = ir.take_along_axis(widened(weights), chosen, 1, trusted=True)
        total = ir.reduce("sum", shares, 1, keepdims=True)
        return chosen, ir.where(total > 0, shares / total, shares) if normalise else shares
    if sparse_mixer:
        return chosen, _mixer_shares(logits, best, chosen)
    return chosen, ir.softmax(best) if normalise else ir.take_along_axis(ir.softmax(logits), chosen, 1, trusted=True)


def _mixer_shares(logits: Node, best: Node, chosen: Node) -> Node:
    """Each choice's softmax among the logits that are near it, without the first choice for the second."""
    if chosen.shape[1] != 2:
        raise InputError(f"use_sparse_mixer needs k=2, not {chosen.shape[1]}.")
    logits, best = logits[:, None], best[..., None]
    is_far = best - logits > _MIXER_MARGIN * ir.maximum(ir.elementwise("abs", logits), best)
    is_taken = ir.equal(ir.iota(logits.shape[2]), chosen[:, :1, None]) & ir.constant(np.array([[False], [True]]))
    return 1 / ir.reduce("sum", ir.where(is_far | is_taken, 0, ir.elementwise("exp", logits - best)), 2)


def _mixed(
    x: Node, router: Node, chosen: Node, shares: Node, layers: Sequence[_Layer], nonlinearity: _Nonlinearity
) -> Node:
    at_least_rank(x, 2)
    first, second, *third = layers
    (tokens, experts), width = router.shape, x.shape[-1]
    inner = second.weights.shape[-1] if second.weights.ndim else 0
    is_fused = nonlinearity.kind in ("swiglu", "geglu") and not third
    wanted = [(experts, inner * (1 + is_fused), width), (experts, width, inner), (experts, inner, width)][: len(layers)]
    if (shapes := [layer.weights.shape for layer in layers]) != wanted or product(x.shape[:-1]) != tokens:
        raise InputError(
            f"an input of shape {x.shape} and a router of {router.shape} need a row for each token, "
            f"and weights of shapes {wanted}, not {shapes}."
        )
    rows = ir.reshape(x, (tokens, 1, width))
    hidden = nonlinearity(first(rows, chosen), third[0](rows, chosen) if third else None)
    return ir.cast(ir.reshape(ir.reduce("sum", second(hidden, chosen) * shares[..., None], 1), x.shape), x.dtype)
