"""A second size makes a dimension symbolic. The rarer operators must stay right through that."""

import numpy as np
import pytest
from onnx_models import as_array, assert_same, build, floats, integers, node, run_onnxruntime

import anygpu

# For a size n: the operator's inputs, then its number of outputs and its attributes.
CASES = {
    "GridSample": (lambda n: [floats(1, 3, n, 6), floats(1, n + 1, 3, 2)], 1, {"padding_mode": "reflection"}),
    "RoiAlign": (lambda n: [floats(2, 3, n, 9), np.sort(floats(n, 4) * 3 + 3), integers(0, 2, n)], 1, {}),
    "DeformConv": (lambda n: [floats(1, 2, n, 4), floats(3, 2, 2, 2), floats(1, 8, n - 1, 3)], 1, {}),
    "STFT": (lambda n: [floats(1, 9 * n, 1), 3, floats(8)], 1, {}),
    "Unique": (lambda n: [integers(0, 2, 3 * n, 3)], 4, {"axis": 0}),
    "Compress": (lambda n: [floats(n, 3), np.arange(n) % 3 > 0], 1, {"axis": 0}),
    "ReverseSequence": (lambda n: [floats(n, 2, 3), [n, 2]], 1, {}),
    "Det": (lambda n: [floats(n, 3, 3)], 1, {}),
}


@pytest.mark.parametrize("op_type", CASES)
def test_three_sizes(op_type):
    make, count, attributes = CASES[op_type]
    runs = [{f"x{i}": as_array(x) for i, x in enumerate(make(n))} for n in (4, 7, 5)]
    inputs, outputs = {name: (x.dtype, [None] * x.ndim) for name, x in runs[0].items()}, [f"y{i}" for i in range(count)]
    model = build([node(op_type, list(inputs), outputs, **attributes)], inputs, outputs, opset=21)
    with anygpu.load(model, device="webgpu") as loaded:
        for feeds in runs:
            assert_same(list(loaded.run(feeds).values()), run_onnxruntime(model, feeds))
