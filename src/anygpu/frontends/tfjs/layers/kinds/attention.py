"""Multi-head attention."""

import functools

from anygpu.errors import UnsupportedError
from anygpu.frontends.tfjs.layers.kinds.activations import MASKED_SCORE
from anygpu.frontends.tfjs.layers.kinds.merging import Masks
from anygpu.frontends.tfjs.layers.registry import (
    Masked,
    Sizes,
    Weight,
    Writer,
    for_each_axis,
    layer,
    require_shape,
)
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, INT32
from anygpu.graph.expr import product


def _projected(x: Node, kernel: Node, bias: Node | None) -> Node:
    y = ir.matmul(x, ir.reshape(kernel, (x.shape[-1], -1)))
    return y if bias is None else y + ir.reshape(bias, y.shape[-1:])


@layer("MultiHeadAttention")
def multi_head_attention(
    query: Node,
    value: Node,
    key: Node | None = None,
    query_mask: Node | None = None,
    value_mask: Node | None = None,
    key_mask: Node | None = None,
    attention_mask: Node | None = None,
    *,
    query__kernel: Weight,
    query__bias: Weight | None = None,
    key__kernel: Weight,
    key__bias: Weight | None = None,
    value__kernel: Weight,
    value__bias: Weight | None = None,
    attention_output__kernel: Weight,
    attention_output__bias: Weight | None = None,
    masks: Masks,
    writer: Writer,
    num_heads: int,
    key_dim: int,
    value_dim: int | None = None,
    output_shape: Sizes | None = None,
    attention_axes: Sizes | None = None,
    dropout: float = 0,
    use_causal_mask: bool = False,
    return_attention_scores: bool = False,
) -> list[Masked]:
    """Two underscores part the name of an inner layer from that of its weight, whose shape is the output's."""
    if query.ndim != 3 or for_each_axis(attention_axes or 1, 1) != (1,):
        raise UnsupportedError("attention is supported along the second of three axes only.")
    if writer.is_keras_3 and any(mask is not None for mask in masks):
        raise UnsupportedError(
            "Keras 3's attention takes its inputs' masks away from other layers, which is unsupported."
        )
    key = value if key is None else key

    def heads(x: Node, kernel: Node, bias: Node | None, width: int) -> Node:
        require_shape("kernel", kernel, x.shape[-1], num_heads, width)
        return ir.moveaxis(ir.reshape(_projected(x, kernel, bias), (*x.shape[:2], num_heads, width)), 2, 1)

    queries, keys = heads(query, query__kernel, query__bias, key_dim), heads(key, key__kernel, key__bias, key_dim)
    values = heads(value, value__kernel, value__bias, value_dim or key_dim)
    own = [masks[place] if given is None else given for place, given in enumerate((query_mask, value_mask, key_mask))]
    # Each with axes for the batch, the heads, the queries and the keys.
    parts = [ir.expand_dims(x, (1, 2 if place else 3)) for place, x in enumerate(own) if x is not None]
    if attention_mask is not None:
        parts.append(ir.expand_dims(attention_mask, -3) if attention_mask.ndim < 4 else attention_mask)
    if use_causal_mask:
        parts.append(ir.iota(key.shape[1], INT32) <= ir.iota(query.shape[1], INT32)[:, None])
    allowed = functools.reduce(Node.__and__, [ir.cast(part, BOOL) for part in parts]) if parts else None

    scale, scores = key_dim**-0.5, []
    # Keras's softmax is not on its fast path, where a query that may see no key gives the mean of the values.
    is_strict = writer.zeroes_masked_scores and (dropout > 0 or return_attention_scores)
    if return_attention_scores:
        logits = ir.matmul(queries * scale, ir.moveaxis(keys, -1, -2))
        weights = ir.softmax(logits if allowed is None else ir.where(allowed, logits, MASKED_SCORE))
        weights = ir.where(allowed, weights, 0) if allowed is not None and is_strict else weights
        mixed, scores = ir.matmul(weights, values), [Masked(weights)]
    else:
        fills = [] if allowed is None else [ir.Mask(allowed) if is_strict else ir.Mask(allowed, MASKED_SCORE)]
        mixed = ir.attention(queries, keys, values, scale, fills, zero_empty=is_strict)
    joined = ir.reshape(ir.moveaxis(mixed, 1, 2), (*query.shape[:2], product(values.shape[1::2])))
    result = _projected(joined, attention_output__kernel, attention_output__bias)
    return [Masked(ir.reshape(result, (*query.shape[:2], *attention_output__kernel.shape[2:])), own[0]), *scores]
