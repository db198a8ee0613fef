"""Restates the 64-bit nodes that have no kernel of their own: sorts, scatters, long sums and composites."""

from anygpu import operations as ops
from anygpu.dtypes import FLOAT32, FLOAT64, INT32, INT32_MIN, is_wide
from anygpu.expr import typical
from anygpu.ir import JOINS, Graph
from anygpu.operations import Tensor
from anygpu.passes.doubles import spelled_out
from anygpu.passes.restate import LONGEST_LOOP, first_best, in_blocks, in_stages, sort_keys
from anygpu.passes.rewrite import Readers, rewrite

_DEEPEST = 4 * LONGEST_LOOP


def restate_wide(graph: Graph[Tensor]) -> Graph[Tensor]:
    """Gives the same graph if there is nothing to do."""
    while (restated := rewrite(graph, _restated)).outputs != graph.outputs:
        graph = restated
    return graph


def _restated(node: Tensor, readers: Readers) -> Tensor | None:
    if not node.inputs or not is_wide(node.inputs[-1 if node.op == "elementwise" else 0].dtype):
        return None
    match node.op:
        case "elementwise":
            return spelled_out(node)
        case "reduce":
            return in_stages(node, readers)
        case "arg_reduce":
            return first_best(node, readers)
        case "argsort":
            return _sorted_by_words(node)
        case "matmul":
            return _deep_product(node)
        case "scatter":
            return _scattered(node)
        case "softmax" | "normalize" | "attention":
            return node.decomposition(list(node.inputs))  # type: ignore[no-any-return]
        case "recurrent" | "sample" if node.dtype == FLOAT64 and node.attrs.get("method") != "nearest":
            inputs = [ops.cast(x, FLOAT32) if x.dtype == FLOAT64 else x for x in node.inputs]
            return ops.cast(ops.emit(node.op, inputs, node.shape, FLOAT32, **node.attrs), FLOAT64)
    return None


def _sorted_by_words(node: Tensor) -> Tensor:
    """Sorts are stable, so one by the low word and then one by the high word make one by both."""
    keys = sort_keys(node.inputs[0])
    high, low = ops.cast(ops.elementwise("right_shift", keys, 32), INT32), ops.cast(keys, INT32) ^ INT32_MIN
    by_low = ops.rebuild(node, [low], keys.shape)
    by_high = ops.rebuild(node, [ops.take_along_axis(high, by_low, -1, trusted=True)])
    return ops.take_along_axis(by_low, by_high, -1, trusted=True)


def _deep_product(node: Tensor) -> Tensor | None:
    """As a batch of shallow ones, so that more threads share the work."""
    a, b = node.inputs
    if typical(a.shape[-1]) <= _DEEPEST:
        return None
    rows, columns = in_blocks(a, a.ndim - 1, _DEEPEST, 0), in_blocks(b, b.ndim - 2, _DEEPEST, 0)
    return ops.reduce("sum", ops.matmul(ops.moveaxis(rows, -2, -3), columns), -3)


def _scattered(node: Tensor) -> Tensor:
    """Two words cannot be written as one. So each place learns which update is its last, and then fetches that."""
    (data, updates, *indices), kind = node.inputs, node.attrs["kind"]
    numbers = ops.reshape(ops.iota(data.size, INT32), data.shape)
    places = ops.reshape(ops.gather(numbers, indices, node.attrs["follows"], updates.shape), [updates.size])
    updates = ops.reshape(updates, [updates.size])
    if kind != "set":
        places, order = ops.topk(places, updates.size, largest=False)
        updates = _running_by_place(JOINS[kind], ops.take(updates, order, trusted=True), places)
    operands = ops.full([data.size], -1, INT32), ops.iota(updates.size, INT32), places
    last = ops.emit("scatter", operands, [data.size], INT32, follows=(None,), trusted=True, kind="max")
    last = ops.reshape(last, data.shape)
    found = ops.take(updates, ops.maximum(last, 0), trusted=True)
    return ops.where(last < 0, data, found if kind == "set" else ops.elementwise(JOINS[kind], data, found))


def _running_by_place(function: str, values: Tensor, places: Tensor) -> Tensor:
    """Joins each value to those before it that have its place. Each round doubles how far back that reaches."""
    reach, places = 1, ops.stored(places)
    while reach < values.size:
        is_alike = ops.equal(ops.pad(places, [(reach, -reach)], fill=-1), places)
        joined = ops.elementwise(function, ops.pad(values, [(reach, -reach)]), values)
        values, reach = ops.stored(ops.where(is_alike, joined, values)), 2 * reach
    return values
