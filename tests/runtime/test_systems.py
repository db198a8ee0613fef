"""What Windows and Metal need of the runtime, tried here."""

import dataclasses
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from serving_models import DENSE, FEEDS

import anygpu
from anygpu.plan import Layout
from anygpu.runtime import gpu as opened
from anygpu.runtime import select, staging, timing
from anygpu.runtime.drivers import dawn_driver
from anygpu.runtime.gpu import Gpu
from anygpu.support import files


def test_the_thread_that_polls_never_waits_on_a_lock(monkeypatch):
    """Windows would round that wait up to 15.6 ms."""

    class Untimed:
        def __init__(self):
            self.release = (lock := threading.Lock()).release
            self.acquire = lambda: lock.acquire()

    gpu, naps, answers = Gpu(select("webgpu")), [], []
    monkeypatch.setattr(gpu.driver, "map", lambda buffer, for_writing, notify: answers.append(notify))
    monkeypatch.setattr(gpu.driver, "mapped", lambda buffer: "bytes")
    monkeypatch.setattr(gpu.driver, "poll", lambda: len(naps) < 3 or answers[0](True))
    monkeypatch.setattr(staging, "threading", SimpleNamespace(Lock=Untimed))
    monkeypatch.setattr(staging, "time", SimpleNamespace(sleep=naps.append, perf_counter=lambda: 0.0))
    with gpu.in_use():
        assert staging.Staging(gpu, 16, upload=True).wait(is_urgent=False) == "bytes"
    assert len(naps) == 3 and max(naps) < 0.001


def test_a_file_that_windows_will_not_replace_is_said_to_be_open(tmp_path, monkeypatch):
    def refuse(source, target):
        error = PermissionError(13, "Access is denied", source, None, target)
        error.winerror = 5
        raise error

    if os.name != "nt":
        monkeypatch.setattr(os, "replace", refuse)
    (path := tmp_path / "result").write_bytes(b"old")
    with path.open(), pytest.raises(anygpu.InputError, match="a program has it open"), files.replacing(path) as file:
        file.write(b"new")
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]


def test_dawn_reads_our_struct_as_its_options_for_strict_math():
    """Only Metal and Direct3D have the feature, so Vulkan's refusal is the proof."""
    driver = Gpu(select("dawn")).driver
    driver._shader_options = dawn_driver.strict_math()
    with pytest.raises(anygpu.DeviceError, match="ShaderModuleCompilationOptions"):
        driver.create_pipeline("@compute @workgroup_size(1) fn main() {}", Layout(0, 0, False))


SPOILED = {
    "zero": lambda ticks: ticks * 0,
    "one is zero": lambda ticks: np.append(ticks[:-1], 0),
    "standing still": lambda ticks: ticks * 0 + 12345,
}


@pytest.fixture
def fresh_device(monkeypatch, tmp_path):
    monkeypatch.setattr(opened, "_open", {})
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path))
    return select("webgpu")


def spoil(monkeypatch, how):
    def download(*given):
        return SPOILED[how](staging.download(*given).view(np.int64)).view(np.uint8)

    monkeypatch.setattr(timing, "download", download)


@pytest.mark.parametrize("how", SPOILED)
def test_timestamps_that_do_not_work_give_way_to_the_hosts_clock(fresh_device, monkeypatch, how):
    model, feeds = anygpu.load(DENSE, fresh_device), FEEDS[DENSE](0)
    assert model.gpu_time(feeds, 1) > 0 and timing.clock(opened.open_gpu(fresh_device)) == "timestamp queries"
    spoil(monkeypatch, how)
    with pytest.warns(anygpu.AnygpuWarning, match="host's clock") as warned:
        assert 0 < model.gpu_time(feeds, 1) < 60
    assert len(warned) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The timestamps")
@pytest.mark.parametrize("how", ["missing", "zero"])
def test_profiles_and_tunings_say_that_they_used_the_hosts_clock(fresh_device, monkeypatch, how):
    spoil(monkeypatch, "zero")
    features = fresh_device.features - ({"timestamp-query"} if how == "missing" else set())
    model, feeds = anygpu.load(DENSE, dataclasses.replace(fresh_device, features=features)), FEEDS[DENSE](0)
    profile, tuning = model.profile(feeds, 1), model.tune(feeds, seconds=0.1)
    assert profile.to_dict()["gpu_timing"]["method"] == tuning.to_dict()["clock"] == "host clock"
    assert "host's clock" in str(profile) and "host's clock" in str(tuning)
    assert tuning.before_ms > 0 and all(kernel["gpu_ms"] > 0 for kernel in profile.to_dict()["kernels"])
