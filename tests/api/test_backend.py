"""ONNX's backend interface."""

import importlib
import subprocess
import sys
import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx_models import assert_same, floats, model_proto, node

import anygpu.backend

X, Y = floats(2, 3), floats(3)
MODEL = model_proto([node("Sub", "x y", "d"), node("Neg", "d", "0")], {"x": X, "y": Y}, ["0", "d"])


def test_onnx_is_imported_only_with_the_backend():
    code = "import sys, anygpu; assert 'onnx' not in sys.modules; anygpu.backend.prepare; assert 'onnx' in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_inputs_and_outputs_go_by_position_or_name():
    prepared = anygpu.backend.prepare(MODEL)
    assert prepared.model.device == anygpu.devices()[0]
    assert_same(prepared.run([X, Y]), [Y - X, X - Y])
    assert_same([prepared.run({"y": Y, "x": X})["d"]], [X - Y])
    assert_same(anygpu.backend.run_model(MODEL, (X, Y), "numpy"), [Y - X, X - Y])
    with pytest.raises(anygpu.InputError, match=r"takes 2 input\(s\), but got 1"):
        prepared.run(X)


def test_one_node():
    assert_same(anygpu.backend.run_node(node("Clip", ["x", "", "top"], "y"), [X, np.float32(0)]), [np.minimum(X, 0)])
    assert_same(anygpu.backend.run_node(node("Clip", "x", "y", min=0.0), X, opset_version=7), [np.maximum(X, 0)])
    assert_same(anygpu.backend.run_node(node("SequenceInsert", "s x", "t"), [[X], Y])[0], [X, Y])


def test_what_is_supported():
    assert [anygpu.backend.supports_device(name) for name in ("CPU", "webgpu", "CUDA")] == [True, True, False]
    assert anygpu.backend.is_compatible(MODEL)
    assert not anygpu.backend.is_compatible(model_proto([node("Mystery", "x", "y")], {"x": X}, ["y"]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnx_drives_it(monkeypatch):
    def import_few(package):
        """Importing a module of cases generates them, and all of them take a quarter of a minute."""
        for name in ("add", "loop", "if_"):
            importlib.import_module(f"{package.__name__}.{name}")

    monkeypatch.setattr(onnx.backend.test.loader, "import_recursive", import_few)
    tests = onnx.backend.test.BackendTest(anygpu.backend).test_cases["OnnxBackendNodeModelTest"]
    result = unittest.TestResult()
    unittest.TestSuite(tests(f"test_{name}_cpu") for name in ("add", "loop13_seq", "if_opt")).run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (3, [], [], [])
