"""One element of a light node, as an expression on elements of its inputs. This is all that fusion is."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from anygpu.codegen import arithmetic, formats, sampling
from anygpu.graph import Node, inverse, ir, is_one, reshape_groups
from anygpu.graph.dtypes import FLOAT64, INT32_MAX, WIDE_KINDS, DType, bits_of, is_float, is_signed, is_wide, kind_of
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    added,
    apply,
    as_dim,
    as_expr,
    clamp_index,
    const,
    convert,
    intern,
    less,
    maximum,
    minimum,
    ravel,
    same,
    unravel,
    walk,
)
from anygpu.graph.expr.index import high
from anygpu.graph.node import Parameter
from anygpu.graph.shapes import permuted

Load = Callable[[Node, Shape], Expr]
Check = Callable[[Node, Dim | None], int | str]

_LONG_DIVISIONS = ("divide", "floor_divide", "mod", "fmod", "power")
# A longer table is halved, since the printers recurse through a chain of choices.
_LONGEST_CHOICE = 32


def is_literal(node: Node) -> bool:
    """Whether a node's elements need no buffer."""
    if isinstance(primitive := node.primitive, ir.Constant):
        return primitive.value.size == 1
    return not node.inputs and primitive.is_light and not node.is_constant


def is_costly(node: Node) -> bool:
    """Whether an element takes hundreds of instructions, and perhaps a loop, as emulated arithmetic does."""
    if not node.is_a(ir.Pointwise) or not (is_wide(node.dtype) or is_wide(node.inputs[-1].dtype)):
        return False
    if (function := node.primitive.label) in ("where", "negative", "abs"):
        return False
    return FLOAT64 in (node.dtype, node.inputs[-1].dtype) or (is_wide(node.dtype) and function in _LONG_DIVISIONS)


def turns_rows(node: Node) -> bool:
    """Whether a transposition changes which axis is contiguous."""
    if not isinstance(node.primitive, ir.Transpose):
        return False
    moved = [axis for axis in node.primitive.order if not is_one(node.inputs[0].shape[axis])]
    return bool(moved) and moved[-1] != max(moved)


def buffers_of(node: Node) -> list[Node]:
    """The stored tensors that a load of this one reads."""
    if isinstance(node.primitive, ir.Unpack):
        return [x for x in node.inputs if not is_literal(x)]
    return [] if is_literal(node) else [node]


def element(node: Node, index: Shape, load: Load, check: Check) -> Expr:
    kind = kind_of(node.dtype)
    match primitive := node.primitive:
        case ir.Constant():
            return const(primitive.value.item(), kind)
        case ir.Iota():
            return convert(as_expr(index[0]), kind)
        case ir.Sizes():
            sizes = primitive.value.flat
            if kind in WIDE_KINDS:
                return convert(choose(ravel(index, node.shape), map(arithmetic.in_64_bits, sizes)), kind)
            return convert(choose(ravel(index, node.shape), sizes), kind)
        case ir.Elementwise():
            return elementwise(node, index, load, {})
        case ir.Cast():
            return _cast(load(node.inputs[0], index), node.inputs[0].dtype, node.dtype)
        case ir.Bounded():
            return intern("bounded", kind, (load(node.inputs[0], index),), check(node, None))
        case ir.Unpack():
            return _unpacked(node, index, load)
        case ir.Pad():
            return _padded(node, index, load)
        case ir.Concat():
            return _joined(node, index, load)
        case ir.Gather():
            return _gathered(node, index, load, check)
        case ir.Conv():
            return _depthwise(node, index, load)
        case ir.Sample():
            return sampling.sample(node, index, load)
        case ir.Rotation():
            return sampling.rotation(node, index, load)
        case ir.Reshape():
            return load(node.inputs[0], _reshaped(index, node.shape, node.inputs[0].shape))
        case ir.Transpose():
            return load(node.inputs[0], permuted(index, inverse(primitive.order)))
        case ir.Slice(starts=starts, steps=steps):
            return load(node.inputs[0], tuple(start + at * step for at, start, step in zip(index, starts, steps)))
        case ir.Broadcast():
            return load(node.inputs[0], broadcast_index(index, node.inputs[0]))
    return _spelled_out(node, index, load, check)


def elementwise(node: Node, index: Shape, load: Load, given: Mapping[int, Expr]) -> Expr:
    """The operands at the `given` places are not loaded."""
    operands = [given[i] if i in given else load(x, broadcast_index(index, x)) for i, x in enumerate(node.inputs)]
    return wrapped(arithmetic.step(ir.Elementwise.of(node).function, operands), node.dtype)


def carried(node: Node, index: Shape) -> Shape:
    """Where an input's element ends up in an epilogue node."""
    if isinstance(node.primitive, ir.Transpose):
        return permuted(index, node.primitive.order)
    return _reshaped(index, node.inputs[0].shape, node.shape) if node.is_a(ir.Reshape) else index


def broadcast_index(index: Sequence[Dim], operand: Node) -> Shape:
    return tuple(0 if is_one(size) else position for position, size in zip(index, operand.shape))


def inside(index: Iterable[Dim], shape: Iterable[Dim]) -> Expr:
    condition = const(True, "bool")
    for position, size in zip(index, shape):
        condition = apply("and", condition, apply("and", less(-1, position), less(position, size)))
    return condition


def clamped(index: Iterable[Dim], shape: Iterable[Dim]) -> Shape:
    return tuple(map(clamp_index, index, shape))


def guarded(load: Callable[[Shape], Expr], index: Sequence[Dim], shape: Sequence[Dim], fill: float = 0) -> Expr:
    """An element, or `fill` outside the shape. Both arms of a select run, so the load stays in range regardless."""
    value = load(clamped(index, shape))
    return apply("where", inside(index, shape), value, const(fill, value.kind))


def choose(position: Dim, table: Iterable[Dim | Expr]) -> Expr:
    """table[position]."""
    entries = [entry if isinstance(entry, Expr) else as_expr(entry) for entry in table]
    return _chosen(position, entries, 0)


def _chosen(position: Dim, entries: Sequence[Expr], first: int) -> Expr:
    if len(entries) > _LONGEST_CHOICE:
        half = len(entries) // 2
        halves = _chosen(position, entries[:half], first), _chosen(position, entries[half:], first + half)
        return apply("where", less(position, first + half), *halves)
    result = entries[-1]
    for place in reversed(range(len(entries) - 1)):
        result = apply("where", less(position, first + place + 1), entries[place], result)
    return result


def wrapped(value: Expr, dtype: DType) -> Expr:
    """Make 32-bit arithmetic overflow as a narrower integer does."""
    if kind_of(dtype) != "i32" or dtype.itemsize >= 4 or (value.op == "load" and value.payload.dtype == dtype):
        return value
    mask, half = const(2 ** bits_of(dtype) - 1, "i32"), const(2 ** bits_of(dtype) // 2, "i32")
    if not is_signed(dtype):
        return apply("and", value, mask)
    return apply("subtract", apply("and", apply("add", value, half), mask), half)


def _cast(value: Expr, source: DType, dtype: DType) -> Expr:
    kind = kind_of(dtype)
    if value.kind == "f64" and is_float(dtype) and dtype.itemsize < 4:
        value = formats.single_for(value)
    result = convert(value if value.kind == kind else arithmetic.fenced(value), kind)
    fits = result is value and is_signed(source) == is_signed(dtype) and bits_of(source) <= bits_of(dtype)
    return formats.rounded(result if fits else wrapped(result, dtype), dtype)


def indexed_position(node: Node, indices: Sequence[Node], index: Shape, load: Load, check: Check) -> Shape:
    """The element of its first input that a gather or a scatter refers to at `index`."""
    given, indexing = iter(indices), ir.Indexing.of(node)
    position: list[Dim] = []
    for size, follows in zip(node.inputs[0].shape, indexing.follows):
        if follows is not None:
            position.append(index[follows])
            continue
        source = next(given)
        value = load(source, broadcast_index(index, source))
        if value.kind == "u32":
            value = convert(apply("minimum", value, const(INT32_MAX, "u32")), "i32")
        elif value.kind in WIDE_KINDS:
            value = intern("call", "i32", (value, const(value.kind == "i64", "bool")), "saturated_index")
        if not indexing.trusted:
            value = intern("checked", "i32", (value, as_expr(size)), check(node, size), (0, high(size) - 1))
        position.append(minimum(maximum(as_dim(value), 0), size - 1))
    return tuple(position)


def _unpacked(node: Node, index: Shape, load: Load) -> Expr:
    """A quantised weight, from its code. Neighbours in a row share a word, and so one load."""
    (codes, scale, zero), per_word = node.inputs, ir.Unpack.of(node).per_word
    kind, bits = kind_of(node.dtype), 32 // per_word
    code = load(codes, (*index[:-1], index[-1] // per_word))
    value = convert(formats.field(code, as_expr(index[-1] % per_word * bits), bits) if per_word > 1 else code, kind)
    block = [position // size for position, size in zip(index, ir.Unpack.of(node).blocks)]
    for function, operand, neutral in (("subtract", zero, 0), ("multiply", scale, 1)):
        amount = convert(load(operand, broadcast_index(block, operand)), kind)
        value = value if amount is const(neutral, kind) else apply(function, value, amount)
    return value


def _depthwise(node: Node, index: Shape, load: Load) -> Expr:
    (x, w), (image, *pixel, channel) = node.inputs, index

    def term(tap: Shape) -> Expr:
        place = (image, *ir.Conv.of(node).position(pixel, tap), channel)
        return apply("multiply", guarded(lambda at: load(x, at), place, x.shape), load(w, (*tap, 0, channel)))

    return added(map(term, itertools.product(*(range(int(size)) for size in w.shape[:-2]))))


def _gathered(node: Node, index: Shape, load: Load, check: Check) -> Expr:
    position = indexed_position(node, node.inputs[1:], index, load, check)
    value = load(node.inputs[0], position)
    if not node.primitive.is_checked:
        return value
    # A table whose rows are all alike is read without the index. An unsimplified choice keeps its check alive.
    used = set(walk([value]))
    for place in walk(map(as_expr, position)):
        if place.op == "checked" and place not in used:
            value = intern("where", value.kind, (intern("less", "bool", (place, const(0, "i32"))), value, value))
    return value


def _spelled_out(node: Node, index: Shape, load: Load, check: Check) -> Expr:
    """An element of a composite's decomposition, which loads nothing but the composite's inputs."""
    inputs = {Node(Parameter(), (), x.shape, x.dtype): x for x in node.inputs}
    found: dict[tuple[Node, tuple[Expr, ...]], Expr] = {}

    def inner(part: Node, place: Shape) -> Expr:
        if part in inputs:
            return load(inputs[part], place)
        if isinstance(part.primitive, ir.Constant):
            values = [const(value, kind_of(part.dtype)) for value in part.primitive.value.flat]
            return choose(ravel(place, part.shape), values)
        if (key := (part, tuple(map(as_expr, place)))) not in found:
            found[key] = element(part, place, inner, check)
        return found[key]

    return inner(node.primitive.decompose(node, *inputs), index)


def _reshaped(index: Shape, before: Shape, after: Shape) -> Shape:
    result: list[Dim] = [0] * len(after)
    for old, new in reshape_groups(before, after):
        offset = ravel([index[axis] for axis in old], [before[axis] for axis in old])
        for axis, position in zip(new, unravel(offset, [after[axis] for axis in new])):
            result[axis] = position
    return tuple(result)


def _padded(node: Node, index: Shape, load: Load) -> Expr:
    source, pad = node.inputs[0], ir.Pad.of(node)
    shifted = [position - before for position, before in zip(index, pad.before)]
    if pad.mode == "constant":
        return guarded(lambda place: load(source, place), shifted, source.shape, pad.fill)
    axes = zip(shifted, source.shape, node.shape)
    return load(source, tuple(at if same(size, padded) else _folded(at, size, pad.mode) for at, size, padded in axes))


def _folded(position: Dim, size: Dim, mode: str) -> Dim:
    """Bring a position in the padding back into 0..size-1."""
    if mode == "wrap":
        return position % size
    if mode != "edge":
        # Reflecting leaves the edge cell out, and symmetric padding repeats it.
        repeat = int(mode == "symmetric")
        period = maximum(2 * (size - 1 + repeat), 1)
        if less(-size, position).payload and less(position, period).payload:
            phase = maximum(position, -position - repeat)
        else:
            phase = position % period
        position = minimum(phase, period - repeat - phase)
    return minimum(maximum(position, 0), size - 1)


def _joined(node: Node, index: Shape, load: Load) -> Expr:
    axis = ir.Concat.of(node).axis
    start = node.shape[axis]
    result: Expr | None = None
    for part in reversed(node.inputs):
        end, start = start, start - part.shape[axis]
        place = clamp_index(index[axis] - start, part.shape[axis])
        value = load(part, (*index[:axis], place, *index[axis + 1 :]))
        result = value if result is None else apply("where", less(index[axis], end), value, result)
    assert result is not None
    return result
