"""The standard Attention and RotaryEmbedding."""

from typing import Literal

from anygpu.errors import InputError
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32, DType, lowest
from anygpu.graph.expr import Dim


@operator("Attention")
def attention(
    q: Node,
    k: Node,
    v: Node,
    attn_mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    nonpad_kv_seqlen: Node | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: DType = FLOAT32,
    output_count: int,
) -> list[Node]:
    """Softmax computes in at least float32, whatever `softmax_precision` allows."""
    query = ir.split_heads(q, q_num_heads, "q_num_heads")
    key, value = (ir.split_heads(x, kv_num_heads, "kv_num_heads") for x in (k, v))
    # The position among the keys of the first query.
    offset: Node | Dim = 0
    if past_key is not None and past_value is not None and nonpad_kv_seqlen is None:
        key, value = ir.concat([past_key, key], 2), ir.concat([past_value, value], 2)
        offset = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise InputError("past_key and past_value must be given together, and without nonpad_kv_seqlen.")

    masks = [] if attn_mask is None else [_widened_mask(attn_mask, key.shape[2], q.dtype)]
    if nonpad_kv_seqlen is not None:
        lengths = ir.reshape(ir.cast(nonpad_kv_seqlen, INT32), (-1, 1, 1, 1))
        masks.append(ir.iota(key.shape[2], INT32) < lengths)
        offset = lengths - query.shape[2]
    masks += ir.causal_masks(
        query.shape[2], key.shape[2], offset, left_window_size, 0 if is_causal else right_window_size
    )

    y = ir.cast(ir.grouped_attention(query, key, value, scale, masks, softcap), q.dtype)
    results = [ir.join_heads(y) if q.ndim == 3 else y, key, value]
    if output_count == 4:
        results.append(ir.cast(ir.attention_scores(query, key, scale, masks, softcap)[qk_matmul_output_mode], q.dtype))
    return results


def _widened_mask(mask: Node, keys: Dim, dtype: DType) -> Node:
    """A mask that covers every key. Those that it stops short of are hidden."""
    if not 1 <= mask.ndim <= 4 or mask.shape[-1] > keys:
        raise InputError(f"attn_mask has shape {mask.shape}, but needs 1 to 4 axes and at most {keys} columns.")
    mask = ir.with_rank(mask if mask.dtype == BOOL else ir.cast(mask, dtype), 4)
    missing = 0 if mask.shape[3] == keys else keys - mask.shape[3]
    return ir.pad(mask, [(0, 0), (0, 0), (0, 0), (0, missing)], fill=lowest(mask.dtype))


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Node,
    cos_cache: Node,
    sin_cache: Node,
    position_ids: Node | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    heads = ir.split_heads(x, num_heads, "num_heads")
    cos, sin = (cache if position_ids is None else ir.take(cache, position_ids) for cache in (cos_cache, sin_cache))
    y = ir.rotary_embedding(heads, cos, sin, rotary_embedding_dim or int(heads.shape[3]), interleaved)
    return ir.join_heads(y) if x.ndim == 3 else y
