"""What the recurrent primitive means, in NumPy. operations/recurrent.py describes its operands."""

import numpy as np

from anygpu.graph import Node
from anygpu.graph.dtypes import Array
from anygpu.graph.expr import SCALARS


def recurrent(
    node: Node, shape: tuple[int, ...], given: Array, weights: Array, own: Array, initial: Array, lengths: Array
) -> Array:
    result, times = np.zeros(shape, given.dtype), given.shape[1]
    for direction, (updates, backwards) in enumerate(zip(node.attrs["updates"], node.attrs["backwards"])):
        state = list(initial[:, direction])
        matrices = np.ascontiguousarray(np.moveaxis(weights[direction], -1, 0))
        for time in range(times)[:: -1 if backwards else 1]:
            running = (time < lengths)[:, None]
            for (source, gates), update in zip(node.attrs["products"], updates):
                sums = [state[source] @ matrices[gate] for gate in gates]
                arguments = [*given[direction, time].swapaxes(0, 1), *own[direction], *state, *sums]
                updated = update.run(arguments, given.dtype.type, lambda name, *values: SCALARS[name].numpy(*values))
                state = [np.where(running, new, old) for new, old in zip(updated, state)]
            result[time, direction] = np.where(running, state[0], 0)
        result[times:, direction] = state
    return result
