"""The fused layers that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call under `torch.compile`."""

import math

from anygpu.frontends.torch.operators.linear import linear
from anygpu.frontends.torch.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL

# The `mask_type` of one that is (batch, keys). The others broadcast to the scores as they are.
_PADDING = 1


@operator("_native_multi_head_attention")
def multi_head_attention(
    query: Node,
    key: Node,
    value: Node,
    width: int,
    heads: int,
    weights: Node,
    bias: Node,
    output_weights: Node,
    output_bias: Node,
    mask: Node | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> list[Node]:
    """The mask hides a score wherever it is not 0."""
    parts = zip((query, key, value), ir.split_evenly(weights, 3), ir.split_evenly(bias, 3))
    q, k, v = (ir.split_heads(linear(*part), heads) for part in parts)
    masks = [] if mask is None else [~ir.cast(mask[:, None, None] if mask_type == _PADDING else mask, BOOL)]
    mixed = ir.attention(q, k, v, 1 / math.sqrt(width // heads), list(map(ir.Mask, masks)))
    y = linear(ir.join_heads(mixed), output_weights, output_bias)
    if not need_weights:
        return [y, ir.full((0,), 0, y.dtype)]
    shares = ir.softmax(ir.attention_scores(q, k, masks=masks)[2])
    return [y, ir.reduce("mean", shares, 1) if average_weights else shares]


@operator("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Node,
    width: int,
    heads: int,
    weights: Node,
    bias: Node,
    output_weights: Node,
    output_bias: Node,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Node,
    first_shift: Node,
    second_scale: Node,
    second_shift: Node,
    up_weights: Node,
    up_bias: Node,
    down_weights: Node,
    down_bias: Node,
    mask: Node | None,
    mask_type: int | None,
) -> Node:
    def attend(x: Node) -> Node:
        products = weights, bias, output_weights, output_bias
        return multi_head_attention(x, x, x, width, heads, *products, mask, False, False, mask_type)[0]

    def feed_forward(x: Node) -> Node:
        return linear(
            ir.elementwise("gelu" if use_gelu else "relu", linear(x, up_weights, up_bias)), down_weights, down_bias
        )

    for block, scale, shift in ((attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        if norm_first:
            x = x + block(ir.normalize(x, -1, epsilon) * scale + shift)
        else:
            x = ir.normalize(x + block(x), -1, epsilon) * scale + shift
    return x
