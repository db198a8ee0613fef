"""A real local Ray with two workers, in a network namespace of its own where the system allows one."""

import contextlib
import functools
import importlib.util
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pytest
from batches import BATCH, assert_complete, names_in, save_affine, save_inputs, watched, writes
from command_line import assert_fails
from command_line import command as command
from folders import HELPERS

import anygpu
from anygpu.tools.batching import cluster, pipeline
from anygpu.tools.batching.worker import Worker

pytestmark = pytest.mark.slow

# Brings up the loopback interface (SIOCSIFFLAGS, IFF_UP), and becomes the command.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""
# 127.0.0.1, ::1 and ::ffff:127.0.0.1, as /proc/net/tcp spells them.
LOOPBACK = {"0100007F", "00000000000000000000000001000000", "0000000000000000FFFF00000100007F"}
LISTENING = "0A"


@functools.cache
def own_network():
    for flags in (["--net"], ["--net", "--map-root-user"]) if shutil.which("unshare") else ():
        prefix = ["unshare", *flags, sys.executable, "-c", LOOPBACK_UP]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def family(session):
    """The folders in /proc of a session's living processes."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, its_session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                yield folder


def survey(session, programs, addresses):
    sockets = set()
    for folder in family(session):
        with contextlib.suppress(OSError):
            programs.update((folder / "cmdline").read_text().split("\0")[:3])
            sockets.update(str(link.readlink()) for link in (folder / "fd").iterdir())
    with contextlib.suppress(OSError):
        for table in Path(f"/proc/{session}/net").glob("tcp*"):
            rows = [line.split() for line in table.read_text().splitlines()[1:]]
            own = [row for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in sockets]
            addresses.update(row[1].partition(":")[0] for row in own)


def run_privately(line, variables):
    """The output of a command that starts Ray, once it is sure that Ray kept to itself."""
    programs, addresses = set(), set()
    # The paths of Ray's sockets would be too long under pytest's folders.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, Path("output").open("w") as output:
        variables = {name: value for name, value in variables.items() if name != "CUDA_VISIBLE_DEVICES"}
        variables |= {"RAY_TMPDIR": short}
        process = subprocess.Popen([*own_network(), *line], env=variables, stdout=output, start_new_session=True)
        try:
            deadline = time.monotonic() + 300
            while process.poll() is None:
                assert time.monotonic() < deadline
                survey(process.pid, programs, addresses)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
        finally:
            for folder in family(process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(folder.name), signal.SIGKILL)
    assert process.returncode == 0
    assert addresses and addresses <= LOOPBACK
    assert any(name.endswith("raylet") for name in programs)
    assert not any(name.endswith("dashboard.py") for name in programs)
    assert not Path("outside").exists(), Path("outside").read_text()
    return Path("output").read_text()


def test_a_ray_batch_that_loses_a_worker_ends_with_every_result_once(command):
    save_affine()
    save_inputs(160)
    line = [*BATCH, "--ray", "affine.onnx", "in", "-o", "out", "-d", "vulkan", "--workers", "2", "--json"]
    report = json.loads(run_privately(line, watched("085.npy.npz", signal.SIGKILL)))
    assert (report["written"], report["failed"], report["left"]) == (160, [], 0)
    assert_complete(160)
    killed = Path("signalled").read_text().strip()
    assert killed in dict(writes()) and len(dict(writes())) >= 2
    # Its other thread may have died between the log and the renaming.
    repeated = [name for name, count in Counter(name for _, name in writes()).items() if count > 1]
    assert len(repeated) <= 1 and all((killed, name) in writes() for name in repeated)


def test_predictors_and_a_batch_on_a_running_cluster(command):
    save_affine()
    save_inputs(5)
    run_privately([sys.executable, str(HELPERS / "ray_session.py")], watched())
    seen = json.loads(Path("seen.json").read_text())
    expected = {f"row {number}": [2 * number + 1, 1, 1 - 2 * number] for number in range(24)}
    for way in ("class", "instance"):
        assert len(seen[way]) == 24 and {row["name"]: row["y"] for row in seen[way]} == expected
        workers = [json.loads(facts) for facts in {row["worker"] for row in seen[way]}]
        assert len({process for process, _, _ in workers}) == len(workers), "a worker loaded the model twice"
        gpu_ids = sorted(ids for _, _, ids in workers)
        assert gpu_ids in ([["0"], ["1"]], [["0"]], [["1"]]) if way == "class" else not any(gpu_ids)
    assert seen["driver"] is None
    status, out, err = seen["command"]
    assert status == 0 and "5 written" in out, err
    assert_complete(5)


@pytest.mark.parametrize(
    ("resources", "workers", "wants_gpus", "expected"),
    [
        ({"CPU": 8, "GPU": 4}, None, True, (4, {"num_cpus": 0, "num_gpus": 1})),
        ({"CPU": 2, "GPU": 2}, 5, True, (5, {"num_cpus": 0, "num_gpus": 0.3333})),
        ({"CPU": 8, "GPU": 4}, 3, False, (3, {"num_cpus": 1})),
        ({"CPU": 8}, None, True, (1, {"num_cpus": 1})),
    ],
)
def test_workers_ask_for_what_there_is(resources, workers, wants_gpus, expected):
    assert cluster.placement(resources, workers, wants_gpus) == expected


class Death(BaseException):
    """Leaves the worker's code as abruptly as a crash would."""


def test_an_input_that_kills_every_worker_fails_alone(command, monkeypatch):
    def restart_until_it_ends(address, workers, job, items, report, devices):
        for _ in range(10):
            with contextlib.suppress(Death):
                (reply,) = Worker(job)({"share": [pickle.dumps(items)]})["reply"]
                return [report(outcome) for outcome in pickle.loads(reply).outcomes]
        pytest.fail("the share never ended")

    def read_or_die(job, item, inputs, read=pipeline._read):
        if item.source in ("001.npy", "003.npy"):
            raise Death
        return read(job, item, inputs)

    save_affine()
    save_inputs(5)
    monkeypatch.setattr(cluster, "_share_out", restart_until_it_ends)
    monkeypatch.setattr(pipeline, "_read", read_or_die)
    outcome = command("batch affine.onnx in -o out -d numpy --ray")
    assert outcome.status == 1 and 'failed: "003.npy": 3 workers died on it.' in outcome.err
    assert names_in("out") == ["000.npy.npz", "002.npy.npz", "004.npy.npz"]


def test_ctrl_c_counts_what_workers_wrote_but_had_not_reported(command, monkeypatch):
    def interrupted(address, workers, job, items, report, devices):
        Worker(job)({"share": [pickle.dumps(items[:2])]})
        raise KeyboardInterrupt

    save_affine()
    save_inputs(5)
    monkeypatch.setattr(cluster, "_share_out", interrupted)
    outcome = command("batch affine.onnx in -o out -d numpy --ray")
    assert outcome.status == 130 and "2 written, 3 left" in outcome.out


def test_what_ray_cannot_do_is_said_at_once(command, monkeypatch):
    with pytest.raises(anygpu.InputError, match="Ray has 2"):
        cluster.placement({"CPU": 2}, 3, True)
    save_affine()
    save_inputs(1)
    line = "batch affine.onnx in -o out"
    assert command(line, "--workers", "2").status == 2
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert_fails(command(line, "--ray", f"127.0.0.1:{deaf.getsockname()[1]}"), "no Ray cluster answers")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert_fails(command(line, "--ray"), "ray[data]")
