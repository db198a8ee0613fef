"""Resize and Upsample, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_models import Stored, check_operator, floats, integers

X = floats(1, 2, 5, 6)
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def by_scales(*scales):
    return [None, Stored([1.0, 1.0, *scales])]


def by_sizes(*sizes):
    return [None, None, [1, 2, *sizes]]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("target", [by_scales(2, 0.7), by_sizes(1, 18)], ids=["scales", "sizes"])
def test_modes_and_transforms(device, mode, transform, target):
    check_operator(device, "Resize", X, *target, mode=mode, coordinate_transformation_mode=transform)


@pytest.mark.parametrize(
    ("target", "attributes"),
    [
        (by_scales(2, 1.5), {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}),
        (by_sizes(3, 4), {"mode": "linear", "antialias": 1}),
        (by_scales(0.6, 2), {"mode": "cubic", "antialias": 1}),
        (by_scales(0.6, 0.5), {"mode": "linear", "antialias": 1, "exclude_outside": 1}),
        ([None, None, [9, 4]], {"axes": [3, 2], "mode": "linear"}),
        ([None, None, [7, 7]], {"axes": [2, 3], "keep_aspect_ratio_policy": "not_larger"}),
        ([None, None, [7, 7]], {"axes": [2, 3], "keep_aspect_ratio_policy": "not_smaller", "mode": "linear"}),
        (
            [Stored(floats(0)), Stored(floats(0)), [1, 2, 10, 4]],
            {"opset": 11, "coordinate_transformation_mode": "tf_half_pixel_for_nn"},
        ),
    ],
)
def test_attributes(device, target, attributes):
    check_operator(device, "Resize", X, *target, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("roi", [(0.2, 0.1, 0.7, 0.8), (-0.3, 0.4, 0.9, 1.6)])
def test_crop(device, mode, roi):
    options = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    check_operator(device, "Resize", X, [0, 0, *roi[:2], 1, 1, *roi[2:]], None, [1, 2, 4, 7], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(device, mode):
    check_operator(device, "Upsample", X, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7)
    check_operator(device, "Upsample", X, [1.0, 1.0, 3.0, 2.0], mode=mode, opset=9)
    check_operator(device, "Resize", X, [1.0, 1.0, 0.6, 2.5], mode=mode, opset=10)


def test_other_ranks_and_dtypes(device):
    check_operator(device, "Resize", floats(1, 1, 3, 4, 5), *by_scales(2, 0.5, 1.4), mode="linear")
    check_operator(device, "Resize", integers(0, 256, 1, 10, dtype=np.uint8), None, [2.0, 0.7])
