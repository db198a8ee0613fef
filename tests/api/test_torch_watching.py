"""Every change to a weight is noticed, with the system's help and without it."""

import contextlib
import gc
import os
import random

import numpy as np
import pytest
import safetensors.torch
import torch

from anygpu.api.torch.watching import Snapshot
from anygpu.support import pages

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True, params=["as the system allows", "by hashing"])
def route(request, monkeypatch):
    if request.param == "by hashing":
        monkeypatch.setattr(pages, "_tracker", lambda process: None)


def from_file(folder):
    safetensors.torch.save_file({"a": torch.randn(3), "b": torch.randn(300, 200)}, folder / "weights")
    return safetensors.torch.load_file(folder / "weights")["b"]


WEIGHTS = {
    "small": lambda _: torch.randn(7, 5),
    "scalar": lambda _: torch.tensor(1.0),
    "large": lambda _: torch.randn(2500, 1001),
    "channels last": lambda _: torch.randn(64, 32, 3, 3).contiguous(memory_format=torch.channels_last),
    "transposed": lambda _: torch.randn(300, 200).T,
    "with gaps": lambda _: torch.randn(300, 400)[:, ::2],
    "expanded": lambda _: torch.randn(1, 30000).expand(5, -1),
    "bfloat16": lambda _: torch.randn(300, 201).bfloat16()[1:],
    "complex": lambda _: torch.randn(100, 200, dtype=torch.complex64).conj(),
    "NumPy's": lambda _: torch.from_numpy(np.ones((300, 200))),
    "shared": lambda _: torch.randn(300, 200).share_memory_(),
    "inference": lambda _: torch.inference_mode()(torch.randn)(300, 200),
    "from a file": from_file,
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_write_to_any_element_is_noticed(kind, tmp_path):
    weight, rng = WEIGHTS[kind](tmp_path), random.Random(0)
    places = [[0] * weight.ndim, [-1] * weight.ndim, *([rng.randrange(n) for n in weight.shape] for _ in range(20))]
    for place in map(tuple, places):
        snapshot = Snapshot([weight])
        assert snapshot.holds_for([weight])
        with torch.inference_mode() if weight.is_inference() else contextlib.nullcontext():
            weight.data[place] = weight[place].clone()
            assert snapshot.holds_for([weight])
            weight.data[place] += 1
        assert not snapshot.holds_for([weight])
        assert not snapshot.holds_for([weight])


def test_writes_beside_a_weight_do_not_count():
    memory = torch.randn(3, 100, 301)
    weights = [memory[0, 1:], memory[1, :, 1:]]
    snapshot = Snapshot(weights)
    for beside in (memory.data[0, 0], memory.data[1, :, 0], memory.data[2]):
        beside += 1
        assert snapshot.holds_for(weights)


def test_snapshots_of_overlapping_memory_hide_no_write_from_each_other():
    rng, memory = random.Random(0), torch.zeros(1 << 17)
    array, kept, outcomes = memory.numpy(), [], set()
    for step in range(600):
        if len(kept) < 4:
            start = rng.randrange(len(memory) // 2)
            view = memory[start : start + rng.randrange(1, len(memory) // 2)]
            kept.append((Snapshot([view]), view, view.clone()))
        if rng.random() < 0.3:
            array[rng.randrange(len(array))] = step + 1
        snapshot, view, copy = kept[place := rng.randrange(len(kept))]
        outcomes.add(holds := snapshot.holds_for([view]))
        assert holds == torch.equal(view, copy)
        if not holds or rng.random() < 0.1:
            del kept[place], snapshot
    assert outcomes == {True, False}


def test_a_file_that_is_read_into_a_weight_is_noticed(tmp_path):
    weight = torch.zeros(100_000)
    snapshot = Snapshot([weight])
    (tmp_path / "one").write_bytes(np.float32(1).tobytes())
    with (tmp_path / "one").open("rb", buffering=0) as file:
        file.readinto(weight.numpy()[50_000:50_001])
    assert weight.sum() == 1
    assert not snapshot.holds_for([weight])


@pytest.mark.parametrize("shared", [False, True])
def test_a_write_to_the_file_under_a_weight_is_noticed(shared, tmp_path):
    (path := tmp_path / "a weight").write_bytes(bytes(400_000))
    os.utime(path, (0, 0))
    weight = torch.from_file(str(path), shared=shared, size=100_000)
    snapshot = Snapshot([weight])
    with path.open("r+b") as file:
        file.seek(200_000)
        file.write(np.float32(1).tobytes())
    assert weight.sum() == 1
    assert not snapshot.holds_for([weight])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sees_its_own_writes_and_hides_none_of_its_parents():
    mine, theirs, shared = torch.zeros(100_000), torch.zeros(100_000), torch.zeros(100_000).share_memory_()
    snapshots = [Snapshot([x]) for x in (mine, theirs, shared)]
    mine.numpy()[50_000] = 1
    if not (child := os.fork()):
        is_right = False
        try:
            theirs.numpy()[50_000] = shared.numpy()[50_000] = 1
            is_right = not any(x.holds_for([y]) for x, y in zip(snapshots, (mine, theirs, shared)))
            snapshots.clear()
            gc.collect(0)
        finally:
            os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
    assert [x.holds_for([y]) for x, y in zip(snapshots, (mine, theirs, shared))] == [False, True, False]
