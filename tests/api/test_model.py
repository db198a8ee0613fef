import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from onnx_models import build, floats, integers, node, run_onnxruntime, single_operator
from plans import Runner, plan_of

import anygpu
from anygpu.runtime.gpu import open_gpu

W = floats(8, 300)


def dense(shape=("batch", 8), dtype=np.float32):
    nodes = [node("MatMul", "x w", "hidden"), node("Relu", "hidden", "y")]
    return build(nodes, {"x": (dtype, shape)}, ["y"], {"w": W.astype(dtype)})


def expect(x):
    return np.maximum(np.asarray(x, np.float32) @ W, 0)


def test_inputs_outputs_and_both_ways_to_call(device):
    with anygpu.load(dense(), device=device) as model:
        assert model.inputs == (anygpu.TensorInfo("x", np.dtype(np.float32), ("batch", 8)),)
        assert [info.name for info in model.outputs] == ["y"]
        x = floats(3, 8)
        first = model.run({"x": x})["y"]
        model(x * 2)
        model.reset()
        np.testing.assert_allclose(first, expect(x), atol=1e-5, err_msg="a later run changed an earlier result")
        assert first.flags.writeable


def test_inner_tensors_come_back_as_a_tuple(device):
    hidden, y = anygpu.load(dense(), device=device, outputs=["hidden", "y"])(floats(3, 8))
    np.testing.assert_allclose(hidden, floats(3, 8) @ W, atol=1e-5)
    np.testing.assert_array_equal(y, np.maximum(hidden, 0))


@pytest.mark.parametrize(
    "x",
    [
        floats(8, 3).T,
        floats(6, 16)[::2, ::-2],
        floats(3, 8).astype(np.float64),
        floats(3, 8).astype(">f4"),
        floats(3, 8).tolist(),
        [[1, 2, 3, 4, 5, 6, 7, 8]],
        np.broadcast_to(np.float32(2), (2, 8)),
        np.zeros((0, 8), np.float32),
    ],
)
def test_arrays_as_users_have_them(device, x):
    np.testing.assert_allclose(anygpu.load(dense(), device=device)(x), expect(x), atol=1e-5)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"xx": floats(1, 8)}, 'no input "xx".*Did you mean "x"'),
        ({}, r'needs a value for input "x" \(float32, shape \(batch, 8\)\)'),
        ({"x": floats(8)}, r"(?s)shape \(8,\), but the model takes \(batch, 8\).*batch axis"),
        ({"x": floats(2, 7)}, r'"x" has shape \(2, 7\)'),
        ({"x": integers(0, 9, 2, 8)}, '"x" has dtype int64, but the model takes float32'),
        ({"x": "eight"}, '"x" is a str'),
        ({"x": None}, '"x" is a NoneType'),
        ({"x": [[1.0] * 8, [1.0]]}, '"x" is not an array'),
        ([floats(1, 8)], "takes a dict"),
    ],
)
def test_a_wrong_input_is_named_and_the_model_lives_on(device, feeds, message):
    model = anygpu.load(dense(), device=device)
    with pytest.raises(anygpu.InputError, match=message):
        model.run(feeds)
    np.testing.assert_allclose(model(floats(2, 8)), expect(floats(2, 8)), atol=1e-5)


def test_a_channels_last_picture_gets_a_hint():
    model = anygpu.load(build([node("Relu", "image", "y")], {"image": floats(1, 3, 5, 5)}, ["y"]), device="numpy")
    with pytest.raises(anygpu.InputError, match=r"channels-last: try array.transpose\(0, 3, 1, 2\)"):
        model(floats(1, 5, 5, 3))


def test_a_bad_index_names_its_node_and_the_next_run_is_clean(device):
    nodes = [node("Gather", "table ids", "y", name="embed")]
    model = anygpu.load(build(nodes, {"ids": (np.int64, [2])}, ["y"], {"table": W}), device=device)
    with pytest.raises(anygpu.InputError, match='"embed" got index 99999, but its axis has 8'):
        model([1, 99999])
    with pytest.raises(anygpu.InputError, match=r'"embed" got index (4294967297|2147483647 or more),'):
        model([1, 2**32 + 1])
    np.testing.assert_array_equal(model([1, -1]), W[[1, -1]])


def test_a_constant_output_keeps_64_bits(device):
    model = build([node("Add", "big big", "y")], {}, ["y"], {"big": [2**40, -1]})
    assert anygpu.load(model, device=device)().tolist() == [2**41, -2]


@pytest.mark.filterwarnings("error")
def test_float64_is_computed_as_such():
    x = floats(2, 8, dtype=np.float64)
    got = anygpu.load(dense(dtype=np.float64), device="webgpu")(x)
    np.testing.assert_allclose(got, np.maximum(x @ W.astype(np.float64), 0), atol=1e-13, strict=True)


def test_f16_halves_the_weights():
    feeds = {"x": floats(3, 8)}
    full, half = (anygpu.load(dense(), device="webgpu", precision=precision) for precision in ("f32", "f16"))
    assert half.statistics(feeds).weight_bytes * 2 == full.statistics(feeds).weight_bytes
    rounded = W.astype(np.float16).astype(np.float32)
    np.testing.assert_allclose(half.run(feeds)["y"], np.maximum(feeds["x"] @ rounded, 0), atol=1e-5)
    with pytest.raises(anygpu.InputError, match='"f32" or "f16"'):
        anygpu.load(dense(), precision="f8")


def test_new_sizes_share_one_plan_and_one_copy_of_the_weights():
    runner = Runner(dense(("batch", "length", 8)))
    sizes = [(1, 5), (2, 9), (1, 1), (3, 17), (2, 200), (1, 5), (4, 2)]
    plans = []
    for size in sizes:
        x = floats(*size, 8)
        np.testing.assert_allclose(runner.run({"x": x})[0], expect(x), atol=1e-5)
        plans.append(runner.plan({"x": x}))
    assert len(set(map(id, plans))) == 2
    assert len({buffer.name for plan in plans for buffer in plan.buffers if buffer.role == "weight"}) == 1


def test_a_failed_guard_traces_again():
    model = build([node("Slice", "x zero four", "y")], {"x": (np.float32, ["n"])}, ["y"], {"zero": [0], "four": [4]})
    loaded = anygpu.load(model, device="webgpu")
    for size in (9, 7, 2, 4, 0, 3, 30):
        np.testing.assert_array_equal(loaded(floats(size)), floats(size)[:4])


def test_an_input_that_decides_a_shape_belongs_to_the_key(device):
    model, feeds = single_operator("Reshape", floats(12), [3, 4])
    loaded = anygpu.load(model, device=device)
    assert [loaded(feeds["x0"], shape).shape for shape in ([3, 4], [2, 6], [3, 4])] == [(3, 4), (2, 6), (3, 4)]


def test_a_plan_is_plain_data():
    plan = plan_of(dense(), {"x": floats(3, 8)}, earlier=[{"x": (2, 8)}])
    saved = json.loads(json.dumps(dataclasses.asdict(plan)))
    assert saved["outputs"][0]["shape"] == ["n0", 300]


def test_a_run_is_one_submission_and_binds_nothing(monkeypatch):
    model = anygpu.load(dense((2, 8)), device="webgpu")
    model(floats(2, 8))
    driver = open_gpu(model.device).driver
    submissions, submit = [], driver.submit
    monkeypatch.setattr(driver, "submit", lambda recording: submissions.append(submit(recording)))
    for method in ("create_buffer", "create_bind_group", "create_pipeline"):
        monkeypatch.setattr(driver, method, None)
    np.testing.assert_allclose(model(floats(2, 8, seed=1)), expect(floats(2, 8, seed=1)), atol=1e-5)
    assert len(submissions) == 1


@pytest.mark.slow
def test_more_workgroups_than_one_dimension_holds(browser_limits):
    x = np.arange(16_777_217, dtype=np.int32)
    model, feeds = single_operator("Neg", x)
    np.testing.assert_array_equal(anygpu.load(model, device=browser_limits).run(feeds)["y0"], -x)


@pytest.mark.parametrize("op_type", ["Concat", "Sum"])
def test_forty_inputs_fit_eight_bindings(op_type, browser_limits):
    attributes = {"axis": 1} if op_type == "Concat" else {}
    model, feeds = single_operator(op_type, *(floats(2, 3, seed=seed) for seed in range(40)), **attributes)
    result = anygpu.load(model, device=browser_limits).run(feeds)["y0"]
    np.testing.assert_allclose(result, run_onnxruntime(model, feeds)[0], atol=1e-5)


def test_ways_to_name_a_device():
    best = anygpu.devices()[0]
    for choice in (best, 0, "0", "webgpu", best.name[:5].upper(), best.backend):
        assert anygpu.load(dense(), device=choice).device == best
    assert anygpu.load(dense(), device="opengl").device.backend == "OpenGL"
    with pytest.raises(anygpu.DeviceError, match=r'no device matches "cuda:7"\. Adapters: 0: '):
        anygpu.load(dense(), device="cuda:7")


def test_with_no_adapter_numpy_is_announced(tmp_path):
    (tmp_path / "m.onnx").write_bytes(dense())
    script = """
import anygpu
assert anygpu.devices() == []
print(anygpu.load("m.onnx")([[1.0] * 8]).shape)
try:
    anygpu.load("m.onnx", device="gpu")
except anygpu.DeviceError as error:
    print(error)
"""
    hidden = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"], "none.json")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | hidden, capture_output=True, text=True
    )
    assert done.stdout.startswith("(1, 300)\nno hardware GPU was found"), done.stderr
    assert done.stderr.count("AnygpuWarning") == 1
    assert "runs on NumPy" in done.stderr
    assert "Install a Vulkan driver" in done.stderr


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1e9])
def test_f16_scales_channels_that_are_out_of_its_range(scale):
    feeds, weights = {"x": floats(3, 64)}, floats(64, 32)
    weights[:, ::2] *= scale
    weights[:, 5] = 0
    model = anygpu.load(build([node("MatMul", "x w", "y")], feeds, ["y"], {"w": weights}), "webgpu", precision="f16")
    assert model.statistics(feeds).half_weight_bytes == weights.nbytes // 2
    expected = feeds["x"].astype(np.float64) @ weights
    assert (np.abs(model.run(feeds)["y"] - expected) <= 0.01 * np.abs(weights).max(0)).all()


def test_f16_spares_the_smallest_weights_and_keeps_alike_layers_on_one_shader(browser_limits):
    feeds = {"x": floats(3, 8)}
    weights = {"small": floats(8, 128), "plain": floats(128, 128) / 8, "tiny": floats(128, 128) / 8}
    weights["tiny"][:, 0] *= 1e-9
    nodes = [node("MatMul", "x small", "a"), node("MatMul", "a plain", "b"), node("MatMul", "b tiny", "y")]
    full, half = (anygpu.load(build(nodes, feeds, ["y"], weights), browser_limits, precision=p) for p in ("f32", "f16"))
    assert half.statistics(feeds).half_weight_bytes == 2 * 2 * 128 * 128
    assert half.statistics(feeds).shaders == full.statistics(feeds).shaders
    np.testing.assert_allclose(half.run(feeds)["y"], full.run(feeds)["y"], atol=0.02)


def test_f16_halves_embeddings_but_no_table_beyond_its_range():
    feeds = {"ids": np.arange(512)}
    nodes = [node("Gather", "words ids", "a"), node("Add", "a places", "b"), node("Add", "b mask", "y")]
    weights = {"words": floats(600, 256), "places": floats(512, 256), "mask": np.tri(512, 256, dtype="f4") * -1e9}
    data = build(nodes, feeds, ["y"], weights)
    model = anygpu.load(data, device="webgpu", precision="f16")
    assert model.statistics(feeds).half_weight_bytes == 2 * (600 + 512) * 256
    np.testing.assert_allclose(model.run(feeds)["y"], anygpu.load(data, "numpy").run(feeds)["y"], 1e-6, 5e-3)


def test_f16_says_what_it_does_without_shader_f16(browser_limits):
    with pytest.warns(anygpu.AnygpuWarning, match="no shader-f16.*stores the weights in float16"):
        model = anygpu.load(dense(), device=browser_limits, precision="f16")
    np.testing.assert_allclose(model(floats(3, 8)), expect(floats(3, 8)), atol=0.01)
