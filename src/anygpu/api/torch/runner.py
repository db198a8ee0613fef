"""Runs a parsed program on PyTorch's tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from anygpu.api.loading import load
from anygpu.api.model import Model
from anygpu.api.torch.watching import Snapshot
from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.frontends.torch.reader import ParsedProgram, Port, constants_of, require_plain
from anygpu.frontends.torch.values import dtype_of, port_array, tensor_of
from anygpu.graph.precision import PrecisionName, precision_named
from anygpu.runtime import DeviceChoice
from anygpu.support.threads import new_lock


@dataclass(frozen=True)
class Settings:
    title: str
    device: DeviceChoice = None
    precision: PrecisionName = "f32"
    compare_weights: bool = True
    # The caller's names for open axes.
    labels: Mapping[tuple[str, int], str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        precision_named(self.precision)
        if not isinstance(self.compare_weights, bool):
            raise InputError(f"compare_weights must be True or False, not {self.compare_weights!r}.")


class Runner:
    """The inputs named in `weights` are uploaded once, and again when they change. The others are fed in each run."""

    def __init__(self, parsed: ParsedProgram, weights: Collection[str], settings: Settings) -> None:
        self.parsed, self._settings, self._lock = parsed, settings, new_lock()
        ports = {port.name: port for port in parsed.ports.values()}
        self._fixed = {name: port for name, port in ports.items() if name in weights and name not in parsed.changes}
        self._fed = [port for name, port in ports.items() if name not in self._fixed]
        self._loaded: tuple[Model, Snapshot] | None = None

    def model(self, values: Mapping[str, Any]) -> Model:
        """For the weights as they are now."""
        weights = {name: values[name] for name in self._fixed}
        with self._lock:
            if self._loaded is None or not self._loaded[1].holds_for(weights.values()):
                # The old weights leave the GPU before the new ones arrive.
                self._loaded = None
                self._loaded = self._load(weights)
            return self._loaded[0]

    def run(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The leaves of the result, and the new values of the tensors that the program changes."""
        self._require_apart(values)
        feeds = {port.name: _fed(port, values[port.name]) for port in self._fed}
        found = self._run_as_loaded(feeds, values)
        found = self.model(values).run(feeds) if found is None else found
        results = [
            port.constant if port.dtype is None else _given(port, found[port.name]) for port in self.parsed.results
        ]
        return results, {name: _given(port, found[port.name]) for name, port in self.parsed.changes.items()}

    def _run_as_loaded(self, feeds: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any] | None:
        """The weights are checked while the GPU works. None if they have changed."""
        if (loaded := self._loaded) is None:
            return None
        return loaded[0]._run_if(feeds, None, lambda: loaded[1].holds_for(map(values.__getitem__, self._fixed)))

    def _load(self, weights: Mapping[str, Any]) -> tuple[Model, Snapshot]:
        for name, x in weights.items():
            port = self._fixed[name]
            if x.dtype != port.dtype or any(isinstance(a, int) and a != b for a, b in zip(port.shape or (), x.shape)):
                raise InputError(
                    f"weight {quoted(name)} is now {x.dtype} of shape {tuple(x.shape)}, but was exported as "
                    f"{port.dtype} of shape {port.shape}. Call anygpu.from_torch again."
                )
        settings = self._settings
        weights = {} if self.parsed.unsupported else weights
        require_plain(weights)
        # Before the copies, or another thread's write in between would never be noticed.
        snapshot = Snapshot(weights.values(), settings.compare_weights)
        source = self.parsed.source(constants_of(weights), labels=settings.labels)
        model = load(source, settings.device, precision=settings.precision)
        model._title = settings.title
        return model, snapshot

    def _require_apart(self, values: Mapping[str, Any]) -> None:
        """The program takes it that changing one tensor changes no other."""
        for name in self.parsed.changes:
            for other, x in values.items():
                if other != name and isinstance(x, torch.Tensor) and _overlap(x, values[name]):
                    raise UnsupportedError(
                        f"the module changes {quoted(name)} in place, which shares its memory with {quoted(other)}. "
                        "Pass a clone of one of them."
                    )


def write_back(values: Mapping[str, Any], changes: Mapping[str, Any], weights: Collection[str]) -> None:
    """As in PyTorch, a module's running statistics do not become part of the gradient's graph."""
    for name, new in changes.items():
        with torch.set_grad_enabled(torch.is_grad_enabled() and name not in weights):
            values[name].copy_(new)


def _overlap(a: Any, b: Any) -> bool:
    def end(x: Any) -> Any:
        return x.data_ptr() + x.element_size() * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride())))

    is_shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() and a.numel() and b.numel()
    return bool(is_shared and a.data_ptr() < end(b) and b.data_ptr() < end(a))


def _fed(port: Port, value: Any) -> Any:
    if port.shape is None:
        return np.asarray(value, dtype_of(port.dtype))
    if value.dtype != port.dtype:
        raise InputError(
            f"input {quoted(port.name)} has dtype {value.dtype}, but the module was exported for {port.dtype}. "
            f"If the values are right as they are, pass tensor.to({port.dtype})."
        )
    if torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
        raise UnsupportedError(f"input {quoted(port.name)} has a tangent, but anygpu computes no derivatives.")
    if value.layout != torch.strided or value.is_nested or value.is_meta:
        raise UnsupportedError(f"input {quoted(port.name)} is sparse, nested or on the meta device.")
    return port_array(value)


def _given(port: Port, array: Any) -> Any:
    return array.item() if port.shape is None else tensor_of(array, port.dtype).to(port.device)
