"""Saves a model's outputs."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from anygpu.errors import InputError, quoted
from anygpu.graph.dtypes import Array
from anygpu.support import files


def check_destination(path: Path, output_count: int) -> None:
    """Find before the run what would fail after it."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise InputError(f"cannot save to {quoted(path)}: the name must end in .npy or .npz.")
    if suffix == ".npy" and output_count != 1:
        raise InputError(
            f"cannot save {output_count} outputs to {quoted(path)}. Use a .npz file, or pick one with --outputs."
        )
    files.require_folder(path)


def save(path: Path, outputs: Mapping[str, Array], comment: bytes = b"") -> None:
    """`comment` is for a .npz archive, where NumPy does not see it."""
    with files.replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(outputs.values())))
            return
        # `numpy.savez` would take an output called "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = comment
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
