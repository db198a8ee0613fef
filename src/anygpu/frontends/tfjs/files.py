"""Finds and parses a model.json, or says what it is instead."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anygpu.errors import ModelError, quoted
from anygpu.frontends.archives import ZIP_MAGIC, Archive
from anygpu.frontends.disk import read_whole
from anygpu.frontends.folder import Fetch, Folder


def model_file(path: Path) -> Path:
    """The path itself, or the model in a folder."""
    if not path.is_dir():
        return path
    if (path / "model.json").exists():
        return path / "model.json"
    found = sorted(path.glob("*.json"))
    if len(found) != 1:
        hint = f" Name one of {', '.join(quoted(file.name) for file in found[:5])}." if found else ""
        raise ModelError(f'{quoted(path)} is a folder with no "model.json".{hint}')
    return found[0]


def open_model(model: Path | bytes, subject: str, fetch: Fetch | None) -> tuple[dict[str, Any], Folder | Archive]:
    """The parsed model.json, and where its shards are."""
    try:
        data = read_whole(model) if isinstance(model, Path) else model
    except OSError as error:
        raise ModelError(f"{subject} cannot be read: {error.strerror}.") from None
    if not data.startswith(ZIP_MAGIC):
        return _parsed(data, subject), Folder(model if isinstance(model, Path) else None, fetch)
    try:
        archive = Archive(data)
        data = archive.read("model.json", 'the model is stored in "model.json"').tobytes()
    except ModelError as error:
        raise ModelError(f"{subject}: {error}") from error
    return _parsed(data, f'"model.json" in {subject}'), archive


def is_layers_model(document: Mapping[str, Any]) -> bool:
    topology = document["modelTopology"]
    return document.get("format") == "layers-model" or "model_config" in topology or "class_name" in topology


def _parsed(data: bytes, subject: str) -> dict[str, Any]:
    try:
        # Given bytes, json finds the encoding and drops a byte-order mark.
        document = json.loads(data)
    except RecursionError:
        raise ModelError(f"{subject} is not valid JSON for a model: it nests past Python's recursion limit.") from None
    except ValueError as error:
        raise ModelError(f"{subject} is not valid JSON: {error}.") from None
    topology = document.get("modelTopology") if isinstance(document, dict) else None
    if not isinstance(topology, dict):
        raise ModelError(f'{subject} is a JSON file with no "modelTopology"; expected a TensorFlow.js model.')
    if not is_layers_model(document) and not topology.get("node"):
        raise ModelError(f"{subject} has no nodes and no layers; expected a TensorFlow.js model.")
    return dict(document)
