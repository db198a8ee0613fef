"""Eager tensors and anygpu.ops, against NumPy, ONNX Runtime and TensorFlow.js."""

import copy
import gc
import math
import os
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tfjs_oracle
from onnx_models import assert_same, build, floats, integers, node, run_onnxruntime, single_operator
from traffic import watching

import anygpu
from anygpu import InputError, ops
from anygpu.api.tensors import execution

ALL_ON_GPU = os.environ.get("ANYGPU_ALL_ON_GPU") == "1"

X, Y, W = floats(3, 4, 5), floats(4, 5), floats(5, 2)
N = integers(-9, 10, 4, 5, dtype=np.int32)
PIXELS = integers(0, 256, 2, 5, 7, 3, dtype=np.uint8)


def cases(table, on_gpu):
    """Every case on NumPy, and the named ones on a GPU too."""
    assert set(on_gpu) <= set(table)
    return pytest.mark.parametrize(
        ("device", "case"),
        [
            pytest.param(device, case, id=f"{device}-{name}")
            for name, case in table.items()
            for device in ("numpy", "webgpu")
            if device == "numpy" or ALL_ON_GPU or name in on_gpu
        ],
    )


def single(array):
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def check(result, expected):
    results, wanted = (side if isinstance(side, list | tuple) else [side] for side in (result, expected))
    assert all(isinstance(item, anygpu.Tensor) for item in results)
    assert [(item.shape, item.dtype) for item in results] == [(item.shape, item.dtype) for item in map(single, wanted)]
    assert_same([np.asarray(item) for item in results], [single(item) for item in wanted])


NUMPY = types.SimpleNamespace(**{name: getattr(np, name) for name in ops.__all__ if hasattr(np, name)})

# Each case runs on `ops` and Tensors, and on NumPy and arrays.
LIKE_NUMPY = {
    "arithmetic": lambda m, x, y, n, p: (2 * x - y) / (1.5 + abs(-x)) + x**2 + 2**y,
    "true division": lambda m, x, y, n, p: [n / 4, 7 / (abs(n) + 1), p / 255, p / 1000],
    "floor division": lambda m, x, y, n, p: [n // 4, n % 4, -n % -3, x // 0.75, x % 0.75, m.fmod(n, 3)],
    "comparison": lambda m, x, y, n, p: [n == 3, n != 3, x < y, x >= 0.5, n > 0.5, p <= 300, x == x],
    "bits": lambda m, x, y, n, p: [n & 6, 1 | n, n ^ n[0], ~n, ~(x > 0), abs(n) << 2, n >> 1],
    "logic": lambda m, x, y, n, p: [m.logical_and(n, y > 0), m.logical_or(n, 0), m.logical_not(n), (x > 0) & (y > 0)],
    "bytes": lambda m, x, y, n, p: [p + 200, p * p, p.astype("int32") - 128, p * 0.5],
    "array on the left": lambda m, x, y, n, p: [Y * x, np.float32(2) - x, x > Y, W.T @ y.T, np.exp(x)],
    "functions": lambda m, x, y, n, p: [m.sin(x), m.tanh(x), m.log2(abs(x)), m.arctan2(x, y), m.hypot(x, y)],
    "rounding": lambda m, x, y, n, p: [m.floor(x), m.ceil(x), (n / 2).round(), m.sign(n), (x * 9).astype(np.int32)],
    "powers": lambda m, x, y, n, p: [abs(x) ** 0.5, abs(x) ** 1.7, n**3, n**2.0, m.square(n), m.reciprocal(y)],
    "choice": lambda m, x, y, n, p: [m.where(x > 0, x, 0), m.where(n, 1.5, 2), x.clip(-1, 0.5), m.clip(p, -1, 99)],
    "special": lambda m, x, y, n, p: [m.isfinite(m.where(x > 0, x, np.inf)), m.isnan(m.where(x > 0, x, np.nan))],
    "matmul": lambda m, x, y, n, p: [x @ W, x[0, 0] @ W, n @ n.T, m.einsum("bij,ij->bi", x, y)],
    "sums": lambda m, x, y, n, p: [x.sum(), x.mean((0, -1), keepdims=True), n.sum(1), n.mean(), (n > 0).sum()],
    "extremes": lambda m, x, y, n, p: [x.max(1), p.min(), n.any(0), n.all(), y.prod(0)],
    "spread": lambda m, x, y, n, p: [x.var(1), x.std(), y.var(0, ddof=1)],
    "positions": lambda m, x, y, n, p: [x.argmax(), n.argmin(1), x.argmax(keepdims=True), n.argmax(0, keepdims=True)],
    "running": lambda m, x, y, n, p: [x.cumsum(1), n.cumsum(), m.cumprod(y, 0)],
    "sort": lambda m, x, y, n, p: [m.sort(n), m.sort(x, 0), m.sort(y, None), m.argsort(x, 1)],
    "views": lambda m, x, y, n, p: [x.reshape(-1, 6), x.reshape((2, 30)).T, x.transpose(1, 0, 2), x.flatten()],
    "axes": lambda m, x, y, n, p: [x.swapaxes(0, -1), m.moveaxis(x, 0, 2), m.expand_dims(y, (0, 3)).squeeze(0)],
    "repeats": lambda m, x, y, n, p: [m.tile(y, 2), m.tile(y, (2, 1, 3)), m.broadcast_to(y, (2, 4, 5)), m.flip(x, 1)],
    "join": lambda m, x, y, n, p: [m.concat([y, x[0], Y], 1), m.stack([y, Y], -1), m.stack([y[0, 0], y[1, 1]])],
    "pad": lambda m, x, y, n, p: [m.pad(y, 1), m.pad(n, (1, 2), "edge"), m.pad(y, [(0, 3), (2, 1)], "reflect")],
    "slices": lambda m, x, y, n, p: [x[1], x[-1, ::-2, 1:], x[..., 2], x[None, :, None, -1], x[2:1], x[1, 2, 3]],
    "index arrays": lambda m, x, y, n, p: [x[[2, 0, -1]], x[:, abs(n) % 4], x[[[0], [2]], :, [1, 4]], x[[]]],
    "mixed indices": lambda m, x, y, n, p: [
        x[0, :, [1, 2]],
        x[:, 1, [1, 2]],
        p[:, [0], ..., [1], :],
        x[None, ..., [3]],
    ],
    "masks": lambda m, x, y, n, p: [x[x > 0], x[:, Y > 0], y[[True, False, True, False]], x[x > 99]],
    "along": lambda m, x, y, n, p: [m.take_along_axis(x, x.argmax(1, keepdims=True), 1)],
    "empty": lambda m, x, y, n, p: [x[:0].sum(0), x[:0] + 1, m.concat([y[:0], y])],
}


@cases(LIKE_NUMPY, on_gpu=["arithmetic", "bytes", "mixed indices", "empty"])
def test_operations_agree_with_numpy(device, case):
    tensors = [anygpu.tensor(array, device) for array in (X, Y, N, PIXELS)]
    check(case(ops, *tensors), case(NUMPY, X, Y, N, PIXELS))


def test_every_function_of_numpy_means_the_same():
    a, b = (np.random.default_rng(seed).uniform(0.1, 0.9, (3, 4)).astype(np.float32) for seed in (0, 1))
    names = [name for name, function in vars(NUMPY).items() if "f" in "".join(getattr(function, "types", ""))]
    assert len(names) > 45
    for name in set(names) - {"matmul"}:
        operands = [a + (name == "arccosh"), b][: getattr(np, name).nin]
        check(getattr(ops, name)(*(anygpu.tensor(x, "numpy") for x in operands)), getattr(np, name)(*operands))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


OTHERS = {
    "softmax": (lambda x, n: [ops.softmax(x, 1), ops.log_softmax(x)], [softmax(X, 1), np.log(softmax(X, -1))]),
    "activations": (lambda x, n: [ops.relu(x), ops.silu(x)], [np.maximum(X, 0), X / (1 + np.exp(-X))]),
    "topk": (lambda x, n: ops.topk(n, 3), [-np.sort(-N)[:, :3], np.argsort(-N, stable=True)[:, :3]]),
    "smallest": (lambda x, n: ops.topk(n, 2, 0, False), [np.sort(N, 0)[:2], np.argsort(N, 0, stable=True)[:2]]),
    "top none": (lambda x, n: ops.topk(n, 0), [N[:, :0], np.zeros((4, 0), np.int64)]),
    "descending": (lambda x, n: ops.sort(x, descending=True), -np.sort(-X)),
    "split by count": (lambda x, n: ops.split(x, 2, 1), np.split(X, 2, 1)),
    "split by sizes": (lambda x, n: ops.split(x, [-1, 0, 2], -1), np.split(X, [3, 3], -1)),
    "gather": (lambda x, n: ops.gather(x, [[3, -1], [0, 0]], 1), np.take(X, [[3, -1], [0, 0]], 1)),
    "one_hot": (lambda x, n: ops.one_hot(n, 4), (N[..., None] == np.arange(4)).astype(np.float32)),
    "fill": (lambda x, n: ops.pad(n, 1, fill=7), np.pad(N, 1, constant_values=7)),
    "promotion": (lambda x, n: [x + n, ops.concat([x[0], n])], [X + N, np.concat([X[0], N])]),
}


@cases(OTHERS, on_gpu=["topk", "split by sizes"])
def test_other_operations(device, case):
    check(case[0](anygpu.tensor(X, device), anygpu.tensor(N, device)), case[1])


PICTURE, LINE = floats(2, 7, 8, 4), floats(2, 11, 4)
SAME = {"auto_pad": "SAME_UPPER"}

# The function, its data, its filter's shape and its options; then the ONNX operator and its attributes.
WINDOWS = {
    "conv2d": (ops.conv2d, PICTURE, (3, 2, 4, 5), {}, "Conv", {}),
    "same": (ops.conv2d, PICTURE, (3, 3, 4, 5), {"stride": 2, "padding": "same"}, "Conv", {"strides": [2, 2], **SAME}),
    "explicit": (
        *(ops.conv2d, PICTURE, (2, 3, 2, 6), {"padding": [(1, 0), 2], "dilation": (2, 1), "groups": 2}),
        *("Conv", {"pads": [1, 2, 0, 2], "dilations": [2, 1], "group": 2}),
    ),
    "conv1d": (ops.conv1d, LINE, (4, 4, 3), {"stride": 2, "padding": "same"}, "Conv", {"strides": [2], **SAME}),
    "causal": (ops.conv1d, LINE, (3, 1, 4), {"padding": (2, 0), "groups": 4}, "Conv", {"pads": [2, 0], "group": 4}),
    "transpose": (ops.conv2d_transpose, PICTURE, (3, 2, 5, 4), {"stride": 2}, "ConvTranspose", {"strides": [2, 2]}),
    "transpose same": (
        *(ops.conv2d_transpose, PICTURE, (3, 4, 5, 4), {"stride": 2, "padding": "same"}),
        *("ConvTranspose", {"strides": [2, 2], "pads": [0, 1, 1, 1]}),
    ),
    "transpose sparse": (
        *(ops.conv2d_transpose, PICTURE, (1, 2, 5, 4), {"stride": 3}),
        *("ConvTranspose", {"strides": [3, 3], "output_padding": [2, 1]}),
    ),
    "max_pool": (ops.max_pool, PICTURE, None, {"size": 2}, "MaxPool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
    "avg_pool": (
        *(ops.avg_pool, LINE, None, {"size": 4, "stride": 2, "padding": "same"}),
        *("AveragePool", {"kernel_shape": [4], "strides": [2], **SAME}),
    ),
}


@cases(WINDOWS, on_gpu=["same"])
def test_windows_agree_with_onnxruntime(device, case):
    function, x, filter_shape, options, operator, attributes = case
    filters = [floats(*filter_shape) / 3] if filter_shape else []
    theirs = [np.moveaxis(x, -1, 1), *(np.moveaxis(w, (-1, -2), (0, 1)) for w in filters)]
    [expected] = run_onnxruntime(*single_operator(operator, *map(np.ascontiguousarray, theirs), **attributes))
    check(function(anygpu.tensor(x, device), *filters, **options), np.moveaxis(expected, 1, -1))


PHOTO = floats(1, 6, 9, 3)
BOXES = np.array([[0.1, 0.2, 0.83, 0.9], [-0.23, 0.6, 0.7, 0.11]], np.float32)

# Our function, TensorFlow.js's, and the arguments of both after the picture.
IMAGES = {
    "flip": (ops.flip_left_right, "flipLeftRight", ()),
    "bilinear": (ops.resize, "resizeBilinear", ([4, 13],)),
    "crop": (ops.crop_and_resize, "cropAndResize", (BOXES, np.zeros(2, np.int32), [5, 4], "bilinear", 0.5)),
    "rotate": (ops.rotate_with_offset, "rotateWithOffset", (0.7,)),
    "rotate with ties": (ops.rotate_with_offset, "rotateWithOffset", (math.pi / 2, 2)),
    "rotate off centre": (ops.rotate_with_offset, "rotateWithOffset", (-2.1, [1, 2, 3], [0.3, 0.8])),
}


@cases(IMAGES, on_gpu=["rotate with ties"])
def test_pictures_agree_with_tensorflow_js(device, case):
    function, name, arguments = case
    check(function(anygpu.tensor(PHOTO, device), *arguments), tfjs_oracle.call(f"image.{name}", PHOTO, *arguments))


def test_a_centre_may_be_a_tensor():
    centre = anygpu.tensor([0.3, 0.8], "numpy")
    expected = tfjs_oracle.call("image.rotateWithOffset", PHOTO, -2.1, [1, 2, 3], [0.3, 0.8])
    check(ops.rotate_with_offset(PHOTO, -2.1, [1, 2, 3], centre), expected)


def test_suppression_agrees_with_tensorflow_js():
    corners = np.random.default_rng(0).uniform(0, 1, (30, 2)).astype(np.float32)
    boxes, scores = np.concat([corners, corners + 0.5], 1), floats(30)
    expected = tfjs_oracle.call("image.nonMaxSuppression", boxes, scores, 20, 0.3, -0.5)
    indices, kept, count = ops.non_max_suppression(anygpu.tensor(boxes, "numpy"), scores, 20, 0.3, -0.5)
    assert indices.shape == (20,) and 1 < int(count) < 20
    check([indices[:count], kept[:count]], [expected, scores[expected]])


REFUSED = {
    "do not broadcast": lambda x: x + np.zeros(7),
    "real numbers": lambda x: x + "1",
    "not an array of numbers": lambda x: x + [[1], [1, 2]],  # noqa: RUF005
    "300 does not fit in uint8": lambda x: x.astype("uint8") + 300,
    "fits no dtype": lambda x: x * 10**400,
    "not a dtype": lambda x: x.astype("float33"),
    "not defined for float32": lambda x: x & x,
    "cannot be multiplied": lambda x: x @ x,
    "sum: axis 3 is out of range": lambda x: x.sum(3),
    "axis must be an integer, not 1.5": lambda x: x.mean(1.5),
    "no values to choose from": lambda x: x[:0].max(),
    "cannot become": lambda x: x.reshape(7, -1),
    "3 is out of range": lambda x: x[3],
    "-5 is out of range": lambda x: ops.gather(x, [0, -5], 1),
    "too many": lambda x: x[0, 0, 0, 0],
    "must be integers": lambda x: x[x],
    "a mask of shape": lambda x: x[[True]],
    "k is 6": lambda x: ops.topk(x, 6),
    "does not divide": lambda x: ops.split(x, 2),
    "at most one -1": lambda x: ops.split(x, [-1, -1]),
    "do not add up": lambda x: ops.split(x, [1, 1]),
    "more than 3": lambda x: ops.split(x, [4, -1]),
    "at least one tensor": lambda x: ops.concat([]),
    "differ": lambda x: ops.stack([x, x[0]]),
    "widths must be at least 0": lambda x: ops.pad(x, -1),
    "need rank 4": lambda x: ops.conv2d(x, x),
    'padding must be "valid" or "same"': lambda x: ops.conv1d(x, x, padding="full"),
    "stride must be at least 1": lambda x: ops.max_pool(x, 2, 0),
    "channels": lambda x: ops.conv1d(x, x),
    "pictures must be": lambda x: ops.flip_left_right(x),
    "one angle": lambda x: ops.rotate_with_offset(x[None], [1, 2]),
    "method must be": lambda x: ops.resize(x[None], 4, "cubic"),
    "needs boxes": lambda x: ops.crop_and_resize(x[None], [0, 0, 1, 1], [0], 4),
    "between 0 and 1": lambda x: ops.non_max_suppression(x[0, :, :4], x[0, :, 0], 2, 1.5),
    "not one number": bool,
    "cannot be changed": lambda x: x.__setitem__(0, 1),
    "Move one": lambda x: x + x.to("webgpu"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused_at_once(message):
    with pytest.raises(InputError, match=message):
        REFUSED[message](anygpu.tensor(X, "numpy"))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint32", "int64", "float16", "float32"])
def test_a_tensor_holds_its_own_copy(device, dtype):
    array = abs(N).astype(dtype).T[:, :3]
    expected, held = array.copy(), anygpu.tensor(array, device)
    array[...] = 0
    np.asarray(held)[...] = 0
    check(held, expected)


def test_an_array_may_change_while_its_operation_is_pending():
    array = Y.copy()
    total = anygpu.tensor(Y, "numpy") + array
    array[...] = 0
    check(total, 2 * Y)


def test_tensors_behave_as_python_and_numpy_expect():
    x = anygpu.tensor([[1.0, 2.0], [3.0, 4.5]], "numpy")
    assert (x.dtype, x.ndim, x.size, len(x), str(x.device)) == (np.float32, 2, 4, 2, "NumPy")
    assert [row.tolist() for row in x] == [[1, 2], [3, 4.5]]
    assert (float(x.max()), int(x.argmax()), bool(x.all()), f"{x[0, 1]:.1f}") == (4.5, 3, True, "2.0")
    assert "4.5" in repr(x) and x not in (None, "x")
    assert np.sum(x) == 10.5 and np.allclose(np.vstack([x, x])[2:], x)
    assert anygpu.tensor(np.zeros(2), "numpy").dtype == np.float32


def test_tensors_can_be_copied_and_pickled(device):
    x = anygpu.tensor(N, device)
    check([copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))], [N] * 3)


def test_an_index_on_the_gpu_is_checked_when_it_is_used():
    picked = anygpu.tensor(Y, "webgpu")[anygpu.tensor([1, 4], "webgpu")]
    with pytest.raises(InputError, match="index 4"):
        np.asarray(picked)


def test_new_angles_boxes_and_numbers_compile_nothing():
    photo = anygpu.tensor(PIXELS, "webgpu")

    def frame(photo, step):
        turned = ops.rotate_with_offset(photo, 0.37 * step)
        crops = ops.crop_and_resize(turned, [[0.03 * step, 0.1, 0.9, 1 - 0.07 * step]], [step % 2], (4, 4))
        return crops[0, step] * (step / 100)

    np.asarray(frame(photo, 0))
    with watching() as traffic:
        results = [np.asarray(frame(photo, step)) for step in (1, 2, 3)]
    assert traffic.plans == 0
    assert_same(results, [np.asarray(frame(photo.to("numpy"), step)) for step in (1, 2, 3)])


def test_sizes_that_change_share_a_plan():
    def total(length):
        assert float(ops.tanh(anygpu.tensor(Y.ravel()[:length], "webgpu")).sum()) == pytest.approx(
            np.tanh(Y.ravel()[:length]).sum(), abs=1e-5
        )

    total(5), total(7)
    with watching() as traffic:
        total(9), total(18)
    assert traffic.plans == 0


RESIZED = {
    "broadcast": lambda x: (x + x[:, :1]).max(1) * x.mean(),
    "conv": lambda x: ops.max_pool(ops.conv2d(x, floats(3, 3, x.shape[3], 2), 2, "same"), 2, padding="same"),
    "index": lambda x: ops.concat(ops.split(x, [1, -1], 2)[::-1], 2)[0, [0, -1], ..., 0].sum(-1),
    "sort": lambda x: ops.topk(ops.softmax(x.flatten()), 2)[0] + ops.sort(x.flatten())[:2],
    "crop": lambda x: ops.crop_and_resize(ops.flip_left_right(x), BOXES[: len(x)], [0] * len(x), 3),
    "rotate": lambda x: ops.resize(ops.rotate_with_offset(x, 0.3, 1), (4, 5)),
    "suppress": lambda x: ops.non_max_suppression(ops.pad(x, [(0, 0)] * 3 + [(0, 3)])[..., :4], x[..., 0], 2)[1],
}


@pytest.mark.parametrize("name", RESIZED if ALL_ON_GPU else ["index"])
def test_an_expression_holds_for_sizes_other_than_its_first(name):
    for shape in [(1, 4, 4, 3), (2, 6, 5, 3), (1, 1, 2, 1), (2, 7, 7, 2)]:
        on_gpu, on_numpy = (RESIZED[name](anygpu.tensor(floats(*shape), device)) for device in ("webgpu", "numpy"))
        check(on_gpu, np.asarray(on_numpy))


def test_pictures_upload_as_bytes():
    with watching() as traffic:
        held = anygpu.tensor(PIXELS[:, :4], "webgpu")
    assert traffic.uploaded == held.size


def test_values_stay_on_the_gpu_between_models():
    first = build([node("MatMul", "x w", "y")], {"x": Y}, ["y"], {"w": W})
    second = build([node("Sub", "a b", "y"), node("Neg", "y", "z")], {"a": Y @ W, "b": W[0]}, ["y", "z"])
    with anygpu.load(first, "webgpu") as one, anygpu.load(second, "webgpu") as two:
        x = anygpu.tensor(Y, "webgpu")
        with watching() as traffic:
            results = two(ops.relu(one(x)), W[0])
        assert (traffic.downloads, traffic.uploaded) == (0, 0)
    expected = np.maximum(Y @ W, 0) - W[0]
    check(results, [expected, -expected])


def test_a_model_checks_and_converts_tensors():
    with anygpu.load(build([node("Neg", "x", "y")], {"x": N.astype(np.int64)}, ["y"]), "numpy") as model:
        check(model.run({"x": anygpu.tensor(N, "numpy")})["y"], -N.astype(np.int64))
        check(model(anygpu.tensor(N.astype(np.int64), "webgpu")), -N.astype(np.int64))
        assert model(ops.abs(N)).device == model.device
        with pytest.raises(InputError, match="has dtype float32"):
            model(anygpu.tensor(Y, "numpy"))
        with pytest.raises(InputError, match=r"has shape \(5, 4\)"):
            model(anygpu.tensor(N, "numpy").T)


def test_a_loop_that_never_reads_holds_a_bounded_amount():
    def values_alive():
        gc.collect()
        return sum(type(item).__qualname__ == "Value" for item in gc.get_objects())

    # Programs that other tests left in the cache hold values too.
    before = values_alive()
    total = anygpu.tensor(np.zeros(3, np.float32), "numpy")
    with watching() as traffic:
        for _ in range(10 * execution.MOST_PENDING):
            total = (total + total) / 2 + 1
    assert traffic.programs <= 4
    assert values_alive() - before < 3 * execution.MOST_PENDING
    check(total, np.full(3, 10 * execution.MOST_PENDING, np.float32))


def test_threads_share_pending_tensors():
    shared = anygpu.tensor(Y, "numpy") * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda step: np.asarray(shared + step), range(40)))
    assert_same(results, [Y * 3 + step for step in range(40)])


def test_numpy_tensors_need_neither_wgpu_nor_onnx():
    program = (
        "import sys, anygpu; from anygpu import ops; ops.exp(anygpu.tensor([1.0], 'numpy')).item();"
        "assert not {'wgpu', 'wgpudawn', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
