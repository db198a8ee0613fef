"""`patch_onnxruntime`. test_onnxruntime.py runs whole programs under it, and tests/long runs real packages."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_models import assert_same, build, floats, model_proto, node
from onnxruntime import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf, NoSuchFile

import anygpu

WEBGPU, CPU = "WebGpuExecutionProvider", "CPUExecutionProvider"
X = floats(2, 3)
MODEL = build([node("Neg", "x", "y")], {"x": (np.float32, ["rows", 3])}, ["y"])
STRINGS = build(
    [node("Cast", "x", "text", to=onnx.TensorProto.STRING), node("Cast", "text", "y", to=onnx.TensorProto.FLOAT)],
    {"x": X},
    ["y"],
)


class Picklable(InferenceSession):
    """A subclass from before the patch, as InsightFace has one."""

    def __init__(self, path, **keywords):
        super().__init__(path, **keywords)
        self.model_path = path

    def __getstate__(self):
        return self.model_path, self._providers

    def __setstate__(self, state):
        self.__init__(state[0], providers=state[1])


@pytest.fixture(autouse=True)
def strict():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.fixture
def patch():
    with anygpu.patch_onnxruntime("webgpu") as patch:
        yield patch


def refused_in_a_run():
    """Its rows are open, so nothing is traced at loading."""
    regressor = node("LinearRegressor", "x", "y", domain="ai.onnx.ml", coefficients=[1.0] * 3, post_transform="SOFTMAX")
    proto = model_proto([regressor], {"x": (np.float32, ["rows", 3])}, ["y"])
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    return proto.SerializeToString()


def test_classes_that_were_imported_or_subclassed_earlier_run_on_anygpu(patch):
    for kind in (InferenceSession, Picklable):
        session = kind(MODEL, providers=[CPU], unheard_of=1)
        assert isinstance(session, kind) and isinstance(session.model, anygpu.Model)
        assert session.get_providers() == list(session.get_provider_options()) == [WEBGPU, CPU]
        assert_same(session.run(None, {"x": X}), [-X])
    assert pickle.loads(pickle.dumps(session)).get_providers()[0] == WEBGPU
    assert not hasattr(session, "unheard_of")
    with pytest.raises(anygpu.UnsupportedError, match="get_tuning_results"):
        session.get_tuning_results()


def test_sessions_stay_where_they_were_made():
    before = InferenceSession(MODEL)
    with anygpu.patch_onnxruntime("webgpu"):
        during = Picklable(MODEL)
        assert_same(before.run(None, {"x": X}), [-X])
    after = pickle.loads(pickle.dumps(during))
    assert [hasattr(session, "model") for session in (before, during, after)] == [False, True, False]
    for session in (before, during, after):
        assert_same(session.run(None, {"x": X}), [-X])


def test_the_latest_patch_counts_and_may_be_undone_twice(patch, monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", "numpy")
    inner = anygpu.patch_onnxruntime()
    assert InferenceSession(MODEL).model.device.backend == "NumPy"
    inner.undo()
    inner.undo()
    assert InferenceSession(MODEL).model.device == anygpu.devices()[0]


def test_the_precision_reaches_the_model():
    with anygpu.patch_onnxruntime("numpy", "f16"), pytest.warns(anygpu.AnygpuWarning, match="f16"):
        InferenceSession(MODEL)


def test_a_refused_model_stays_with_one_warning_that_says_why(patch, tmp_path):
    (path := tmp_path / "strings.onnx").write_bytes(STRINGS)
    with pytest.warns(
        anygpu.AnygpuWarning, match=r"(?is)strings\.onnx.* stays on ONNX Runtime.*Cast.*string"
    ) as caught:
        session = InferenceSession(path, None, [CPU])
        for _ in range(2):
            assert_same(session.run(None, {"x": X}), [X])
    assert [warning.filename for warning in caught] == [__file__]
    assert session.get_providers() == [CPU]


def test_a_model_that_is_refused_in_a_run_moves_with_its_binding(patch, tmp_path, monkeypatch):
    (tmp_path / "late.onnx").write_bytes(refused_in_a_run())
    monkeypatch.chdir(tmp_path)
    session, expected = InferenceSession("late.onnx", providers=[CPU]), [X.sum(1, keepdims=True)]
    monkeypatch.chdir(tmp_path.parent)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", onnxruntime.OrtValue.ortvalue_from_numpy(X, "webgpu"))
    binding.bind_output("y", "webgpu")
    with pytest.warns(anygpu.AnygpuWarning, match="moves to ONNX Runtime.*SOFTMAX") as caught:
        assert_same(session.run(None, {"x": X}), expected)
        session.run_with_iobinding(binding)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(binding.copy_outputs_to_cpu(), expected)
    assert session.get_providers() == [CPU]


def test_a_lora_adapter_is_not_ignored(patch, tmp_path):
    proto = model_proto([node("Add", "x b", "y")], {"x": X, "b": X}, ["y"], {"b": 0 * X})
    written, options, adapter = onnxruntime.AdapterFormat(), onnxruntime.RunOptions(), onnxruntime.LoraAdapter()
    written.set_parameters({"b": (value := onnxruntime.OrtValue.ortvalue_from_numpy(X))})
    written.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    options.add_active_adapter(adapter)
    with pytest.warns(anygpu.AnygpuWarning, match="LoRA"):
        assert_same(InferenceSession(proto.SerializeToString()).run(None, {"x": value}, options), [2 * X])


def test_without_fallback_a_refusal_is_an_error():
    with anygpu.patch_onnxruntime("numpy", fallback=False):
        with pytest.raises(anygpu.UnsupportedError, match="Cast"):
            InferenceSession(STRINGS)
        with pytest.raises(anygpu.UnsupportedError, match="SOFTMAX"):
            InferenceSession(refused_in_a_run()).run(None, {"x": X})


def test_a_bad_file_raises_what_packages_catch_and_does_not_warn(patch, tmp_path):
    for model, kind in ((tmp_path / "absent.onnx", NoSuchFile), (MODEL[:30], InvalidProtobuf), (3, TypeError)):
        with pytest.raises(kind):
            InferenceSession(model)


def test_a_missing_device_is_an_error_and_no_refusal():
    with anygpu.patch_onnxruntime("no such card"), pytest.raises(anygpu.DeviceError, match="no such card"):
        InferenceSession(MODEL)


@pytest.mark.parametrize("given", [{"precision": "f8"}, {"only": "large"}, {"device": 1.5}], ids=str)
def test_a_bad_argument_patches_nothing(given):
    with pytest.raises(anygpu.InputError, match=next(iter(given))):
        anygpu.patch_onnxruntime(**given)
    assert not hasattr(InferenceSession(MODEL), "model")


def test_a_predicate_chooses_models_and_values_pass_between_the_runtimes(tmp_path):
    (path := tmp_path / "chosen.onnx").write_bytes(MODEL)
    asked = []
    with anygpu.patch_onnxruntime("webgpu", only=lambda model: asked.append(model) or "chosen" in model.path):
        ours, theirs = (
            InferenceSession(path),
            InferenceSession(MODEL, providers=[WEBGPU, CPU], provider_options=[{}, {}]),
        )
        value = onnxruntime.OrtValue.ortvalue_from_numpy(X, "cuda")
    assert [(model.path, model.size) for model in asked] == [(str(path), len(MODEL)), ("", len(MODEL))]
    assert [ours.get_providers()[0], theirs.get_providers()] == [WEBGPU, [CPU]]
    for session in (ours, theirs, ours):
        (value,) = session.run_with_ort_values(None, {"x": value})
    assert_same([value.numpy()], [-X])


ABSENT = """
import importlib.util, sys, warnings
import numpy as np
import anygpu

if sys.argv[1] == "hidden":
    sys.modules["onnxruntime"] = None
model, x = sys.stdin.buffer.read(), np.ones((1, 3), np.float32)
with anygpu.patch_onnxruntime("numpy"), anygpu.patch_onnxruntime("numpy", only=lambda model: False):
    import onnxruntime.backend
    from onnxruntime.capi import _pybind_state
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
    from onnxruntime.transformers.io_binding_helper import TypeHelper

    assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
    assert onnxruntime.InferenceSession is InferenceSession and InvalidArgument is anygpu.onnxruntime.InvalidArgument
    assert "CPUExecutionProvider" in _pybind_state.get_available_providers() and onnxruntime.__version__
    with warnings.catch_warnings(record=True) as caught:
        session = InferenceSession(model, onnxruntime.SessionOptions(), device="cuda")
    assert len(caught) == 1 and "not installed" in str(caught[0].message)
    assert session.model.device.backend == "NumPy" and (session.run(None, {"x": x})[0] == -x).all()
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.float32, "y": np.float32}
assert not [name for name in sys.modules if name.startswith(("onnxruntime", "torch", "wgpu"))]
"""


LATER = """
import importlib.machinery, importlib.util, sys
import anygpu

finders = list(sys.meta_path)
anygpu.patch_onnxruntime().undo()
assert sys.meta_path == finders
anygpu.patch_onnxruntime("numpy")
assert importlib.util.find_spec("onnxruntime") and "onnxruntime" not in sys.modules
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

assert InferenceSession(sys.stdin.buffer.read()).model.device.backend == "NumPy"
assert type(sys.modules["onnxruntime"].__spec__.loader) is importlib.machinery.SourceFileLoader
assert sys.meta_path == finders
"""


@pytest.mark.slow
@pytest.mark.parametrize("state", ["hidden", "broken"])
def test_with_onnxruntime_absent_its_names_are_anygpus(state, tmp_path):
    (tmp_path / "onnxruntime.py").write_text('raise ImportError("a library is missing")')
    done = subprocess.run([sys.executable, "-c", ABSENT, state], input=MODEL, cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert (b"cannot be imported, so no model can stay on it: a library is" in done.stderr) == (state == "broken")


@pytest.mark.slow
def test_the_patch_leaves_the_import_of_onnxruntime_to_the_program():
    subprocess.run([sys.executable, "-c", LATER], input=MODEL, check=True)


@pytest.mark.slow
def test_weights_that_were_replaced_before_the_patch_are_not_lost(tmp_path):
    onnx.save(model_proto([node("Add", "x b", "y")], {"x": X}, ["y"], {"b": 0 * X}), tmp_path / "add.onnx")
    program = """
import numpy as np, onnxruntime as ort, anygpu
options, x = ort.SessionOptions(), np.ones((2, 3), np.float32)
options.add_initializer("b", value := ort.OrtValue.ortvalue_from_numpy(x))
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
anygpu.patch_onnxruntime("numpy")
print(ort.InferenceSession("add.onnx", options).run(None, {"x": x})[0].sum())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert float(done.stdout) == 12 and "before patch_onnxruntime()" in done.stderr
