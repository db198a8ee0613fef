"""Calls that people bring from other libraries either work, or show the right one."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import anygpu

A, B = np.float32([1, 2]), np.float32([10, 30])


@pytest.fixture(scope="module")
def proto():
    header = '<ir_version: 10, opset_import: ["": 20]>'
    return onnx.parser.parse_model(f"{header} g (float[2] a, float[2] self) => (float[2] y) {{ y = Sub(a, self) }}")


@pytest.fixture(scope="module")
def model(proto):
    return anygpu.load(proto, "numpy")


def test_a_proto_is_loaded_as_it_was_at_the_call(proto, device):
    (own := onnx.ModelProto()).CopyFrom(proto)
    model = anygpu.load(own, device)
    own.Clear()
    assert model(A, B).tolist() == [-9, -28]


def test_inputs_may_be_given_by_name(model):
    assert model(self=B, a=A).tolist() == model(A, self=B).tolist() == [-9, -28]
    for inputs, named, words in (
        ((A,), {"a": A}, "by position and by name"),
        ((), {"a": A}, 'needs a value for input "self"'),
        ((A,), {"slef": B}, 'Did you mean "self"'),
        ((A, B, A), {"a": A}, "takes 2 input"),
    ):
        with pytest.raises(anygpu.InputError, match=words):
            model(*inputs, **named)


@pytest.mark.parametrize("first", [None, ["y"]])
def test_the_order_of_onnx_runtime_gets_the_right_call(model, first):
    with pytest.raises(anygpu.InputError, match=r"model\.run\(feeds\).*InferenceSession"):
        model.run(first, {"a": A, "self": B})


def test_calling_a_model_with_a_dict_gets_the_right_call(model):
    with pytest.raises(anygpu.InputError, match=r"model\.run\(feeds\) or model\(\*\*feeds\)"):
        model({"a": A, "self": B})


def test_a_bare_repository_gets_its_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for load in (anygpu.load, anygpu.LanguageModel):
        for name in ("owner/Model-0.5B", "owner/repo/onnx/model.onnx", "owner/repo@main"):
            with pytest.raises(anygpu.ModelError, match=f'pass "hf://{name}"'):
                load(name, device="numpy")
    for name in ("models/missing", "folder/missing.onnx", "./owner/repo", "missing"):
        with pytest.raises(anygpu.ModelError, match=r"no such file\.$"):
            anygpu.load(name, "numpy")


def test_numpy_takes_a_tensor_through_dlpack(device):
    tensor = anygpu.tensor(np.int64([[1, 2], [3, 4]]), device)
    found = np.from_dlpack(tensor.T + 1)
    assert (found.dtype, found.tolist()) == (np.int64, [[2, 4], [3, 5]])
    with pytest.raises(BufferError, match="without a copy"):
        tensor.__dlpack__(copy=False)


def test_pytorch_is_imported_only_for_its_own_models(proto, tmp_path):
    onnx.save(proto, tmp_path / "model.onnx")
    (tmp_path / "model.pt2").write_bytes(b"PK\3\4")
    script = """if True:
        import sys
        import anygpu
        from anygpu import *
        load("model.onnx", "numpy")([1, 2], [3, 4])
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        for call in (lambda: from_torch(None), lambda: load("model.pt2", "numpy")):
            try:
                call()
            except UnsupportedError as error:
                print(error)
    """
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.count("extra [torch]") == 2
