"""ONNX Runtime's GroupQueryAttention, which keeps its own cache of keys and values.

Each sequence of a batch fills the cache from its start, and `seqlens_k` is the position of its last token. The cache
that comes out is as long as the one that went in, or as `total_sequence_length` if that is more.

With `sliding_window_cache`, the cache keeps its length, and its first rows hold the latest positions in order.
"""

from typing import Literal

from anygpu.errors import InputError, UnsupportedError
from anygpu.frontends.onnx.operators.microsoft.attention import refuse_inputs
from anygpu.frontends.onnx.registry import operator
from anygpu.graph import Node, attribute, current_source, ir
from anygpu.graph.dtypes import INT32
from anygpu.graph.expr import Dim


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    q: Node,
    k: Node | None,
    v: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    seqlens_k: Node,
    total_sequence_length: Node,
    cos_cache: Node | None = None,
    sin_cache: Node | None = None,
    position_ids: Node | None = None,
    attention_bias: Node | None = None,
    head_sink: Node | None = None,
    k_scale: Node | None = None,
    v_scale: Node | None = None,
    q_norm_weight: Node | None = None,
    k_norm_weight: Node | None = None,
    query_seqlens: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: bool = False,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: bool = False,
    smooth_softmax: Literal[-1, 0, 1] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> list[Node]:
    refuse_inputs(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    if local_window_size == 0:
        raise UnsupportedError("local_window_size=0 leaves no key to attend to.")
    query, key, value = _heads(q, k, v, num_heads, kv_num_heads)
    query = _normalised(query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    key = _normalised(key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    past_key, past_value = _pasts(past_key, past_value, key, value)
    batch, _, count, _ = query.shape
    if seqlens_k.size != batch or total_sequence_length.size != 1:
        raise InputError(f"seqlens_k needs {batch} elements, and total_sequence_length one.")
    (total,), held = ir.sizes_of(total_sequence_length), past_key.shape[2]
    if total < count:
        raise InputError(f"total_sequence_length is {total}, but there are {count} new tokens.")

    last = ir.reshape(ir.cast(seqlens_k, INT32), (batch, 1, 1, 1))
    # Sequences of a batch differ in length, so only a single one can count on its new tokens going to the very end.
    grows = not sliding_window_cache and total == held + count
    appends = grows and (held == 0 or (batch == 1 and _may_be_full(seqlens_k, total_sequence_length)))
    if sliding_window_cache and held != 0:
        last = _checked(last, total, "seqlens_k")
    elif appends and held != 0:
        last = total - 1 - _checked(total - 1 - last, 1, "padding in seqlens_k, of which a batch of one may have none")
    else:
        last = _checked(last, total if total <= held + count else held + count, "seqlens_k")
    start = ir.maximum(last + 1 - count, 0)

    if do_rotary:
        if cos_cache is None or sin_cache is None or cos_cache.ndim != 2:
            raise InputError("do_rotary needs cos_cache and sin_cache, each of rank 2.")
        positions = _positions(position_ids, start, count, is_prompt=position_ids is not None and total == count)
        cos, sin = ir.take(cos_cache, positions), ir.take(sin_cache, positions)
        query, key = (ir.rotary_embedding(x, cos, sin, 2 * int(cos.shape[2]), rotary_interleaved) for x in (query, key))
    pairs = ((past_key, key), (past_value, value))
    if sliding_window_cache:
        cache = _SlidingCache(held, count, start, last, local_window_size)
        key, value = (cache.joined(past, new) for past, new in pairs)
        present, masks = [cache.kept(key), cache.kept(value)], cache.masks(attention_bias)
    else:
        present = [ir.concat([past, new], 2) if appends else _written(past, new, start, total) for past, new in pairs]
        key, value = (x if appends else x[:, :, :total] for x in present)
        (window,) = ir.causal_masks(count, key.shape[2], start, behind=local_window_size - 1)
        masks = [window & (ir.iota(key.shape[2], INT32) <= last)]
        if attention_bias is not None:
            masks.append(attention_bias[..., :total])
    if head_sink is None and smooth_softmax == 1:
        head_sink = ir.full((num_heads,), 0, q.dtype)
    y = ir.grouped_attention(query, key, value, scale or None, masks, max(softcap, 0.0), head_sink)
    return [ir.join_heads(y), *present]


def _heads(q: Node, k: Node | None, v: Node | None, heads: int, shared: int) -> list[Node]:
    if q.ndim != 3 or (k is None) != (v is None):
        raise InputError(f"the query of shape {q.shape} needs rank 3, and a key and a value or neither.")
    if k is None or v is None:
        return ir.split(
            ir.split_heads(q, heads + 2 * shared, "num_heads + 2 * kv_num_heads"), [heads, shared, shared], 1
        )
    if k.shape[:2] != q.shape[:2]:
        raise UnsupportedError(f"keys of shape {k.shape} are not one for each query of shape {q.shape}.")
    return [
        ir.split_heads(q, heads),
        ir.split_heads(k, shared, "kv_num_heads"),
        ir.split_heads(v, shared, "kv_num_heads"),
    ]


def _normalised(x: Node, weight: Node | None, epsilon: float) -> Node:
    return x if weight is None else ir.normalize(x, -1, epsilon, centred=False) * weight


def _pasts(past_key: Node | None, past_value: Node | None, key: Node, value: Node) -> tuple[Node, Node]:
    if past_key is None and past_value is None:
        return key[:, :, :0], value[:, :, :0]
    if past_key is None or past_value is None or past_key.shape != past_value.shape:
        raise InputError("past_key and past_value must be given together, and have one shape.")
    if past_key.ndim != 4 or (*past_key.shape[:2], past_key.shape[3]) != (*key.shape[:2], key.shape[3]):
        raise InputError(f"a cache of shape {past_key.shape} cannot take keys of shape {key.shape}.")
    return past_key, past_value


def _may_be_full(seqlens_k: Node, total: Node) -> bool:
    """Whether one sequence has no padding. Where finding out would take a run's only read-back, it is checked later."""
    is_left_to_run = total.is_a(ir.Literal) and not seqlens_k.is_a(ir.Literal)
    return is_left_to_run or ir.sizes_of(seqlens_k)[0] + 1 == ir.sizes_of(total)[0]


def _checked(x: Node, limit: Dim, subject: str) -> Node:
    """x, by way of a look-up that fails the run, naming `subject`, unless 0 <= x < limit."""
    # A negative index would count from the end.
    index = ir.where(x < 0, x - limit, x)
    attribute([index], [current_source.get()])
    result = ir.take(ir.iota(limit, INT32), index)
    attribute([result], [f"{current_source.get()}: {subject}"])
    return result


def _positions(given: Node | None, start: Node, count: Dim, is_prompt: bool) -> Node:
    if given is None:
        return start[:, 0, 0] + ir.iota(count, INT32)
    # For a first prompt, ONNX Runtime reads one id and counts on from it.
    return given[:1, :1] + ir.iota(count) if is_prompt else given[:, :count]


def _written(past: Node, new: Node, start: Node, total: Dim) -> Node:
    """The past of each sequence, then its new tokens, then zeros."""
    held, count = past.shape[2], new.shape[2]
    length = total if total > held else held
    shape = (*new.shape[:2], length, new.shape[3])
    place = ir.iota(length, INT32)[:, None] - start
    moved = ir.gather(new, [ir.clip(place, 0, count - 1)], (0, 1, None, 3), shape, trusted=True)
    kept = ir.pad(past, [(0, 0), (0, 0), (0, length - held), (0, 0)])
    return ir.where(place < 0, kept, ir.where(place < count, moved, 0))


class _SlidingCache:
    """Queries attend to the cache's rows and then the new keys. A sequence may begin with no rows, and gets a window.

    A full cache drops as many positions at once as leave one short of a window:

        window 3, 5 rows      after 5 tokens | 0 1 2 3 4 |      after 6 | 3 4 5 . . |
    """

    def __init__(self, held: Dim, count: Dim, start: Node, last: Node, window: int) -> None:
        if window < 1 or 0 < held < window:
            raise InputError(f"a sliding cache of {held} positions cannot hold local_window_size={window}.")
        self._held, self._count, self._start, self._last, self._window = held, count, start, last, window
        self._rows = window if held == 0 else held
        self._dropped = self._dropped_by(start)

    def _dropped_by(self, tokens: Node) -> Node:
        at_once = self._rows - self._window + 1
        return ir.elementwise("floor_divide", ir.maximum(tokens - self._window, 0), at_once) * at_once

    def joined(self, past: Node, new: Node) -> Node:
        # Spare rows may hold anything, and NaN would get through a mask.
        is_used = ir.iota(self._held, INT32)[:, None] < self._start - self._dropped
        return ir.concat([ir.where(is_used, past, 0), new], 2)

    def kept(self, joined: Node) -> Node:
        positions = ir.iota(self._rows, INT32)[:, None] + self._dropped_by(self._last + 1)
        rows = ir.where(positions < self._start, positions - self._dropped, positions - self._start + self._held)
        shape = (*joined.shape[:2], self._rows, joined.shape[3])
        moved = ir.gather(joined, [ir.minimum(rows, joined.shape[2] - 1)], (0, 1, None, 3), shape, trusted=True)
        return ir.where(positions <= self._last, moved, 0)

    def masks(self, bias: Node | None) -> list[Node]:
        columns, own = ir.iota(self._held + self._count, INT32), ir.iota(self._count, INT32)[:, None] + self._start
        is_new = columns >= self._held
        positions = ir.where(is_new, columns - self._held + self._start, columns + self._dropped)
        is_used = (is_new | (positions < self._start)) & (positions <= self._last)
        masks = [is_used & (positions <= own) & (positions > own - self._window)]
        if bias is not None:
            bias = ir.broadcast_to(bias, (positions.shape[0], *ir.with_rank(bias, 4).shape[1:]))
            shape = (*bias.shape[:3], positions.shape[3])
            masks.append(ir.gather(bias, [ir.minimum(positions, self._last)], (0, 1, 2, None), shape))
        return masks
