"""ONNX Runtime's norms, most of which take in the sum before them."""

from typing import Literal

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.norms import group_normalization, layer_normalization, rms_normalization
from anygpu.frontends.onnx.operators.operands import at_least_rank, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32, DType


def _summed(x: Node, *others: Node | None) -> Node:
    total = sum((other for other in others if other is not None), x)
    if total.shape != x.shape:
        raise InputError(f"what is added to the input of shape {x.shape} would enlarge it to {total.shape}.")
    return total


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = FLOAT32, output_count: int
) -> list[Node]:
    """ONNX Runtime's RMS norm, which it puts in the standard domain."""
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    if output_count == 1:
        return [y]
    power = ir.reduce("mean", widened(x) ** 2, range(ir.normal_axis(axis, x.ndim), x.ndim), keepdims=True)
    return [y, ir.cast(ir.elementwise("rsqrt", power + epsilon), stash_type)]


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Node,
    skip: Node,
    gamma: Node,
    beta: Node | None = None,
    bias: Node | None = None,
    *,
    epsilon: float = 1e-12,
    output_count: int,
) -> list[Node]:
    total = _summed(widened(x), bias, skip)
    y, *statistics = layer_normalization(total, gamma, beta, epsilon=epsilon, output_count=min(output_count, 3))
    return [ir.cast(y, x.dtype), *statistics, ir.cast(total, x.dtype)]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Node, skip: Node, gamma: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    total = _summed(widened(x), bias, skip)
    y, inverse = simplified_layer_normalization(total, widened(gamma), epsilon=epsilon, output_count=2)
    return [ir.cast(y, x.dtype), ir.full(inverse.shape, 0, FLOAT32), inverse, ir.cast(total, x.dtype)]


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    input_ids: Node,
    segment_ids: Node | None,
    word_embedding: Node,
    position_embedding: Node,
    segment_embedding: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None = None,
    position_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> list[Node]:
    """The second output is the length of each sequence. A `mask_index_type` of 0 says that nothing reads it."""
    if input_ids.ndim != 2 or (segment_ids is None) != (segment_embedding is None):
        raise InputError(f"input_ids of shape {input_ids.shape} needs rank 2, and segment_ids goes with its embedding.")
    batch, length = input_ids.shape
    if position_ids is None and length > position_embedding.shape[0]:
        raise InputError(f"there are {length} tokens, but embeddings for {position_embedding.shape[0]} positions.")
    places = position_embedding[:length] if position_ids is None else ir.take(position_embedding, position_ids)
    segments = None if segment_embedding is None or segment_ids is None else ir.take(segment_embedding, segment_ids)
    total = _summed(widened(ir.take(word_embedding, input_ids)), places, segments)
    (y,) = layer_normalization(total, gamma, beta, epsilon=epsilon, output_count=1)
    lengths = ir.full((batch,), 0, INT32) if mask is None else ir.reduce("sum", ir.cast(mask > 0, INT32), 1)
    return [ir.cast(y, word_embedding.dtype), lengths, ir.cast(total, word_embedding.dtype)]


@operator("com.microsoft.GroupNorm")
def group_norm(
    x: Node,
    gamma: Node,
    beta: Node,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: bool = True,
    epsilon: float = 1e-5,
) -> Node:
    """An `activation` of 1 is SiLU."""
    at_least_rank(x, 3)
    axis = -1 if channels_last else 1
    if gamma.shape != (x.shape[axis],):
        raise InputError(f"the input has {x.shape[axis]} channels, but gamma has shape {gamma.shape}.")
    y = group_normalization(ir.moveaxis(widened(x), axis, 1), gamma, beta, num_groups=groups, epsilon=epsilon)
    y = ir.moveaxis(y, 1, axis)
    return ir.cast(y * ir.elementwise("sigmoid", y) if activation else y, x.dtype)


@operator("com.microsoft.SkipGroupNorm")
def skip_group_norm(
    x: Node,
    gamma: Node,
    beta: Node,
    skip: Node,
    bias: Node | None = None,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
) -> list[Node]:
    total = _summed(x, bias, skip[:, None, None] if skip.ndim == 2 else skip)
    return [group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon), total]
