"""ANYGPU_DEVICE, and the names that other libraries give their devices."""

import pytest
from onnx_models import floats, model_proto, node

import anygpu
import anygpu.backend
from anygpu.runtime import NUMPY, select
from anygpu.tools.workers.cards import worker_device

MODEL = model_proto([node("Neg", "x", "y")], {"x": floats(2)}, ["y"])


@pytest.mark.filterwarnings("error::anygpu.AnygpuWarning")
@pytest.mark.parametrize("setting", ["numpy", " WebGPU ", "0"])
def test_the_variable_is_the_default_for_every_way_in(setting, monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", setting)
    chosen = {
        anygpu.load(MODEL.SerializeToString()).device,
        anygpu.InferenceSession(MODEL.SerializeToString()).model.device,
        anygpu.backend.prepare(MODEL).model.device,
        anygpu.tensor([1.0]).device,
        select(worker_device(None, None)),
    }
    assert chosen == {NUMPY if setting == "numpy" else anygpu.devices()[0]}


def test_an_argument_wins_and_a_named_device_is_not_rays_to_choose(monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", "numpy")
    assert select(0) == select("webgpu") != NUMPY
    assert worker_device(None, ["0"]) == "numpy"


@pytest.mark.filterwarnings("ignore::anygpu.AnygpuWarning")
def test_an_empty_variable_counts_as_unset(monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", "")
    assert select(None) == anygpu.devices()[0]


def test_an_error_names_the_variable(monkeypatch):
    monkeypatch.setenv("ANYGPU_DEVICE", "no such card")
    with pytest.raises(anygpu.DeviceError, match='ANYGPU_DEVICE is "no such card", but no device matches'):
        anygpu.load(MODEL.SerializeToString())


@pytest.mark.parametrize(("name", "right"), [("cuda", "gpu"), ("CUDA:1", "gpu"), ("mps", "gpu"), ("cpu", "numpy")])
def test_another_librarys_name_gets_the_right_call(name, right):
    with pytest.raises(anygpu.DeviceError, match=f'device="{right}"'):
        select(name)
