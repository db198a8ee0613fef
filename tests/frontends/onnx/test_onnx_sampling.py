"""GridSample, DeformConv and the region operators against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import (
    Stored,
    assert_same,
    check_operator,
    floats,
    integers,
    run_onnxruntime,
    run_operator,
    single_operator,
)
from plans import Runner, plan_of

import anygpu


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(mode, padding, align):
    attributes = {"mode": mode, "padding_mode": padding, "align_corners": align}
    check_operator("webgpu", "GridSample", floats(2, 3, 5, 7), floats(2, 4, 9, 2) * 1.5, **attributes)


@pytest.mark.parametrize(("mode", "padding"), [("nearest", "reflection"), ("linear", "zeros")])
def test_grid_sample_of_a_volume(mode, padding, device):
    check_operator(device, "GridSample", floats(2, 5, 3, 1, 6), floats(2, 3, 2, 5, 3), mode=mode, padding_mode=padding)


def test_grid_sample_keeps_an_infinite_edge_out_of_the_padding(device):
    x, grid = np.full((1, 1, 2, 2), np.inf, np.float32), np.float32([[[[5, 0], [-1e20, 0], [0, 0]]]])
    assert_same(run_operator(device, "GridSample", x, grid), [[[[[0.0, 0.0, np.inf]]]]])


@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv(masked, device):
    operands = [floats(2, 6, 7, 6), Stored(floats(4, 3, 3, 2) / 4), floats(2, 36, 4, 5) * 2]
    operands += [Stored(floats(4)), floats(2, 18, 4, 5)] if masked else []
    attributes = {"group": 2, "offset_group": 3, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    check_operator(device, "DeformConv", *operands, **attributes, opset=22)


def regions(count, seed=0):
    """Some reach outside a picture of 11 by 13 at half scale, and the first has bins of exactly two pixels."""
    corners = floats(count, 2, seed=seed) * 7 + 7
    return np.float32([[2, 2, 10, 14], *np.hstack([corners, corners + abs(floats(count, 2, seed=seed + 1)) * 9])])


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"sampling_ratio": 2},
        {"mode": "max"},
        {"mode": "max", "sampling_ratio": 3, "coordinate_transformation_mode": "output_half_pixel"},
        {"opset": 10},
    ],
)
def test_roi_align(more, device):
    operands = floats(2, 5, 11, 13), regions(8), integers(0, 2, 9)
    check_operator(device, "RoiAlign", *operands, output_height=3, output_width=2, spatial_scale=0.5, **more)


def test_new_regions_need_no_new_plan():
    model, feeds = single_operator("RoiAlign", floats(1, 4, 11, 13), regions(2), [0, 0, 0], output_height=2)
    runner, plans = Runner(model), []
    for seed in range(3):
        feeds["x1"] = regions(2, seed) * (1 + seed / 2)
        assert_same(runner.run(feeds), run_onnxruntime(model, feeds))
        plans.append(runner.plan(feeds))
    assert plans[1] is plans[2]


def test_the_samples_of_regions_are_never_stored():
    operands = floats(1, 64, 11, 13), regions(99), integers(0, 1, 100)
    found = plan_of(*single_operator("RoiAlign", *operands, output_height=7, output_width=7, sampling_ratio=2))
    assert max(buffer.bytes for buffer in found.buffers) <= 100 * 64 * 7 * 7 * 4


def test_a_region_of_a_missing_picture_is_an_error(device):
    with pytest.raises(anygpu.InputError):
        run_operator(device, "RoiAlign", floats(2, 1, 4, 4), regions(1), [0, 2], sampling_ratio=1)


def test_max_roi_pool(device):
    rois = np.hstack([integers(0, 2, 41, 1, dtype=np.float32), regions(40)])
    check_operator(device, "MaxRoiPool", floats(2, 3, 21, 33), rois, pooled_shape=[7, 3], spatial_scale=1.5)
