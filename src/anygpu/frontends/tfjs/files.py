"""Finds and parses a model.json, or says what it is instead."""

import json
from pathlib import Path
from typing import Any

from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.disk import read_whole

_CONVERT = "tensorflowjs_converter --input_format=tfjs_layers_model --output_format=tfjs_graph_model model.json FOLDER"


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


def parse_model(model: Path | bytes, subject: str) -> dict[str, Any]:
    try:
        # Given bytes, json finds the encoding and drops a byte-order mark.
        document = json.loads(read_whole(model) if isinstance(model, Path) else model)
    except OSError as error:
        raise ModelError(f"{subject} cannot be read: {error.strerror}.") from None
    except RecursionError:
        raise ModelError(f"{subject} is not valid JSON for a model: it nests past Python's recursion limit.") from None
    except ValueError as error:
        raise ModelError(f"{subject} is not valid JSON: {error}.") from None
    topology = document.get("modelTopology") if isinstance(document, dict) else None
    if not isinstance(topology, dict):
        raise ModelError(f'{subject} is a JSON file with no "modelTopology"; expected a TensorFlow.js graph model.')
    if document.get("format") == "layers-model" or {"model_config", "class_name"} & topology.keys():
        raise UnsupportedError(
            f"{subject} is a TensorFlow.js layers model, and anygpu reads graph models. Convert it with: {_CONVERT}"
        )
    if not topology.get("node"):
        raise ModelError(f"{subject} has no nodes; expected a TensorFlow.js graph model.")
    return dict(document)
