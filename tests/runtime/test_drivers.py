"""The driver interface, and what each driver knows of its library. test_lifetime.py has loss, fork and exit."""

import contextlib
import gc
import itertools
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from native_objects import native_objects
from onnx_models import assert_same, run_onnxruntime
from serving_models import FEEDS, PICTURES

import anygpu
from anygpu.plan import Layout
from anygpu.runtime import select
from anygpu.runtime.drivers import dawn, dawn_driver, native, wgpu
from anygpu.runtime.drivers.base import Binding, Call, Copy
from anygpu.runtime.gpu import Gpu, open_gpu
from anygpu.runtime.staging import Staging, download

COUNT = """
@group(0) @binding(0) var<storage, read_write> counts: array<i32>;
@compute @workgroup_size(1) fn main(@builtin(workgroup_id) at: vec3u) { counts[at.z] += 1; }
"""
LAYOUT = Layout(0, 1, False)


@pytest.fixture(params=["dawn", "dawn without host memory", "wgpu", "opengl"])
def gpu(request, monkeypatch):
    if request.param != "dawn without host memory":
        return open_gpu(select(request.param))
    monkeypatch.setattr(dawn, "SHARING_HOST_MEMORY", ())
    return Gpu(select("dawn"))


def counting(gpu):
    """A buffer, and a call that adds 1 to a word of it for each layer."""
    buffer, driver = gpu.allocate(16), gpu.driver
    group = driver.create_bind_group(LAYOUT, [Binding(buffer, 0, 16)])
    return buffer, Call(driver.create_pipeline(COUNT, LAYOUT), group, (1, 1))


def test_writes_calls_and_copies_take_effect_in_order(gpu):
    (buffer, call), other = counting(gpu), gpu.allocate(16)
    recording = gpu.driver.record([call, Copy(buffer, 0, other, 0, 16), call], layers=3)
    gpu.driver.write(buffer, 4, np.int32([10]))
    gpu.driver.submit(recording)
    assert [download(gpu, x, 16).view(np.int32).tolist() for x in (other, buffer)] == [[1, 11, 1, 0], [2, 12, 2, 0]]


def test_a_recording_that_is_never_submitted_is_freed(gpu):
    before = native_objects(gpu)
    gpu.driver.record([counting(gpu)[1]])
    assert native_objects(gpu) == before


@pytest.mark.parametrize("gpu", ["wgpu", "opengl"], indirect=True)
def test_what_is_finished_is_submitted_despite_ctrl_c(gpu):
    def interrupt(frame, event, argument):
        if event == "c_return" and argument.__name__ == "extend":
            raise KeyboardInterrupt

    buffer, call = counting(gpu)
    download(gpu, buffer, 4)
    before = native_objects(gpu)
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        gpu.driver.submit(gpu.driver.record([call]))
    assert download(gpu, buffer, 4).view(np.int32) == 1 and native_objects(gpu) == before


def test_the_host_writes_and_reads_through_staging_buffers(gpu):
    (buffer, call), driver = counting(gpu), gpu.driver
    with gpu.in_use():
        up, down = Staging(gpu, 16, upload=True), Staging(gpu, 16, upload=False)
        for number in range(3):
            up.wait().view(np.int32)[:] = number
            up.release()
            driver.submit(driver.record([Copy(up.buffer, 0, buffer, 0, 16), call, Copy(buffer, 0, down.buffer, 0, 16)]))
            up.request(), down.request()
            assert down.wait().view(np.int32).tolist() == [number + 1, number, number, number]
            down.release()


@pytest.mark.parametrize("gpu", ["dawn"], indirect=True)
def test_a_run_in_several_submissions_is_whole_or_absent_after_ctrl_c(gpu):
    def interrupt(frame, event, argument):
        # Python takes a signal after a built-in's call, never before it.
        if event != "c_call" and next(events) == moment:
            raise KeyboardInterrupt

    buffer, call = counting(gpu)
    for moment in range(30):  # noqa: B007
        recording, events = gpu.driver.record([call] * 200), itertools.count()
        assert len(recording) > 2
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            gpu.driver.submit(recording)
            sys.setprofile(None)
        assert (count := download(gpu, buffer, 4).view(np.int32)) % 200 == 0
    assert count > 0


def test_dawn_does_without_host_memory_that_is_refused(monkeypatch):
    def refuse(*arguments):
        raise OSError

    assert Staging(open_gpu(select("dawn")), 16, upload=False).buffer.memory is not None
    monkeypatch.setattr(dawn_driver.mmap, "mmap", refuse)
    gpu = Gpu(select("dawn"))
    assert download(gpu, gpu.upload(np.int32([7]), 4), 4).view(np.int32) == 7
    assert gpu.spare_staging[0].buffer.memory is None


@pytest.mark.parametrize(
    ("backend", "description", "names"),
    [
        ("Vulkan", "NVIDIA: 580.95.05 580.95.5.0", ("NVIDIA", "580.95.05")),
        ("Vulkan", "radv: Mesa 25.0.7", ("radv", "Mesa 25.0.7")),
        ("Vulkan", "llvmpipe: Mesa 26.2.3 (LLVM 23.1.1)", ("llvmpipe", "Mesa 26.2.3 (LLVM 23.1.1)")),
        ("D3D12", "D3D12 driver version 32.0.15.6094", ("32.0.15.6094", "")),
        ("Metal", "Metal driver on macOS Version 15.1 (Build 24B83)", ("", "")),
    ],
)
def test_dawn_names_drivers_as_wgpu_does(backend, description, names):
    assert dawn.driver_names(backend, description) == names


def test_mistakes_raise_and_leave_the_device_usable(gpu):
    buffer, call = counting(gpu)
    with pytest.raises(anygpu.DeviceError, match="failed"):
        gpu.driver.submit(gpu.driver.record([Copy(buffer, 0, gpu.allocate(4), 0, 16)]))
    with pytest.raises(anygpu.DeviceError, match="failed"):
        gpu.driver.create_pipeline("fn main(", LAYOUT)
    gpu.driver.submit(gpu.driver.record([call]))
    assert download(gpu, buffer, 4).view(np.int32) == 1 and not gpu.has_failed


def test_ctrl_c_in_a_callback_arrives_and_so_does_the_news(gpu):
    def interrupt(frame, event, argument):
        if frame.f_code is native.on_news.__code__:
            raise KeyboardInterrupt

    answers, buffer = [], gpu.driver.create_staging_buffer(4, for_writing=False)
    gpu.driver.map(buffer, False, answers.append)
    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        gpu.driver.poll(wait=True)
    gpu.driver.poll()
    assert answers == [True]


@pytest.mark.parametrize("library", ["dawn", "wgpu"])
def test_a_steady_run_has_no_finalizer_to_drop_a_ctrl_c(library):
    model, feeds, called = anygpu.load(PICTURES, library), FEEDS[PICTURES](0), set()
    model.run(feeds), gc.collect()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code.co_name))
    model.run(feeds)
    sys.setprofile(None)
    assert "submit" in called and not called & {"_free", "__del__"}


@pytest.mark.parametrize(("version", "is_listed"), [("3.3.0 NVIDIA", False), ("4.5 Mesa", True), ("OpenGL ES", True)])
def test_opengl_needs_compute_shaders(version, is_listed):
    info, limits = {"description": version, "backend_type": "OpenGL"}, {"max-storage-buffers-per-shader-stage": 8}
    assert wgpu._can_compute(SimpleNamespace(info=info, limits=limits)) == is_listed


def test_a_driver_may_forbid_recording_ahead(monkeypatch):
    model, feeds = anygpu.load(PICTURES, "webgpu"), FEEDS[PICTURES](0)
    driver, recordings = open_gpu(model.device).driver, []
    record = driver.record
    monkeypatch.setattr(driver, "records_ahead", False)
    monkeypatch.setattr(driver, "record", lambda *given: recordings.append(None) or record(*given))
    for _ in range(3):
        assert_same(list(model.run(feeds).values()), run_onnxruntime(PICTURES, feeds))
    assert len(recordings) == 3


def test_a_wait_ends_when_a_driver_reports_a_loss_and_never_answers(monkeypatch):
    gpu = Gpu(select("webgpu"))
    monkeypatch.setattr(gpu.driver, "map", lambda *request: None)
    staging = Staging(gpu, 16, upload=True)
    threading.Timer(0.01, gpu.driver.loss).start()
    with gpu.in_use(), pytest.raises(anygpu.DeviceError, match="was lost"):
        staging.wait()
    assert gpu.has_failed
