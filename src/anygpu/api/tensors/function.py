"""`jit`, which records a function's calls once for each signature, and runs them as one plan."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import inspect
import os
import types
from collections.abc import Callable, Coroutine, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast, overload

import numpy as np

from anygpu.api.tensors import execution, trees
from anygpu.api.tensors.arguments import as_array
from anygpu.api.tensors.copies import copied
from anygpu.api.tensors.core import Tensor, as_tensor
from anygpu.api.tensors.execution import Engine
from anygpu.api.tensors.expression import Data, Leaf, Value, ordered, shared_device, value_of
from anygpu.api.tensors.models import ModelFunction, noise_leaves, recording_models
from anygpu.api.tensors.program import Program
from anygpu.api.tensors.snapshot import Snapshot, alike
from anygpu.api.tensors.surroundings import TooWideError, surroundings
from anygpu.errors import DeviceError, InputError, quoted
from anygpu.graph import ir
from anygpu.graph.dtypes import Array
from anygpu.graph.precision import FULL, Precision, PrecisionName
from anygpu.runtime import Device, DeviceChoice, tuning
from anygpu.runtime.engine import GpuEngine, Statistics
from anygpu.runtime.engine.gpu_engine import Launch
from anygpu.runtime.engine.mapping import AHEAD, ASYNC_RUNS, mapped
from anygpu.runtime.tuning import Tuning
from anygpu.support import stopwatch
from anygpu.support.pools import Pool
from anygpu.support.threads import new_lock

# Loading waits for what is imported here, so these two are imported where they are used.
if TYPE_CHECKING:
    from anygpu.export import Example as Examples
    from anygpu.profiling import Report, Verdict

_MOST_SIGNATURES = 256
_MOST_ENGINES = 16

_Kept = TypeVar("_Kept")


@dataclass(frozen=True)
class _Recording:
    """`inputs` gives the argument behind each input, and whether that is fed as the terms of an angle."""

    program: Program
    inputs: dict[str, tuple[int, bool]]
    results: trees.Tree
    names: tuple[str, ...]
    models: tuple[ModelFunction, ...]
    settings: list[Any]
    # All else that the function may have read, as it was before the call.
    surroundings: Snapshot

    def change(self, settings: Sequence[Any]) -> str | None:
        """What keeps it from serving a call whose settings equal its own."""
        return self.surroundings.change() if all(map(alike, settings, self.settings)) else "a setting's attribute"


@dataclass(frozen=True)
class _Run:
    recording: _Recording
    engine: Engine
    device: Device
    feeds: dict[str, Data]
    gives_tensors: bool
    # The arguments that are inputs, by name.
    given: dict[str, Value]

    def start(self, launch: Launch | None = None) -> Callable[[], list[Any]]:
        """Gives a function that waits for the results."""
        outputs = self.recording.program.output_names
        finish = execution.start(self.engine, self.feeds, outputs, self.gives_tensors, launch) if outputs else dict
        device = self.device if self.gives_tensors else None

        def results() -> list[Any]:
            data = finish()
            return [data[name] if device is None else Tensor(value_of(data[name], device)) for name in outputs]

        return results


class Function:
    """A function that runs as one plan. Make one with `anygpu.jit`."""

    def __init__(self, function: Callable[..., Any], device: DeviceChoice = None) -> None:
        if not callable(function):
            raise InputError(f"jit takes a function, not a {type(function).__name__}. Name a device with device=.")
        functools.update_wrapper(self, function, updated=())
        self._function, self._signature, self._device = function, inspect.signature(function), device
        self._name = getattr(function, "__name__", "the function")
        self._recordings: dict[Hashable, _Recording] = {}
        # What could not be followed, by the calls' settings. To search again for each call would take long.
        self._unfollowed: dict[Hashable, Snapshot] = {}
        self._engines: dict[Hashable, Engine] = {}
        self._lock = new_lock()
        self._pool = Pool(ASYNC_RUNS)
        self._journal = stopwatch.Journal()

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Gives arrays, or Tensors if any argument is one."""
        with stopwatch.Timeline(stopwatch.CHECKING) as timeline:
            with self._lock:
                if (run := self._prepared(arguments, keywords)) is None:
                    return self._function(*arguments, **keywords)
                finish = run.start()
            results = finish()
            self._journal.add(timeline)
            return trees.unflatten(run.recording.results, iter(results))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Run on a dict from parameter names to arguments, like a model. Gives one flat dict of results."""
        with stopwatch.Timeline(stopwatch.CHECKING) as timeline:
            results = self._start(feeds)()
            self._journal.add(timeline)
            return results

    def run_async(self, feeds: Mapping[str, Any]) -> Coroutine[Any, Any, dict[str, Any]]:
        """`run`, without holding up the event loop. The arrays are copied in the call, before it is awaited."""
        return self._pool.awaited(functools.partial(self.run, copied(feeds)))

    def map(
        self, items: Iterable[Mapping[str, Any]], *, ahead: int = AHEAD, return_errors: bool = False
    ) -> Iterator[Any]:
        """`run` on each dict in turn, with several runs under way, as `Model.map` does."""
        return mapped(self._start, items, ahead, return_errors)

    def profile(self, feeds: Mapping[str, Any], runs: int | None = None) -> Report:
        """Account for the time of a call on these arguments, over `runs` calls or about a second."""
        from anygpu import profiling

        with self._lock:
            if not self._journal.runs:
                # Recording is part of the first call, so it must not happen before.
                self.run(feeds)
            run = self._fed(feeds)
            subject = profiling.Subject(self._name, run.device, run.engine, run.feeds, self._journal)
            return profiling.profile(subject, functools.partial(self.run, feeds), runs)

    def verify(self, feeds: Mapping[str, Any], tolerance: float | None = None) -> Verdict:
        """Run the GPU beside NumPy, and name the first operation that differs, or turns NaN or infinite."""
        from anygpu import profiling

        with self._lock:
            run = self._fed(feeds)
            verdict = profiling.verify(run.engine, run.feeds, run.recording.program.output_names, tolerance)
            return dataclasses.replace(verdict, outputs=dict(zip(run.recording.names, verdict.outputs.values())))

    def tune(self, feeds: Mapping[str, Any], seconds: float = 30.0, progress: bool | None = None) -> Tuning:
        """Search for faster kernels for arguments of these sizes, as `Model.tune` does."""
        with self._lock:
            run = self._fed(feeds)
            return tuning.tune(run.engine, run.feeds, run.recording.program.output_names, seconds, progress)

    def export(
        self,
        folder: str | os.PathLike[str],
        example: Examples,
        backends: Sequence[str] | None = None,
        precision: PrecisionName | None = None,
        gpu: str | None = None,
    ) -> None:
        """Write a folder whose `model.js` runs the function in a web page, as `Model.export` does.

        Settings keep the example's values. A size stays open only if it differs among a list of examples.
        """
        from anygpu import export

        with self._lock:
            first, *_ = runs = [self._fed(feeds) for feeds in export.examples_in(example)]
            recording, names = first.recording, list(first.given)
            if any(run.recording.program != recording.program for run in runs):
                raise InputError(
                    f"{self._name} takes other steps for one example than for another, so they cannot share an export. "
                    "Its settings differ, or its Python code uses a size that does."
                )
            with first.engine.keeping_state():
                first.engine.reset()
                results = first.start()()
            subject = export.Exported(
                self._name,
                recording.program,
                [{name: execution.on_host(data) for name, data in run.feeds.items()} for run in runs],
                {name: execution.on_host(execution.data_of(value)) for name, value in first.given.items()},
                dict(zip(recording.names, map(np.asarray, results))),
                dict(zip(recording.names, recording.program.output_names)),
                _precision_of(recording),
                {name: names[number] for name, (number, as_angle) in recording.inputs.items() if as_angle},
                gpu=gpu,
            )
        export.export(subject, folder, backends, precision, dynamic=False)

    def statistics(self, feeds: Mapping[str, Any]) -> Statistics:
        """The dispatches, shaders and GPU memory that a run on these arguments takes."""
        with self._lock:
            run = self._fed(feeds)
            if not isinstance(run.engine, GpuEngine):
                return Statistics(0, 0, 0, 0)
            return run.engine.statistics(run.feeds, run.recording.program.output_names)

    def close(self) -> None:
        """Give back the plans' memory. Another call traces and compiles again."""
        with self._lock:
            engines, self._engines, self._recordings, self._unfollowed = self._engines, {}, {}, {}
            for engine in engines.values():
                engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<anygpu.Function {self._name}>"

    def _start(self, feeds: Mapping[str, Any], launch: Launch | None = None) -> Callable[[], dict[str, Any]]:
        with self._lock:
            run = self._fed(feeds)
            names, finish = run.recording.names, run.start(launch)
        return lambda: dict(zip(names, finish()))

    def _fed(self, feeds: Mapping[str, Any]) -> _Run:
        if not isinstance(feeds, Mapping) or not all(isinstance(name, str) for name in feeds):
            raise InputError(f"needs a dict from parameter names to arguments. Or call {self._name}(...) itself.")
        if (run := self._prepared((), feeds)) is None:
            raise DeviceError(f"inside another jit function, {self._name} has no plan of its own. Call it directly.")
        return run

    def _prepared(self, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> _Run | None:
        """None if the arguments are those of an outer jit function, whose plan this one then joins."""
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"{self._name}{self._signature}: {error}.") from None
        found: dict[trees.Path, Any] = {}
        tree = trees.flatten(bound.arguments, _is_input, found)
        values = [_argument(path, given) for path, given in found.items()]
        if any(value.traced for value in values):
            return None
        key = (tree, *((value.shape, value.dtype, isinstance(x, float)) for value, x in zip(values, found.values())))
        _require_hashable(self._name, settings := trees.fixed_values(tree))
        known = self._recordings.get(key)
        if known is not None and (change := known.change(settings)) is not None:
            reason = f"{change} had changed. Pass what changes often as a float or an array"
            self._recordings[key] = self._record(bound, tree, found, reason)
        recording = _kept(
            self._recordings, key, _MOST_SIGNATURES, lambda: self._record(bound, tree, found, self._novelty(tree))
        )
        if any(model.must_be_recorded for model in recording.models):
            return None
        device = self._device_for(recording, values)
        make = functools.partial(execution.new_engine, recording.program, device, _precision_of(recording))
        engine = _kept(self._engines, (recording.program, device), _MOST_ENGINES, make)
        given = list(found.values())
        feeds = {
            name: ir.angle_terms(given[number]) if as_angle else execution.data_of(values[number], device)
            for name, (number, as_angle) in recording.inputs.items()
        }
        gives_tensors = any(isinstance(x, Tensor) for x in given)
        return _Run(recording, engine, device, feeds, gives_tensors, dict(zip(map(_input_name, found), values)))

    def _device_for(self, recording: _Recording, values: list[Value]) -> Device:
        if self._device is not None:
            return execution.chosen_device(self._device)
        if recording.models:
            return recording.models[0].device
        return shared_device(self._name, values) or execution.chosen_device(None)

    def _novelty(self, tree: trees.Tree) -> str:
        """Why no recording serves a call."""
        if not self._recordings:
            return "no plan existed yet"
        last = cast(tuple[trees.Branch], next(reversed(self._recordings)))[0]
        before = dict(zip(last.keys, last.children))
        now = cast(trees.Branch, tree)
        for name, child in zip(now.keys, now.children):
            if before.get(name) != child:
                return f"argument {quoted(name)} is a setting, and had a new value. Pass a float or an array instead"
        return "an argument had a new shape or dtype"

    def _surroundings(self, tree: trees.Branch) -> Snapshot:
        if tree in self._unfollowed:
            return self._unfollowed[tree]
        try:
            return surroundings(self._function, _named_settings(tree))
        except TooWideError as error:
            (stale := Snapshot()).spoil(str(error))
            return _kept(self._unfollowed, tree, _MOST_SIGNATURES, lambda: stale)

    def _record(
        self, bound: inspect.BoundArguments, tree: trees.Tree, found: Mapping[trees.Path, Any], reason: str
    ) -> _Recording:
        stopwatch.mark(stopwatch.TRACING)
        stopwatch.explain(reason)
        before = self._surroundings(cast(trees.Branch, tree))
        origins: dict[Value, tuple[str, int, bool]] = {}
        stand_ins = []
        for number, (path, given) in enumerate(found.items()):
            value = _stand_in(_argument(path, given))
            stand_ins.append(Tensor(value))
            name = _input_name(path)
            origins[value] = name, number, False
            if isinstance(given, float):
                value.angle = _stand_in(value_of(ir.angle_terms(given)))
                origins[value.angle] = f"the angle {name}", number, True
        bound.arguments = trees.unflatten(tree, iter(stand_ins))
        returned: dict[trees.Path, Any] = {}
        with recording_models():
            results = trees.flatten(self._function(*bound.args, **bound.kwargs), _is_result, returned)
        for other in trees.fixed_values(results):
            if not (other is None or isinstance(other, str | int | float)):
                raise InputError(
                    f"{self._name} returned a {type(other).__name__}. Return tensors, in tuples, lists and dicts."
                )
        roots = [as_tensor(self._name, result)._value for result in returned.values()]
        with execution.lock:
            values, calls = ordered(roots)
            inputs = {origins[value][0]: origins[value][1:] for value in values if value in origins}
            known, draws = noise_leaves(values)
            known |= {x: Leaf(name, x.dtype, len(x.shape)) for x, (name, _, _) in origins.items()}
            program = Program.of({x: known.get(x) or _constant(x) for x in values}, calls, roots, draws)
        models = [call.operation.function for call in calls if isinstance(call.operation.function, ModelFunction)]
        # An equal program's constants serve this one too, which then holds no second copy.
        program = next((known.program for known in self._recordings.values() if known.program == program), program)
        if (change := before.change()) is not None:
            # The function changes what it reads, so its Python code has to run in the next call too.
            before.spoil(change)
        names = tuple(map(_result_name, returned))
        return _Recording(program, inputs, results, names, tuple(models), trees.fixed_values(tree), before)


@overload
def jit(function: Callable[..., Any], *, device: DeviceChoice = None) -> Function: ...
@overload
def jit(*, device: DeviceChoice = None) -> Callable[[Callable[..., Any]], Function]: ...
def jit(function: Callable[..., Any] | None = None, *, device: DeviceChoice = None) -> Any:
    """Compile a function of tensor operations and loaded models to one plan.

    Arrays, Tensors, floats and lists of numbers are inputs, and may change freely. Other arguments are settings: each
    new one is traced anew. So is a call after a change to anything else that the function reads.
    With no `device`, it runs where its first model is, or else where its Tensors are.
    """
    return functools.partial(Function, device=device) if function is None else Function(function, device)


def _precision_of(recording: _Recording) -> Precision:
    """That of its models, if they agree."""
    chosen = {model.precision for model in recording.models}
    return chosen.pop() if len(chosen) == 1 else FULL


def _kept(cache: dict[Hashable, _Kept], key: Hashable, most: int, make: Callable[[], _Kept]) -> _Kept:
    """The cache forgets what was used longest ago."""
    found = cache.pop(key, None)
    cache[key] = found = make() if found is None else found
    if len(cache) > most:
        del cache[next(iter(cache))]
    return found


def _is_input(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        kinds = _number_kinds(argument)
        # Tuples of integers are sizes and axes, and a named tuple keeps its names.
        is_numbers = kinds and kinds <= {int, float} and not hasattr(argument, "_fields")
        return bool(is_numbers) and (float in kinds or isinstance(argument, list))
    if isinstance(argument, type | np.integer | np.bool_):
        return False
    return isinstance(argument, float) or hasattr(argument, "__array__") or hasattr(argument, "__array_interface__")


def _number_kinds(item: Any) -> set[type]:
    if isinstance(item, list | tuple):
        return set().union(*map(_number_kinds, item))
    return {float if isinstance(item, float | np.floating) else int if isinstance(item, int | np.integer) else object}


def _is_result(result: Any) -> bool:
    return isinstance(result, Tensor | np.ndarray | np.generic)


def _argument(path: trees.Path, given: Any) -> Value:
    return given._value if isinstance(given, Tensor) else value_of(as_array(f"argument {path[0]}", given))


def _stand_in(value: Value) -> Value:
    """It keeps the argument as an example, for a model whose shapes depend on data."""
    return Value(value.shape, value.dtype, example=value, traced=True)


def _constant(value: Value) -> Leaf:
    array: Array = execution.on_host(execution.data_of(value))
    digest = hashlib.sha256(array.tobytes()).digest()
    return Leaf((digest, array.shape), array.dtype, array.ndim, constant=ir.constant(array))


def _named_settings(arguments: trees.Branch) -> Iterator[tuple[str, Any, bool]]:
    for name, tree in zip(arguments.keys, arguments.children):
        # A named tuple's class may have methods.
        for setting in (*trees.fixed_values(tree), *trees.container_kinds(tree)):
            yield str(name), setting, isinstance(tree, trees.Fixed)


def _require_hashable(name: str, settings: Iterable[Any]) -> None:
    for setting in settings:
        try:
            hash(setting)
        except TypeError:
            kind = type(setting).__name__
            raise InputError(f"{name}: a {kind} is neither an array nor hashable, so it is no argument.") from None


def _input_name(path: trees.Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _result_name(path: trees.Path) -> str:
    return ".".join(map(str, path if path and isinstance(path[0], str) else ("output", *path)))
