""".pt2 files and ExportedPrograms in `load`."""

import collections
import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_cases import CASES, Lambda, assert_same, r

import anygpu
from anygpu.tools.cli import main

pytestmark = pytest.mark.slow
Dim = torch.export.Dim
GRAPH = "models/model.json"


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, X, extra, flag=False):
        self.calls += 1
        y = self.tied(self.first(X).relu_()).clamp(max=float("inf")) * torch.tensor(2.0)
        with torch.no_grad():
            y = y + extra["twice"].mean() if X.shape[1] % 2 == 0 else -y
        return {"y": y, "more": [y.sum(1), None, self.calls + flag]}


def feeds(batch, length=6):
    return {"X": r(batch, length, 4), "extra.twice": r(2 * batch)}


def called(module, given):
    with torch.no_grad():
        found = module(given["X"], {"twice": given["extra.twice"]}, flag=True)
    return {"y": found["y"], "more.0": found["more"][0], "more.2": found["more"][2]}


@pytest.fixture(scope="module")
def program():
    torch.manual_seed(0)
    batch = Dim("batch", max=8)
    shapes = {"X": {0: batch, 1: Dim.AUTO}, "extra": {"twice": {0: 2 * batch}}, "flag": None}
    return torch.export.export(Net(), (r(2, 6, 4), {"twice": r(4)}), {"flag": True}, dynamic_shapes=shapes)


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return file.getvalue()


def edited(data, changes):
    """Each change is a function of a file's bytes, by the end of its name."""
    source, file = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            change = next((x for end, x in changes.items() if name.endswith(end)), bytes)
            archive.writestr(name, change(source.read(name)))
    return file.getvalue()


@pytest.mark.parametrize("form", ["object", "file", "decomposed file"])
def test_a_program_keeps_its_names_its_state_and_its_conditions(program, form, tmp_path):
    source = program
    if form != "object":
        (source := tmp_path / "model.bin").write_bytes(
            saved(program if form == "file" else program.run_decompositions())
        )
    model, module = anygpu.load(source, "webgpu"), Net()
    module.load_state_dict(program.state_dict)
    assert [x.name for x in (*model.inputs, *model.outputs)] == ["X", "extra.twice", "y", "more.0", "more.2"]
    for given in (feeds(2), feeds(1), feeds(5, 4)):
        assert_same({name: torch.from_numpy(x) for name, x in model.run(given).items()}, called(module, given))
    model.reset()
    assert model.run(feeds(2))["more.2"] == 2
    for wrong, words in (
        (feeds(9), "at most 8"),
        (feeds(2, 5), "% 2"),
        ({**feeds(2), "extra.twice": r(6)}, "calls for 4"),
    ):
        with pytest.raises(anygpu.InputError, match=words):
            model.run(wrong)


@pytest.mark.parametrize("name", ["control", "sizes from data", "writes", "creation"])
def test_stored_graphs_match_pytorch(name):
    """tests/long has the others."""
    function, inputs = CASES[name]
    found = anygpu.load(saved(torch.export.export(Lambda(function), x := inputs(6))), "numpy")(*x)
    assert_same(list(map(torch.from_numpy, found)), [y for y in function(*x) if isinstance(y, torch.Tensor)])


def test_outputs_can_be_chosen_and_a_changed_input_is_one_of_them():
    program = torch.export.export(Lambda(lambda x: (x.mul_(2) + 1, x.lgamma())), (r(3),))
    model = anygpu.load(program, "numpy", outputs=["inputs_0.updated", "output_0"])
    given = np.float32([1, 2, 3])
    assert [x.tolist() for x in model(given)] == [[2, 4, 6], [3, 5, 7]]
    assert given.tolist() == [1, 2, 3]
    with pytest.raises(anygpu.InputError, match='Did you mean "output_'):
        anygpu.load(program, "numpy", outputs=["output"])


def test_inspect_describes_a_file(program, tmp_path, capsys):
    (path := tmp_path / "net.pt2").write_bytes(saved(program))
    with pytest.raises(SystemExit, match="0"):
        main(["inspect", str(path)])
    shown = capsys.readouterr().out
    assert "pytorch" in shown and "extra.twice" in shown and "linear" in shown


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_in_a_file_is_run(program, tmp_path):
    """`torch.export.load` would run each of these."""
    mark, data = tmp_path / "mark", saved(program)
    code = f"__import__('pathlib').Path({str(mark)!r}).touch()"
    torch.save(Touch(mark), payload := io.BytesIO())

    def in_json(change):
        def changed(text):
            change(stored := json.loads(text))
            return json.dumps(stored)

        return changed

    def in_size(stored):
        stored["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = code

    def target(name):
        return {GRAPH: in_json(lambda stored: stored["graph_module"]["graph"]["nodes"][-1].update(target=name))}

    pickled = in_json(lambda stored: stored["config"]["first.bias"].update(use_pickle=True))
    refused = [
        ({"weights_config.json": pickled, "weight_1": lambda _: payload.getvalue()}, "pickled object"),
        ({GRAPH: in_json(in_size)}, "cannot read"),
        ({GRAPH: in_json(lambda stored: stored.update(guards_code=[code]))}, "cannot read"),
        (target("torch.load"), "operator torch.load"),
        (target("torch.ops.aten.from_file.default"), "operator aten.from_file"),
        (target("torch.ops.aten.save.default"), "operator aten.save"),
    ]
    for changes, words in refused:
        with pytest.raises(anygpu.UnsupportedError, match=words):
            anygpu.load(edited(data, changes), "numpy").run(feeds(2))
    with zipfile.ZipFile(old := io.BytesIO(data), "a") as archive:
        archive.writestr(archive.namelist()[0].partition("/")[0] + "/data/weights/model.pt", payload.getvalue())
    with pytest.raises(anygpu.UnsupportedError, match="pickled objects"):
        anygpu.load(old.getvalue(), "numpy")
    # The example inputs are a pickle too, and are never opened.
    model = anygpu.load(edited(data, {"sample_inputs/model.pt": lambda _: pickle.dumps(Touch(mark))}), "numpy")
    assert model.run(feeds(2))["y"].shape == (2, 6, 4)
    assert not mark.exists()


def test_weights_pickled_by_earlier_releases_of_pytorch_are_read(program):
    source, file = zipfile.ZipFile(io.BytesIO(saved(program))), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            "serialized_exported_program.json", source.read(next(x for x in source.namelist() if x.endswith(GRAPH)))
        )
        for name, tensors in (("state_dict", program.state_dict), ("constants", program.constants)):
            torch.save(collections.OrderedDict(tensors), stored := io.BytesIO())
            archive.writestr(f"serialized_{name}.pt", stored.getvalue())
    given = feeds(2)
    old, new = (anygpu.load(source, "numpy").run(given)["y"] for source in (file.getvalue(), program))
    np.testing.assert_array_equal(old, new)


def test_other_and_damaged_files_get_a_reason(program, tmp_path):
    data, path = saved(program), tmp_path / "model.pt2"
    torch.save(Net().state_dict(), checkpoint := io.BytesIO())
    cases = [
        (checkpoint.getvalue(), "from_torch"),
        (data[: len(data) // 2], "damaged"),
        (edited(data, {GRAPH: lambda text: text[:-9]}), "damaged"),
        (edited(data, {"weight_0": lambda values: values[:8]}), "damaged"),
        (edited(data, {"weight_0": lambda values: b""}), "has no values"),
    ]
    for content, words in cases:
        path.write_bytes(content)
        with pytest.raises(anygpu.ModelError, match=words):
            anygpu.load(path, "numpy")
