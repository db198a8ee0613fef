"""ONNX Runtime's layers with a state of fixed size: causal convolution, linear attention, and the gates around them."""

import math
from typing import Literal, TypeAlias

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.microsoft.attention import refuse_inputs
from anygpu.frontends.onnx.operators.operands import at_least_rank, widened
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.expr import product

Rule: TypeAlias = Literal["linear", "gated", "delta", "gated_delta"]


@operator("com.microsoft.CausalConvWithState")
def causal_conv_with_state(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    past: Node | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: bool = False,
    dilation: int = 1,
    input_channel_offset: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    ndim: Literal[1] = 1,
    state_channels_last: Literal[-1] = -1,
    state_length: Literal[0] = 0,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> list[Node]:
    """With `channels_last`, the channels may be several axes."""

    def rows(y: Node) -> Node:
        if y.ndim < 3 or (y.ndim > 3 and not channels_last):
            raise InputError(f"shape {y.shape} needs an axis each for the batch, the channels and the positions.")
        return ir.reshape(y, (*y.shape[:2], product(y.shape[2:]))) if channels_last else ir.moveaxis(y, 1, 2)

    results = _causal_conv(rows(x), weight, bias, None if past is None else rows(past), activation, dilation)
    return [ir.reshape(y, (*y.shape[:2], *x.shape[2:])) if channels_last else ir.moveaxis(y, 2, 1) for y in results]


def _causal_conv(
    x: Node, weight: Node, bias: Node | None, past: Node | None, activation: str, dilation: int
) -> list[Node]:
    """On (batch, positions, channels). The few taps are elementwise, so they fuse with what is around them."""
    batch, count, channels = x.shape
    if weight.ndim != 3 or weight.shape[:2] != (channels, 1) or weight.shape[2] == 0 or dilation < 1:
        raise InputError(f"weights of shape {weight.shape} with dilation {dilation} do not suit {channels} channels.")
    taps = int(weight.shape[2])
    held = (batch, (taps - 1) * dilation, channels)
    if past is not None and past.shape != held:
        raise InputError(f"the state needs {held[1]} positions of {channels} channels for a batch of {batch}.")
    whole = ir.concat([ir.full(held, 0, x.dtype) if past is None else past, x], 1)
    terms = [widened(whole[:, tap * dilation :][:, :count]) * widened(weight[:, 0, tap]) for tap in range(taps)]
    y = sum([*terms[1:], *([] if bias is None else [bias])], terms[0])
    return [ir.cast(y if activation == "none" else y * ir.elementwise("sigmoid", y), x.dtype), whole[:, count:]]


@operator("com.microsoft.LinearAttention")
def linear_attention(
    q: Node,
    k: Node,
    v: Node,
    past: Node | None = None,
    decay: Node | None = None,
    beta: Node | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Rule = "gated_delta",
) -> list[Node]:
    """`chunk_size` is a hint that changes no result. Keys may have fewer heads than values."""
    if any(x is not None and x.ndim != 3 for x in (q, k, v, decay, beta)):
        raise InputError(f"the query of shape {q.shape} and all other inputs but the state need rank 3.")
    query, value = ir.split_heads(q, q_num_heads, "q_num_heads"), ir.split_heads(v, kv_num_heads, "kv_num_heads")
    key = ir.split_heads(k, int(k.shape[2]) // (int(query.shape[3]) or 1), "the key's size over the query's")
    decay = None if decay is None else ir.split_heads(decay, kv_num_heads, "kv_num_heads")
    beta = None if beta is None else ir.moveaxis(beta, 2, 1)[..., None]
    y, state = _attend(query, key, value, past, decay, beta, update_rule, scale)
    return [ir.cast(ir.join_heads(y), q.dtype), ir.cast(state, (q if past is None else past).dtype)]


def _attend(
    query: Node,
    key: Node,
    value: Node,
    past: Node | None,
    decay: Node | None,
    beta: Node | None,
    rule: Rule,
    scale: float,
) -> tuple[Node, Node]:
    """On (batch, heads, positions, features). There is a state for each value head."""
    (batch, heads, count, width), depth = value.shape, query.shape[3]
    if past is not None and past.shape != (batch, heads, depth, width):
        raise InputError(f"the state has shape {past.shape}, but needs {(batch, heads, depth, width)}.")
    if (decay is None) == ("gated" in rule) or (beta is None) == ("delta" in rule):
        raise InputError(f"update_rule={rule} takes a decay exactly if it is gated, and beta exactly if it has delta.")
    group = max(int(query.shape[1]) // int(heads), 1)
    queries = ir.moveaxis(ir.reshape(_repeated(query, int(heads) * group), (batch, heads, group, count, depth)), 2, 3)
    one = ir.constant(1, FLOAT32)
    y, state = ir.linear_attention(
        queries,
        _repeated(key, int(heads)),
        value,
        one if decay is None else ir.elementwise("exp", widened(decay)),
        one if beta is None else beta,
        ir.constant(0, FLOAT32) if past is None else past,
        delta="delta" in rule,
    )
    y = ir.reshape(ir.moveaxis(y, 3, 2), (batch, heads * group, count, width))
    return y * (scale or 1 / math.sqrt(int(depth) or 1)), state


def _repeated(x: Node, heads: int) -> Node:
    batch, own, *rest = x.shape
    if heads % int(own):
        raise InputError(f"{own} heads cannot be shared evenly among {heads}.")
    return ir.reshape(ir.broadcast_to(x[:, :, None], (batch, own, heads // int(own), *rest)), (batch, heads, *rest))


@operator("com.microsoft.GatedDeltaNet")
def gated_delta_net(
    q: Node,
    k: Node | None = None,
    v: Node | None = None,
    cu_seqlens: Node | None = None,
    decay: Node | None = None,
    beta: Node | None = None,
    past: Node | None = None,
    a_log: Node | None = None,
    dt_bias: Node | None = None,
    capture_count: Node | None = None,
    state_update_active: Node | None = None,
    *,
    beta_activation: Literal["none", "sigmoid"] = "none",
    chunk_size: int = 64,
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: bool = False,
    scale: float = 0.0,
    state_update_capacity: Literal[0] = 0,
    update_rule: Rule = "gated_delta",
) -> list[Node]:
    """Linear attention whose state is (batch, heads, value features, key features). Tokens take one axis or two."""
    refuse_inputs(cu_seqlens=cu_seqlens, capture_count=capture_count, state_update_active=state_update_active)
    if past is None or past.ndim != 4 or (k is None) != (v is None):
        raise InputError("it needs an initial_state of rank 4, and a key and a value or neither.")
    at_least_rank(q, 2 if k is None else 3)
    batch, (heads, width, depth) = past.shape[0], map(int, past.shape[1:])
    tokens = q.shape[: -1 if k is None else -2]
    if k is None or v is None:
        keys = (int(q.shape[-1]) - heads * width) // 2
        q, k, v = ir.split(q, [keys, keys, heads * width], -1)

    def by_head(x: Node, features: int) -> Node:
        count = int(product(x.shape[len(tokens) :])) // (features or 1)
        length = tokens[1] if len(tokens) == 2 else tokens[0] // batch
        return ir.moveaxis(ir.reshape(widened(x), (batch, length, count, features)), 2, 1)

    query, key = by_head(q, depth), by_head(k, depth)
    if qk_l2_norm:
        query, key = (ir.normalize(x, -1, 1e-6 / depth, centred=False) * depth**-0.5 for x in (query, key))
    if decay is not None:
        decay = by_head(decay, depth if decay.ndim > len(tokens) + 1 else 1)
    if decay is not None and gate_activation != "none":
        if a_log is None or dt_bias is None:
            raise InputError(f"gate_activation={gate_activation} needs a_log and dt_bias.")
        rates, shifted = ir.elementwise("exp", a_log)[:, None, None], decay + ir.reshape(dt_bias, (heads, 1, -1))
        if gate_activation in ("softplus", "qwen"):
            decay = -rates * ir.elementwise("softplus", shifted)
        else:
            decay = gate_lower_bound * ir.elementwise("sigmoid", rates * shifted)
    if beta is not None:
        beta = by_head(beta if beta_activation == "none" else ir.elementwise("sigmoid", widened(beta)), 1)
    y, state = _attend(query, key, by_head(v, width), ir.moveaxis(past, 2, 3), decay, beta, update_rule, scale)
    return [ir.cast(ir.reshape(ir.moveaxis(y, 1, 2), (*tokens, heads, width)), q.dtype), ir.moveaxis(state, 3, 2)]


@operator("com.microsoft.LinearAttentionGate")
def linear_attention_gate(a: Node, dt_bias: Node, decay_scale: Node, b: Node | None = None) -> list[Node]:
    decay = ir.cast(decay_scale * ir.elementwise("softplus", widened(a) + dt_bias), a.dtype)
    return [decay] if b is None else [decay, ir.elementwise("sigmoid", b)]


@operator("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    x: Node, scale: Node, gate: Node, *, activation: Literal["silu", "swish", "sigmoid"] = "silu", epsilon: float = 1e-5
) -> Node:
    """Each stretch of the last axis that is as long as `scale` has its own norm."""
    at_least_rank(x, 1)
    if scale.ndim != 1 or scale.size == 0 or x.shape[-1] % scale.size != 0 or gate.shape != x.shape:
        raise InputError(f"shape {x.shape} does not suit a scale of shape {scale.shape} and a gate of {gate.shape}.")
    heads = ir.reshape(widened(x), (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    y = ir.reshape(ir.normalize(heads, -1, epsilon, centred=False) * scale, x.shape)
    opening = ir.elementwise("sigmoid", widened(gate))
    return ir.cast(y * (opening if activation == "sigmoid" else opening * gate), x.dtype)


@operator("com.microsoft.GatedAdd")
def gated_add(x: Node, y: Node, gate: Node, gate_weight: Node | None = None) -> Node:
    return x + y * (gate if gate_weight is None else ir.elementwise("sigmoid", ir.matmul(gate, gate_weight)))
