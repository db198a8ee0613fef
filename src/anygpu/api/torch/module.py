"""The module that `from_torch` returns."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from anygpu.api.model import Model
from anygpu.api.torch.calls import Call, is_same
from anygpu.api.torch.exports import Exports
from anygpu.api.torch.gradients import attached
from anygpu.api.torch.runner import Runner, Settings, write_back
from anygpu.errors import InputError, quoted
from anygpu.frontends.torch.exporting import export, export_flat
from anygpu.frontends.torch.reader import Description, ParsedProgram, Port, parse
from anygpu.support.threads import new_lock


@dataclass(frozen=True, eq=False)
class _Variant:
    """The module as it was exported once."""

    runner: Runner
    result_tree: Any
    structure: tuple[Any, ...]
    # For each weight: the module that holds it, in which of its tables, and under which name.
    holders: Mapping[str, tuple[Any, Mapping[str, Any], str]]

    def weights(self) -> dict[str, Any]:
        """A module's `getattr` is slow, and only needed for what is no longer in the same table."""
        return {
            name: table[attribute] if attribute in table else getattr(holder, attribute)
            for name, (holder, table, attribute) in self.holders.items()
        }


class TorchModule(torch.nn.Module):  # type: ignore[misc]
    """A module that runs on anygpu. Make one with `anygpu.from_torch`."""

    def __init__(
        self, module: Any, args: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any, settings: Settings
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
        self._settings = replace(settings, labels=labels)
        self._open = [sorted({*port.open_axes, *declared[port.name]}) for port in self._ports]
        self._allowed = parsed.conditions[-1].as_declared(declared)
        self._example = pytree.tree_map_only(torch.Tensor, torch.empty_like, self._call.leaves(args, kwargs))
        self._variants = Exports[_Variant]()
        first = self._variant(program, module, parsed, tensors)
        self._variants.find((first.structure, *self._sizes(self._example).values()), bool, lambda: first)
        first.runner.model(first.weights())

    @property
    def model(self) -> Model:
        """The Model for the example and the module's present weights, to profile, tune or export."""
        variant, weights = self._current(self._example)
        return variant.runner.model(weights)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves = list(map(_checked, self._ports, self._call.leaves(args, kwargs)))
        variant, weights = self._current(leaves)
        values = weights | {port.name: leaf for port, leaf in zip(self._ports, leaves)}
        results, changes = variant.runner.run(values)
        rerun = (
            None if variant.runner.parsed.is_random or changes else lambda given: pytree.tree_leaves(self._on(given))
        )
        tied = attached([*results, *changes.values()], leaves, list(weights.values()), rerun)
        write_back(values, dict(zip(changes, tied[len(results) :])), weights)
        return variant.result_tree.unflatten(tied[: len(results)])

    def _on(self, leaves: Sequence[Any]) -> Any:
        args, kwargs = self._call.tree.unflatten(leaves)
        return self.module(*args, **kwargs)

    def _current(self, leaves: list[Any]) -> tuple[_Variant, dict[str, Any]]:
        """The module is exported again where its code may take another path, such as for a batch of 1."""

        def fits(variant: _Variant) -> bool:
            self._allowed.symbols(sizes)
            return variant.structure == structure and variant.runner.parsed.holds_for(sizes)

        def exported() -> _Variant:
            program = export_flat(flat := _Flat(self.module, self._call.tree), leaves, self._open)
            return self._variant(program, flat, *parse(program, Description([port.name for port in self._ports])))

        # During an export, the module holds fake weights.
        with self._lock:
            sizes, structure = self._sizes(leaves), _structure(self.module)
            variant = self._variants.find((structure, *sizes.values()), fits, exported)
            return variant, variant.weights()

    def _sizes(self, leaves: Sequence[Any]) -> dict[str, Any]:
        return {
            x.name: leaf if x.shape is None else tuple(leaf.shape) for x, leaf in zip(self._ports, leaves) if x.dtype
        }

    def _variant(self, program: Any, root: Any, parsed: ParsedProgram, tensors: Mapping[str, Any]) -> _Variant:
        holders = {port.name: _holder(root, path, tensors[port.name]) for port, path in parsed.weights.values()}
        runner = Runner(parsed, holders, self._settings)
        return _Variant(runner, program.call_spec.out_spec, _structure(self.module), holders)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: Any, tree: Any) -> None:
        super().__init__()
        self.module, self._unflatten = module, tree.unflatten

    def forward(self, *flat_args: Any) -> Any:
        args, kwargs = self._unflatten(flat_args)
        return self.module(*args, **kwargs)


def _structure(module: Any) -> tuple[Any, ...]:
    """All its parts, and their modes. `modules()` takes several times as long."""
    parts, seen = [module], {None, module}
    for part in parts:
        for child in part._modules.values():
            if child not in seen:
                seen.add(child)
                parts.append(child)
    return (*parts, *[part.training for part in parts])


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


def _holder(root: Any, path: str, tensor: Any) -> tuple[Any, Mapping[str, Any], str]:
    """A constant that the code makes or captures has no place in the module."""
    prefix, _, attribute = path.rpartition(".")
    with contextlib.suppress(AttributeError, RuntimeError):
        holder = root.get_submodule(prefix)
        for table in (holder._parameters, holder._buffers, vars(holder)):
            if attribute in table and table[attribute].data_ptr() == tensor.data_ptr():
                return holder, table, attribute
    return None, {attribute: tensor}, attribute
