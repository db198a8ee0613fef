"""The Predictor on batches of columns, and the card that it picks. test_ray.py has it in a real Ray."""

import dataclasses
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import HEADER
from command_line import command as command
from tflite_graph_cases import running_sum
from tflite_models import build, packed

import anygpu
from anygpu import Device, DeviceError, InputError, Predictor
from anygpu.tools.workers import cards, nvidia
from anygpu.tools.workers.cards import Card, vulkan_cards

X = np.arange(15, dtype=np.float32).reshape(5, 3) - 4


def model(text):
    return onnx.parser.parse_model(HEADER + text).SerializeToString()


def negation(shape):
    return model(f"negate (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}")


def ragged(*rows):
    return np.fromiter((np.array(row, np.float32) for row in rows), object)


@pytest.mark.parametrize(
    ("shape", "batch_size", "column"),
    [
        ("n, 3", None, X),
        ("n, 3", 2, X),
        ("n, 3", 1, X),
        ("1, 3", None, X),
        ("4, 3", None, X),
        ("3", None, X),
        ("1, 3", None, X[:, None]),
        ("n, 3", None, ragged(*X)),
        ("n, 3", None, X.tolist()),
    ],
)
def test_any_batch_size_serves(device, shape, batch_size, column):
    names = np.array(list("abcde"), object)
    batch = Predictor(negation(shape), device, batch_size=batch_size)({"x": column, "name": names})
    assert list(batch) == ["x", "name", "y"] and batch["name"] is names
    np.testing.assert_array_equal(batch["y"], -np.stack(column).astype(np.float32), strict=True)


def test_rows_may_differ_in_shape():
    batch = Predictor(negation("n, length"), "numpy")({"x": ragged([1], [2, 3])})
    assert [row.tolist() for row in batch["y"]] == [[-1], [-2, -3]]


def test_an_output_with_no_batch_axis_is_a_rows_whole_value():
    text = """find (float[n, 3] x) => (int64[count, 2] y) { found = NonZero(x)  y = Transpose(found) }"""
    rows = np.array([[0, 1, 0], [1, 0, 1]], np.float32)
    one_by_one = Predictor(model(text), "numpy", batch_size=1)
    assert [row.tolist() for row in one_by_one({"x": rows})["y"]] == [[[0, 1]], [[0, 0], [0, 2]]]
    assert one_by_one({"x": rows[:1]})["y"].tolist() == [[[0, 1]]]
    with pytest.raises(InputError, match="batch_size=1"):
        Predictor(model(text), "numpy")({"x": rows})


def test_no_row_sees_the_state_of_another():
    predictor, row = Predictor(packed(build(*running_sum())), "numpy"), np.ones(4, np.float32)
    first, second = (predictor.model(row).tolist() for _ in range(2))
    assert first != second
    assert predictor({"x": [row] * 3})[predictor.model.outputs[0].name].tolist() == [first] * 3


def test_columns_can_be_named_and_dropped():
    import pandas

    predictor = Predictor(negation("n, 3"), "numpy", columns={"x": "points"}, drop_inputs=True)
    batch = predictor(pandas.DataFrame({"points": list(X), "id": range(5)}))
    assert {name: column.tolist() for name, column in batch.items()} == {"id": [0, 1, 2, 3, 4], "y": (-X).tolist()}
    assert predictor({"points": X[:0]})["y"].size == 0


def test_it_loads_late_and_pickles_after_use(command, monkeypatch):
    predictor = Predictor("later.onnx", "webgpu")
    Path("later.onnx").write_bytes(negation("n, 3"))
    loaded = predictor.model
    copy = pickle.loads(pickle.dumps(predictor))
    predictor.close()
    assert "closed" in repr(loaded)
    monkeypatch.chdir("/")
    assert copy({"x": X})["y"].tolist() == predictor({"x": X})["y"].tolist() == (-X).tolist()


@pytest.mark.parametrize(
    ("arguments", "batch", "message"),
    [
        ({}, {"z": X}, 'no column "x"'),
        ({"columns": {"z": "x"}}, {"x": X}, 'no input "z"'),
        ({"batch_size": 0}, {"x": X}, "at least 1"),
        ({}, X, "dict of columns"),
        ({}, {"x": [X[0], None]}, "missing"),
        ({}, {"x": X[:, :2]}, "has shape"),
    ],
)
def test_bad_batches_are_explained(arguments, batch, message):
    with pytest.raises(InputError, match=message):
        Predictor(negation("n, 3"), "numpy", **arguments)(batch)


NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086


def card(name, letter, bus, vendor=NVIDIA, kind="discrete"):
    return Card(name, vendor, kind, "-".join(letter * width for width in (8, 4, 4, 4, 12)), f"0:{bus:02x}:00.0")


BUILT_IN = card("Iris", "0", 0, INTEL, "integrated")
SERVER = [BUILT_IN, card("A100", "a", 7), card("T4", "b", 1), card("A100", "c", 3)]


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have these cards, discrete ones first, and each again for OpenGL. Only wgpu lists the `hidden`."""

    def make(listed, cuda="", nvml="", hidden=(), backends=("Vulkan", "OpenGL")):
        listed = [dataclasses.replace(one, uuid=None, pci=None) if one in hidden else one for one in listed]
        pairs = [(one, backend) for backend in backends for one in sorted(listed, key=lambda one: one.kind)]
        adapters = [
            Device(
                at, one.name, "", (one.uuid or "?")[0], backend, True, uuid=one.uuid if backend == "Vulkan" else None
            )
            for at, (one, backend) in enumerate(pairs)
        ]
        twins = [dataclasses.replace(device, library="wgpu") for device in adapters]
        monkeypatch.setattr(cards, "devices", lambda: adapters)
        monkeypatch.setattr(cards, "each_device", {"wgpu": twins, "dawn": []}.get)
        monkeypatch.setattr(cards, "vulkan_cards", lambda: listed if "Vulkan" in backends else [])
        for name, order in (("cuda_uuid", cuda), ("nvml_uuid", nvml)):
            uuids = {str(at): card("", letter, 0).uuid for at, letter in enumerate(order)}
            monkeypatch.setattr(nvidia, name, uuids.get)

    return make


def picked(*gpu_ids):
    devices = [cards.worker_device(None, [gpu_id]) for gpu_id in gpu_ids]
    assert all(device.backend != "OpenGL" for device in devices)
    return "".join(device.driver for device in devices)


def test_ids_lead_to_cards_in_cudas_order(machine):
    machine(SERVER, cuda="cab", nvml="bca")
    assert picked("0", "1", "2", "GPU-CCCC", f"GPU-{SERVER[2].uuid}") == "cabcb"
    machine(SERVER, nvml="bca")
    assert picked("0", "1", "2") == "bca"


def test_naming_a_library_leaves_the_card_to_ray(machine):
    machine(SERVER, cuda="cab")
    device = cards.worker_device("wgpu", ["0"])
    assert (device.driver, device.library) == ("c", "wgpu")
    with pytest.raises(DeviceError, match="dawn does not list"):
        cards.worker_device("dawn", ["0"])


def test_without_a_driver_to_ask_cards_go_by_pci_address(machine):
    machine([BUILT_IN, card("Radeon", "a", 9, AMD), card("Radeon", "b", 2, AMD)])
    with pytest.warns(anygpu.AnygpuWarning, match="PCI address"):
        assert picked("0", "1") == "ba"
    machine([card("M3", "a", 0)], backends=["Metal"])
    assert picked("0") == "a"


@pytest.mark.parametrize(
    ("listed", "settings", "gpu_ids", "message"),
    [
        (SERVER, {"cuda": "abc"}, [], "num_gpus"),
        (SERVER, {"cuda": "d"}, ["0"], "0 cards with its UUID"),
        (SERVER, {"cuda": "abc"}, ["3"], "lists only 3"),
        (SERVER, {"cuda": "abc"}, ["MIG-aaaa"], "MIG slice"),
        (SERVER, {"cuda": "abc", "hidden": [SERVER[1]]}, ["0"], "0 cards with its UUID"),
        (SERVER, {"hidden": [SERVER[1]]}, ["1"], "cannot be matched"),
        (SERVER, {"hidden": SERVER}, [], "num_gpus"),
        (SERVER, {"backends": ["D3D12"]}, ["0"], "only Vulkan"),
        ([SERVER[1], card("Radeon", "b", 2, AMD)], {}, ["0"], "no order"),
        ([SERVER[1]], {}, ["1"], "lists only 1"),
        ([], {}, ["0"], "no hardware adapter"),
    ],
)
def test_a_card_that_cannot_be_found_is_an_error(machine, listed, settings, gpu_ids, message):
    machine(listed, **settings)
    with pytest.raises(DeviceError, match=message):
        cards.worker_device(None, gpu_ids)


def test_a_named_device_or_an_only_card_needs_no_id(machine):
    machine(SERVER, cuda="abc")
    assert [cards.worker_device(choice, ["1"]) for choice in ("numpy", 0, "T4")] == ["numpy", 0, "T4"]
    assert cards.worker_device("gpu", None) == "gpu"
    machine(SERVER[:2])
    assert cards.worker_device("gpu", []) == "gpu"


def test_the_predictor_loads_on_the_assigned_card(monkeypatch):
    adapter = anygpu.devices()[-1]
    monkeypatch.setattr(cards, "assigned_ids", lambda: ("7",))
    monkeypatch.setattr(cards, "assigned_device", {"7": adapter}.get)
    predictor = Predictor(negation("n, 3"))
    assert predictor.model.device == adapter
    assert pickle.loads(pickle.dumps(predictor)).model is predictor.model
    predictor.close()


def test_nvidias_answer_is_read_from_its_tool(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(
        f"#!{sys.executable} -S\nimport sys\nprint('GPU-{SERVER[1].uuid}')\nsys.exit('--id=1' not in sys.argv)"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert (nvidia.nvml_uuid("1"), nvidia.nvml_uuid("2"), nvidia.cuda_uuid("999")) == (SERVER[1].uuid, None, None)


def test_real_cards_have_dawns_uuids(command, dawn):
    names = sorted(device.name for device in anygpu.devices() if device.backend == "Vulkan")
    assert names and sorted(one.name for one in vulkan_cards()) == names
    report = command("devices --ray --json").json
    assert report["vulkan"][0]["uuid"] == dawn.uuid and int(dawn.uuid.replace("-", ""), 16)
    assert (report["ids"][0]["adapter"] is None) == (report["ids"][0]["error"] is not None)
    assert report["vulkan"][0]["uuid"] in command("devices --ray").out
