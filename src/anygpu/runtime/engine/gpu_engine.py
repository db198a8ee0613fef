"""Keeps a model's plans, and finds or compiles the one for each run."""

import contextlib
import functools
import gc
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from anygpu.codegen.target import Target
from anygpu.compiler import Chooser, Compiled, Signature, compile_graph, first_candidate
from anygpu.errors import DeviceError, OutOfMemoryError, OversizeError
from anygpu.frontends import Source
from anygpu.graph import Graph
from anygpu.graph.dtypes import Array
from anygpu.graph.expr import Guards
from anygpu.graph.precision import FULL, Precision
from anygpu.plan import Feature, Plan, resolve
from anygpu.runtime import Device, DeviceArray
from anygpu.runtime.calibration import calibration, given_class
from anygpu.runtime.device_array import upload
from anygpu.runtime.engine.classes import COARSE, SizeClass, class_for, size_classes
from anygpu.runtime.engine.misses import Misses
from anygpu.runtime.engine.sharded import ShardedExecutor
from anygpu.runtime.engine.sizes import Point, Sizes, open_axes
from anygpu.runtime.engine.stateful import Stateful, drawing_anew
from anygpu.runtime.engine.tracing import Example, Trace, examples_of, named_axes, synthetic_trace, trace
from anygpu.runtime.engine.variant import Variant
from anygpu.runtime.executor import Executor, Feeds, Finish, GuardError
from anygpu.runtime.gpu import open_gpu
from anygpu.runtime.spans import RangeError
from anygpu.support import stopwatch
from anygpu.support.collector import collector_paused
from anygpu.support.threads import new_lock

_MOST_PLANS = 32
# Beyond this, plans that are not in use give back their buffers, starting with the one used longest ago.
POOLED_BYTES = 1 << 30

Launch = Callable[[Executor, Feeds, Mapping[str, int]], Finish]


@dataclass(frozen=True)
class Statistics:
    """What a run with given inputs takes."""

    dispatches: int
    shaders: int
    weight_bytes: int
    activation_bytes: int
    # Steps that wait for the GPU in the middle of a run. A loop counts once.
    read_backs: int = 0
    # The part of `weight_bytes` that is float16.
    half_weight_bytes: int = 0
    matrix_unit_dispatches: int = 0
    # The plans that the model has compiled so far. That is its history, so comparisons leave it out.
    plans: int = field(default=0, compare=False)


class GpuEngine(Stateful[DeviceArray]):
    def __init__(
        self, source: Source, device: Device, precision: Precision = FULL, choose: Chooser = first_candidate
    ) -> None:
        stopwatch.mark(stopwatch.OPENING)
        # A mistake in it would later be taken for the model's.
        given_class()
        self.gpu = open_gpu(device)
        self.source, self.precision, self._choose = source, precision, choose
        self._variants: list[Variant] = []
        self.plans_compiled = 0
        # The declared sizes and their outputs, whose plans are kept for good. Without them there are no classes.
        self._declared: tuple[Sizes, tuple[str, ...]] | None = None
        self._classes: list[SizeClass[Variant]] = []
        # Whether a run tries its class's plan first. It may not hold for the data that is being read back.
        self._trusts_classes = self._has_fresh_classes = True
        self._misses = Misses(open_axes(source.inputs))
        # A run that is repeated in float32 starts again from wherever it was being finished.
        self._lock = new_lock()
        self._exempt = frozenset[str]()
        self.latest: Variant | None = None
        self._last_used: weakref.WeakKeyDictionary[Executor, None] = weakref.WeakKeyDictionary()
        self._traced_shapes: list[dict[str, tuple[int, ...]]] = []
        # A weight leaves the GPU with the last plan that uses it.
        self._weights: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        super().__init__({name: self.upload(array, name) for name, array in source.state.items()})

    @functools.cached_property
    def target(self) -> Target:
        """Put off until it is needed, as an adapter's first calibration waits for the device to open."""
        return self.gpu.target.suited_to(calibration(self.gpu).gpu)

    @property
    def choose(self) -> Chooser:
        return self._choose

    @choose.setter
    def choose(self, chooser: Chooser) -> None:
        """Plans are compiled again. `latest` keeps the weights on the GPU until then."""
        self._choose, self._variants, self._has_fresh_classes = chooser, [], False

    def declare(self, sizes: Sizes, outputs: tuple[str, ...]) -> None:
        """Compiles plans for all of these sizes."""

        @collector_paused()
        def compiled(sizes: Sizes, point: Point, guards: Guards) -> tuple[Plan, Variant]:
            examples = sizes.examples_at(point) | examples_of(self.state)
            opened = sizes.opened(point)
            variant = self._variant(synthetic_trace(self.source, examples, outputs, opened, guards), outputs)
            undeclared = {own.symbol: own.typical for own in opened.values() if not own.is_declared}
            return variant.plan, replace(variant, typical=undeclared)

        # A software adapter takes long over each shader, and gains little from the right one.
        doublings = COARSE if self.target.is_software else 1
        sizes, self._classes = size_classes(sizes, compiled, self.target.binding_bytes, doublings)
        self._declared, self._has_fresh_classes = (sizes, outputs), True

    def renew_classes(self) -> None:
        """Compiles for the declared sizes again, after a change in how kernels are chosen."""
        if self._declared is not None:
            self.declare(*self._declared)

    @collector_paused()
    def prepare(
        self, examples: Mapping[str, Example], outputs: tuple[str, ...], observed: Sequence[Array] = ()
    ) -> Variant:
        examples = {**examples, **examples_of(self.state)}
        variant = self._variant(self.trace(examples, outputs, observed), outputs)
        self.keep(variant, [{name: example.shape for name, example in examples.items()}])
        return variant

    def keep(self, variant: Variant, seen: Sequence[dict[str, tuple[int, ...]]]) -> None:
        self._variants = [*self._variants[1 - _MOST_PLANS :], variant]
        for shapes in seen:
            if shapes not in self._traced_shapes:
                self._traced_shapes = [*self._traced_shapes[1 - _MOST_PLANS :], shapes]

    def trace(self, examples: Mapping[str, Example], outputs: tuple[str, ...], observed: Sequence[Array] = ()) -> Trace:
        shapes = {name: example.shape for name, example in examples.items()}
        if self._declared is not None and (point := self._declared[0].point_of(shapes)) is not None:
            sizes = self._declared[0]
            own = class_for(sizes, self._classes, point)
            opened = sizes.opened(point, own.point if own else sizes.typical(point))
        else:
            opened = named_axes(self.source, examples, self._traced_shapes)
        return trace(self.source, examples, outputs, self._traced_shapes, observed, opened=opened)

    def _variant(self, traced: Trace, outputs: tuple[str, ...]) -> Variant:
        signature = traced.signature
        forms = {name: (dtype, signature.stored.get(name)) for name, (_, dtype) in signature.inputs.items()}
        return Variant(*self.compile(traced.graph, signature), outputs, forms, traced.pinned, traced.typical)

    def compile(self, graph: Graph, signature: Signature) -> tuple[Plan, Executor]:
        stopwatch.mark(stopwatch.COMPILING)
        precision = self.precision._replace(exempt=self._exempt)
        compiled = compile_graph(graph, signature, self.target, self._choose, precision, self.gpu.begin_compiling)
        self.plans_compiled += 1
        return compiled.plan, self.executor(compiled)

    def executor(self, compiled: Compiled) -> Executor:
        if compiled.input_shards or compiled.output_shards:
            return ShardedExecutor(self.gpu, compiled, self._weights)
        return Executor(self.gpu, compiled.plan, self._weights, compiled.weights)

    def variant_for(self, feeds: Feeds, outputs: tuple[str, ...]) -> tuple[Variant, dict[str, int]]:
        feeds = {**feeds, **self.state}
        with self._lock:
            return next(self._matching(feeds, outputs), None) or self._fresh(feeds, outputs, ())

    def run(self, feeds: Feeds, outputs: tuple[str, ...], on_device: bool = False) -> dict[str, Any]:
        """Gives arrays, or with `on_device` leaves the outputs on the GPU."""
        return self.start(feeds, outputs, on_device)()

    def start(
        self, feeds: Feeds, outputs: tuple[str, ...], on_device: bool = False, launch: Launch | None = None
    ) -> Finish:
        """Other runs may start before this one is finished. `launch` takes one that goes from the host to the host."""
        with self._lock:
            finish = self._start_with_room(feeds, outputs, on_device, launch)
            if self.state or self.latest is None or not self.latest.plan.rounds:
                return finish
        if launch is not None:
            # The caller may reuse its arrays before the run turns out to need them again.
            feeds = {name: x if isinstance(x, DeviceArray) else x.copy() for name, x in feeds.items()}

        def finish_or_repeat() -> dict[str, Any]:
            try:
                return finish()
            except RangeError as error:
                self._keep_float32(error)
            return self.run(feeds, outputs, on_device)

        return finish_or_repeat

    def _keep_float32(self, error: RangeError) -> None:
        """An overflow hides those after it. So from the second on, all layers that are alike give up float16."""
        with self._lock:
            if not self._exempt.issuperset(names := [name for check in error.checks for name in check.products]):
                names += [kind for check in error.checks for kind in check.kinds] if self._exempt else []
                self._exempt, self._variants = self._exempt.union(names), []
                self._has_fresh_classes = False
                self.renew_classes()

    def _start_with_room(
        self, feeds: Feeds, outputs: tuple[str, ...], on_device: bool, launch: Launch | None
    ) -> Finish:
        try:
            return self._start(feeds, outputs, on_device, launch)
        except OutOfMemoryError:
            pass
        # Outside the handler, whose traceback holds the failed run's buffers.
        self.release()
        gc.collect()
        self.gpu.flush()
        try:
            return self._start(feeds, outputs, on_device, launch)
        except OutOfMemoryError as error:
            self.release()
            traceback.clear_frames(error.__traceback__)
            raise

    def release(self) -> None:
        """Give back the plans' working memory, until they run again."""
        with self._lock:
            for variant in self._kept():
                variant.executor.release()

    @property
    def held_bytes(self) -> int:
        return sum(variant.executor.held_bytes for variant in self._kept())

    def _kept(self) -> list[Variant]:
        return [*self._variants, *(own.made for own in self._classes)]

    @drawing_anew
    def _start(self, feeds: Feeds, outputs: tuple[str, ...], on_device: bool, launch: Launch | None) -> Finish:
        feeds = {name: self._here(value) for name, value in feeds.items()} | dict(self.state)
        keep = (*self.state, *(outputs if on_device else ()))
        matching = self._matching(feeds, outputs)
        observed: list[Array] = []
        stalled, has_failed = 0, False
        while stalled < _MOST_PLANS:
            stopwatch.mark(stopwatch.CHOOSING)
            found = next(matching, None)
            variant, symbols = found or self._fresh(feeds, outputs, observed)
            if variant is not self.latest:
                self._limit_pool(variant.executor)
            try:
                if launch is None or keep or any(isinstance(value, DeviceArray) for value in feeds.values()):
                    finish = variant.executor.start(feeds, symbols, keep)
                else:
                    finish = launch(variant.executor, feeds, symbols)
                finish = self._with_new_state(finish()) if self.state else finish
            except RangeError as error:
                self._keep_float32(error)
                feeds |= self.state
                self.latest, matching, observed = variant, self._matching(feeds, outputs), []
                continue
            except GuardError as failure:
                is_stalled = found is None and len(failure.observed) <= len(observed)
                if is_stalled and isinstance(failure, OversizeError):
                    raise
                stalled, has_failed = stalled + is_stalled, True
                observed = failure.observed if found is None else max(observed, failure.observed, key=len)
                continue
            self.latest = variant
            if has_failed:
                # The next run's data is likely to be like this one's.
                self._variants.sort(key=lambda other: other is not variant)
                self._trusts_classes = variant not in self._variants
            return finish
        raise DeviceError("a size that the model computes came out differently each time that it was run.")

    def upload(self, array: Array, name: str = "tensor") -> DeviceArray:
        return upload(self.gpu, array, name)

    def statistics(self, feeds: Feeds, outputs: tuple[str, ...]) -> Statistics:
        variant, known = self.variant_for(feeds, outputs)
        # Sizes that only a run can tell count as 1.
        plan, symbols = variant.plan, defaultdict(lambda: 1, known)
        memory = plan.bytes("weight", symbols), plan.bytes("activation", symbols)
        read_backs = plan.read_backs
        halved = sum(resolve(buffer.bytes, symbols) for buffer in plan.buffers if buffer.name.endswith(".float16"))
        on_matrices = sum(Feature.MATRICES in step.features for step in plan.dispatches())
        counts = len(plan.dispatches()), len(plan.shaders)
        return Statistics(*counts, *memory, read_backs, halved, on_matrices, self.plans_compiled)

    def dry_run(self, feeds: Feeds, outputs: tuple[str, ...]) -> Variant:
        """Run only so that the executor has something to replay."""
        with self.keeping_state():
            self.run(feeds, outputs)
        assert self.latest is not None
        return self.latest

    def gpu_time(self, feeds: Feeds, outputs: tuple[str, ...], repeats: int) -> float:
        return self.dry_run(feeds, outputs).executor.gpu_time(repeats)

    def close(self) -> None:
        self._variants, self.latest, self.state, self._first_state = [], None, {}, {}
        self._classes = []
        # A lost device, or the parent's after a fork, has nothing to give back.
        with contextlib.suppress(DeviceError):
            self.gpu.flush()

    def _with_new_state(self, results: dict[str, Any]) -> Finish:
        """The next run needs it, and a run that fails must not change it. So such runs do not overlap."""
        self.state = {name: results.pop(name) for name in self.state}
        return lambda: results

    def _limit_pool(self, wanted: Executor) -> None:
        self._last_used.pop(wanted, None)
        held = 0
        for executor in reversed(list(self._last_used)):
            if (held := held + executor.held_bytes) > POOLED_BYTES:
                executor.release()
        self._last_used[wanted] = None

    def _here(self, value: Array | DeviceArray) -> Array | DeviceArray:
        """A tensor on another device passes through the host."""
        return value.numpy() if isinstance(value, DeviceArray) and value.gpu is not self.gpu else value

    def _matching(self, feeds: Feeds, outputs: tuple[str, ...]) -> Iterator[tuple[Variant, dict[str, int]]]:
        variants = self._variants
        if self._declared is not None and self._has_fresh_classes:
            point = self._declared[0].point_of({name: value.shape for name, value in feeds.items()})
            if point is not None and (own := class_for(self._declared[0], self._classes, point)):
                variants = [own.made, *variants] if self._trusts_classes else [*variants, own.made]
        for variant in variants:
            if (symbols := variant.symbols_for(feeds, outputs)) is not None:
                yield variant, symbols

    def _fresh(
        self, feeds: Feeds, outputs: tuple[str, ...], observed: Sequence[Array]
    ) -> tuple[Variant, dict[str, int]]:
        first = "a tensor did not fit float16" if self._exempt else "no plan existed yet"
        reason = self._variants[-1].mismatch(feeds, outputs) if self._variants else first
        stopwatch.explain("a value that is read back fitted no earlier plan" if observed else reason)
        earlier = [(x.plan, x.pinned) for x in self._variants if x.outputs == outputs]
        variant = self.prepare(examples_of(feeds), outputs, observed)
        # Only a model's file has names that its user knows.
        if self.source.format:
            self._misses.add(feeds, observed, reversed(earlier))
        symbols = variant.symbols_for(feeds, outputs)
        assert symbols is not None, "a plan holds for the inputs that it was traced with"
        return variant, symbols
