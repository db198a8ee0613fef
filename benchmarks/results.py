"""What a run of the benchmark found, as it is saved in JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal


@dataclass
class Cell:
    """One engine on one case. A cell that failed, its check included, has no figures."""

    figures: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None


@dataclass
class Row:
    name: str
    kind: Literal["operator", "network", "detector"]
    description: str
    cells: dict[str, Cell] = field(default_factory=dict)


@dataclass
class Results:
    command: str
    environment: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text(encoding="utf-8"))
        rows = [
            Row(**{**row, "cells": {engine: Cell(**cell) for engine, cell in row["cells"].items()}})
            for row in saved["rows"]
        ]
        return Results(saved["command"], saved["environment"], rows)
