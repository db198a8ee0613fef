"""Graphs that could need a plan for every size or offset, and take one or two."""

import itertools

import numpy as np
import pytest
from cached_attention import WORDS, Layer
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from plans import plan_of

import anygpu

pytestmark = pytest.mark.slow

PICTURE = {"x": (np.float32, [1, 2, "h", "w"])}
PICTURES = [(8, 10), (12, 14), (9, 31), (22, 13), (40, 7), (5, 5)]
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def plans_after(model, all_feeds, expect=run_onnxruntime):
    with anygpu.load(model, "webgpu") as loaded:
        for feeds in all_feeds:
            assert_same(list(loaded.run(feeds).values()), expect(model, feeds))
        return loaded.statistics(feeds).plans


def pictures():
    return [{"x": floats(1, 2, *size)} for size in PICTURES]


@pytest.mark.parametrize(
    ("scale", "options"),
    [
        *((0.5, {"mode": "linear", "coordinate_transformation_mode": name}) for name in TRANSFORMS),
        (0.7, {"mode": "linear", "coordinate_transformation_mode": "half_pixel_symmetric"}),
        (0.3, {"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel"}),
        (1.5, {"mode": "cubic", "exclude_outside": 1}),
        (2.0, {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
        (0.6, {"mode": "linear", "antialias": 1}),
        (0.75, {"mode": "cubic", "antialias": 1}),
    ],
)
def test_resizing_by_a_scale(scale, options):
    model = build([node("Resize", ["x", "", "by"], "y", **options)], PICTURE, ["y"], {"by": [1, 1, scale, scale]})
    feeds = pictures()[: 5 if scale == 0.3 else 6]
    assert plans_after(model, feeds) == 2


@pytest.mark.parametrize(("policy", "most"), [("stretch", 2), ("not_larger", 3)])
def test_resizing_to_a_fixed_size(policy, most):
    resize = node("Resize", ["x", "", "", "to"], "y", mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy)
    assert plans_after(build([resize], PICTURE, ["y"], {"to": [12, 16]}), pictures()) <= most


@pytest.mark.parametrize("by", [None, 0.5, 0.6, 7 / 3])
def test_nearest_pixels_are_those_of_fixed_sizes(by):
    """Which test_resize_ties.py holds to exact fractions."""
    cases = list(itertools.product([*TRANSFORMS, "tf_crop_and_resize"], ROUNDINGS))
    operands = ["x", "roi", "by"] if by else ["x", "roi", "", "to"]
    nodes = [node("Shape", "like", "to")] + [
        node("Resize", operands, f"y{i}", coordinate_transformation_mode=transform, nearest_mode=rounding)
        for i, (transform, rounding) in enumerate(cases)
    ]
    nodes.append(node("Concat", [f"y{i}" for i in range(len(cases))], "y", axis=0))
    inputs = {"x": (np.float32, ["n"]), "like": (np.float32, ["m"])}
    model = build(nodes, inputs, ["y"], {"roi": [0.0, 1.0], "by": [by or 1.0]})
    pairs = [(22, 13), (301, 290), (14, 2), (14, 46), (26, 22), (7, 1), (36, 21), (38, 12), (30, 9), (2, 98), (2, 49)]
    pairs += np.random.default_rng(0).integers(2, 300, (8, 2)).tolist()
    feeds = [{"x": np.arange(n, dtype=np.float32), "like": floats(m)} for n, m in pairs]
    with anygpu.load(model, "numpy") as fixed:
        assert plans_after(model, feeds, lambda _, feeds: [fixed.run(feeds)["y"]]) == 2


def test_a_position_table_with_scales_from_the_sizes():
    """DINO adds 0.1 to the sizes, so that the scales cannot fall short."""
    nodes = [
        node("Shape", "x", "grid", start=2),
        node("Cast", "grid", "real", to=1),
        node("Add", "real tenth", "more"),
        node("Div", "more side", "ratios"),
        node("Concat", "ones ratios", "scales", axis=0),
        node("Resize", ["table", "", "scales"], "positions", mode="cubic"),
        node("Add", "x positions", "y"),
    ]
    weights = {"tenth": 0.1, "side": 7.0, "ones": [1.0, 1.0], "table": floats(1, 2, 7, 7)}
    assert plans_after(build(nodes, PICTURE, ["y"], weights), pictures()) == 2


def test_padding_to_a_window_in_floats():
    nodes = [
        node("Shape", "x", "size", start=3),
        node("Cast", "size", "real", to=1),
        node("Div", "real seven", "share"),
        node("Ceil", "share", "whole"),
        node("Mul", "whole seven", "room"),
        node("Cast", "room", "padded", to=7),
        node("Sub", "padded size", "more"),
        node("Concat", "zeros more", "pads", axis=0),
        node("Pad", "x pads", "wide"),
        node("Reshape", "wide windows", "rows"),
        node("Softmax", "rows", "y"),
    ]
    weights = {"seven": 7.0, "zeros": [0] * 7, "windows": [-1, 7]}
    assert plans_after(build(nodes, PICTURE, ["y"], weights), pictures()) == 2


def test_an_empty_slice_leaves_the_other_sizes_open():
    nodes = [
        node("Slice", "x two end one", "rest"),
        node("Neg", "rest", "negated"),
        node("Transpose", "negated", "turned", perm=[0, 1, 3, 2]),
        node("ReduceSum", "rest one", "total"),
        node("Concat", "x negated total", "y", axis=1),
    ]
    model = build(nodes, PICTURE, ["y", "turned"], {"one": [1], "two": [2], "end": [2**63 - 1]})
    assert plans_after(model, pictures()) == 2


def test_a_product_of_no_depth_is_zero():
    nodes = [node("Slice", "x zero zero last", "rest"), node("MatMul", "rest w", "y")]
    model = build(nodes, PICTURE, ["y"], {"zero": [0], "last": [3], "w": floats(0, 3)})
    plans_after(model, pictures()[:3], lambda _, feeds: [np.zeros((*feeds["x"].shape[:3], 3), np.float32)])


def test_grouped_attention_serves_prompts_of_any_length():
    layer = Layer(4, 2, 16)
    with anygpu.load(layer.model(), "webgpu") as loaded:
        for length in (3, 5, 9, 4, 17):
            tokens = np.arange(length) % WORDS
            feeds = {"input_ids": tokens[None], "attention_mask": np.ones((1, length), np.int64)}
            feeds |= {f"past_key_values.0.{part}": floats(1, 2, 0, 16) for part in ("key", "value")}
            np.testing.assert_allclose(loaded.run(feeds)["logits"][0], layer.expected(tokens), atol=1e-4)
        assert loaded.statistics(feeds).plans == 2


def window(step=1, dtype=np.int64):
    nodes = [node("Add", "at four", "end"), node("Slice", "x at end axis step", "part"), node("Relu", "part", "y")]
    weights = {name: np.array([value], dtype) for name, value in {"four": 4, "axis": 1, "step": step}.items()}
    return build(nodes, {"x": (np.float32, [2, "n"]), "at": (dtype, [1])}, ["y"], weights)


@pytest.mark.parametrize("starts", [range(20), range(-24, -4)])
def test_a_window_that_moves_takes_one_plan(starts):
    assert plans_after(window(), [{"x": floats(2, 24), "at": np.int64([at])} for at in starts]) == 1


@pytest.mark.parametrize(("step", "dtype"), [(1, np.int64), (3, np.int32)])
def test_a_window_is_clamped_at_the_edges(step, dtype):
    starts = [*range(-15, 14), np.iinfo(dtype).min, np.iinfo(dtype).max - 1]
    feeds = [{"x": floats(2, size), "at": np.array([at], dtype)} for size in (10, 3, 7) for at in starts]
    assert plans_after(window(step, dtype), feeds) <= 6


def test_a_crop_that_moves_along_two_of_three_axes():
    nodes = [node("Concat", "zero at", "start", axis=0), node("Add", "start size", "end")]
    nodes.append(node("Slice", "x start end", "y"))
    x = floats(3, 9, 12)
    model = build(nodes, {"x": x, "at": (np.int64, [2])}, ["y"], {"zero": [0], "size": [2, 3, 4]})
    assert plans_after(model, [{"x": x, "at": np.int64([at % 7, at])} for at in range(9)]) == 1


def autoencoder():
    """Blocks of a diffusion model's decoder, with group norms as PyTorch exports them."""
    nodes, x = [node("Conv", "x first", "start", pads=[1] * 4)], "start"
    for i in range(3):
        nodes += [
            node("Reshape", f"{x} groups", f"rows{i}"),
            node("InstanceNormalization", f"rows{i} scale shift", f"normal{i}"),
            node("Shape", x, f"shape{i}"),
            node("Reshape", f"normal{i} shape{i}", f"back{i}"),
            node("Mul", f"back{i} gain", f"scaled{i}"),
            node("Sigmoid", f"scaled{i}", f"gate{i}"),
            node("Mul", f"scaled{i} gate{i}", f"active{i}"),
            node("Conv", f"active{i} filter", f"mixed{i}", pads=[1] * 4),
            node("Add", f"mixed{i} {x}", x := f"sum{i}"),
        ]
        if i == 1:
            nodes.append(node("Resize", [x, "", "twice"], x := "larger"))
    weights = {"first": floats(16, 2, 3, 3), "filter": floats(16, 16, 3, 3) / 32, "gain": floats(16, 1, 1)}
    weights |= {"groups": [0, 4, -1], "scale": floats(4), "shift": floats(4, seed=1), "twice": [1.0, 1, 2, 2]}
    return build(nodes, PICTURE, [x], weights)


def test_group_norms_take_no_more_dispatches_at_variable_sizes():
    model, feeds = autoencoder(), pictures()
    fixed, variable = (plan_of(model, feeds[1], earlier=earlier) for earlier in ([], [{"x": feeds[0]["x"].shape}]))
    assert len(variable.dispatches()) <= len(fixed.dispatches()) <= 8
    assert plans_after(model, feeds[:4]) == 2
