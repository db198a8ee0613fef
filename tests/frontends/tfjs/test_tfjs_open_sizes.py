"""TensorFlow's resizes and slices, which TFLite shares, at sizes and offsets that change."""

import numpy as np
import pytest
from onnx_models import floats
from tfjs_graphs import Graph, assert_same

import anygpu

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("corners", "centres"), [(False, False), (True, False), (False, True)])
def test_resizing_to_a_share_of_the_size(tmp_path, corners, centres):
    g = Graph()
    x = g.input(floats(1, 4, 4, 2), "x", [1, -1, -1, 2])
    sides = g.Cast(g.StridedSlice(g.Shape(x), [1], [3], [1]), DstT={"type": "DT_FLOAT"})
    size = g.Cast(g.Mul(sides, 0.75), DstT={"type": "DT_INT32"})
    options = {"align_corners": corners, "half_pixel_centers": centres}
    g.giving(g.ResizeBilinear(x, size, **options), g.ResizeNearestNeighbor(x, size, **options))
    path = g.save(tmp_path)
    with (
        anygpu.load(path, "webgpu", outputs=g.outputs) as model,
        anygpu.load(path, "numpy", outputs=g.outputs) as fixed,
    ):
        for sizes in [(8, 10), (12, 14), (9, 31), (22, 13), (40, 7), (5, 5)]:
            results = model.run(feeds := {"x": floats(1, *sizes, 2)})
            assert_same(results, fixed.run(feeds))
        assert_same(results, g.expected(feeds))
        assert model.statistics(feeds).plans == 2


def test_windows_that_move(tmp_path):
    g = Graph()
    x, at = g.input(floats(3, 12, 2), "x"), g.input(np.array(0, np.int32), "at")
    begin = g.Pack(1, at, 0, axis=0)
    end = g.AddV2(begin, [2, 4, 1])
    row = g.StridedSlice(x, begin, end, [1, 1, 1], shrink_axis_mask=2, end_mask=4)
    g.giving(g.Slice(x, begin, [2, 4, -1]), g.StridedSlice(x, begin, end, [1, 2, 1]), row)
    with anygpu.load(g.save(tmp_path), "webgpu", outputs=g.outputs) as model:
        for start in range(9):
            feeds = g.feeds | {"at": np.array(start, np.int32)}
            assert_same(model.run(feeds), g.expected(feeds))
        assert model.statistics(feeds).plans == 1
        for start in (-6, 9):
            with pytest.raises(anygpu.InputError):
                model.run(g.feeds | {"at": np.array(start, np.int32)})
