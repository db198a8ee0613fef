"""`anygpu batch` on one machine."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import threading
from collections import Counter
from pathlib import Path

import filelock
import numpy as np
import onnx
import pytest
from batches import BATCH, assert_complete, names_in, result, save_affine, save_inputs, watched, writes
from command_line import HEADER, A, B, assert_fails, save_identity
from command_line import command as command
from PIL import Image

import anygpu
from anygpu.tools.batching import pipeline
from anygpu.tools.batching.items import named

pytestmark = pytest.mark.slow

LINE = "batch affine.onnx in -o out -d numpy"


@pytest.fixture
def batch(command):
    """Adds affine.onnx, and a folder of four inputs."""
    save_affine()
    save_inputs(4)
    return command


def counts(outcome):
    report = json.loads(outcome.out)
    return report["written"], report["already_done"], [failure["input"] for failure in report["failed"]]


def identities(folder="out"):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob("*.npz")}


def test_a_batch_runs_every_input_once(batch, device):
    Path("in/notes.txt").touch()
    Path("in/._000.npy").touch()
    outcome = batch(f"batch affine.onnx in -o out -d {device}")
    assert (outcome.status, outcome.err) == (0, "")
    assert "4 inputs: 4 written" in outcome.out and "Ignored 1 file" in outcome.out
    assert_complete(4)
    before = identities()
    again = batch(LINE, "--json").json
    assert (again["written"], again["already_done"], again["left"], again["devices"]) == (0, 4, 0, [])
    assert identities() == before


def test_a_batch_killed_halfway_ends_with_every_result_once(command):
    save_affine()
    save_inputs(60)
    line = [*BATCH, "affine.onnx", "in", "-o", "out", "-d", "webgpu", "--json"]
    variables = watched("030.npy.npz", signal.SIGKILL)
    assert subprocess.run(line, env=variables, timeout=120).returncode == -signal.SIGKILL
    survivors = identities()
    assert 10 <= len(survivors) < 60 and list(Path("out").glob(".*.part"))

    report = json.loads(subprocess.run(line, env=variables, timeout=120, check=True, capture_output=True).stdout)
    assert (report["already_done"], report["written"]) == (len(survivors), 60 - len(survivors))
    assert_complete(60)
    assert survivors.items() <= identities().items()
    assert all(Counter(name for _, name in writes())[name] == 1 for name in survivors)


def test_ctrl_c_on_a_terminal_stops_the_bar_and_keeps_what_is_done(command):
    save_affine()
    save_inputs(200)
    screen, terminal = os.openpty()
    line = [*BATCH, "affine.onnx", "in", "-o", "out", "-d", "webgpu", "--json"]
    variables = watched("020.npy.npz", signal.SIGINT) | {"TERM": "xterm"}
    # A shell's background jobs inherit an order to ignore the signal, but not a handler.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(line, env=variables, stdout=subprocess.PIPE, stderr=terminal)
    signal.signal(signal.SIGINT, handler)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(screen, "rb", 0) as stream:
        while chunk := stream.read(4096):
            shown += chunk
    report = json.loads(process.communicate(timeout=120)[0])
    assert (process.returncode, report["stopped"]) == (130, "interrupted")
    assert b"/200" in shown and b"Traceback" not in shown
    assert 20 < report["written"] == len(names_in("out")) == 200 - report["left"] < 200
    assert command(LINE).status == 0
    assert_complete(200)


def test_pictures_get_the_options_of_run(command):
    save_identity([1, 3, "h", "w"])
    names = ["a.png", "a.jpg", "b.JPEG", "été 2024/deep/ça va.TIF", "x=1.png", "~.png", os.fsdecode(b"caf\xe9.png")]
    for number, name in enumerate(names):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 5), (30 * number, 100, 200)).save(Path("in", name))
    options = "-d numpy --size 2x2 --crop --bgr --mean 0.5 --std 0.25 --range -1,1"
    assert command(f"batch identity.onnx in -o out {options}").status == 0
    assert names_in("out") == sorted(f"{name}.npz" for name in names)
    for name in names:
        assert command(f"run identity.onnx -o y.npz {options}", f"x=in/{name}").status == 0
        assert result(f"out/{name}.npz") == result("y.npz")


def test_archives_feed_several_inputs_and_a_batch_axis_is_added(command):
    Path("in").mkdir()
    np.savez("in/named.npz", b=B, a=A)
    np.savez("in/rows.npz", A[0], B[0])
    assert command("batch two.onnx in -o out -d numpy --outputs difference").status == 0
    for name in ("named", "rows"):
        with np.load(f"out/{name}.npz.npz") as saved:
            assert {key: array.tolist() for key, array in saved.items()} == {"difference": [[-3, -6, 2]]}


def test_names_cannot_collide():
    long = "é" * 125
    sources = ["a.png", "A.png", "a.PNG", "é.png", "e\u0301.png", "b.png", "B.png.npz/c.png", "D/e.png", "d/e.png"]
    results = {item.source: item.result for item in named([*sources, f"{long}1.png", f"{long}2.png", "Plain.png"])}
    assert results.pop("Plain.png") == "Plain.png.npz"
    assert results.pop("B.png.npz/c.png") == "B.png.npz/c.png.npz"
    assert len({name.rpartition("~")[2] for name in results.values()}) == len(results)
    assert all("~" in name and len(name.encode()) <= 255 for name in results.values())


def test_a_result_moves_when_a_namesake_comes_and_goes(batch):
    shutil.copy("in/001.npy", f"in/{'n' * 251}.npy")
    assert batch(LINE).status == 0
    shutil.copy("in/002.npy", "in/000.NPY")
    assert counts(batch(LINE, "--json")) == (1, 5, [])
    assert [result(path) for path in sorted(Path("out").glob("000*"))] == [[[5, 1, -3]], [[1, 1, 1]]]
    Path("in/000.NPY").unlink()
    assert counts(batch(LINE, "--json")) == (0, 5, [])
    assert result("out/000.npy.npz") == [[1, 1, 1]]


def test_bad_items_are_reported_and_the_rest_is_done(batch, device):
    Path("in/000 empty.npy").touch()
    Path("in/001 cut.png").write_bytes(Path("orange.png").read_bytes()[:50])
    np.save("in/002 wide.npy", np.zeros((1, 4), np.float32))
    np.save("in/002 \x1b[2J.npy", np.array([{}], object))
    Path("in/dangling.npy").symlink_to("nowhere")
    os.mkfifo("in/pipe.npy")
    Path("in/circle").symlink_to(".")
    bad = sorted({path.name for path in Path("in").iterdir() if len(path.name) > 7})
    outcome = batch(f"batch affine.onnx in -o out -d {device} --json")
    assert outcome.status == 1 and counts(outcome) == (4, 0, bad)
    assert outcome.err.count("failed: ") == 6 and '"002 wide.npy": input "x" has shape (1, 4)' in outcome.err
    assert "\x1b" not in outcome.err
    assert_complete(4)
    assert counts(batch(LINE, "--json")) == (0, 4, bad)


def test_an_error_found_on_the_gpu_fails_only_its_item(command):
    text = "pick (int64[1] i) => (float[1] y) <float[3] table = {5, 6, 7}> { y = Gather(table, i) }"
    onnx.save(onnx.parser.parse_model(HEADER + text), "pick.onnx")
    Path("in").mkdir()
    for name, index in zip("abc", (2, 99, 0)):
        np.save(f"in/{name}.npy", [index])
    assert counts(command("batch pick.onnx in -o out -d webgpu --json")) == (2, 0, ["b.npy"])
    assert [result(f"out/{name}.npy.npz") for name in "ac"] == [[7], [5]]


def test_changed_inputs_and_damaged_results_are_redone(batch):
    batch(LINE)
    before = Path("in/000.npy").stat()
    np.save("in/000.npy", np.array([[7, 7, 7]], np.float32))
    os.utime("in/000.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("in/001.npy").touch()
    Path("out/002.npy.npz").write_bytes(Path("out/002.npy.npz").read_bytes()[:100])
    Path("in/003.npy").write_bytes(b"no longer an array")
    assert counts(batch(LINE, "--json")) == (2, 1, ["003.npy"])
    assert [result(f"out/{name}") for name in names_in("out")] == [[[15, 15, 15]], [[3, 1, -1]], [[5, 1, -3]]]


def test_results_of_another_job_are_not_mixed_in(batch):
    batch(LINE)
    Path("out/mine.txt").touch()
    before = identities()
    shutil.copytree("in", "other")
    assert_fails(batch(LINE, "--outputs", "t"), "another --outputs", "--restart")
    assert_fails(batch(LINE, "--precision", "f16"), "another --precision")
    assert_fails(batch("batch affine.onnx other -o out"), "for the inputs in")
    save_affine(3)
    assert_fails(batch(LINE), "another model")
    assert identities() == before

    Path("in/003.npy").unlink()
    assert counts(batch(LINE, "--restart", "--json")) == (3, 0, [])
    Path("out/mine.txt").unlink()
    assert_complete(3, factor=3)
    Path("in").rename("moved")
    assert counts(batch("batch affine.onnx moved -o out --json")) == (0, 3, [])


def save_external(factor):
    model = onnx.parser.parse_model(HEADER + "scale (float[n, 3] x) => (float[n, 3] y) { y = Mul(x, k) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(3, factor, np.float32), "k"))
    Path("weights.bin").unlink(missing_ok=True)
    onnx.save(model, "scale.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    return "scale.onnx"


def save_shard(factor):
    float_type = {"dtype": {"type": "DT_FLOAT"}}
    nodes = [
        {"name": "x", "op": "Placeholder", "attr": float_type},
        {"name": "k", "op": "Const", "attr": float_type},
        {"name": "y", "op": "Mul", "input": ["x", "k"]},
    ]
    manifest = [{"paths": ["shard.bin"], "weights": [{"name": "k", "shape": [3], "dtype": "float32"}]}]
    Path("web").mkdir(exist_ok=True)
    Path("web/scale.json").write_text(json.dumps({"modelTopology": {"node": nodes}, "weightsManifest": manifest}))
    np.full(3, factor, np.float32).tofile("web/shard.bin")
    return "web"


@pytest.mark.parametrize("save", [save_external, save_shard])
def test_other_weights_make_another_model(batch, save):
    assert batch(f"batch {save(2)} in -o out -d numpy").status == 0
    assert result("out/001.npy.npz") == [[2, 0, -2]]
    assert_fails(batch(f"batch {save(3)} in -o out -d numpy"), "another model")


@pytest.mark.parametrize("record", ['{"version": 2, "inputs": "", "settings": {}}', "[", "[]"])
def test_an_unknown_record_is_refused(batch, record):
    batch(LINE)
    Path("out/.anygpu-batch.json").write_text(record)
    assert_fails(batch(LINE), "another version")
    assert counts(batch(LINE, "--restart", "--json")) == (4, 0, [])


def test_a_try_that_made_nothing_does_not_hold_the_folder(batch):
    assert_fails(batch("batch affine.onnx in -o out --outputs t -d abacus"), "abacus")
    assert batch(LINE).status == 0


def test_a_second_batch_leaves_the_first_alone(batch):
    Path("out").mkdir()
    partial = Path("out", f".{'0' * 32}.part")
    partial.touch()
    with filelock.FileLock("out/.anygpu-batch.lock"):
        assert_fails(batch(LINE, "--restart"), "another batch is writing")
    assert partial.exists()


def test_results_inside_the_inputs_are_not_inputs(batch):
    for folder, done in (("in/out", 0), ("in/out", 4), ("in/second", 0), (".", 0)):
        assert counts(batch(f"batch affine.onnx in -o {folder} -d numpy --json")) == (4 - done, done, [])
    assert batch("batch affine.onnx in -o . -d numpy --restart").status == 0
    assert_complete(4, "in/out")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("affine.onnx absent -o out", "absent"),
        ("affine.onnx a.npy -o out", "Not a directory"),
        ("affine.onnx empty -o out", "holds no pictures"),
        ("absent.onnx in -o out", "absent.onnx"),
        ("affine.onnx in -o a.npy", "cannot keep results"),
        ("affine.onnx in -o in", "among the inputs"),
        ("affine.onnx . -o in", "among the inputs"),
        ("affine.onnx in -o taken --restart", "is in the way"),
        ("affine.onnx in -o out --crop", "are for pictures"),
        ("affine.onnx in -o out --precision f8", '"f32" or "f16"'),
        ("affine.onnx pictures -o out --mean 1,2", "--mean"),
        ("affine.onnx in -o out --ray=nowhere", "HOST:PORT"),
    ],
)
def test_a_batch_that_cannot_start_says_so_once(batch, line, message):
    for folder in ("empty", "taken", "pictures"):
        Path(folder).mkdir()
    shutil.copy("orange.png", "pictures")
    np.savez("taken/001.npy.npz", mine=A)
    before = names_in(".")
    assert_fails(batch(f"batch {line} -d numpy"), message)
    assert names_in(".") == before


def test_a_device_error_stops_the_batch(batch, monkeypatch):
    def lose_the_device(model, items):
        yield from map(model.run, [next(items), next(items)])
        raise anygpu.DeviceError("the device is lost.")

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "independent_results", lose_the_device)
        outcome = batch(LINE, "--json")
    assert (outcome.status, outcome.err, counts(outcome)) == (1, "error: the device is lost.\n", (2, 0, []))
    assert counts(batch(LINE, "--json")) == (2, 2, [])


def test_a_full_disk_stops_the_batch(batch, monkeypatch):
    def fill_the_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "save", fill_the_disk)
    outcome = batch(LINE)
    assert outcome.status == 1 and outcome.err.count("No space left") == 1 and "4 left" in outcome.out
    assert names_in("out") == []


def test_reading_waits_for_a_slow_disk(command, monkeypatch):
    save_affine()
    save_inputs(150)
    read, ahead, all_read = [], [], threading.Event()
    plain_read, plain_write = pipeline._read, pipeline._write

    def counted_read(*arguments):
        read.append(None)
        if len(read) == 150:
            all_read.set()
        return plain_read(*arguments)

    def slow_write(*arguments):
        if not ahead:
            all_read.wait(0.5)
        ahead.append(len(read) - len(ahead))
        plain_write(*arguments)

    monkeypatch.setattr(pipeline, "_read", counted_read)
    monkeypatch.setattr(pipeline, "_write", slow_write)
    assert command(LINE).status == 0
    assert 2 < max(ahead) < 50
