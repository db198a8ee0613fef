"""Weights come only from the model's own folder, and from files that cannot hang a load."""

import json
import os

import numpy as np
import onnx
import pytest
from onnx_models import floats, model_proto, node
from tfjs_graphs import Graph, Stored

import anygpu

X, W = floats(3), floats(3, seed=1)


@pytest.fixture(params=["onnx", "tfjs"])
def save(request):
    """Writes a model that adds W into a folder, and returns its file and that of its weights."""

    def save_in(folder, location="w.bin"):
        (folder / location).parent.mkdir(parents=True, exist_ok=True)
        if request.param == "onnx":
            proto = model_proto([node("Add", "x w", "y")], {"x": X}, ["y"], {"w": W})
            onnx.save(proto, path := folder / "m.onnx", save_as_external_data=True, location=location, size_threshold=0)
        else:
            g = Graph()
            g.Add(X, Stored(W))
            (path := folder / "m.json").write_text(json.dumps(g.document([location])))
            (folder / location).write_bytes(g.data())
        return path, folder / location

    return save_in


def moved(path, target):
    """Leaves a relative link in its place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path.rename(target)
    path.symlink_to(os.path.relpath(target, path.parent))
    return target


def check(path):
    np.testing.assert_array_equal(anygpu.load(path, "numpy")(X), X + W)


def refused(path, message="a link leads out of it"):
    with pytest.raises(anygpu.ModelError, match=message):
        anygpu.load(path, "numpy")


@pytest.mark.parametrize("place", ["secret", "model-2/w.bin", "blobs/w.bin"])
def test_a_link_may_not_lead_out(save, tmp_path, place):
    model, weights = save(tmp_path / "model")
    moved(weights, tmp_path / place)
    refused(model)


def test_nor_may_a_linked_folder(save, tmp_path):
    model, weights = save(tmp_path / "model", "data/w.bin")
    moved(weights.parent, tmp_path / "elsewhere")
    refused(model)


def test_links_within_the_folder_and_to_it(save, tmp_path):
    model, weights = save(tmp_path / "model")
    moved(weights, tmp_path / "model" / "store" / "1")
    moved(tmp_path / "model", tmp_path / "disk" / "model")
    check(model)


def test_a_model_that_is_a_link_finds_weights_beside_either_end(save, tmp_path):
    model, weights = save(tmp_path / "links")
    target = moved(model, tmp_path / "store" / model.name)
    check(model)
    weights.rename(target.with_name(weights.name))
    check(model)


def test_the_hugging_face_cache(save, tmp_path):
    repository = tmp_path / "models--owner--name"
    model, weights = save(repository / "snapshots" / "0123" / "inner")
    blob = moved(weights, repository / "blobs" / "45")
    check(model)
    moved(model, repository / "blobs" / "67")
    shared = moved(blob, tmp_path / "blobs" / "89" / "89ab")
    check(model)
    moved(shared, tmp_path / "token")
    refused(model)


def test_a_folder_that_only_poses_as_the_cache(save, tmp_path):
    repository = tmp_path / "download" / "models--owner--name"
    model, weights = save(repository / "snapshots" / "0123")
    moved(moved(weights, repository / "blobs" / "key").parent, tmp_path / "private")
    refused(model)


def test_a_cycle_of_links(save, tmp_path):
    model, weights = save(tmp_path)
    weights.unlink()
    weights.symlink_to(weights.name)
    refused(model, "cannot be read")


def test_pipes_do_not_hang(save, tmp_path):
    model, weights = save(tmp_path)
    for path in (weights, model):
        path.unlink()
        os.mkfifo(path)
        refused(model, "it is not a regular file")
    model.rename(tmp_path / "model.json")
    refused(tmp_path, "it is not a regular file")
