"""The cache of tuning results.

Each result is a file of its own that is renamed into place, so writers need no lock. A result only names one of the
candidates on offer, all of which are right, so a damaged one can cost nothing but speed.
"""

import contextlib
import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from anygpu.codegen.wgsl.kernels import Candidate
from anygpu.errors import AnygpuWarning, InputError, quoted
from anygpu.graph import Node
from anygpu.graph.expr import Int, typical
from anygpu.runtime import Device
from anygpu.support import files

FORMAT, VERSION = "anygpu-tuning", 1

# The limits that decide which candidates there are.
_LIMITS = ("max-compute-workgroup-storage-size", "max-compute-invocations-per-workgroup")
_LARGEST_FILE = 1 << 16


class Choices:
    """A chooser of kernels for one adapter and driver. Unless `stored`, it ignores what earlier processes found."""

    def __init__(self, device: Device, stored: bool = True) -> None:
        self._adapter = [device.name, device.vendor, device.driver, device.backend, *map(device.limits.get, _LIMITS)]
        self.folder = files.cache_folder() / "tuning" / _digest(self._adapter)
        self._results: dict[str, Mapping[str, Any]] = {}
        self._stored = stored

    def __call__(self, node: Node, candidates: Sequence[Candidate]) -> Candidate:
        if len(candidates) > 1 and (self._results or (self._stored and self.folder.is_dir())):
            name = _digest(signature(node))
            result = self._results.get(name) or (self._read(name) if self._stored else {})
            # A winner has beaten only the default of its day, which another release or library may have replaced.
            if candidates[0].name == result.get("default"):
                return next((found for found in candidates if found.name == result.get("kernel")), candidates[0])
        return candidates[0]

    def in_force(self) -> object:
        """Plain data that changes whenever a choice may."""
        names = sorted(path.name.partition(".")[0] for path in self.folder.glob("*.json")) if self._stored else []
        results = {name: self._read(name) for name in names} | self._results
        return sorted((name, result.get("default"), result.get("kernel")) for name, result in results.items())

    def keep(self, results: Mapping[str, Mapping[str, Any]]) -> None:
        """By `signature`. Each has the `default` candidate's name and the winning `kernel`'s."""
        self._results |= {_digest(key): result for key, result in results.items()}
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for key, result in results.items():
                record = {"format": FORMAT, "version": VERSION, "adapter": self._adapter, "signature": key, **result}
                with files.replacing(self._path(_digest(key))) as file:
                    file.write(json.dumps(record, indent=1).encode())
        except (OSError, InputError) as error:
            message = f"The tuning holds only until the model is closed, as {quoted(self.folder)} took no file: {error}"
            warnings.warn(message, AnygpuWarning, stacklevel=4)

    def _path(self, name: str) -> Path:
        # With the version in the name, releases that share a cache do not overwrite each other.
        return self.folder / f"{name}.v{VERSION}.json"

    def _read(self, name: str) -> Mapping[str, Any]:
        with contextlib.suppress(OSError, ValueError, RecursionError), self._path(name).open("rb") as file:
            record = json.loads(file.read(_LARGEST_FILE))
            if isinstance(record, dict) and (record.get("format"), record.get("version")) == (FORMAT, VERSION):
                return record
        return {}


def signature(node: Node) -> str:
    """What decides a kernel's speed, apart from the nodes fused into it. Stored results depend on this text."""
    tensors = [f"{'constant ' * x.is_constant}{x.dtype}{_plain(x.shape)}" for x in (*node.inputs, node)]
    attributes = vars(node.primitive)
    settings = [f"{name}={_plain(attributes[name])}" for name in _SETTINGS if name in attributes]
    return f"{node.primitive.name}({', '.join([*tensors[:-1], *settings])}) -> {tensors[-1]}"


_SETTINGS = ("kind", "axes", "taps", "strides", "dilations", "before", "groups")


def _plain(value: object) -> str:
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_plain, value))}]"
    return f"~{typical(value)}" if isinstance(value, Int) else str(value)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
