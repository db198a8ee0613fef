"""Writes outputs to a file that is either complete or absent."""

import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from anygpu.dtypes import Array
from anygpu.errors import InputError, quoted


def check_destination(path: Path, output_count: int) -> None:
    """Find before the run what would fail after it."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise InputError(f"cannot save to {quoted(path)}: the name must end in .npy or .npz.")
    if suffix == ".npy" and output_count != 1:
        raise InputError(
            f"cannot save {output_count} outputs to {quoted(path)}. Use a .npz file, or pick one with --outputs."
        )
    try:
        path.absolute().parent.stat()
    except OSError as error:
        raise InputError(f"cannot save to {quoted(path)}, in {quoted(path.parent)}: {error.strerror}.") from error


def save(path: Path, outputs: Mapping[str, Array]) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        file = partial.open("xb")
        try:
            with file:
                if path.suffix.lower() == ".npy":
                    np.save(file, next(iter(outputs.values())))
                else:
                    # `numpy.savez` would take an output called "file" for its own argument.
                    with zipfile.ZipFile(file, "w") as archive:
                        for name, array in outputs.items():
                            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                                np.save(member, array)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot save to {quoted(path)}: {error.strerror or error}.") from error
