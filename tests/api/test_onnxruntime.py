"""Programs that are written for ONNX Runtime. Most run three ways: on it, on `anygpu.onnxruntime`, and under the patch.

The first way shows that what a test expects is what ONNX Runtime does.
"""

import gc
import importlib
import json
import queue
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import assert_same, build, floats, model_proto, node

import anygpu
import anygpu.onnxruntime
from anygpu.api.session import inference
from anygpu.runtime import DeviceArray

W, X = floats(3, 4), floats(2, 3)
NODES = [node("MatMul", "x w", "y", name="product"), node("Gather", "x i", "picked")]
PROTO = model_proto(NODES, {"x": (np.float32, ["rows", 3]), "i": (np.int64, ["n"])}, ["y", "picked"], {"w": W})
MODEL = PROTO.SerializeToString()
FEEDS = {"x": X, "i": np.array([1])}
STEP = build([node("Add", "x x", "y")], {"x": (np.float32, ["n"])}, ["y"])


@pytest.fixture(autouse=True)
def on_webgpu(monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", "webgpu")


@pytest.fixture(params=["theirs", "ours", "patched"])
def ort(request):
    if request.param == "patched":
        with anygpu.patch_onnxruntime(fallback=False):
            yield onnxruntime
    else:
        yield onnxruntime if request.param == "theirs" else anygpu.onnxruntime


# ONNX Runtime's build for the CPU has no values on a GPU.
with_a_gpu = pytest.mark.parametrize("ort", ["ours", "patched"], indirect=True)


def classes_of(ort):
    return importlib.import_module(f"{ort.__name__}.capi.onnxruntime_pybind11_state")


def bound(session, feeds):
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    return binding


def test_enums_options_and_exceptions_have_their_names_and_values():
    ours = anygpu.onnxruntime
    for name in ("ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "OrtAllocatorType", "OrtMemType"):
        assert getattr(ours, name).__members__ == {k: int(v) for k, v in getattr(onnxruntime, name).__members__.items()}
    for name in ("SessionOptions", "RunOptions"):
        mine, theirs = getattr(ours, name)(), getattr(onnxruntime, name)()
        for key in dir(theirs):
            if not key.startswith("_") and not callable(value := getattr(theirs, key)):
                assert getattr(mine, key) == getattr(value, "value", value), key
    for name, kind in vars(classes_of(onnxruntime)).items():
        if isinstance(kind, type) and issubclass(kind, Exception):
            assert issubclass(getattr(classes_of(ours), name), anygpu.Error)
    assert ours.__version__ == onnxruntime.__version__
    assert not hasattr(ours, "NotImplemented")


def test_a_program_may_set_the_runtime_up_and_ask_what_it_has(monkeypatch):
    ort = anygpu.onnxruntime
    arena = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(arena, ort.OrtArenaCfg(0, -1, -1, -1))
    ort.set_default_logger_severity(3)
    ort.disable_telemetry_events()
    assert ort.InferenceSession(STEP).get_providers()[0] == ort.get_available_providers()[0]
    assert ort.get_device() == ("GPU" if anygpu.devices()[0].is_hardware else "CPU")
    monkeypatch.setenv("ANYGPU_DEVICE", "numpy")
    assert ort.get_device() == "CPU"


def test_options_keep_their_entries_and_refuse_a_misspelt_name(ort):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("tag", "1")
    options.intra_op_num_threads = 1
    kept = ort.InferenceSession(MODEL, options).get_session_options()
    assert (kept.get_session_config_entry("session.intra_op.allow_spinning"), kept.intra_op_num_threads) == ("0", 1)
    assert run_options.get_run_config_entry("tag") == "1"
    assert isinstance(ort.InferenceSession(MODEL).get_session_options(), ort.SessionOptions)
    with pytest.raises(RuntimeError):
        run_options.get_run_config_entry("other")
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_outputs_have_the_types_and_sizes_that_the_graph_implies(ort):
    described = [(x.name, x.type, x.shape) for x in ort.InferenceSession(MODEL).get_outputs()]
    assert described == [("y", "tensor(float)", ["rows", 4]), ("picked", "tensor(float)", ["n", 3])]


def test_a_size_that_is_named_by_a_question_mark_is_not_one_without_a_name(ort):
    session = ort.InferenceSession(build([node("Neg", "x", "y")], {"x": (np.float32, [None, 3, "?"])}, ["y"]))
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [None, 3, "?"]


def test_a_session_outlives_its_file(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    session = ort.InferenceSession(path)
    path.unlink()
    assert session._model_path == str(path)
    assert session.get_inputs()[0].shape == ["rows", 3]
    assert_same(session.run(["y"], FEEDS), [X @ W])


def test_errors_have_their_classes(ort, tmp_path):
    kinds, session, stopped = classes_of(ort), ort.InferenceSession(MODEL), ort.RunOptions()
    for names, feeds in (["z"], FEEDS), (None, FEEDS | {"x": W}), (None, FEEDS | {"i": np.array([2])}):
        with pytest.raises(kinds.InvalidArgument):
            session.run(names, feeds)
    with pytest.raises(ValueError, match="input"):
        session.run(None, {"x": X, "j": FEEDS["i"]})
    stopped.terminate = True
    with pytest.raises(kinds.Fail, match="terminate"):
        session.run(None, FEEDS, stopped)


@pytest.mark.parametrize("ort", ["theirs", "ours"], indirect=True)
def test_errors_in_loading_have_their_classes(ort, tmp_path):
    unknown = model_proto([node("Unheard", "x", "y", domain="org.example")], {"x": X}, ["y"])
    unknown.opset_import.add(domain="org.example", version=1)
    cases = {
        "NoSuchFile": tmp_path / "absent.onnx",
        "InvalidProtobuf": MODEL[:40],
        "InvalidGraph": build([node("Neg", "x x", "y")], {"x": X}, ["y"]),
        "Fail": unknown.SerializeToString(),
    }
    for name, model in cases.items():
        with pytest.raises(getattr(classes_of(ort), name)):
            ort.InferenceSession(model)


@pytest.mark.parametrize("way", ["name", "denotation"])
def test_a_free_dimension_can_be_fixed(ort, way):
    proto, options = onnx.load_from_string(MODEL), ort.SessionOptions()
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{way}")("rows" if way == "name" else "data_batch", 2)
    session = ort.InferenceSession(proto.SerializeToString(), options)
    assert [session.get_inputs()[0].shape, session.get_outputs()[0].shape] == [[2, 3], [2, 4]]
    assert_same(session.run(["y"], FEEDS), [X @ W])
    with pytest.raises(classes_of(ort).InvalidArgument):
        session.run(None, FEEDS | {"x": floats(5, 3)})


@pytest.mark.parametrize("way", ["initializer", "external", "file in memory", "folder"])
def test_options_can_give_the_weights(ort, way, tmp_path):
    other, options = floats(3, 4, seed=1), ort.SessionOptions()
    value, model = ort.OrtValue.ortvalue_from_numpy(other), onnx.load_from_string(MODEL)
    content = b"\0" * 16 + other.tobytes()
    if way == "initializer":
        options.add_initializer("w", value)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    else:
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin", 16, other.nbytes)
        model.graph.initializer[0].ClearField("raw_data")
    if way == "external":
        options.add_external_initializers(["w"], [value])
    elif way == "file in memory":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [content], [len(content)])
    elif way == "folder":
        (tmp_path / "w.bin").write_bytes(content)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_same(ort.InferenceSession(model.SerializeToString(), options).run(["y"], FEEDS), [X @ other])


def test_a_weight_of_another_shape_is_refused():
    options = anygpu.onnxruntime.SessionOptions()
    options.add_initializer("w", anygpu.onnxruntime.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(anygpu.InputError, match=r'"w" is float32 of shape \(3, 4\)'):
        anygpu.InferenceSession(MODEL, options)


def test_the_saved_model_runs(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(MODEL, options)
    assert_same(ort.InferenceSession(tmp_path / "saved.onnx").run(["y"], FEEDS), [X @ W])


def test_a_value_on_the_cpu_shares_its_array(ort):
    value = ort.OrtValue.ortvalue_from_numpy(x := X.copy())
    facts = value.shape(), value.data_type(), value.element_type(), value.device_name(), value.tensor_size_in_bytes()
    assert facts == ([2, 3], "tensor(float)", onnx.TensorProto.FLOAT, "cpu", 24)
    assert value.data_ptr() == x.ctypes.data
    value.update_inplace(2 * X)
    assert_same([x, np.asarray(value)], [2 * X, 2 * X])
    with pytest.raises(RuntimeError):
        value.update_inplace(W)
    session, feeds = ort.InferenceSession(MODEL), {"x": value, "i": ort.OrtValue.ortvalue_from_numpy(FEEDS["i"])}
    (result,) = session.run_with_ort_values(["y"], feeds)
    assert isinstance(result, ort.OrtValue)
    assert_same([result.numpy(), *session.run(["y"], feeds)], [2 * X @ W] * 2)


def test_a_binding_reads_and_writes_its_arrays_in_each_run(ort):
    session, x = ort.InferenceSession(MODEL), X.copy()
    binding = bound(session, FEEDS | {"x": x})
    binding.bind_output("picked")
    binding.bind_output("y", "cpu")
    session.run_with_iobinding(binding)
    first, values = binding.copy_outputs_to_cpu(), binding.get_outputs()
    x *= 2
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert all(isinstance(value, ort.OrtValue) for value in values)
    assert_same([value.numpy() for value in values], [2 * X[1:], 2 * X @ W])
    assert_same(first, [X[1:], X @ W])


def test_results_outlive_their_binding(ort):
    session = ort.InferenceSession(STEP)
    binding = bound(session, {"x": np.ones(1 << 16, np.float32)})
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    result = binding.get_outputs()[0].numpy()
    del binding, session
    np.full(1 << 16, 7, np.float32)
    assert (result == 2).all()


def test_memory_is_bound_by_its_address(ort):
    session, y, picked = ort.InferenceSession(MODEL), np.zeros((2, 4), np.float32), np.zeros((1, 3), np.float32)
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_input("i", "cpu", 0, onnx.TensorProto.INT64, [1], FEEDS["i"].ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("picked", ort.OrtValue.ortvalue_from_numpy(picked))
    session.run_with_iobinding(binding)
    assert_same([y, picked], [X @ W, X[1:]])


def test_a_misused_binding_is_an_error(ort):
    session = ort.InferenceSession(MODEL)
    binding = bound(session, FEEDS)
    with pytest.raises(RuntimeError, match="z"):
        binding.bind_cpu_input("z", X)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    for shape, kind in (([4, 2], np.float32), ([2, 4], np.int32)):
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type(shape, kind))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)


@with_a_gpu
def test_a_result_that_is_fed_back_never_leaves_the_gpu(ort, monkeypatch):
    session, downloads, download = ort.InferenceSession(STEP), [], DeviceArray.numpy
    monkeypatch.setattr(DeviceArray, "numpy", lambda array: downloads.append(array) or download(array))
    binding = bound(session, {"x": X[0]})
    for _ in range(4):
        binding.bind_output("y", "cuda")
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", value := binding.get_outputs()[0])
    (value,) = session.run_with_ort_values(None, {"x": value})
    assert (value.device_name(), value.shape(), downloads) == ("cuda", [3], [])
    assert_same([value.numpy()], [32 * X[0]])
    assert len(downloads) == 1


@with_a_gpu
def test_values_on_the_gpu_are_bound_by_handle_and_updated_in_place(ort):
    session, x = ort.InferenceSession(STEP), X[0].copy()
    given = ort.OrtValue.ortvalue_from_numpy(x, "cuda", 0)
    result = ort.OrtValue.ortvalue_from_shape_and_type([3], np.float32, "cuda", 0)
    x[:] = 0
    binding = session.io_binding()
    binding.bind_input("x", given.device_name(), 0, np.float32, given.shape(), given.data_ptr())
    binding.bind_ortvalue_output("y", result)
    for expected in X:
        session.run_with_iobinding(binding)
        assert_same([result.numpy(), *session.run(None, {"x": given})], [2 * expected] * 2)
        given.update_inplace(X[1])
    with pytest.raises(anygpu.UnsupportedError, match="another library's memory"):
        binding.bind_input("x", "cuda", 0, np.float32, [3], x.ctypes.data)
    with pytest.raises(RuntimeError, match="no array"):
        binding.bind_input("x", "cpu", 0, np.float32, [3], given.data_ptr())


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint8, np.bool_, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(3,), (), (0, 2)], ids=str)
def test_a_value_on_the_gpu_keeps_its_type_and_every_bit(dtype, shape, device):
    x = np.full(shape, 2**53 + 1 if dtype is np.int64 else 1 + 2**-40).astype(dtype)
    session = anygpu.InferenceSession(build([node("Identity", "x", "y")], {"x": x}, ["y"]), device=device)
    (result,) = session.run_with_ort_values(None, {"x": anygpu.onnxruntime.OrtValue.ortvalue_from_numpy(x, "webgpu")})
    assert (result.numpy().dtype, result.numpy().shape, result.numpy().tobytes()) == (x.dtype, shape, x.tobytes())


@pytest.mark.parametrize("place", ["cpu", "webgpu"])
def test_a_bound_result_does_not_share_its_input(device, place):
    session = anygpu.InferenceSession(build([node("Identity", "x", "y")], {"x": X}, ["y"]), device=device)
    binding = bound(session, {"x": (x := X.copy())})
    binding.bind_output("y", place)
    session.run_with_iobinding(binding)
    x[:] = 0
    assert_same(binding.copy_outputs_to_cpu(), [X])


def test_run_async_calls_back_with_results_or_an_error(ort):
    options, answers, tag = ort.SessionOptions(), queue.SimpleQueue(), {"a": 1}
    options.intra_op_num_threads = 2
    session, wrong = ort.InferenceSession(MODEL, options), FEEDS | {"i": np.array([9])}
    session.run_async(["y"], FEEDS, lambda *answer: answers.put(answer), tag)
    results, given, error = answers.get(timeout=120)
    assert given is tag and error == ""
    assert_same(results, [X @ W])
    session.run_async(None, wrong, lambda *answer: answers.put(answer), None)
    results, _, error = answers.get(timeout=120)
    assert results == [] and error
    with pytest.raises(ValueError, match="input"):
        session.run_async(None, {"x": X}, print, None)


def test_an_error_in_a_callback_is_shown(monkeypatch):
    shown = queue.SimpleQueue()
    monkeypatch.setattr(sys, "excepthook", lambda kind, *_: shown.put(kind))
    anygpu.InferenceSession(MODEL, device="numpy").run_async(None, FEEDS, lambda *_: 1 / 0, None)
    assert shown.get(timeout=120) is ZeroDivisionError


def profiled(ort, folder):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return ort.InferenceSession(MODEL, options)


@pytest.mark.slow
def test_a_profile_has_each_run_and_the_kernels(ort, tmp_path):
    session = profiled(ort, tmp_path)
    for _ in range(3):
        session.run(None, FEEDS)
    path = Path(session.end_profiling())
    events = json.loads(path.read_text())
    assert path.parent == tmp_path and session.get_profiling_start_time_ns() > 0
    assert [event["name"] for event in events].count("model_run") == 3
    product = next(event for event in events if event["name"] == "product_kernel_time")
    assert (product["cat"], product["args"]["op_name"]) == ("Node", "MatMul")
    assert product["args"]["provider"] in session.get_providers() and product["dur"] >= 0
    assert session.end_profiling() == ort.InferenceSession(MODEL).end_profiling() == ""


def test_a_profile_that_is_not_ended_is_written_with_the_session(ort, tmp_path):
    profiled(ort, tmp_path).run(None, FEEDS)
    gc.collect()
    assert "model_run" in next(tmp_path.glob("profile*.json")).read_text()


@with_a_gpu
def test_set_seed_repeats_the_random_numbers(ort, monkeypatch):
    monkeypatch.setattr(inference, "_seed", None)
    model, draws = build([node("RandomNormalLike", "x", "y")], {"x": X}, ["y"]), []
    for seed in (1, 1, 2):
        ort.set_seed(seed)
        session = ort.InferenceSession(model)
        draws.append([session.run(None, {"x": X})[0].tolist() for _ in range(2)])
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]


def test_an_unknown_keyword_is_not_ignored_in_silence():
    with pytest.warns(anygpu.AnygpuWarning, match='"devise"'):
        anygpu.InferenceSession(MODEL, devise="numpy", enable_fallback=False)
