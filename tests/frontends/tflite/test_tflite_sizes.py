"""Other batches than a file declares, and nearest pixels, against LiteRT."""

import math
from fractions import Fraction

import numpy as np
import pytest
from tflite_models import SAME, Graph, Random, assert_agree, build, fed, invoke, litert, options, packed, result
from traffic import watching

import anygpu
from anygpu import InputError

RANDOM = Random(0)


def dense(batch=1, **declaration):
    graph = Graph()
    x = graph.add("FULLY_CONNECTED", [fed(RANDOM.floats(batch, 3), name="x", **declaration), RANDOM.floats(2, 3), None])
    graph.add("SOFTMAX", [x], options("Softmax", beta=1.0), result(shape=(batch, 2), name="y"))
    return packed(build(graph))


def chain(shape, *calls):
    graph, x = Graph(), fed(RANDOM.floats(*shape), name="x")
    for name, operands, *table in calls:
        x = graph.add(name, [x, *operands], *table)
    return packed(build(graph))


def resized_litert(data, x):
    interpreter = litert(data)
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
    interpreter.allocate_tensors()
    return invoke(interpreter, [x])


CONV = ("CONV_2D", [RANDOM.floats(2, 3, 3, 3), RANDOM.floats(2)], options("Conv2D", padding=SAME, strideW=1, strideH=1))


@pytest.mark.parametrize(
    "data",
    [
        dense(),
        dense(2),
        chain((1, 4, 4, 3), CONV, ("MEAN", [[1, 2]], options("Reducer"))),
        chain((1, 4, 3), ("RESHAPE", [[-1, 3]]), ("TANH", []), ("RESHAPE", [[-1, 12]])),
        chain((1, 3), ("TRANSPOSE", [[1, 0]]), ("RESHAPE", [[3, -1, 1]])),
    ],
    ids=["dense", "declares two", "convolution", "rows of rows", "batch last"],
)
def test_another_batch_runs(data, device):
    with watching() as traffic:
        model = anygpu.load(data, device)
    assert traffic.plans == (device == "webgpu")
    declared = tuple(litert(data).get_input_details()[0]["shape"])
    assert model.inputs[0].shape == declared
    for batch in (4, 1, 7, 2):
        x = RANDOM.floats(batch, *declared[1:])
        assert_agree(model.run({"x": x}), resized_litert(data, x))
    with watching() as traffic:
        assert_agree(model.run({"x": (x := RANDOM.floats(9, *declared[1:]))}), resized_litert(data, x))
    assert traffic.plans == 0


def test_other_sizes_are_still_checked(device):
    model = anygpu.load(dense(), device)
    for shape in [(1, 6), (4, 6), (3,), (4, 1, 3)]:
        with pytest.raises(InputError, match=r"but the model takes \(1, 3\)"):
            model(RANDOM.floats(*shape))
    with pytest.raises(InputError, match=r"but the model takes \(1, 3\)"):
        anygpu.load(dense(extra={"shapeSignature": [1, 3]}), device)(RANDOM.floats(4, 3))


@pytest.mark.parametrize(
    ("calls", "culprit"),
    [
        ([("RESHAPE", [[1, 6]])], "RESHAPE"),
        ([("RESHAPE", [[1, -1]]), ("SOFTMAX", [], options("Softmax", beta=1.0)), ("RESHAPE", [[-1, 6]])], "RESHAPE"),
        ([("RESHAPE", [[1, -1, 3]])], "RESHAPE"),
        ([("SLICE", [[0, 0, 0], [1, 2, 2]])], "SLICE"),
        ([("MEAN", [[0, 1]], options("Reducer"))], "MEAN"),
    ],
)
def test_a_batch_that_is_built_in_is_an_error(calls, culprit, device):
    data = chain((1, 2, 3), *calls)
    model = anygpu.load(data, device)
    for batch in (4, 2):
        with pytest.raises(InputError, match=rf"cannot take another batch than that of \(1, 2, 3\): .*\({culprit}\)"):
            model(RANDOM.floats(batch, 2, 3))
        assert_agree(model.run({"x": (x := RANDOM.floats(1, 2, 3))}), resized_litert(data, x))


def test_another_batch_in_jit_map_and_predictor(device):
    data, x = dense(), RANDOM.floats(4, 3)
    model, expected = anygpu.load(data, device), resized_litert(data, x)
    assert_agree({"y": anygpu.jit(lambda x: model(x))(x)}, expected)
    assert_agree({"y": np.concatenate(list(model.map([x[:3], x[3:]])))}, expected)
    assert_agree(anygpu.Predictor(data, device, drop_inputs=True)({"x": x}), expected)
    # A Predictor keeps to the declared batch, so it also serves a graph that takes no other.
    fixed = anygpu.Predictor(chain((1, 3), ("RESHAPE", [[1, 3, 1]])), device, drop_inputs=True)
    np.testing.assert_array_equal(*fixed({"x": x}).values(), x[..., None])


@pytest.mark.parametrize(("corners", "centres"), [(False, False), (True, False), (False, True), (True, True)])
def test_nearest_pixels_are_exact(device, corners, centres):
    table = options("ResizeNearestNeighbor", alignCorners=corners, halfPixelCenters=centres)
    drawn = np.random.default_rng(3).integers(2, 300, (60 if device == "numpy" else 0, 2)).tolist()
    for n, m in [(22, 13), (14, 46), (26, 22), (2, 98), (2, 49), (2, 99), (5, 15), *drawn]:
        data, x = chain((1, n, 1, 1), ("RESIZE_NEAREST_NEIGHBOR", [[m, 1]], table)), np.arange(n, dtype=np.float32)
        step = Fraction(n - corners, m - corners)
        exact = [(i + Fraction(centres, 2)) * step + Fraction(corners, 2) for i in range(m)]
        got = anygpu.load(data, device)(x.reshape(1, n, 1, 1)).ravel()
        np.testing.assert_array_equal(got, np.minimum([math.floor(place) for place in exact], n - 1))
        [runtime], is_clear = resized_litert(data, x.reshape(1, n, 1, 1)).values(), [place % 1 != 0 for place in exact]
        np.testing.assert_array_equal(got[is_clear], runtime.ravel()[is_clear])
