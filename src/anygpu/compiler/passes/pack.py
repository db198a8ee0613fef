"""Keeps quantised weights as their codes, which products and gathers unpack as they load.

The views and scales that readers and other passes have put on the weights are first moved onto the codes.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from anygpu.compiler.passes.rewrite import Readers, matching, rewrite
from anygpu.graph import Graph, Node, Primitive, attribute, ir, is_one, reshape_groups
from anygpu.graph.dtypes import BOOL, FLOAT32, format_of
from anygpu.graph.expr import Dim
from anygpu.graph.primitives.quantised import Quantised, quantised, unpacked_in_loads

# Shorter rows would be mostly padding.
_SHORTEST_ROW = 4


def pack_weights(graph: Graph) -> Graph:
    return rewrite(graph, _weights, _table) if graph.has(ir.Linear, ir.Gather) else graph


@matching(ir.Linear)
def _weights(node: Node, readers: Readers) -> Node | None:
    """A scale for each output channel leaves the sum, for the epilogue."""
    if not node.is_a(ir.Linear) or (found := _packable(node.inputs[1])) is None:
        return None
    by_channel = all(map(is_one, found.scale.shape[:-1])) and (found.blocks[-1] == 1 or is_one(found.scale.size))
    # Unscaled sums could overflow float16.
    if not by_channel or node.dtype != FLOAT32:
        return ir.rebuild(node, [node.inputs[0], _packed(found, node.inputs[1])])
    unscaled = dataclasses.replace(found, scale=ir.full((1,) * found.scale.ndim, 1, FLOAT32))
    return ir.rebuild(node, [node.inputs[0], _packed(unscaled, node.inputs[1])]) * found.scale


@matching(ir.Gather, ir.Matmul)
def _table(node: Node, readers: Readers) -> Node | None:
    """An embedding, or the left side of a product."""
    if not node.is_a(ir.Gather, ir.Matmul) or len(node.inputs) != 2 or (found := _packable(node.inputs[0])) is None:
        return None
    return ir.rebuild(node, [_packed(found, node.inputs[0]), node.inputs[1]])


def form_of_codes(weights: Node) -> Hashable:
    """Weights for which this is equal stay packed when they are joined. It is None for plain ones."""
    return (found := _as_codes(weights)) and _form(found)


def _form(x: Quantised) -> Hashable:
    return x.blocks, x.bits, x.codes.dtype, x.scale.dtype, x.zero.dtype


def _packed(weights: Quantised, like: Node) -> Node:
    attribute([result := unpacked_in_loads(weights, like.dtype)], ())
    return result


def _packable(x: Node) -> Quantised | None:
    found = _as_codes(x) if x.is_constant and x.ndim and x.shape[-1] >= _SHORTEST_ROW else None
    return found if found and found.bits < 32 and found.scale.is_constant and found.zero.is_constant else None


def _as_codes(x: Node) -> Quantised | None:
    if isinstance(x.primitive, ir.Dequantise):
        codes, scale, zero = x.inputs
        return Quantised(codes, scale, zero, x.primitive.blocks, x.primitive.bits)
    if isinstance(x.primitive, ir.Blocks):
        return _as_codes(plain) if (plain := x.primitive.spelled_out(x)) else None
    if x.is_a(ir.Cast) and x.dtype == FLOAT32:
        source = x.inputs[0].dtype
        is_narrow = format_of(source) is not None or (source.itemsize == 1 and source != BOOL)
        return quantised(x.inputs[0]) if is_narrow else None
    if x.is_a(ir.Concat):
        return _joined(x)
    move = _scaled if x.primitive.label == "multiply" else _MOVES.get(type(x.primitive))
    inner = _as_codes(x.inputs[0]) if move else None
    return move(x, inner) if move and inner else None


def _transposed(view: Node, x: Quantised) -> Quantised:
    order = ir.Transpose.of(view).order
    codes, scale, zero = (ir.transpose(part, order) for part in (x.codes, x.scale, x.zero))
    return Quantised(codes, scale, zero, tuple(x.blocks[axis] for axis in order), x.bits)


def _reshaped(view: Node, x: Quantised) -> Quantised | None:
    """Where axes are joined or split, a scale that varies along any of them is spelled out along all."""
    blocks = [1] * view.ndim
    parts = []
    for part in (x.scale, x.zero):
        before: list[Dim] = list(part.shape)
        after: list[Dim] = [1] * view.ndim
        for old, new in reshape_groups(x.codes.shape, view.shape):
            if all(is_one(part.shape[axis]) for axis in old):
                continue
            if len(old) == len(new) == 1:
                after[new[0]], blocks[new[0]] = part.shape[old[0]], x.blocks[old[0]]
                continue
            if any(x.blocks[axis] > 1 for axis in old):
                return None
            before = [x.codes.shape[axis] if axis in old else size for axis, size in enumerate(before)]
            after = [view.shape[axis] if axis in new else size for axis, size in enumerate(after)]
        parts.append(ir.reshape(ir.broadcast_to(part, before), after))
    if any(part.size == view.size for part in parts):
        return None
    return Quantised(ir.reshape(x.codes, view.shape), parts[0], parts[1], tuple(blocks), x.bits)


def _sliced(view: Node, x: Quantised) -> Quantised | None:
    starts, steps = ir.Slice.of(view).starts, ir.Slice.of(view).steps
    if any(block > 1 and (start % block or step != 1) for block, start, step in zip(x.blocks, starts, steps)):
        return None

    def part_of(part: Node) -> Node:
        axes = list(zip(part.shape, view.shape, starts, x.blocks))
        shape = [1 if is_one(own) else -(-size // block) for own, size, _, block in axes]
        firsts = tuple(0 if is_one(own) else start // block for own, _, start, block in axes)
        return ir.emit(ir.Slice(starts=firsts, steps=steps), [part], shape, part.dtype)

    codes = ir.emit(view.primitive, [x.codes], view.shape, x.codes.dtype)
    return Quantised(codes, part_of(x.scale), part_of(x.zero), x.blocks, x.bits)


def _scaled(product: Node, x: Quantised) -> Quantised | None:
    factor = product.inputs[1]
    if product.dtype != FLOAT32 or product.shape != x.codes.shape or not all(map(is_one, factor.shape[:-1])):
        return None
    return dataclasses.replace(x, scale=x.scale * factor) if x.blocks[-1] == 1 or is_one(factor.size) else None


def _joined(whole: Node) -> Quantised | None:
    axis = ir.Concat.of(whole).axis
    parts = [found for part in whole.inputs if (found := _as_codes(part))]
    if len(parts) < len(whole.inputs) or len(set(map(_form, parts))) > 1 or parts[0].blocks[axis] > 1:
        return None

    def join(shards: Sequence[Node]) -> Node:
        if len(values := set(map(ir.scalar_of, shards))) == 1 and None not in values:
            return shards[0]
        common = ir.broadcast_shapes(*((*shard.shape[:axis], 1, *shard.shape[axis + 1 :]) for shard in shards))
        shapes = [(*common[:axis], part.shape[axis], *common[axis + 1 :]) for part in whole.inputs]
        return ir.concat(list(map(ir.broadcast_to, shards, shapes)), axis)

    scale, zero = join([part.scale for part in parts]), join([part.zero for part in parts])
    return Quantised(ir.concat([part.codes for part in parts], axis), scale, zero, parts[0].blocks, parts[0].bits)


_MOVES: dict[type[Primitive], Callable[[Node, Quantised], Quantised | None]] = {
    ir.Transpose: _transposed,
    ir.Reshape: _reshaped,
    ir.Slice: _sliced,
}
