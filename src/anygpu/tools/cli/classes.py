"""The highest-scoring classes of a classifier's outputs."""

import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.graph.dtypes import Array
from anygpu.support.display import shape_text
from anygpu.tools.cli.inputs import reading

# Left to choose among all code pages, a detector often takes a short Windows-1252 file for another.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


class Ranked(TypedDict):
    index: int
    label: str | None
    score: float | None


def read_labels(file: str) -> list[str]:
    """One label a line, a JSON list, a JSON object by index, or a Hugging Face config.json."""
    with reading(file):
        text = decoded_text(Path(file).expanduser().read_bytes())
        if not file.lower().endswith(".json"):
            return [line.strip() for line in text.rstrip().split("\n")]
        labels = json.loads(text)
        if isinstance(labels, dict):
            by_index = labels.get("id2label", labels)
            labels = [by_index.get(str(index)) for index in range(len(by_index))]
        if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
            raise ValueError('expected a list of labels, or an object with the keys "0", "1" and so on')
        return labels


def decoded_text(data: bytes) -> str:
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("it is not text in a known encoding. Save it as UTF-8")
    return io.TextIOWrapper(io.BytesIO(data), encoding).read()


def top_classes(
    outputs: Mapping[str, Array], labels: Sequence[str] | None, count: int
) -> dict[str, list[list[Ranked]]]:
    """For each output that has one score for each label, the best classes in each of its rows."""
    ranked = {}
    for name, scores in outputs.items():
        # Some convolutional classifiers end in (batch, classes, 1, 1).
        while scores.ndim > 2 and scores.shape[-1] == 1:
            scores = scores[..., 0]
        if scores.ndim and scores.size and (labels is None or scores.shape[-1] == len(labels)):
            rows = scores.reshape(-1, scores.shape[-1]).astype(np.float64)
            ranked[name] = [_best(row, labels, count) for row in rows]
    if labels is not None and not ranked:
        shapes = ", ".join(f"{quoted(name)} is {shape_text(array.shape)}" for name, array in outputs.items())
        raise InputError(f"--labels gives {len(labels)} labels, but no output has that many classes: {shapes}.")
    return ranked


def _best(scores: Array, labels: Sequence[str] | None, count: int) -> list[Ranked]:
    return [
        Ranked(
            index=int(index),
            label=labels[index] if labels else None,
            score=float(scores[index]) if np.isfinite(scores[index]) else None,
        )
        for index in np.argsort(-scores, kind="stable")[:count]
    ]
