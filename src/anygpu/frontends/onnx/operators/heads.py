"""What the attention operators share. Tensors here are (batch, heads, positions, features)."""

import math
from collections.abc import Sequence

from anygpu.errors import InputError
from anygpu.frontends.onnx.operators.operands import widened
from anygpu.graph import Node, ir, is_one
from anygpu.graph.dtypes import BOOL, INT32
from anygpu.graph.expr import Dim, at_most
from anygpu.graph.ir import Mask


def by_head(x: Node, heads: int, attribute: str = "num_heads") -> Node:
    """From that form itself, or from (batch, positions, heads * features)."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads != 0:
        raise InputError(f"shape {x.shape} needs rank 4, or rank 3 and a last axis that {attribute}={heads} divides.")
    return ir.moveaxis(ir.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def heads_joined(x: Node) -> Node:
    batch, heads, positions, features = x.shape
    return ir.reshape(ir.moveaxis(x, 1, 2), (batch, positions, heads * features))


def visible(queries: Dim, keys: Dim, offset: Node | Dim, behind: int = -1, ahead: int = 0) -> list[Node]:
    """The mask, if one is needed, that lets a query see so many keys around its own position. -1 is any number.

    `offset` is the position among the keys of the first query.
    """
    columns, rows = ir.iota(keys, INT32), ir.iota(queries, INT32)[:, None] + offset
    sees_the_last = not isinstance(offset, Node) and at_most(keys - 1, offset + ahead)
    masks = [] if ahead < 0 or sees_the_last else [columns <= rows + ahead]
    masks += [] if behind < 0 else [columns >= rows - behind]
    return [masks[0] & masks[1]] if len(masks) == 2 else masks


def attend(query: Node, key: Node, value: Node, scale: float | None, masks: Sequence[Node], cap: float = 0.0) -> Node:
    """Several query heads may share a key head. A query that is hidden from every key gives zeros."""
    if value.shape[1] != key.shape[1]:
        raise InputError(f"keys of shape {key.shape} and values of shape {value.shape} differ in their heads.")
    queries = _stacked(query, query, key)
    stacked = [Mask(_stacked(mask, query, key)) for mask in _fitted(masks, query, key)]
    y = ir.attention(queries, key, value, _scale(query, scale), stacked, zero_empty=bool(masks), cap=cap)
    return ir.reshape(y, (y.shape[0], *query.shape[1:3], y.shape[3]))


def score_stages(query: Node, key: Node, scale: float | None, masks: Sequence[Node], cap: float = 0.0) -> list[Node]:
    """The scores of `attend` when scaled, capped, masked and normalised."""
    products = ir.matmul(widened(_stacked(query, query, key)), ir.moveaxis(widened(key), -1, -2))
    scaled = ir.reshape(products, (products.shape[0], *query.shape[1:3], key.shape[2])) * _scale(query, scale)
    capped = masked = cap * ir.elementwise("tanh", scaled / cap) if cap else scaled
    for mask in masks:
        masked = ir.where(mask, masked, -math.inf) if mask.dtype == BOOL else masked + mask
    hidden = ir.equal(ir.reduce("max", masked, -1, keepdims=True), -math.inf)
    return [scaled, capped, masked, ir.where(hidden, 0, ir.softmax(masked))]


def _scale(query: Node, scale: float | None) -> float:
    return 1 / math.sqrt(int(query.shape[3]) or 1) if scale is None else scale


def _fitted(masks: Sequence[Node], query: Node, key: Node) -> list[Node]:
    scores = (*query.shape[:3], key.shape[2])
    for mask in masks:
        if mask.ndim > 4 or any(own != size and own != 1 for own, size in zip(mask.shape[::-1], scores[::-1])):
            raise InputError(f"a mask or bias of shape {mask.shape} does not broadcast to the scores' {scores}.")
    return [ir.with_rank(mask, 4) for mask in masks]


def _stacked(x: Node, query: Node, key: Node) -> Node:
    """A view in which the heads that share a key head are rows of one matrix, so that they read its keys once."""
    heads, shared, rows = int(query.shape[1]), int(key.shape[1]), query.shape[2]
    if shared == 0 or heads % shared:
        raise InputError(f"{heads} query heads cannot share {shared} key heads evenly.")
    if heads == shared or (is_one(x.shape[1]) and is_one(x.shape[2])):
        return x
    groups = 1 if x.shape[1] == 1 else shared
    x = ir.broadcast_to(x, (x.shape[0], groups * heads // shared, rows, x.shape[3]))
    return ir.reshape(x, (x.shape[0], groups, heads // shared * rows, x.shape[3]))


def rotated(x: Node, cos: Node, sin: Node, width: int, interleaved: bool) -> Node:
    """Turn the first `width` features in pairs, by angles of shape (batch, positions, width / 2)."""
    fits = cos.ndim == 3 and cos.shape == sin.shape and 2 * cos.shape[2] == width <= x.shape[3]
    if not fits or ir.broadcast_shapes(cos.shape[:2], x.shape[0:3:2]) != x.shape[0:3:2]:
        raise InputError(
            f"cosines and sines of shapes {cos.shape} and {sin.shape} cannot turn {width} features of shape {x.shape}."
        )
    cos, sin = cos[:, None], sin[:, None]
    if interleaved:
        real, imaginary = x[..., 0:width:2], x[..., 1:width:2]
    else:
        real, imaginary = x[..., : width // 2], x[..., width // 2 : width]
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [ir.reshape(ir.stack(parts, -1), (*x.shape[:3], width))]
    return ir.concat([*(ir.cast(part, x.dtype) for part in parts), x[..., width:]], -1)
