"""The settings of the patches in force, and the session that a package gets under them."""

import contextlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from anygpu.api.session.inference import InferenceSession, ModelSource
from anygpu.api.session.profile import CPU
from anygpu.errors import AnygpuWarning, quoted
from anygpu.graph.precision import PrecisionName
from anygpu.runtime import DeviceChoice


@dataclass(frozen=True)
class ModelFile:
    """What `only` is asked about. `path` is "" for a model that is given as bytes. `size` is in bytes."""

    path: str
    size: int

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        if isinstance(source, bytes):
            return cls("", len(source))
        with contextlib.suppress(OSError, ValueError):
            return cls(os.fspath(source), Path(source).stat().st_size)
        return cls(os.fspath(source), 0)

    def __str__(self) -> str:
        return quoted(self.path) if self.path else f"The model of {self.size:,} bytes"


@dataclass(frozen=True, eq=False)
class Settings:
    device: DeviceChoice = None
    precision: PrecisionName = "f32"
    only: Callable[[ModelFile], bool] | None = None
    fallback: bool = True

    def takes(self, source: ModelSource) -> bool:
        return self.only is None or bool(self.only(ModelFile.of(source)))


# The latest comes last.
active: list[Settings] = []


def warn(source: ModelSource, text: str, stacklevel: int) -> None:
    warnings.warn(f"{ModelFile.of(source)} {text}", AnygpuWarning, stacklevel=stacklevel + 1)


class PatchedSession(InferenceSession):
    def get_providers(self) -> list[str]:
        """ONNX Runtime always lists the CPU last, and some packages stop if a provider that they named is missing."""
        return list(dict.fromkeys([*super().get_providers(), CPU]))
