"""Attention over several heads, grouped-query and causal. Tensors here are (batch, heads, positions, features)."""

import math
from collections.abc import Sequence

from anygpu.errors import InputError
from anygpu.graph.dtypes import BOOL, FLOAT16, FLOAT32, INT32
from anygpu.graph.expr import Dim, at_most
from anygpu.graph.node import Node
from anygpu.graph.primitives.elementwise import cast, elementwise, equal, iota, where
from anygpu.graph.primitives.joins import pad
from anygpu.graph.primitives.products import Mask, attention, matmul
from anygpu.graph.primitives.reductions import reduce, softmax
from anygpu.graph.primitives.views import broadcast_to, moveaxis, reshape, with_rank
from anygpu.graph.shapes import is_one

__all__ = ["attention_scores", "causal_masks", "grouped_attention", "join_heads", "split_heads"]


def split_heads(x: Node, heads: int, name: str = "num_heads") -> Node:
    """From (batch, positions, heads * features), or from that form itself. Errors call the count `name`."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads != 0:
        raise InputError(f"shape {x.shape} needs rank 4, or rank 3 and a last axis that {name}={heads} divides.")
    return moveaxis(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def join_heads(x: Node) -> Node:
    batch, heads, positions, features = x.shape
    return reshape(moveaxis(x, 1, 2), (batch, positions, heads * features))


def causal_masks(queries: Dim, keys: Dim, offset: Node | Dim, behind: int = -1, ahead: int = 0) -> list[Node]:
    """The mask, if one is needed, that lets a query see so many keys around its own position. -1 is any number.

    `offset` is the position among the keys of the first query.
    """
    columns, rows = iota(keys, INT32), iota(queries, INT32)[:, None] + offset
    sees_the_last = not isinstance(offset, Node) and at_most(keys - 1, offset + ahead)
    masks = [] if ahead < 0 or sees_the_last else [columns <= rows + ahead]
    masks += [] if behind < 0 else [columns >= rows - behind]
    return [masks[0] & masks[1]] if len(masks) == 2 else masks


def grouped_attention(
    query: Node,
    key: Node,
    value: Node,
    scale: float | None = None,
    masks: Sequence[Node] = (),
    cap: float = 0.0,
    sinks: Node | None = None,
) -> Node:
    """Neighbouring query heads may share a key head. A query that is hidden from every key gives zeros.

    A boolean mask hides a score where it is false, and any other is added. The usual `scale` is 1 / sqrt(features).
    `sinks` has a score for each query head, which takes a share of the softmax and gives nothing.
    """
    if sinks is not None:
        key, value, masks = _with_sink(key, value, masks, sinks)
    if value.shape[1] != key.shape[1]:
        raise InputError(f"keys of shape {key.shape} and values of shape {value.shape} differ in their heads.")
    queries = _stacked(query, query, key)
    stacked = [Mask(_stacked(mask, query, key)) for mask in _fitted(masks, query, key)]
    y = attention(queries, key, value, _scale(query, scale), stacked, zero_empty=bool(masks), cap=cap)
    return reshape(y, (y.shape[0], *query.shape[1:3], y.shape[3]))


def attention_scores(
    query: Node, key: Node, scale: float | None = None, masks: Sequence[Node] = (), cap: float = 0.0
) -> list[Node]:
    """The scores of `grouped_attention` when scaled, capped, masked and normalised, in at least float32."""
    rows, columns = (cast(x, FLOAT32) if x.dtype == FLOAT16 else x for x in (_stacked(query, query, key), key))
    products = matmul(rows, moveaxis(columns, -1, -2))
    scaled = reshape(products, (products.shape[0], *query.shape[1:3], key.shape[2])) * _scale(query, scale)
    capped = masked = cap * elementwise("tanh", scaled / cap) if cap else scaled
    for mask in masks:
        masked = where(mask, masked, -math.inf) if mask.dtype == BOOL else masked + mask
    hidden = equal(reduce("max", masked, -1, keepdims=True), -math.inf)
    return [scaled, capped, masked, where(hidden, 0, softmax(masked))]


def _scale(query: Node, scale: float | None) -> float:
    return 1 / math.sqrt(int(query.shape[3]) or 1) if scale is None else scale


def _fitted(masks: Sequence[Node], query: Node, key: Node) -> list[Node]:
    scores = (*query.shape[:3], key.shape[2])
    for mask in masks:
        if mask.ndim > 4 or any(own != size and own != 1 for own, size in zip(mask.shape[::-1], scores[::-1])):
            raise InputError(f"a mask or bias of shape {mask.shape} does not broadcast to the scores' {scores}.")
    return [with_rank(mask, 4) for mask in masks]


def _stacked(x: Node, query: Node, key: Node) -> Node:
    """A view in which the heads that share a key head are rows of one matrix, so that they read its keys once."""
    heads, shared, rows = int(query.shape[1]), int(key.shape[1]), query.shape[2]
    if shared == 0 or heads % shared:
        raise InputError(f"{heads} query heads cannot share {shared} key heads evenly.")
    if heads == shared or (is_one(x.shape[1]) and is_one(x.shape[2])):
        return x
    groups = 1 if x.shape[1] == 1 else shared
    x = broadcast_to(x, (x.shape[0], groups * heads // shared, rows, x.shape[3]))
    return reshape(x, (x.shape[0], groups, heads // shared * rows, x.shape[3]))


def _with_sink(key: Node, value: Node, masks: Sequence[Node], sinks: Node) -> tuple[Node, Node, list[Node]]:
    """A sink is one more key, of zeros, with a bias. Each mask needs a column for every key."""
    keys, same = key.shape[2], (0, 0)
    padded = [pad(with_rank(mask, 4), [same, same, same, (0, 1)], fill=mask.dtype == BOOL) for mask in masks]
    padded.append(pad(reshape(sinks, (1, -1, 1, 1)), [same, same, same, (keys, 0)]))
    return pad(key, [same, same, (0, 1), same]), pad(value, [same, same, (0, 1), same]), padded
