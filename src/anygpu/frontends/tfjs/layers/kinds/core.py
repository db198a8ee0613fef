"""Dense layers, embeddings, and the layers that move elements or leave them alone."""

from collections.abc import Sequence
from typing import Literal

from anygpu.errors import InputError
from anygpu.frontends.tfjs.layers.kinds.activations import linear
from anygpu.frontends.tfjs.layers.registry import (
    Activation,
    Layout,
    Masked,
    Weight,
    Writer,
    layer,
    require_rank,
    require_shape,
)
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32
from anygpu.graph.expr import product


def biased(x: Node, bias: Node | None) -> Node:
    require_shape("bias", bias, x.shape[-1])
    return x if bias is None else x + bias


@layer("Dense", keeps_mask=True)
def dense(x: Node, *, kernel: Weight, bias: Weight | None = None, units: int, activation: Activation = linear) -> Node:
    require_shape("kernel", kernel, *x.shape[-1:], units)
    return activation(biased(ir.matmul(x, kernel), bias))


@layer("Embedding", keeps_dtype=True)
def embedding(x: Node, *, embeddings: Weight, writer: Writer, output_dim: int, mask_zero: bool = False) -> Masked:
    require_shape("table", embeddings, *embeddings.shape[:1], output_dim)
    indices = ir.cast(x, INT32)
    if not writer.is_keras_3:
        # Only Keras 3 counts from the end. Elsewhere, a negative index must be reported like one too large.
        indices = ir.where(indices < 0, indices - embeddings.shape[0], indices)
    return Masked(ir.take(embeddings, indices), ~ir.equal(x, 0) if mask_zero else None)


@layer("Masking")
def masking(x: Node, *, mask_value: float = 0) -> Masked:
    mask = ir.reduce("max", ~ir.equal(x, mask_value), -1)
    return Masked(ir.where(mask[..., None], x, 0), mask)


@layer("CategoryEncoding", keeps_dtype=True)
def category_encoding(
    x: Node, *, num_tokens: int, output_mode: Literal["one_hot", "multi_hot", "count"] = "multi_hot"
) -> Node:
    indices = ir.cast(x, INT32)
    # Looking each up makes one that is no token an error when the model runs.
    indices = ir.take(ir.iota(num_tokens, INT32), ir.where(indices < 0, indices - num_tokens, indices))
    if x.ndim == 0 or (output_mode == "one_hot" and x.shape[-1] != 1):
        indices = indices[..., None]
    return ir.reduce("sum" if output_mode == "count" else "max", ir.cast(ir.one_hot(indices, num_tokens), FLOAT32), -2)


@layer("Flatten", keeps_dtype=True)
def flatten(x: Node, *, data_format: Layout = "channels_last") -> Node:
    x = ir.moveaxis(x, 1, -1) if data_format == "channels_first" and x.ndim > 1 else x
    return ir.reshape(x, (*x.shape[:1], product(x.shape[1:])))


@layer("Reshape", keeps_dtype=True)
def reshape(x: Node, *, target_shape: Sequence[int | None]) -> Node:
    return ir.reshape(x, (*x.shape[:1], *(-1 if size is None else size for size in target_shape)))


@layer("Permute", keeps_dtype=True)
def permute(x: Node, *, dims: Sequence[int]) -> Node:
    return ir.transpose(x, (0, *dims))


@layer("RepeatVector", keeps_dtype=True)
def repeat_vector(x: Node, *, n: int) -> Node:
    require_rank(x, 2)
    if n < 1:
        raise InputError(f"a vector cannot be repeated {n} times.")
    return ir.broadcast_to(x[:, None], (x.shape[0], n, x.shape[1]))


@layer(
    *("Identity", "ActivityRegularization", "Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
    *(f"SpatialDropout{rank}D" for rank in (1, 2, 3)),
    keeps_mask=True,
    keeps_dtype=True,
    is_idle=True,
)
@layer(
    *(f"Random{x}" for x in ("Brightness", "Contrast", "Flip", "Height", "Rotation", "Translation", "Width", "Zoom")),
    is_idle=True,
)
def identity(x: Node) -> Node:
    return x
