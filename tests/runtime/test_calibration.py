"""Calibration: its measurement, its file, and the kernels that follow from it."""

import dataclasses
import json
import random

import numpy as np
import pytest
from onnx_models import Stored, floats, single_operator

import anygpu
from anygpu.codegen.target import GPU_CLASSES, GpuClass, Target
from anygpu.plan.pacing import Speed
from anygpu.runtime import calibration, select
from anygpu.runtime.gpu import open_gpu

SMALL = Speed(7, 1.1e12, 45e9)


@pytest.fixture
def card(tmp_path, monkeypatch):
    """The best adapter, taken for hardware, in a process that knows nothing of it yet."""
    monkeypatch.setenv("ANYGPU_CACHE", str(tmp_path))
    monkeypatch.delenv(calibration.VARIABLE, raising=False)
    monkeypatch.setattr(calibration, "_known", {})
    return open_gpu(dataclasses.replace(select("webgpu"), name="Intel(R) Iris(R) Xe", vendor="Intel", is_hardware=True))


@pytest.fixture
def measured(monkeypatch):
    calls = []
    monkeypatch.setattr(calibration, "measure", lambda gpu: calls.append(gpu) or SMALL)
    return calls


def in_new_process(gpu):
    calibration._known.clear()
    return calibration.calibration(gpu)


def test_an_adapter_is_measured_once_and_its_models_get_kernels_for_it(card, measured, tmp_path):
    model, feeds = single_operator("MatMul", floats(9, 70), Stored(floats(70, 12)))
    for _ in range(2):
        calibration._known.clear()
        with anygpu.load(model, card.description) as loaded:
            np.testing.assert_allclose(loaded(feeds["x0"]), feeds["x0"] @ floats(70, 12), atol=1e-4)
            assert (loaded._open()[1].target.units, loaded._open()[1].target.registers) == (8, 128)
    assert len(measured) == 1
    (path,) = (tmp_path / "devices").iterdir()
    assert json.loads(path.read_text())["version"] == 1 and path.name.endswith(".v1.json")


def test_a_new_driver_is_measured_again(card, measured, monkeypatch):
    in_new_process(card)
    monkeypatch.setattr(card, "description", dataclasses.replace(card.description, driver="newer"))
    assert in_new_process(card).origin == "measured" and len(measured) == 2


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\xfe", b"[]", b"7", b"[" * 9999, {"version": 2}, {"adapter": ["other"]}]
    + [{"units": x} for x in (0, -1, 10**9, None, "many", float("inf"), [])]
    + [{rate: x} for rate in ("flops_per_s", "bytes_per_s") for x in (0, float("nan"), 1e300, 10**400)],
    ids=lambda damage: str(damage)[:30],
)
def test_a_damaged_file_is_replaced(card, measured, tmp_path, damage):
    in_new_process(card)
    (path,) = (tmp_path / "devices").iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage if isinstance(damage, bytes) else json.dumps(json.loads(whole) | damage).encode())
    assert in_new_process(card).gpu.speed == SMALL
    assert len(measured) == 2 and path.read_bytes() == whole


def test_a_folder_that_takes_no_file_is_harmless(card, measured, tmp_path):
    (tmp_path / "devices").write_text("a file")
    assert in_new_process(card).gpu.speed == calibration.calibration(card).gpu.speed == SMALL
    assert len(measured) == 1
    (tmp_path / "devices").unlink()
    calibration._path(card.description).mkdir(parents=True)
    assert in_new_process(card).gpu.speed == SMALL and len(list((tmp_path / "devices").iterdir())) == 1


def simulate(monkeypatch, card, speed, launch, noise):
    """Times come from a GPU whose units each take one workgroup at a time. Gives a list that adds up its seconds."""
    turns, spent, write = [0], [], card.driver.write
    monkeypatch.setattr(card.driver, "write", lambda *given: turns.append(int(given[2][0])) or write(*given))
    computing = card.pipelines([(calibration._COMPUTING, calibration._LAYOUT)])[0]

    def seconds(call):
        workgroups = call.grid[0] * call.grid[1]
        if call.pipeline is not computing:
            return 2 * 16 * 256 * workgroups / speed.bytes_per_s
        return -(-workgroups // speed.units) * 2 * 128 * 256 * turns[-1] * speed.units / speed.flops_per_s

    def time_groups(gpu, groups):
        spent.extend(times := [(launch + seconds(call)) * noise() for (call,) in groups])
        return times

    monkeypatch.setattr(calibration, "time_groups", time_groups)
    return spent


@pytest.mark.parametrize("launch", [3e-6, 2e-4], ids=["timestamps", "host clock"])
@pytest.mark.parametrize("name", GPU_CLASSES)
def test_the_measurement_finds_a_simulated_gpu_through_noise(card, monkeypatch, name, launch):
    gpu, rng = GPU_CLASSES[name], random.Random(0)
    # Now and then, another process takes a turn.
    spent = simulate(monkeypatch, card, gpu.speed, launch, lambda: rng.uniform(1, 1.05) * (1 + (rng.random() < 0.1)))
    found = calibration.measure(card)
    np.testing.assert_allclose(found[:2], gpu.speed[:2], rtol=0.2)
    assert Target().suited_to(gpu._replace(speed=found)) == Target().suited_to(gpu)
    assert max(spent) < 0.1 and sum(spent) < (0.06 if launch < 1e-5 else 0.4)


def test_a_clock_that_stands_still_leaves_the_vendors_class(card, monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "time_groups", lambda gpu, groups: [0.0] * len(groups))
    found = calibration.calibration(card)
    assert found.gpu == GPU_CLASSES[calibration.guessed_class(card.description)] and "assumed" in found.origin
    assert not (tmp_path / "devices").exists()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["dawn", "wgpu", "no timestamps"])
def test_the_shaders_run_and_give_figures(where, browser_limits):
    speed = calibration.measure(open_gpu(browser_limits if where == "no timestamps" else select(where)))
    # The host's clock may be too disturbed to give any, and then the vendor's class is used.
    assert (speed is None and where == "no timestamps") or min(speed) >= 1


@pytest.mark.parametrize(
    ("name", "binding", "wanted"),
    [
        ("NVIDIA H100 80GB HBM3", 1 << 31, "server"),
        ("NVIDIA GeForce RTX 4060 Laptop GPU", 1 << 31, "desktop"),
        ("AMD Radeon RX 7800 XT", 1 << 31, "desktop"),
        ("Intel(R) Arc(TM) A770 Graphics", 1 << 31, "desktop"),
        ("AMD Radeon(TM) Graphics", 1 << 31, "laptop"),
        ("AMD Radeon 780M", 1 << 31, "laptop"),
        ("Intel(R) UHD Graphics 620", 1 << 30, "laptop"),
        ("Apple M2", 1 << 31, "laptop"),
        ("Mali-G78", 1 << 31, "phone"),
        ("Adreno (TM) 740", 1 << 27, "phone"),
        ("Unheard of", 1 << 27, "phone"),
    ],
)
def test_classes_by_vendor_and_limits(name, binding, wanted):
    device = anygpu.Device(0, name, "", "", "Vulkan", True, limits={"max-storage-buffer-binding-size": binding})
    assert calibration.guessed_class(device) == wanted


def test_the_variable_takes_the_place_of_measuring(card, measured, monkeypatch):
    monkeypatch.setenv(calibration.VARIABLE, "Phone")
    assert calibration.calibration(card).gpu == GPU_CLASSES["phone"] and not measured
    monkeypatch.setenv(calibration.VARIABLE, "toaster")
    with pytest.raises(anygpu.InputError, match=r"ANYGPU_GPU_CLASS is .toaster.*server, desktop, laptop, phone"):
        anygpu.load(single_operator("Neg", floats(3))[0], card.description)


def test_the_fitted_cards_keep_their_kernels_at_any_clock():
    rng = random.Random(0)
    for _ in range(200):
        flops, bandwidth = rng.uniform(0.2, 1.15) * 60e12, rng.uniform(1.3e12, 4.5e12)
        assert Target().suited_to(GpuClass(Speed(rng.randint(100, 170), flops, bandwidth), 256)) == Target()
