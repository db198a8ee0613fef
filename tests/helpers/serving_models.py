"""Three small models of different kinds, each with a way to make inputs for it."""

import numpy as np
from onnx_models import build, floats, integers, node

DENSE = build(
    [node("MatMul", "x w", "hidden"), node("Softmax", "hidden", "y")],
    {"x": (np.float32, ["rows", 8])},
    ["y"],
    {"w": floats(8, 30)},
)
PICTURES = build(
    [node("Conv", "x w", "found", pads=[1] * 4), node("GlobalMaxPool", "found", "y")],
    {"x": (np.float32, [1, 3, 9, 7])},
    ["y", "found"],
    {"w": floats(5, 3, 3, 3) / 4},
)
TOKENS = build(
    [node("Gather", "table x", "rows", name="lookup"), node("ReduceSum", "rows axes", "y")],
    {"x": (np.int64, [6])},
    ["y"],
    {"table": floats(50, 12), "axes": [0]},
)
FEEDS = {
    DENSE: lambda seed: {"x": floats(1 + seed % 7, 8, seed=seed)},
    PICTURES: lambda seed: {"x": floats(1, 3, 9, 7, seed=seed)},
    TOKENS: lambda seed: {"x": integers(0, 50, 6, seed=seed)},
}
