"""ONNX Runtime's Attention, MultiHeadAttention and rotary embeddings. A `scale` of 0 means the usual one."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from anygpu.errors import InputError, UnsupportedError
from anygpu.frontends.onnx.operators import attention as standard
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT32
from anygpu.graph.expr import Dim


def refuse_inputs(**inputs: Node | None) -> None:
    if given := [name for name, x in inputs.items() if x is not None]:
        raise UnsupportedError(f"input {' and input '.join(given)} cannot be used in anygpu.")


@operator("com.microsoft.Attention")
def attention(
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask_index: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_sequence_length: Node | None = None,
    *,
    num_heads: int,
    do_rotary: bool = False,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
    output_count: int,
) -> list[Node]:
    """`past_sequence_length` matters only to a shared buffer."""
    if x.ndim != 3 or weights.ndim != 2 or len(qkv_hidden_sizes) not in (0, 3):
        raise InputError(f"shapes {x.shape} and {weights.shape} need ranks 3 and 2, and qkv_hidden_sizes 3 entries.")
    packed = ir.matmul(x, weights) if bias is None else ir.matmul(x, weights) + bias
    widths: Sequence[Dim] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    query, key, value = (ir.split_heads(part, num_heads) for part in ir.split(packed, widths, -1))
    if past is not None and past.ndim != 5:
        raise InputError(f"past has shape {past.shape}, but needs (2, batch, heads, positions, features).")
    offset = 0 if past is None else past.shape[3]
    if do_rotary:
        width = rotary_embedding_dim or int(query.shape[3])
        cos, sin = ir.rotary_angles(ir.iota(x.shape[1], INT32) + offset, width)
        query, key = (ir.rotary_embedding(part, cos, sin, width) for part in (query, key))
    present = []
    if past is not None:
        present = [ir.concat([past, ir.stack([key, value])], 3)]
        key, value = present[0][0], present[0][1]
    elif output_count > 1:
        present = [ir.stack([key, value])]
    masks = _masks(query, key, offset, mask_index, mask_filter_value, attention_bias, unidirectional)
    return [ir.join_heads(ir.grouped_attention(query, key, value, scale or None, masks)), *present]


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Node,
    k: Node | None = None,
    v: Node | None = None,
    bias: Node | None = None,
    key_padding_mask: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    past_sequence_length: Node | None = None,
    cache_indirection: Node | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: bool = False,
    output_count: int,
) -> list[Node]:
    refuse_inputs(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    parts = _unpacked(q, k, v)
    if bias is not None:
        biases = ir.split(bias, [x.shape[2] if x.ndim == 3 else x.shape[1] * x.shape[3] for x in parts])
        # Keys and values that are already split into heads come from a cache, and have had their bias.
        parts = [x + own if x.ndim == 3 else x for x, own in zip(parts, biases)]
    query, key, value = (ir.split_heads(x, num_heads) for x in parts)
    offset: Dim = 0
    if past_key is not None and past_value is not None:
        key, value = ir.concat([past_key, key], 2), ir.concat([past_value, value], 2)
        offset = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise InputError("past_key and past_value must be given together.")
    masks = _masks(query, key, offset, key_padding_mask, mask_filter_value, attention_bias, unidirectional)
    results = [ir.join_heads(ir.grouped_attention(query, key, value, scale or None, masks)), key, value]
    if output_count == 4:
        # ONNX Runtime marks the scores of later keys with the lowest number.
        scores = ir.attention_scores(query, key, scale or None, masks)[2]
        results.append(ir.cast(ir.maximum(scores, float(np.finfo(q.dtype).min)), q.dtype))
    return results


def _unpacked(q: Node, k: Node | None, v: Node | None) -> list[Node]:
    """A packed input is (batch, positions, heads, parts, features)."""

    def parts(x: Node) -> list[Node]:
        shape = (*x.shape[:2], x.shape[2] * x.shape[4])
        return [ir.reshape(x[:, :, :, part], shape) for part in range(int(x.shape[3]))]

    if k is None and v is None and q.ndim == 5 and q.shape[3] == 3:
        return parts(q)
    if k is not None and v is None and q.ndim == 3 and k.ndim == 5 and k.shape[3] == 2:
        return [q, *parts(k)]
    if k is not None and v is not None and q.ndim == 3 and k.ndim == v.ndim in (3, 4):
        return [q, k, v]
    shapes = ", ".join(str(x.shape) for x in (q, k, v) if x is not None)
    raise InputError(f"shapes {shapes} are neither a query, a key and a value, nor a packed form of them.")


def _masks(
    query: Node, key: Node, offset: Dim, padding: Node | None, penalty: float, bias: Node | None, causal: bool
) -> list[Node]:
    """Padding only lowers a score by `penalty`, so a row that is all padding still attends to it."""
    masks = [] if bias is None else [bias]
    if padding is not None:
        kept = _kept(padding, query.shape[0], query.shape[2], key.shape[2], offset)
        masks.append(ir.where(kept, 0.0, penalty))
    if not causal:
        return masks
    if offset + query.shape[2] == key.shape[2]:
        return masks + ir.causal_masks(query.shape[2], key.shape[2], offset)
    if query.shape[2] != 1:
        raise UnsupportedError("unidirectional=1 has no agreed meaning where new keys and queries differ in number.")
    return masks


def _kept(mask: Node, batch: Dim, queries: Dim, keys: Dim, offset: Dim) -> Node:
    """Which keys are no padding, from flags or from the ends, and perhaps the starts, of the sequences."""
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    if mask.ndim == 3:
        return mask[:, None] > 0
    if mask.ndim == 4:
        return mask[:, :, offset : offset + queries, :keys] > 0
    if mask.ndim != 1 or mask.shape[0] not in (batch, 2 * batch, 3 * batch + 2):
        raise InputError(f"a mask of shape {mask.shape} does not suit a batch of {batch}.")
    columns, bounds = ir.iota(keys, INT32), ir.cast(mask, INT32)[:, None, None, None]
    kept = columns < bounds[:batch]
    # The longest form goes on with running sums of the lengths, which add nothing to them.
    return kept & (columns >= bounds[batch:]) if mask.shape[0] == 2 * batch else kept


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Node,
    position_ids: Node,
    cos_cache: Node,
    sin_cache: Node,
    *,
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Node:
    if cos_cache.ndim != 2 or (rotary_embedding_dim and not num_heads and x.ndim == 3):
        raise InputError(
            f"the cache of shape {cos_cache.shape} needs rank 2, and rotary_embedding_dim needs num_heads."
        )
    width = rotary_embedding_dim or 2 * int(cos_cache.shape[1])
    heads = num_heads or int(x.shape[-1]) // width
    if position_ids.ndim < 2:
        # One number is the position of the first token.
        position_ids = ir.reshape(position_ids, (1, 1)) + ir.iota(ir.split_heads(x, heads).shape[2])
    return standard.rotary_embedding(
        x, cos_cache, sin_cache, position_ids, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width
    )


@operator("com.microsoft.MRotaryEmbedding")
def multimodal_rotary_embedding(
    x: Node,
    position_ids: Node,
    cos_cache: Node,
    sin_cache: Node,
    *,
    mrope_section: Sequence[int],
    interleaved: bool = False,
    is_packed_batching: Literal[0] = 0,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Node:
    """A token has a time, a row and a column. Each pair of features turns by one of them: in sections, or in turns."""
    pairs = sum(mrope_section)
    if len(mrope_section) != 3 or min(mrope_section) < 0 or not pairs or rotary_embedding_dim not in (0, 2 * pairs):
        raise InputError(f"mrope_section is {list(mrope_section)}, but needs three counts of the pairs that turn.")
    if position_ids.ndim != 3 or position_ids.shape[0] != 3 or cos_cache.shape[1:] != (pairs,):
        raise InputError(f"position_ids needs shape (3, batch, positions), and the caches need {pairs} columns.")
    turns = np.arange(pairs)
    in_turns = np.where(turns // 3 < np.take(mrope_section, turns % 3), turns % 3, 0)
    axes = ir.constant(in_turns if mrope_layout else np.repeat(range(3), mrope_section), INT32)
    positions = ir.take(ir.moveaxis(position_ids, 0, 2), axes, 2)
    cos, sin = (ir.gather(cache, [positions], (None, 2), positions.shape) for cache in (cos_cache, sin_cache))
    heads = num_heads or int(x.shape[-1]) // (2 * pairs)
    return standard.rotary_embedding(
        x, cos, sin, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=2 * pairs
    )
