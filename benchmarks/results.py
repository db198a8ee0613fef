"""What a run of the benchmark found, as it is saved in JSON."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass
class Cell:
    """One engine on one case. A cell that failed, its check included, has no figures."""

    figures: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    # What is not one number: the kernels chosen, or parts of a profile.
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Row:
    name: str
    kind: Literal["operator", "network", "detector", "sweep"]
    description: str
    cells: dict[str, Cell] = field(default_factory=dict)
    target: float | None = None

    def figure(self, *engines: str, name: str = "seconds") -> float | None:
        """The least of these engines' figures."""
        values = [self.cells[engine].figures.get(name) for engine in engines if engine in self.cells]
        return min((value for value in values if value is not None), default=None)

    def ratio(self, ours: str, *theirs: str, name: str = "seconds") -> float | None:
        """One engine's figure over the least of the others'."""
        above, below = self.figure(ours, name=name), self.figure(*theirs, name=name)
        return above / below if above and below and below > 0 else None


@dataclass
class Results:
    command: str
    environment: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that a run that is killed leaves a whole file.
        partial = path.with_name(f"{path.name}.part")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        partial.replace(path)

    @property
    def has_failure(self) -> bool:
        return any(cell.failure for row in self.rows for cell in row.cells.values())

    @staticmethod
    def load(path: Path) -> "Results":
        saved = json.loads(path.read_text(encoding="utf-8"))
        rows = [
            Row(**{**row, "cells": {engine: Cell(**cell) for engine, cell in row["cells"].items()}})
            for row in saved["rows"]
        ]
        return Results(saved["command"], saved["environment"], rows)
