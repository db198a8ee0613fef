"""The module that `from_torch` returns."""

import operator
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from anygpu.api.model import Model
from anygpu.api.torch.calls import Call, is_same
from anygpu.api.torch.gradients import attached
from anygpu.api.torch.runner import Runner, Settings, write_back
from anygpu.errors import InputError, quoted
from anygpu.frontends.torch.exporting import export, export_flat
from anygpu.frontends.torch.reader import Description, ParsedProgram, Port, parse
from anygpu.graph.precision import PrecisionName
from anygpu.runtime import DeviceChoice
from anygpu.support.threads import new_lock

_MOST_PROGRAMS, _MOST_SIZES = 16, 4096


@dataclass(frozen=True)
class _Variant:
    """The module as it was exported once."""

    runner: Runner
    result_tree: Any
    is_training: bool
    # For each weight, what holds it and under which name.
    holders: Mapping[str, tuple[Any, str]]

    def weights(self) -> dict[str, Any]:
        return {name: getattr(holder, attribute) for name, (holder, attribute) in self.holders.items()}


class TorchModule(torch.nn.Module):  # type: ignore[misc]
    """A module that runs on anygpu. Make one with `anygpu.from_torch`."""

    def __init__(
        self,
        module: Any,
        args: Any,
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any,
        device: DeviceChoice,
        precision: PrecisionName,
    ) -> None:
        super().__init__()
        args = _checked_example(module, args)
        self.module, self.training, self._lock = module, module.training, new_lock()
        self._call = Call(module.forward, args, kwargs)
        kwargs = {name: kwargs[name] for name in self._call.keywords}
        if hasattr(dynamic_shapes, "dynamic_shapes"):
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
        program = export(module, args, kwargs, dynamic_shapes)
        parsed, tensors = parse(program)
        self._ports = list(parsed.arguments.values())
        declared = dict(zip((port.name for port in self._ports), self._call.declared(args, kwargs, dynamic_shapes)))
        labels = {
            (name, axis): size.__name__
            for name, own in declared.items()
            for axis, size in own.items()
            if hasattr(size, "__name__")
        }
        self._settings = Settings(type(module).__name__, device, precision, labels)
        self._open = [sorted({*port.open_axes, *declared[port.name]}) for port in self._ports]
        self._allowed = parsed.conditions[-1].as_declared(declared)
        self._first = self._variant(program, module, parsed, tensors)
        self._variants, self._by_sizes = [self._first], dict[tuple[Any, ...], _Variant]()
        self._first.runner.model(self._first.weights())

    @property
    def model(self) -> Model:
        """The Model for the module's present weights, to profile, tune or export."""
        return self._first.runner.model(self._first.weights())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = list(map(_checked, self._ports, self._call.leaves(args, kwargs)))
        variant = self._variant_for(leaves)
        parsed, weights = variant.runner.parsed, variant.weights()
        values = weights | {port.name: leaf for port, leaf in zip(self._ports, leaves)}
        results, changes = variant.runner.run(values)
        rerun = None if parsed.is_random or changes else lambda given: pytree.tree_leaves(self._on(given))
        tied = attached([*results, *changes.values()], leaves, list(weights.values()), rerun)
        write_back(values, dict(zip(changes, tied[len(results) :])), weights)
        return variant.result_tree.unflatten(tied[: len(results)])

    def _on(self, leaves: Sequence[Any]) -> Any:
        args, kwargs = self._call.tree.unflatten(leaves)
        return self.module(*args, **kwargs)

    def _variant_for(self, leaves: list[Any]) -> _Variant:
        """The module is exported again for sizes at which its code may take another path, such as a batch of 1."""
        sizes = {
            x.name: leaf if x.shape is None else tuple(leaf.shape) for x, leaf in zip(self._ports, leaves) if x.dtype
        }
        key = (is_training := self.module.training, *sizes.values())
        with self._lock:
            if (variant := self._by_sizes.get(key)) is None:
                self._allowed.symbols(sizes)
                fitting = (
                    x for x in self._variants if x.is_training == is_training and x.runner.parsed.holds_for(sizes)
                )
                if (variant := next(fitting, None)) is None:
                    flat = _Flat(self.module, self._call.tree)
                    program = export_flat(flat, leaves, self._open)
                    variant = self._variant(
                        program, flat, *parse(program, Description([port.name for port in self._ports]))
                    )
                    self._variants = [self._first, *self._variants[1:][2 - _MOST_PROGRAMS :], variant]
                    self._by_sizes.clear()
                if len(self._by_sizes) >= _MOST_SIZES:
                    self._by_sizes.clear()
                self._by_sizes[key] = variant
            return variant

    def _variant(self, program: Any, root: Any, parsed: ParsedProgram, tensors: Mapping[str, Any]) -> _Variant:
        holders = {port.name: _holder(root, path, tensors[port.name]) for port, path in parsed.weights.values()}
        return _Variant(
            Runner(parsed, holders, self._settings), program.call_spec.out_spec, self.module.training, holders
        )


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, tree: Any) -> None:
        super().__init__()
        self.module, self._unflatten = module, tree.unflatten

    def forward(self, *flat_args: Any) -> Any:
        args, kwargs = self._unflatten(flat_args)
        return self.module(*args, **kwargs)


def _checked_example(module: Any, args: Any) -> tuple[Any, ...]:
    if not isinstance(module, torch.nn.Module):
        is_program = isinstance(module, torch.export.ExportedProgram)
        advice = "Pass it to anygpu.load." if is_program else 'For a function, use torch.compile(backend="anygpu").'
        raise InputError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}. {advice}")
    if not isinstance(args, tuple | list | torch.Tensor):
        advice = " Pass keyword arguments as from_torch(module, (), kwargs)." * isinstance(args, Mapping)
        raise InputError(f"args must be a tuple of example inputs, not {type(args).__name__}.{advice}")
    return (args,) if isinstance(args, torch.Tensor) else tuple(args)


def _checked(port: Port, leaf: Any) -> Any:
    if port.dtype is None:
        if not is_same(leaf, port.constant):
            found = "a tensor" if isinstance(leaf, torch.Tensor) else repr(leaf)
            raise InputError(
                f"argument {quoted(port.name)} is {found}, but the module was exported for {port.constant!r} alone. "
                "Call anygpu.from_torch with an example like this call."
            )
        return leaf
    try:
        return operator.index(leaf) if port.shape is None else torch.as_tensor(leaf)
    except (TypeError, ValueError, RuntimeError):
        wanted = "an integer" if port.shape is None else "a tensor"
        raise InputError(f"argument {quoted(port.name)} must be {wanted}, not {type(leaf).__name__}.") from None


def _holder(root: Any, path: str, tensor: Any) -> tuple[Any, str]:
    """A constant that the code makes or captures has no place in the module."""
    prefix, _, attribute = path.rpartition(".")
    try:
        holder = root.get_submodule(prefix)
        is_there = getattr(holder, attribute).data_ptr() == tensor.data_ptr()
    except (AttributeError, RuntimeError):
        is_there = False
    return (holder, attribute) if is_there else (types.SimpleNamespace(tensor=tensor), "tensor")
