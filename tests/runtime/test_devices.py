"""Which library drives which adapter, and what it can do there."""

import dataclasses

import pytest

import anygpu
from anygpu.codegen.target import Target
from anygpu.plan import Feature
from anygpu.runtime import drivers, select
from anygpu.runtime.drivers.base import Adapter
from anygpu.runtime.gpu import open_gpu


@pytest.fixture
def asked(monkeypatch):
    """Pretends to have some cards, and gives the libraries that have been asked for theirs."""
    both = [("A100", "Vulkan", "DiscreteGPU")] * 2 + [("Iris", "Vulkan", "IntegratedGPU"), ("soft", "Vulkan", "CPU")]
    cards = {"dawn": both, "wgpu": [*both, ("old", "Vulkan", "DiscreteGPU"), ("Iris", "OpenGL", "IntegratedGPU")]}
    libraries = []

    def listed(library):
        libraries.append(library)
        return [
            Adapter(library, name, "", 0, str(number), backend, kind, frozenset(), {}, None)
            for number, (name, backend, kind) in enumerate(cards[library])
        ]

    monkeypatch.setattr(drivers, "_listed", listed)
    return libraries


def test_each_card_is_listed_once_for_each_backend(asked):
    listed = [f"{device.index} {device.name} {device.library}" for device in anygpu.devices()]
    assert listed == ["0 A100 dawn", "1 A100 dawn", "2 Iris dawn", "3 old wgpu", "4 Iris wgpu", "5 soft dawn"]


def test_a_card_has_one_index_in_both_libraries(asked):
    assert [(index, x.description) for index, x in drivers.adapters("wgpu")] == list(enumerate("012453"))
    assert [index for index, _ in drivers.adapters("dawn")] == [0, 1, 2, 5]
    assert select("wgpu") == dataclasses.replace(select(0), library="wgpu")


@pytest.mark.parametrize("choice", [None, "gpu", "webgpu", "dawn", 1, "iris"])
def test_dawns_hardware_is_found_without_wgpu(asked, choice):
    assert select(choice).library == "dawn" and "wgpu" not in asked


def test_a_library_with_no_adapter_is_an_error(monkeypatch):
    monkeypatch.setattr(drivers, "_listed", lambda library: [])
    with pytest.raises(anygpu.DeviceError, match="dawn lists no adapter"):
        select("dawn")


def test_dawn_is_the_default_and_gives_its_capabilities(dawn):
    target = open_gpu(dawn).target
    assert select("webgpu") == dawn and target.features == set(Feature)
    assert {shape.operands for shape in target.matrix_shapes} == {"f16", "i8", "u8"}
    assert target.subgroup_sizes[0] <= target.matrix_shape().threads <= target.subgroup_sizes[1]


def test_wgpu_and_browser_limits_have_no_subgroups_or_matrices(dawn, wgpu):
    for device, features in ((wgpu, {Feature.F16}), (dawn.with_browser_limits(), set())):
        target = open_gpu(device).target
        assert (target.features, target.matrix_shapes, target.subgroup_sizes) == (features, (), Target.subgroup_sizes)
