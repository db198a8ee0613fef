"""The backend for `torch.compile`. Dynamo finds it through the package's entry point.

Dynamo hands over a graph of PyTorch's Python functions, whose inputs include the weights. It is exported at its first
call, when there are real tensors and an error reaches the caller as it is.
"""

import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from anygpu.api.torch.aliases import Views
from anygpu.api.torch.exports import Exports
from anygpu.api.torch.gradients import attached
from anygpu.api.torch.runner import Runner, Settings, write_back
from anygpu.errors import InputError, ModelError, quoted
from anygpu.frontends.torch.exporting import export_flat
from anygpu.frontends.torch.names import distinct
from anygpu.frontends.torch.reader import Description, ParsedProgram, parse
from anygpu.support.threads import new_lock

_OPTIONS = ("device", "precision", "compare_weights")


def compile_graph(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` may hold `device`, `precision` and `compare_weights`, as for `anygpu.from_torch`."""
    unknown = [f"option {quoted(name)}" for name in options or () if name not in _OPTIONS]
    if unknown := unknown + ([] if mode is None else [f"mode {quoted(mode)}"]):
        raise InputError(f"the anygpu backend has no {unknown[0]}. Its options are {', '.join(map(quoted, _OPTIONS))}.")
    return _Compiled(graph, Settings("torch.compile", **(options or {}))).run


class _Program:
    """One export of the graph. Modules of one class share a graph, and each has a runner for its own weights."""

    def __init__(self, parsed: ParsedProgram, constants: Mapping[str, Any], floats: Mapping[int, float]) -> None:
        self.parsed, self.constants, self.floats = parsed, constants, floats
        self._runners: dict[tuple[int, ...], tuple[Runner, list[Any]]] = {}

    def runner(self, weights: Mapping[str, Any], settings: Settings) -> Runner:
        """It is dropped, with its memory on the GPU, when any of the weights is."""
        if (found := self._runners.get(key := tuple(map(id, weights.values())))) is None:
            runners = self._runners
            watches = [weakref.ref(x, lambda _: runners.pop(key, None)) for x in weights.values()]
            found = runners[key] = Runner(self.parsed, [*weights, *self.constants], settings), watches
        return found[0]


class _Compiled:
    def __init__(self, graph: Any, settings: Settings) -> None:
        self._settings, self._lock, self._views = settings, new_lock(), Views(graph)
        nodes = graph.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("example_value") for node in nodes]
        # Dynamo also passes each open size as an integer. Read off its tensor, it needs no plan for each value.
        axes = {
            str(size): (place, axis)
            for place, x in enumerate(examples)
            if isinstance(x, torch.Tensor)
            for axis, size in enumerate(x.shape)
        }
        self._origins = {
            at: axes[str(x)] for at, x in enumerate(examples) if isinstance(x, torch.SymInt) and str(x) in axes
        }
        self._names = distinct(node.name for node in nodes)
        self._weights = [at for at, node in enumerate(nodes) if _is_weight(node)]
        self._open = [[] if at in self._origins else _open_axes(x) for at, x in enumerate(examples)]
        # A float that has changed between calls comes as a tensor.
        self._floats = [at for at, node in enumerate(nodes) if _is_float(node)]
        self._modes = [
            node.args[0] for node in graph.graph.nodes if getattr(node.target, "__name__", "") == "_set_grad_enabled"
        ]
        self._programs = Exports[_Program]()

    def run(self, *inputs: Any) -> tuple[Any, ...]:
        program = self._program_for(inputs)
        weights = {self._names[place]: inputs[place] for place in self._weights}
        values = {**program.constants, **dict(zip(self._names, inputs))}
        with self._lock:
            runner = program.runner(weights, self._settings)
        results, changes = runner.run(values)
        rerun = None if program.parsed.is_random or changes else lambda given: self._views.graph(*given)
        wanted = [*self._views.needs_gradient, *[torch.is_grad_enabled()] * len(changes)]
        results += changes.values()
        with torch.set_grad_enabled(any(wanted)):
            tied = attached([x if is_wanted else None for x, is_wanted in zip(results, wanted)], inputs, (), rerun)
        results = [new if is_wanted else x for x, new, is_wanted in zip(results, tied, wanted)]
        write_back(values, dict(zip(changes, results[len(program.parsed.results) :])), weights)
        for mode in self._modes[-1:]:
            torch.set_grad_enabled(mode)
        return self._views.restored(inputs, results)

    def _program_for(self, inputs: Sequence[Any]) -> _Program:
        """Dynamo's guards have passed, but exporting may have assumed more."""

        def fits(program: _Program) -> bool:
            sizes = {name: _size_of(x) for name, x in zip(self._names, inputs)}
            return program.parsed.holds_for(sizes) and all(floats[at] == x for at, x in program.floats.items())

        floats = {at: inputs[at].item() for at in self._floats}
        key = (*(_size_of(x) for x, axes in zip(inputs, self._open) if axes), *floats.values())
        with self._lock:
            return self._programs.find(key, fits, lambda: self._export(inputs))

    def _export(self, inputs: Sequence[Any], floats: Mapping[int, float] | None = None) -> _Program:
        """Floats stay inputs, unless an operator needs to know one while it is traced."""
        examples = [None if at in self._origins or at in (floats or ()) else x for at, x in enumerate(inputs)]
        try:
            program = export_flat(_Filled(self._views.graph, self._origins, floats or {}), examples, self._open)
            return _Program(*parse(program, Description(self._names)), floats or {})
        except ModelError:
            if floats or not self._floats:
                raise
        return self._export(inputs, {at: inputs[at].item() for at in self._floats})


class _Filled(torch.nn.Module):  # type: ignore[misc]
    """Calls the graph, with the sizes and the floats that are left out of its arguments."""

    def __init__(self, graph: Any, origins: Mapping[int, tuple[int, int]], floats: Mapping[int, float]) -> None:
        super().__init__()
        self.graph, self._origins, self._floats = graph, origins, floats

    def forward(self, *flat_args: Any) -> Any:
        filled = {at: flat_args[place].shape[axis] for at, (place, axis) in self._origins.items()}
        filled |= {at: types.SimpleNamespace(item=lambda value=value: value) for at, value in self._floats.items()}
        return self.graph(*(filled.get(at, x) for at, x in enumerate(flat_args)))


def _is_weight(node: Any) -> bool:
    """Dynamo marks a module's buffers as static."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(node.meta.get("example_value"), torch.nn.Parameter) or bool(is_static)


def _is_float(node: Any) -> bool:
    x = node.meta.get("example_value")
    is_number = isinstance(x, torch.Tensor) and x.dtype == torch.float64 and not x.ndim
    return is_number and all(user.target == "item" for user in node.users)


def _open_axes(example: Any) -> list[int]:
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    return [axis for axis, size in enumerate(sizes) if isinstance(size, torch.SymInt)]


def _size_of(value: Any) -> Any:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else value
