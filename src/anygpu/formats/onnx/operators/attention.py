"""Attention and rotary position embeddings."""

import functools
import math
from typing import Literal

from anygpu import operations as ops
from anygpu.dtypes import BOOL, FLOAT32, INT32, DType, lowest
from anygpu.errors import InputError
from anygpu.expr import Dim
from anygpu.formats.onnx.operators.operands import widened
from anygpu.formats.onnx.registry import operator
from anygpu.ir import is_one
from anygpu.operations import Mask, Tensor


def _by_head(x: Tensor, heads: int, attribute: str) -> Tensor:
    """(batch, heads, positions, features), from that or from (batch, positions, heads * features)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads != 0:
        raise InputError(f"shape {x.shape} needs rank 4, or rank 3 and a last axis that {attribute}={heads} divides.")
    return ops.moveaxis(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _heads_joined(x: Tensor) -> Tensor:
    batch, heads, positions, features = x.shape
    return ops.reshape(ops.moveaxis(x, 1, 2), (batch, positions, heads * features))


@operator("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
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
) -> list[Tensor]:
    """Softmax computes in at least float32, whatever `softmax_precision` allows."""
    query = _by_head(q, q_num_heads, "q_num_heads")
    key, value = (_by_head(x, kv_num_heads, "kv_num_heads") for x in (k, v))
    # The position among the keys of the first query.
    offset: Tensor | Dim = 0
    if past_key is not None and past_value is not None and nonpad_kv_seqlen is None:
        key, value = ops.concat([past_key, key], 2), ops.concat([past_value, value], 2)
        offset = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise InputError("past_key and past_value must be given together, and without nonpad_kv_seqlen.")
    heads, shared = int(query.shape[1]), int(key.shape[1])
    if heads % shared:
        raise InputError(f"{heads} query heads cannot share {shared} key heads evenly.")

    masks = [] if attn_mask is None else [_widened_mask(attn_mask, key.shape[2], q.dtype)]
    columns = ops.iota(key.shape[2], INT32)
    if nonpad_kv_seqlen is not None:
        lengths = ops.reshape(ops.cast(nonpad_kv_seqlen, INT32), (-1, 1, 1, 1))
        masks.append(columns < lengths)
        offset = lengths - query.shape[2]
    rows = ops.iota(query.shape[2], INT32)[:, None] + offset
    if is_causal or right_window_size >= 0:
        masks.append(columns <= rows + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        masks.append(columns >= rows - left_window_size)

    group = functools.partial(_grouped, shared=shared, size=heads // shared)
    queries, keys, values, masks = group(query), group(key), group(value), [group(mask) for mask in masks]
    scale = 1 / math.sqrt(int(query.shape[3])) if scale is None else scale
    stages = _score_stages(queries, keys, scale, softcap, masks) if softcap or output_count == 4 else []
    if softcap:
        y = ops.matmul(stages[-1], values)
    else:
        y = ops.attention(queries, keys, values, scale, [Mask(mask) for mask in masks], zero_empty=bool(masks))
    y, *scores = (
        ops.reshape(ops.cast(x, q.dtype), (x.shape[0], heads, *x.shape[-2:]))
        for x in (y, *stages[qk_matmul_output_mode:][:1])
    )
    return [_heads_joined(y) if q.ndim == 3 else y, key, value, *scores]


def _widened_mask(mask: Tensor, keys: Dim, dtype: DType) -> Tensor:
    """A mask that covers every key. Those that it stops short of are hidden."""
    if not 1 <= mask.ndim <= 4 or mask.shape[-1] > keys:
        raise InputError(f"attn_mask has shape {mask.shape}, but needs 1 to 4 axes and at most {keys} columns.")
    mask = ops.with_rank(mask if mask.dtype == BOOL else ops.cast(mask, dtype), 4)
    missing = 0 if mask.shape[3] == keys else keys - mask.shape[3]
    return ops.pad(mask, [(0, 0), (0, 0), (0, 0), (0, missing)], fill=lowest(mask.dtype))


def _grouped(x: Tensor, shared: int, size: int) -> Tensor:
    """Split the heads into (key heads, queries of each), so that shared keys broadcast and are not copied."""
    x = ops.with_rank(x, 4)
    if size == 1:
        return x
    return ops.reshape(x, (x.shape[0], 1 if is_one(x.shape[1]) else shared, -1, *x.shape[2:]))


def _score_stages(query: Tensor, key: Tensor, scale: float, softcap: float, masks: list[Tensor]) -> list[Tensor]:
    """The scores when scaled, capped, masked and normalised, which is the order of `qk_matmul_output_mode`."""
    scaled = ops.matmul(widened(query), ops.moveaxis(widened(key), -1, -2)) * scale
    capped = masked = softcap * ops.elementwise("tanh", scaled / softcap) if softcap else scaled
    for mask in masks:
        masked = ops.where(mask, masked, -math.inf) if mask.dtype == BOOL else masked + mask
    hidden = ops.equal(ops.reduce("max", masked, -1, keepdims=True), -math.inf)
    return [scaled, capped, masked, ops.where(hidden, 0, ops.softmax(masked))]


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _by_head(x, num_heads, "num_heads")
    width = rotary_embedding_dim or int(heads.shape[3])
    cos, sin = (cache if position_ids is None else ops.take(cache, position_ids) for cache in (cos_cache, sin_cache))
    if cos.ndim != 3 or cos.shape != sin.shape or not 2 * cos.shape[2] == width <= heads.shape[3]:
        raise InputError(
            f"caches of shapes {cos_cache.shape} and {sin_cache.shape} cannot turn {width} features of shape {x.shape}."
        )
    cos, sin = cos[:, None], sin[:, None]
    if interleaved:
        real, imaginary = heads[..., 0:width:2], heads[..., 1:width:2]
    else:
        real, imaginary = heads[..., : width // 2], heads[..., width // 2 : width]
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [ops.reshape(ops.stack(parts, -1), (*heads.shape[:3], width))]
    y = ops.concat([*parts, heads[..., width:]], -1)
    return _heads_joined(y) if x.ndim == 3 else y
