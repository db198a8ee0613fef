"""Names constants by how they were made, so that every plan of a model finds the same weights on the GPU."""

import hashlib

import numpy as np

from anygpu.graph import Node, ancestors, ir
from anygpu.graph.dtypes import Array, DType
from anygpu.graph.reference import evaluate

# Smaller constants may be made anew by each trace. Larger ones are the file's own, which readers keep.
_HASHED_BYTES = 1 << 20


def weight_key(weight: Node) -> str:
    keys: dict[Node, str] = {}
    for node in ancestors([weight]):
        digest = hashlib.sha256(f"{node.primitive.name} {node.dtype} {node.shape}".encode())
        if not isinstance(node.primitive, ir.Constant):
            digest.update(repr((vars(node.primitive), [keys[operand] for operand in node.inputs])).encode())
        elif node.primitive.value.nbytes <= _HASHED_BYTES:
            digest.update(node.primitive.value.tobytes())
        else:
            digest.update(str(node.serial).encode())
        keys[node] = digest.hexdigest()[:32]
    return keys[weight]


def weight_data(weight: Node, stored: DType) -> Array:
    return np.asarray(evaluate([weight], {})[0], stored, order="C")
