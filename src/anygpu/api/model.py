"""The model that `load` returns."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import typing
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from anygpu.api.feeds import checked_feeds, converted, converted_feeds, require_kind, require_shape, unknown_name
from anygpu.api.tensors import Tensor, execution
from anygpu.api.tensors.copies import copied
from anygpu.api.tensors.execution import Engine
from anygpu.api.tensors.expression import Data, Value, value_of
from anygpu.api.tensors.maths import cast
from anygpu.api.tensors.models import ModelFunction
from anygpu.errors import DeviceError, InputError, quoted
from anygpu.frontends import Source, TensorInfo
from anygpu.frontends.containers import output_names, require_tensors, unpacked_output
from anygpu.graph.precision import FULL, Precision, PrecisionName
from anygpu.runtime import Device, tuning
from anygpu.runtime.engine import NumpyEngine, Statistics
from anygpu.runtime.engine.gpu_engine import Launch
from anygpu.runtime.engine.mapping import AHEAD, ASYNC_RUNS, mapped
from anygpu.runtime.engine.sizes import SizeRanges
from anygpu.runtime.tuning import Tuning
from anygpu.support import stopwatch
from anygpu.support.pools import Pool
from anygpu.support.threads import new_lock

# Loading waits for what is imported here, so these two are imported where they are used.
if TYPE_CHECKING:
    from anygpu.export import Example as Examples
    from anygpu.profiling import Report, Verdict


class Model:
    """A loaded model. Make one with `anygpu.load`."""

    def __init__(
        self,
        source: Source,
        device: Device,
        engine: Engine,
        precision: Precision = FULL,
        sizes: SizeRanges | None = None,
    ) -> None:
        self.device, self._sizes = device, copy.deepcopy(dict(sizes or {}))
        self.inputs: tuple[TensorInfo, ...] = source.signature
        self.optional_inputs: tuple[TensorInfo, ...] = source.optional_inputs
        self.outputs: tuple[TensorInfo, ...] = source.outputs
        self.metadata: Mapping[str, object] = source.metadata
        self._outputs_by_name = {info.name: info for info in source.outputs}
        self._output_names = tensor_names(source.outputs)
        function = ModelFunction(source, device, precision, engine.noise)
        self._state: tuple[ModelFunction, Engine] | None = function, engine
        self._lock = new_lock()
        # State passes from run to run, so those keep their order.
        self._pool = Pool(1 if source.state else ASYNC_RUNS)
        self._journal, self._title = stopwatch.Journal(), "model"

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Run on a dict of inputs. With `outputs`, only those are computed, under the names given there.

        The results are arrays, which the caller owns. If any input is a Tensor, they are Tensors.
        A sequence is a list of them, and an empty optional is None.
        """
        return typing.cast("dict[str, Any]", self._run_if(feeds, outputs, lambda: True))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run on inputs in order, or by name. Returns the one output, or a tuple."""
        return _positional(self.run(self._named(inputs, named)))

    def run_async(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> Coroutine[Any, Any, dict[str, Any]]:
        """`run`, without holding up the event loop. The arrays are copied in the call, before it is awaited."""
        return self._pool.awaited(functools.partial(self.run, copied(feeds), outputs))

    def map(
        self,
        items: Iterable[Any],
        outputs: Sequence[str] | None = None,
        *,
        ahead: int = AHEAD,
        return_errors: bool = False,
    ) -> Iterator[Any]:
        """Run on each item, with upload, compute and download overlapped. Yields the results in order.

        A dict gives a dict, as in `run`. An array, or a tuple of inputs, gives what calling the model gives.
        At most `ahead` items are taken before their results are. Each is copied before the next is taken.
        With `return_errors`, an item that fails yields its `anygpu.Error`; a `DeviceError` is raised all the same.
        """
        with self._lock:
            self._wanted(self._open()[0].source, outputs)

        def start(item: Any, launch: Launch) -> Callable[[], Any]:
            if isinstance(item, Mapping):
                return self._start(item, outputs, launch)
            finish = self._start(self._named(item if isinstance(item, tuple) else (item,)), outputs, launch)
            return lambda: _positional(finish())

        return mapped(start, items, ahead, return_errors)

    def statistics(self, feeds: Mapping[str, Any]) -> Statistics:
        """The dispatches, shaders and GPU memory that a run on these inputs takes."""
        with self._lock:
            engine, data = self._open()[1], self._data(feeds)
            if isinstance(engine, NumpyEngine):
                return Statistics(0, 0, 0, 0)
            return engine.statistics(data, self._output_names)

    def gpu_time(self, feeds: Mapping[str, Any], repeats: int = 20) -> float:
        """Seconds that the GPU spends on one run, without upload or download, measured over `repeats` runs."""
        if repeats < 1:
            raise InputError(f"repeats must be at least 1, not {repeats}.")
        with self._lock:
            function, engine = self._open()
            if isinstance(engine, NumpyEngine):
                raise DeviceError("the model runs on NumPy, so there is no GPU time to measure.")
            return engine.gpu_time(checked_feeds(function.source, feeds), self._output_names, repeats)

    def profile(self, feeds: Mapping[str, Any], runs: int | None = None) -> Report:
        """Account for the time of a run on these inputs, over `runs` runs or about a second. State is left as it is."""
        from anygpu import profiling

        with self._lock:
            engine, data = self._open()[1], self._data(feeds)
            subject = profiling.Subject(self._title, self.device, engine, data, self._journal)
            return profiling.profile(subject, functools.partial(self.run, feeds), runs)

    def verify(self, feeds: Mapping[str, Any], tolerance: float | None = None) -> Verdict:
        """Run the GPU beside NumPy, and name the first node that differs, or turns NaN or infinite."""
        from anygpu import profiling

        with self._lock:
            return profiling.verify(self._open()[1], self._data(feeds), self._output_names, tolerance)

    def tune(self, feeds: Mapping[str, Any], seconds: float = 30.0, progress: bool | None = None) -> Tuning:
        """Search for faster kernels for inputs of these sizes. This model and later loads use what is found.

        `progress` shows a bar; by default, if standard error is a terminal.
        """
        with self._lock:
            return tuning.tune(self._open()[1], self._data(feeds), self._output_names, seconds, progress)

    def export(
        self,
        folder: str | os.PathLike[str],
        example: Examples,
        backends: Sequence[str] | None = None,
        precision: PrecisionName | None = None,
        dynamic: bool = True,
        sizes: SizeRanges | None = None,
        gpu: str | None = None,
    ) -> None:
        """Write a folder whose `model.js` runs the model in a web page.

        `example` is a dict of inputs, or a list of them. Sizes that differ among those stay open, and so do those that
        the model leaves open, unless `dynamic` is false. `precision="f16"` halves the weights.
        `sizes` limits dimensions to ranges, as in `load`, whose ranges are the default unless `dynamic` is false.
        `gpu` is the class of GPU that kernels are chosen for: "server", "desktop", "laptop" or "phone".
        """
        from anygpu import export

        with self._lock:
            function, engine = self._open()
            require_tensors((*function.source.inputs, *self.outputs), "an export")
            examples = [checked_feeds(function.source, feeds) for feeds in export.examples_in(example)]
            ranges = self._sizes if sizes is None and dynamic else sizes
            declared = export.exported_sizes(function.source, ranges, examples, dynamic)
            # A page starts from the first state, whatever this model has seen since.
            with engine.keeping_state():
                engine.reset()
                results = engine.run(examples[0], self._output_names)
            outputs = {name: name for name in self._output_names}
            subject = export.Exported(
                self._title,
                function.source,
                examples,
                examples[0],
                results,
                outputs,
                function.precision,
                sizes=declared,
                gpu=gpu,
            )
        export.export(subject, folder, backends, precision, dynamic)

    def reset(self) -> None:
        """Put the state kept between runs back to how it was when the model was loaded. Most models keep none."""
        with self._lock:
            self._open()[1].reset()

    def close(self) -> None:
        """Give back the model's memory. Closing twice is harmless."""
        with self._lock:
            state, self._state = self._state, None
            if state is not None:
                state[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(quoted(info.name) for info in side) for side in (self.inputs, self.outputs))
        return f"<anygpu.Model {inputs} -> {outputs} on {self.device}{' (closed)' * (self._state is None)}>"

    def _start(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None, launch: Launch | None = None
    ) -> Callable[[], dict[str, Any]]:
        """Gives a function that waits for the results, during which other runs may start."""
        if isinstance(outputs, Mapping) and not isinstance(feeds, Mapping):
            raise InputError(
                "run takes the inputs first, and gives a dict: model.run(feeds), or model.run(feeds, outputs). "
                "For ONNX Runtime's run(None, feeds), use anygpu.InferenceSession(path)."
            )
        with self._lock:
            function, engine = self._open()
            wanted = self._wanted(function.source, outputs)
            names = tensor_names(wanted.values())
            given = [x for x in feeds.values() if isinstance(x, Tensor)] if isinstance(feeds, Mapping) else []
            if any(tensor._value.traced for tensor in given) or function.must_be_recorded:
                require_tensors((*function.source.inputs, *wanted.values()), "a jit function")
                recorded = function.record(converted_feeds(function.source, feeds, _owned_value), names)
                return _Recorded(dict, {spelling: recorded[info.name] for spelling, info in wanted.items()})
            on_device = bool(given)
            data = self._data(feeds) if on_device else checked_feeds(function.source, feeds)
            finish = execution.start(engine, data, names, on_device, launch)

        def results() -> dict[str, Any]:
            found = finish()
            found = {name: Tensor(value_of(found[name], self.device)) for name in names} if on_device else found
            return {spelling: unpacked_output(info, found) for spelling, info in wanted.items()}

        return results

    def _run_if(
        self, feeds: Mapping[str, Any], outputs: Sequence[str] | None, is_wanted: Callable[[], bool]
    ) -> dict[str, Any] | None:
        """`run`, with a check that is made while the GPU works. None if that fails."""
        with stopwatch.Timeline(stopwatch.CHECKING) as timeline:
            finish = self._start(feeds, outputs)
            if not is_wanted():
                with contextlib.suppress(InputError):
                    finish()
                return None
            results = finish()
            if not isinstance(finish, _Recorded):
                self._journal.add(timeline)
            return results

    def _named(self, inputs: Sequence[Any], named: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            raise InputError(
                "a model is called with arrays. For a dict of them, use model.run(feeds) or model(**feeds)."
            )
        if len(inputs) > len(self.inputs) or (len(inputs) < len(self.inputs) and not named):
            names = ", ".join(quoted(info.name) for info in self.inputs)
            raise InputError(f"the model takes {len(self.inputs)} input(s) ({names}), but got {len(inputs)}.")
        feeds = {info.name: value for info, value in zip(self.inputs, inputs)}
        if named and (twice := feeds.keys() & named.keys()):
            raise InputError(f"input {quoted(min(twice))} is given both by position and by name.")
        return {**feeds, **named} if named else feeds

    def _open(self) -> tuple[ModelFunction, Engine]:
        if self._state is None:
            raise DeviceError("the model is closed. Load it again to run it.")
        return self._state

    def _data(self, feeds: Mapping[str, Any]) -> dict[str, Data]:
        values = converted_feeds(self._open()[0].source, feeds, input_value)
        return {name: execution.data_of(value, self.device) for name, value in values.items()}

    def _wanted(self, source: Source, outputs: Sequence[str] | None) -> dict[str, TensorInfo]:
        """The output for each of the caller's names."""
        known = self._outputs_by_name
        spellings = known if outputs is None else (outputs,) if isinstance(outputs, str) else outputs
        wanted = {name: name if name in known else source.aliases.get(name, name) for name in spellings}
        for spelling, name in wanted.items():
            if name not in known:
                raise InputError(unknown_name("output", spelling, list(known)))
        return {spelling: known[name] for spelling, name in wanted.items()}


class _Recorded(functools.partial[dict[str, Any]]):
    """Gives the results of a call inside a jit function, which is no run."""


def _positional(results: Mapping[str, Any]) -> Any:
    values = tuple(results.values())
    return values[0] if len(values) == 1 else values


def tensor_names(outputs: Iterable[TensorInfo]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for info in outputs for name in output_names(info)))


def input_value(info: TensorInfo, given: Any) -> Value:
    if not isinstance(given, Tensor):
        return value_of(converted(info, given))
    require_kind(info, given.dtype)
    if not given._value.varies:
        require_shape(info, given.shape)
    return (given if info.dtype is None else cast(given, info.dtype))._value


def _owned_value(info: TensorInfo, given: Any) -> Value:
    """An array becomes a constant of the jit function, which the caller must not be able to change."""
    return input_value(info, given) if isinstance(given, Tensor) else value_of(converted(info, given).copy())
