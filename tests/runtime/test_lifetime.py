"""Memory stays bounded and comes back, and no mishap ends the interpreter."""

import gc
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from chromium import swiftshader
from folders import HELPERS
from native_objects import native_objects
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from serving_models import DENSE, FEEDS, PICTURES

import anygpu
from anygpu.api.tensors import execution
from anygpu.runtime import gpu
from anygpu.runtime.drivers.base import Buffer
from anygpu.runtime.engine import gpu_engine

pytestmark = pytest.mark.slow


def held():
    gc.collect()
    return sum(x.size for x in gc.get_objects() if type(x) is Buffer)


def alive():
    counts = native_objects(gpu.open_gpu(anygpu.devices()[0]))
    return sum(counts.get(kind, 0) for kind in ("buffers", "bindGroups", "commandBuffers", "hostMemory"))


@pytest.fixture(autouse=True)
def open_device(default_library):
    """It keeps small buffers of its own."""
    anygpu.load(PICTURES, "webgpu").run(FEEDS[PICTURES](0))
    np.asarray(anygpu.tensor(floats(1000), device="webgpu") + 1)


MISHAPS = ("lost_device", "fork", "interrupts", "exit_with_work_under_way", "interrupted_batches")


@pytest.mark.parametrize(
    ("mishap", "backend"),
    [(name, library) for library in ("dawn", "wgpu") for name in MISHAPS]
    + [(name, "opengl") for name in ("fork", "interrupts", "exit_with_work_under_way")],
)
def test_the_interpreter_survives(mishap, backend, tmp_path):
    assert_survives(mishap, backend, tmp_path)


@pytest.mark.parametrize("backend", [pytest.param("dawn", marks=pytest.mark.browser), "wgpu"])
def test_the_interpreter_survives_a_lack_of_memory(backend, tmp_path):
    """lavapipe 26 does not report a failed allocation, and then crashes. So each library gets another driver."""
    others = swiftshader() if backend == "dawn" else {"VK_ADD_DRIVER_FILES": ""}
    assert_survives("out_of_memory", backend, tmp_path, **others)


def assert_survives(mishap, backend, folder, **variables):
    command = [sys.executable, HELPERS / "mishaps.py", mishap, backend]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200, cwd=folder, env=os.environ | variables)
    assert ended.returncode == 0 and "Exception ignored" not in ended.stderr, ended.stderr[-3000:]


def test_close_gives_every_buffer_back_and_a_closed_model_says_so():
    before, feeds = alive(), FEEDS[DENSE](0)
    for _ in range(2):
        with anygpu.load(DENSE, device="webgpu") as model:
            assert_same(list(model.run(feeds).values()), run_onnxruntime(DENSE, feeds))
            assert alive() > before
        assert alive() == before
    model.close()
    for use in (model.run, model.profile, model.statistics, lambda feeds: model.map([feeds])):
        with pytest.raises(anygpu.DeviceError, match="closed"):
            use(feeds)


def test_so_does_forgetting_a_model_or_a_function():
    before = alive()
    model = anygpu.load(DENSE, device="webgpu")
    doubled = anygpu.jit(lambda x, model=model: model(x) * 2)
    doubled(model(floats(2, 8))[:, :8])
    assert alive() > before
    del model, doubled
    assert alive() == before


def test_runs_over_many_shapes_and_loads_leave_nothing_behind():
    model, inputs = anygpu.load(DENSE, "webgpu"), [floats(rows, 8) for rows in range(1, 201)]

    def work():
        for x in inputs:
            model(x)
        for _ in range(20):
            with anygpu.load(PICTURES, "webgpu") as other:
                other.run(FEEDS[PICTURES](0))
        return (held(), alive()), tracemalloc.get_traced_memory()[0]

    work(), work()
    tracemalloc.start()
    try:
        before, after = work(), work()
    finally:
        tracemalloc.stop()
    assert after[0] == before[0] and after[1] - before[1] < 50_000


def test_plans_and_their_buffers_are_limited(monkeypatch):
    monkeypatch.setattr(gpu_engine, "POOLED_BYTES", 1 << 20)
    monkeypatch.setattr(gpu_engine, "_MOST_PLANS", 8)
    monkeypatch.setattr(gpu, "_MOST_PIPELINES", 4)
    monkeypatch.setattr(device := gpu.open_gpu(anygpu.devices()[0]), "_pipelines", {})
    nodes = [node("Expand", "x shape", "y")]
    model, before = anygpu.load(build(nodes, {"x": floats(1), "shape": (np.int64, [1])}, ["y"]), "webgpu"), held()
    for size in [*range(50_000, 50_012), *range(50_011, 50_003, -1)]:
        assert_same([model([2.0], [size])], [np.full(size, 2, np.float32)])
        assert held() - before < (1 << 20) + 410_000
    assert len(model._open()[1]._variants) == 8 and len(device._pipelines) == 4


def test_so_are_the_buffers_of_eager_tensors(monkeypatch):
    monkeypatch.setattr(execution, "POOLED_BYTES", 1 << 20)
    x = anygpu.tensor(floats(50_000), device="webgpu")
    np.asarray(x + x)
    before = held()
    for function in [np.sin, np.cos, np.tanh, np.abs, np.floor, np.ceil] * 2:
        assert_same(
            [np.asarray(getattr(anygpu.ops, function.__name__.replace("absolute", "abs"))(x))],
            [function(floats(50_000))],
        )
        assert held() - before < (1 << 20) + 410_000
