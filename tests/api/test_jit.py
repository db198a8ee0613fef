"""anygpu.jit, and what a model does with aliases and state."""

import collections
import dataclasses
import math
import os

import numpy as np
import pytest
import tfjs_oracle
from onnx_models import assert_same, build, floats, integers, node, run_onnxruntime
from traffic import watching

import anygpu
from anygpu import InputError, UnsupportedError, ops
from anygpu.api.tensors.execution import new_engine
from anygpu.api.tensors.program import Program
from anygpu.graph import ir
from anygpu.runtime import select

X, W = floats(4, 5), floats(5, 3)
PIXELS = integers(0, 256, 1, 6, 8, 3, dtype=np.uint8)

all_on_gpu = pytest.mark.parametrize(
    "device", ["numpy", "webgpu"] if os.environ.get("ANYGPU_ALL_ON_GPU") == "1" else ["numpy"]
)


def classifier():
    nodes = [
        node("Transpose", "image", "planes", perm=[0, 3, 1, 2]),
        node("Conv", "planes filters", "maps"),
        node("Flatten", "maps", "scores"),
    ]
    inputs = {"image": (np.float32, ["batch", 6, 8, 3])}
    return build(nodes, inputs, ["scores"], {"filters": floats(2, 3, 5, 5)})


def test_steps_around_a_model_make_one_plan(device):
    model = anygpu.load(classifier(), device)
    traces = []

    @anygpu.jit
    def detect(image):
        traces.append(image.shape)
        return ops.topk(model(ops.flip_left_right(image) / 255), 5)

    with watching() as traffic:
        results = [detect(pixels) for pixels in (PIXELS, 255 - PIXELS)]
    for pixels, result in zip((PIXELS, 255 - PIXELS), results):
        [scores] = run_onnxruntime(classifier(), {"image": pixels[:, :, ::-1] / np.float32(255)})
        assert_same(result, [-np.sort(-scores)[:, :5], np.argsort(-scores)[:, :5]])
        assert type(result) is tuple and type(result[0]) is np.ndarray
    assert traces == [PIXELS.shape]
    statistics = detect.statistics({"image": PIXELS})
    assert statistics.read_backs == 0 and (statistics.dispatches > 0) == (device == "webgpu")
    if device == "webgpu":
        assert (traffic.plans, traffic.runs, traffic.fed) == (1, 2, 2 * PIXELS.size)


def test_new_angles_and_boxes_compile_nothing():
    def cut(image, angle, box, centre=(0.5, 0.5)):
        return ops.crop_and_resize(ops.rotate_with_offset(image, angle, center=centre), [box], [0], (3, 3))

    compiled, reference = anygpu.jit(cut, device="webgpu"), anygpu.jit(cut, device="numpy")
    frames = [(PIXELS, 0.41 * step, [0, 0.07 * step, 1, 0.93], (0.4, 0.13 * step)) for step in range(4)]
    compiled(*frames[0])
    with watching() as traffic:
        results = [compiled(*frame) for frame in frames]
    assert traffic.plans == 0
    np.testing.assert_allclose(results, [reference(*frame) for frame in frames], atol=1e-3)
    assert len({result.tobytes() for result in results}) == len(frames)


@all_on_gpu
def test_an_angle_keeps_its_precision(device):
    turn = anygpu.jit(ops.rotate_with_offset, device=device)
    photo = floats(1, 5, 8, 3)
    # Rounded to float32, the last two would be the same angle.
    for angle in (0.3, -math.pi / 3, math.pi / 2, math.pi / 2 + 1e-9):
        assert_same([turn(photo, angle)], [tfjs_oracle.call("image.rotateWithOffset", photo, angle)])


def test_tensors_stay_on_the_gpu():
    double = anygpu.jit(lambda x, y: x * 2 + y)
    x = anygpu.tensor(X, "webgpu")
    with watching() as traffic:
        once = double(x, X)
        twice = double(once, X)
    assert traffic.downloads == 0 and twice.device == x.device
    assert_same([np.asarray(once), np.asarray(twice)], [X * 3, X * 7])


@all_on_gpu
def test_arguments_and_results_may_nest(device):
    Pair = collections.namedtuple("Pair", "low high")

    @anygpu.jit(device=device)
    def nested(parts, *more, scale=1.0, **named):
        x = parts["x"][0] * scale + more[0] + named["bias"]
        return {"range": Pair(x.min(), x.max()), "rest": [more[0], (x, x), W, None, "text"]}

    result = nested({"x": [X]}, X, scale=2.0, bias=X[0])
    x = X * 3 + X[0]
    assert type(result["range"]) is Pair and result["rest"][3:] == [None, "text"]
    assert_same([*result["range"], result["rest"][0], *result["rest"][1]], [x.min(), x.max(), X, x, x])
    assert_same([result["rest"][2]], [W])


def test_run_takes_and_gives_dicts():
    for function, names in [
        (lambda x: x + 1, ["output"]),
        (lambda x: (x + 1, [x]), ["output.0", "output.1.0"]),
        (lambda x: {"more": x + 1, "same": [x]}, ["more", "same.0"]),
    ]:
        results = anygpu.jit(function, device="numpy").run({"x": X})
        assert list(results) == names
        assert_same([results[names[0]]], [X + 1])


def test_settings_and_shapes_are_traced_once_each():
    traces = []

    @anygpu.jit(device="numpy")
    def best(x, k, shape=(-1,), gain=1.0):
        traces.append(k)
        return ops.topk(x.reshape(shape), k)[0] * gain

    for _ in range(2):
        assert_same([best(X, 2), best(X, 3)], [-np.sort(-X, None)[:k] for k in (2, 3)])
        assert_same([best(W, 2), best(X, 1, (4, 5), 2.0)], [-np.sort(-W, None)[:2], 2 * X.max(1, keepdims=True)])
    assert traces == [2, 3, 2, 1]
    best.close()
    assert_same([best(X, 1)], [X.max()[None]])
    assert len(traces) == 5


def test_sizes_that_change_share_a_plan():
    centred = anygpu.jit(lambda x: x.reshape(x.shape[1], -1)[0] + x[0, 0], device="webgpu")
    centred(floats(3, 5)), centred(floats(4, 5))
    x = floats(9, 5)
    with watching() as traffic:
        assert_same([centred(x)], [x.reshape(5, -1)[0] + x[0, 0]])
    assert traffic.plans == 0


@all_on_gpu
def test_what_a_function_closes_over_may_change(device):
    weights, bias = W.copy(), anygpu.tensor(W[0], device) * 2
    layer = anygpu.jit(lambda x: ops.relu(x @ weights + bias), device=device)
    first = layer(X)
    weights[...] = 0
    assert_same([first, layer(X)], [np.maximum(X @ w + 2 * W[0], 0) for w in (W, weights)])


def test_functions_nest_and_serve_as_methods():
    inner = anygpu.jit(lambda x: x * 2)

    class Layer:
        def __init__(self, bias):
            self.bias = bias

        @anygpu.jit(device="numpy")
        def forward(self, x):
            return inner(inner(x) + self.bias)

    with watching() as traffic:
        assert_same([Layer(1).forward(X), Layer(2).forward(X)], [X * 4 + 2, X * 4 + 4])
    assert traffic.programs == 2


@all_on_gpu
def test_a_model_inside_may_decide_a_shape(device):
    nodes = [node("Relu", "x", "kept"), node("Reshape", "kept shape", "y")]
    model = anygpu.load(build(nodes, {"x": X, "shape": (np.int64, [2])}, ["y"]), device)
    summed = anygpu.jit(lambda x, shape: model(x, shape * 1).sum(0))
    for shape in ([2, 10], [10, 2]):
        assert_same([summed(X, shape)], [np.maximum(X, 0).reshape(shape).sum(0)])
    assert anygpu.jit(lambda x: model(x, [2, 10]).shape, device=device)(X) == (2, 10)
    with pytest.raises(InputError, match="shape depends on data"):
        anygpu.jit(lambda x, shape: model(x, shape).shape)(X, [2, 10])


def test_a_model_inside_may_read_back(device):
    nodes = [node("ArgMax", "x", "end"), node("Slice", "x start end", "y")]
    model = anygpu.load(build(nodes, {"x": floats(100)}, ["y"], {"start": [0]}), device)
    before_peak = anygpu.jit(lambda x: model(x * 2) + 1)
    for peak in (40, 17, 0):
        x = floats(100) + 99 * (np.arange(100) == peak).astype(np.float32)
        assert_same([before_peak(x)], [x[:peak] * 2 + 1])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, [X], "no value to read"),
        (lambda angle: math.cos(angle), [0.5], "ops.cos for math.cos"),
        (lambda x: x[x > 0], [X], "no value to read"),
        (lambda x: x, [], "missing a required argument"),
        (lambda x: x, [{1}], "neither an array nor hashable"),
        (lambda x: x, [np.array(["a"])], "argument x: needs real numbers"),
        (lambda x: iter(x), [X], "returned a map"),
        (lambda x: x @ x, [X], "cannot be multiplied"),
    ],
)
def test_mistakes_are_named(function, arguments, message):
    with pytest.raises(InputError, match=message):
        anygpu.jit(function, device="numpy")(*arguments)


def test_a_tensor_that_escapes_cannot_be_used():
    escaped = []
    anygpu.jit(lambda x: escaped.append(x), device="numpy")(X)
    for use in (np.asarray, lambda x: anygpu.jit(lambda y: x + y, device="numpy")(X)):
        with pytest.raises(InputError, match="no value to read"):
            use(escaped[0])


@dataclasses.dataclass
class Accumulator(Program):
    def trace(self, inputs):
        total = inputs["x"] + inputs["so far"]
        return {"total": total, "so far": ir.maximum(total, 0)}


def accumulator(device):
    x, total = (anygpu.TensorInfo(name, X.dtype, X.shape) for name in ("x", "total"))
    source = Accumulator(
        inputs=(x,),
        signature=(x,),
        outputs=(total,),
        state={"so far": np.zeros_like(X)},
        aliases={"x:0": "x", "total:0": "total"},
    )
    return anygpu.Model(source, select(device), new_engine(source, select(device)))


@all_on_gpu
def test_state_lasts_until_reset_and_stays_out_of_jit(device):
    model, step = accumulator(device), abs(X)
    assert_same([model(step), np.asarray(model(anygpu.tensor(step, device)))], [step, 2 * step])
    model.reset()
    assert_same([model(step)], [step])
    with pytest.raises(UnsupportedError, match="keeps state"):
        anygpu.jit(lambda x: model(x))(step)


def test_aliases_name_inputs_and_outputs():
    model = accumulator("numpy")
    results = model.run({"x:0": X}, ["total:0", "total"])
    assert list(results) == ["total:0", "total"]
    assert_same(list(results.values()), [X, X])
    with pytest.raises(InputError, match="the same input"):
        model.run({"x": X, "x:0": X})
