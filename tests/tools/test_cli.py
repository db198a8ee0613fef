"""The `anygpu` command, as a user meets it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from command_line import HEADER, ORANGE, A, B, Outcome, assert_fails, fitted, save_identity
from command_line import command as command
from onnx import TensorProto
from PIL import Image

import anygpu
from anygpu.tools.cli.classes import read_labels


def test_version(command):
    assert command("--version") == Outcome(0, f"anygpu {anygpu.__version__}\n", "")


@pytest.mark.parametrize("name", ["devices", "inspect", "run", "bench", "batch"])
def test_help(command, name):
    assert name in command("--help").out
    assert "--json" in command(f"{name} --help").out


def test_help_imports_nothing_heavy():
    words = [sys.executable, "-X", "importtime", "-m", "anygpu", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "anygpu.tools.cli.run" in imported
    assert not imported & {"onnx", "wgpu", "wgpudawn", "PIL", "huggingface_hub", "ray"}


def test_devices(command):
    expected = anygpu.devices()
    listed = command("devices --json").json
    assert [(entry["index"], entry["backend"]) for entry in listed] == [(one.index, one.backend) for one in expected]
    assert expected[0].name in command("devices").out


def test_devices_shows_libraries_and_matrix_shapes(command, dawn):
    entry, shape = command("devices --json").json[dawn.index], dawn.matrix_shapes[0]
    assert (entry["library"], entry["matrix_shapes"][0]) == ("dawn", shape._asdict())
    assert all(
        word in command("devices").out for word in ("dawn", "wgpu", f"{shape.rows}x{shape.columns}x{shape.depth}")
    )


def test_without_an_adapter_devices_says_how_to_get_one(command, monkeypatch):
    monkeypatch.setattr(anygpu, "devices", list)
    assert anygpu.runtime.driver_advice() in command("devices").out
    assert command("devices --json").json == []


def test_inspect(command):
    report = command("inspect two.onnx --json").json
    assert report["inputs"][0] == {"name": "a", "dtype": "float32", "shape": ["batch", "length"]}
    assert (report["operators"], report["unsupported"]) == ({"Sub": 1, "Neg": 1, "Relu": 1}, [])
    assert "(batch, length)" in command("inspect two.onnx").out
    assert command("inspect two.onnx --outputs inner --json").json["operators"] == {"Neg": 1}


def test_unsupported_operators_are_listed_by_inspect_and_refused_by_run(command):
    text = "odd (float[1, 3] x) => (float[1, 3] y) { t = org.example.Twist(x)  y = org.example.Shout(t) }"
    onnx.save(onnx.parser.parse_model(HEADER + text), "odd.onnx")
    lacking = command("inspect odd.onnx").out.partition("cannot run")[2]
    assert "Twist" in lacking
    assert "Shout" in lacking
    assert_fails(command("run odd.onnx a.npy -d numpy"), "Twist", "Shout")


@pytest.mark.parametrize(
    "inputs",
    ["a.npy b.npy", "b=b.npy a=a.npy", "b.npy a=a.npy", "named.npz", "plain.npz", "a=named.npz b.npy", "a.npy k=1.npy"],
)
def test_ways_to_give_inputs(command, inputs):
    np.savez("named.npz", b=B, a=A)
    np.savez("plain.npz", A, B)
    np.save("k=1.npy", B)
    assert command(f"run two.onnx {inputs} -d numpy -o out.npz").status == 0
    with np.load("out.npz") as saved:
        assert {name: array.tolist() for name, array in saved.items()} == {
            "difference": [[-3, -6, 2]],
            "relu": [[0, 5, 0]],
        }


@pytest.mark.parametrize("device", ["numpy", "webgpu", "0"])
def test_run_summarises_outputs(command, device):
    line = f"run two.onnx a.npy b.npy --device {device}"
    rows = [" ".join(row.split()) for row in command(line).out.splitlines()]
    assert "difference float32 (1, 3) -6 2 -2.333 -3 -6 2" in rows
    report = command(line, "--json").json
    assert (report["device"]["backend"] == "NumPy") == (device == "numpy")
    assert [(output["name"], output["max"]) for output in report["outputs"]] == [("difference", 2), ("relu", 5)]


def test_inner_tensors_can_be_outputs(command):
    report = command("run two.onnx a.npy -d numpy --outputs inner,relu --json").json
    assert [output["first_values"] for output in report["outputs"]] == [[-1, 5, -3], [0, 5, 0]]


@pytest.mark.parametrize(("values", "mean", "not_finite"), [([np.nan, np.inf, 2], 2, 2), ([], None, 0)])
def test_awkward_values_make_valid_json(command, values, mean, not_finite):
    save_identity(["n"])
    np.save("x.npy", np.array(values, np.float32))
    (output,) = command("run identity.onnx x.npy -d numpy --json").json["outputs"]
    assert (output["mean"], output["not_finite"]) == (mean, not_finite)
    assert ("NaN or infinite" in command("run identity.onnx x.npy -d numpy").out) == bool(not_finite)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels.txt", "ant\nbee\ncat\n"),
        ("labels.json", '["ant", "bee", "cat"]'),
        ("config.json", '{"id2label": {"2": "cat", "0": "ant", "1": "bee"}}'),
    ],
)
def test_top_classes(command, file, text):
    Path(file).write_text(text)
    line = f"run two.onnx a.npy b.npy -d numpy --outputs difference --labels {file} --top 2"
    expected = [{"index": 2, "label": "cat", "score": 2}, {"index": 0, "label": "ant", "score": -3}]
    assert command(line, "--json").json["top"] == {"difference": [expected]}
    assert [row.split() for row in command(line).out.splitlines()[-2:]] == [["cat", "2", "2"], ["ant", "0", "-3"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("words", ["ant bee cat", "café b c", "Käse Bär Größe", "piñata œuf 5€", "é è à", "0 1 m²"])
def test_labels_are_read_as_windows_saves_them(command, encoding, words):
    labels = words.split()
    texts = {"crlf.txt": "\r\n".join([*labels, ""]), "cr.txt": "\r".join(labels)}
    for file, text in {**texts, "labels.json": json.dumps(labels, ensure_ascii=False)}.items():
        Path(file).write_bytes(text.encode(encoding))
        (top,) = command(f"run two.onnx a.npy b.npy -d numpy --labels {file} --json").json["top"]["difference"]
        assert {entry["index"]: entry["label"] for entry in top} == dict(enumerate(labels))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_end_a_long_file_of_labels(tmp_path, encoding):
    (tmp_path / "labels.txt").write_text("a label\n" * 40_000 + "café\n", encoding)
    assert read_labels(str(tmp_path / "labels.txt"))[-1] == "café"


@pytest.mark.parametrize(
    ("shape", "options", "expected_shape", "channel_axis"),
    [
        ([1, 3, 4, 5], "", (1, 3, 4, 5), 1),
        (["n", 4, 5, 3], "", (1, 4, 5, 3), 3),
        ([2, 3, "h", "w"], "", (2, 3, 6, 12), 1),
        ([1, 3, 12, "w"], "", (1, 3, 12, 24), 1),
        ([3, "h", "w"], "--size 8x2", (3, 8, 2), 0),
        (["h", "w", 3], "--size 5", (5, 5, 3), 2),
        (None, "--layout NHWC", (1, 6, 12, 3), 3),
    ],
)
def test_a_picture_takes_the_inputs_shape(command, shape, options, expected_shape, channel_axis):
    save_identity(shape)
    array, note = fitted(command, f"orange.png {options}")
    assert array.shape == expected_shape
    assert np.allclose(np.moveaxis(array, channel_axis, -1), [1, 0.4, 0])
    assert "scaled to 0..1" in note


@pytest.mark.parametrize(
    ("element", "options", "pixel"),
    [
        (TensorProto.UINT8, "", ORANGE),
        (TensorProto.INT8, "", (127, -26, -128)),
        (TensorProto.FLOAT, "--range -1,1", (1, -0.2, -1)),
        (TensorProto.FLOAT, "--range 0,255 --bgr", ORANGE[::-1]),
        (TensorProto.FLOAT, "--mean 0.5,0.4,0.1 --std 0.25", (2, 0, -0.4)),
    ],
)
def test_a_picture_is_scaled(command, element, options, pixel):
    save_identity([1, 2, 2, 3], element)
    assert np.allclose(fitted(command, f"x=orange.png {options}")[0], pixel, atol=1e-6)


def test_pictures_are_turned_cropped_and_converted(command):
    save_identity([1, 1, 2, 2], TensorProto.UINT8)
    turned_half = Image.Exif()
    turned_half[0x0112] = 3
    Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)).save("turned.png", exif=turned_half)
    Image.fromarray(np.array([[0, 256], [32768, 65535]], np.uint16)).save("deep.png")
    Image.fromarray(np.array([[9, 1, 2, 9], [9, 3, 4, 9]], np.uint8)).save("wide.png")
    Image.new("RGBA", (2, 2)).save("clear.png")
    assert fitted(command, "turned.png")[0].ravel().tolist() == [4, 3, 2, 1]
    assert fitted(command, "deep.png")[0].ravel().tolist() == [0, 1, 128, 255]
    assert fitted(command, "wide.png --crop")[0].ravel().tolist() == [1, 2, 3, 4]
    assert fitted(command, "clear.png")[0].ravel().tolist() == [255] * 4


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ([1, 8, 8, 8], "", "does not hold a picture"),
        ([10], "", "does not hold a picture"),
        (["n", "c", "h", "w"], "", "--layout"),
        ([1, 3, 4, 4], "--layout hw", "does not fit"),
        ([1, 3, 4, 4], "--size 8x8", "does not fit"),
        ([1, 3, "h", "w"], "--size big", "HEIGHTxWIDTH"),
        ([1, 3, 4, 4], "--mean 1,2", "1 or 3 numbers"),
        ([1, 3, 4, 4], "--range 0,nan", "2 numbers"),
        ([1, 3, 4, 4], "--std 0", "divide by zero"),
    ],
)
def test_a_picture_that_cannot_fit_is_explained(command, shape, options, message):
    save_identity(shape)
    assert_fails(command(f"run identity.onnx orange.png -d numpy {options}"), message)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run orange.png", "orange.png"),
        ("run cut.onnx", "cut.onnx"),
        ("run two.onnx a.npy", '"b"'),
        ("run two.onnx a.npy absent.npy", "absent.npy"),
        ("run two.onnx a.npy .", 'cannot read "."'),
        ("run two.onnx a.npy cut.npy", "cut.npy"),
        ("run two.onnx cut.npz", "cut.npz"),
        ("run two.onnx a.npy cut.png", "cut.png"),
        ("run two.onnx a.npy objects.npy", "objects.npy"),
        ("run two.onnx a.npy words.npy", '"b"'),
        ("run two.onnx a.npy flat.npy", '"b"'),
        ("run two.onnx a.npy labels.txt", "not a .npy file, a .npz file or a picture"),
        ("run two.onnx a.npy b.npy a.npy", "no input is left"),
        ("run two.onnx a=a.npy a=b.npy", "given twice"),
        ("run two.onnx a.npy b.npy c=b.npy", '"c"'),
        ("run two.onnx a.npy b.npy --mean 1", "are for pictures"),
        ("run two.onnx a.npy b.npy --outputs absent", '"absent"'),
        ("run two.onnx a.npy b.npy --labels labels.txt", "2 labels"),
        ("run two.onnx a.npy b.npy --labels absent.txt", "absent.txt"),
        ("run two.onnx a.npy b.npy -o out.npy", "Use a .npz file"),
        ("run two.onnx a.npy b.npy -o out.txt", "must end in .npy or .npz"),
        ("run two.onnx a.npy b.npy -o absent/out.npz", "absent"),
        ("run two.onnx a.npy b.npy -o folder.npz", "folder.npz"),
        ("bench two.onnx --shape width=3", '"length"'),
        ("bench two.onnx --shape length=many", "DIMENSION=128"),
        ("bench two.onnx --shape length=2x3", "one number"),
        ("bench two.onnx --shape length=99999999999", "too large"),
        ("bench two.onnx a.npy --shape length=4", "both 4 and 3"),
    ],
)
def test_bad_input_gives_one_message_and_writes_nothing(command, line, message):
    np.savez("two.npz", a=A, b=B)
    for name in ("two.onnx", "b.npy", "two.npz", "orange.png"):
        content = Path(name).read_bytes()
        Path(name).with_stem("cut").write_bytes(content[: len(content) * 2 // 3])
    np.save("objects.npy", np.array([{}], object))
    np.save("words.npy", np.array([["a", "b", "c"]]))
    np.save("flat.npy", B.ravel())
    Path("labels.txt").write_text("ant\nbee\n")
    Path("folder.npz").mkdir()
    before = set(Path().iterdir())
    assert_fails(command(f"{line} --device numpy"), message)
    assert set(Path().iterdir()) == before


def test_an_unknown_device_is_explained(command):
    assert_fails(command("run two.onnx a.npy b.npy --device abacus"), "abacus")


def test_a_failed_save_keeps_the_old_file(command, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(28, "No space left on device")

    Path("out.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "save", fill_the_disk)
    assert_fails(command("run two.onnx a.npy b.npy -d numpy -o out.npz"), "No space left")
    assert Path("out.npz").read_bytes() == b"old"


@pytest.mark.parametrize("name", ["file", "/layer/output:0"])
def test_any_output_name_can_be_saved(command, name):
    save_identity([1, 3], names=("x", name))
    assert command("run identity.onnx a.npy -d numpy -o out.npz").status == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved[name], A)


@pytest.mark.parametrize("line", ["inspect identity.onnx", "run identity.onnx a.npy -d numpy", "inspect"])
def test_names_are_not_markup_or_terminal_codes(command, line):
    name = "[/bold]:smile:\x1b[2J"
    save_identity([1, 3], names=("x", name))
    outcome = command(line, *([name] if line == "inspect" else []))
    assert "[/bold]:smile:" in outcome.out + outcome.err
    assert "\x1b" not in outcome.out + outcome.err


def test_a_misused_option_is_not_echoed_as_terminal_codes(command):
    outcome = command("run two.onnx", "--\x1b]0;title\x07")
    assert outcome.status == 2
    assert "\x1b" not in outcome.err


@pytest.mark.filterwarnings("default::anygpu.AnygpuWarning")
def test_a_warning_is_one_line(command):
    text = "root (float[1, 3] x) => (float[1, 3] y) { y = Sqrt(x) }"
    onnx.save(onnx.parser.parse_model(HEADER + text), "root.onnx")
    outcome = command("run root.onnx b.npy -d numpy --precision f16 --json")
    assert outcome.json["outputs"][0]["max"] == pytest.approx(2)
    (line,) = (line for line in outcome.err.splitlines() if "shader-f16" in line)
    assert line.startswith("warning: ")
    assert ".py" not in outcome.err


@pytest.mark.parametrize(
    ("options", "shape"),
    [("", [1, 128]), ("--shape length=7 --shape batch=2", [2, 7]), ("--shape a=4x5", [4, 5]), ("a.npy", [1, 3])],
)
def test_bench_makes_up_inputs_that_agree(command, options, shape):
    report = command(f"bench two.onnx -d numpy --runs 2 --json {options}").json
    assert [entry["shape"] for entry in report["inputs"]] == [shape, shape]
    assert report["inputs"][1]["note"].startswith("synthetic")
    assert (report["runs"], report["dispatches"]) == (2, None)


def test_bench_reports_times_and_the_plan(command):
    report = command("bench two.onnx -d webgpu --runs 3 --json").json
    assert 0 < report["fastest_ms"] <= report["median_ms"] <= report["p90_ms"]
    assert min(report["load_ms"], report["first_run_ms"], report["dispatches"], report["shaders"]) > 0
    text = command("bench two.onnx -d webgpu --runs 3").out
    for expected in ('Input "a": synthetic', "Load", "First run", "median of 3", "Dispatches", "Activations"):
        assert expected in text


def test_profile_makes_up_inputs_and_says_so(command):
    outcome = command("profile two.onnx -d webgpu --runs 2 -o before.json -o page.html -o run.trace.json")
    assert outcome.status == 0, outcome.err
    for wanted in ('Input "a": synthetic', "unattributed", "Elementwise | pointwise", 'Saved "page.html"'):
        assert wanted in outcome.out
    after = command("profile two.onnx a.npy -d webgpu --runs 2 --outputs relu --json").json
    assert after["notes"] == [] and after["title"] == "two.onnx" and after["dispatches"] == 1
    Path("after.json").write_text(json.dumps(after))
    changes = command("profile --compare before.json after.json")
    assert "gone" in changes.out and "The inputs differ" in changes.out
    assert len(command("profile --compare before.json after.json --json").json["kernels"]) == 2


def test_profile_and_verify_take_a_jit_function(command):
    Path("app.py").write_text("import anygpu\nprint('hi')\nroot = anygpu.jit(lambda x: x ** 0.5, device='webgpu')")
    assert command("profile app.py:root --shape x=4x4 --runs 1 --json").json["inputs"][0]["shape"] == [4, 4]
    outcome = command("verify app.py:root a.npy")
    assert outcome.status == 1 and "first to turn NaN" in outcome.out
    assert 'It has "root"' in command("verify app.py:other").err


def test_verify_passes_a_right_model(command):
    assert command("verify two.onnx a.npy b.npy -d webgpu --json").json["ok"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("profile two.onnx -o out.pdf", 1, "must end in .html"),
        ("profile two.onnx -o missing/out.html", 1, "cannot save"),
        ("profile --compare two.onnx", 2, "two saved profiles"),
        ("profile --compare a.npy none.json", 1, "is not a profile"),
        ("verify two.onnx -d numpy", 1, "no GPU to compare"),
    ],
)
def test_profile_and_verify_refuse(command, line, status, message):
    outcome = command(line)
    assert outcome.status == status and message in outcome.err


def test_tune(command, monkeypatch):
    monkeypatch.setenv("ANYGPU_CACHE", "cache")
    outcome = command("tune two.onnx -d webgpu --seconds 0.5 --precision f16")
    assert outcome.status == 0 and "synthetic" in outcome.out and "Results are kept in" in outcome.out
    assert '"f32" or "f16"' in command("tune two.onnx --precision f8").err
