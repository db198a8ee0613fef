"""Keeps a model's plans, and finds or compiles the one for each run."""

import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from anygpu.compiler import Chooser, compile_graph, first_candidate
from anygpu.dtypes import FLOAT64, Array, DType, packed, saturate
from anygpu.engine.tracing import Example, examples_of, trace
from anygpu.errors import AnygpuWarning, DeviceError
from anygpu.feeds import require_range
from anygpu.formats import Source
from anygpu.plan import If, Loop, Plan, Read
from anygpu.runtime import Device, Resident

if TYPE_CHECKING:
    from anygpu.runtime.player import Player

_MOST_PLANS = 32
# Sizes this many times larger than a plan's kernels were chosen for get a plan of their own.
_OUTGROWN = 8

Feeds = Mapping[str, Array | Resident]


@dataclass(frozen=True)
class Statistics:
    """What a run with given inputs takes."""

    dispatches: int
    shaders: int
    weight_bytes: int
    activation_bytes: int
    # Steps that wait for the GPU in the middle of a run. A loop counts once.
    read_backs: int = 0


@dataclass(frozen=True, eq=False)
class Variant:
    """A plan, and what it holds for besides its own guards."""

    plan: Plan
    player: "Player"
    outputs: tuple[str, ...]
    forms: dict[str, tuple[DType, DType | None]]
    pinned: dict[str, bytes]
    typical: dict[str, int]

    def symbols_for(self, feeds: Feeds, outputs: tuple[str, ...]) -> dict[str, int] | None:
        symbols = self.plan.bind({name: value.shape for name, value in feeds.items()})
        if symbols is None or outputs != self.outputs or any(_form(feeds[k]) != v for k, v in self.forms.items()):
            return None
        if math.prod(max(1, value / self.typical[name]) for name, value in symbols.items()) > _OUTGROWN:
            return None
        return (
            symbols if all(np.asarray(feeds[name]).tobytes() == value for name, value in self.pinned.items()) else None
        )


class GpuEngine:
    def __init__(self, source: Source, device: Device, half: bool = False, choose: Chooser = first_candidate) -> None:
        from anygpu.runtime.gpu import open_gpu

        self.gpu = open_gpu(device)
        self.target = self.gpu.target
        self._source, self._half, self._choose = source, half, choose
        self._variants: list[Variant] = []
        self._traced_shapes: list[dict[str, tuple[int, ...]]] = []
        # A weight leaves the GPU with the last plan that uses it.
        self._weights: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._warned_of_float64 = False
        self._first_state = {name: self.upload(array, name) for name, array in source.state.items()}
        self._state = self._first_state

    def prepare(
        self, examples: Mapping[str, Example], outputs: tuple[str, ...], observed: Sequence[Array] = ()
    ) -> Variant:
        from anygpu.runtime.player import Player

        examples = {**examples, **examples_of(self._state)}
        traced = trace(self._source, examples, outputs, self._traced_shapes, observed)
        if not self._warned_of_float64 and any(x.dtype == FLOAT64 and not x.is_constant for x in traced.graph.nodes()):
            self._warned_of_float64 = True
            warnings.warn("The model uses float64, which the GPU computes in float32.", AnygpuWarning, stacklevel=2)
        compiled = compile_graph(traced.graph, traced.signature, self.target, self._choose, self._half)
        player = Player(self.gpu, compiled.plan, self._weights, compiled.weights)
        forms = {name: (example.dtype, traced.signature.stored.get(name)) for name, example in examples.items()}
        variant = Variant(compiled.plan, player, outputs, forms, traced.pinned, traced.typical)
        self._variants = [*self._variants[1 - _MOST_PLANS :], variant]
        shapes = {name: example.shape for name, example in examples.items()}
        if shapes not in self._traced_shapes:
            self._traced_shapes = [*self._traced_shapes[1 - _MOST_PLANS :], shapes]
        return variant

    def variant_for(self, feeds: Feeds, outputs: tuple[str, ...]) -> tuple[Variant, dict[str, int]]:
        feeds = {**feeds, **self._state}
        return next(self._matching(feeds, outputs), None) or self._fresh(feeds, outputs, ())

    def run(self, feeds: Feeds, outputs: tuple[str, ...], resident: bool = False) -> dict[str, Any]:
        """Gives arrays, or with `resident` leaves the outputs on the GPU."""
        from anygpu.runtime.player import GuardError

        feeds = {name: self._here(value) for name, value in feeds.items()} | dict(self._state)
        matching = self._matching(feeds, outputs)
        observed: list[Array] = []
        stalled = 0
        while stalled < _MOST_PLANS:
            found = next(matching, None)
            variant, symbols = found or self._fresh(feeds, outputs, observed)
            for port in variant.plan.inputs:
                if port.buffer is not None and not isinstance(value := feeds[port.name], Resident):
                    _require_32_bits(port.name, value)
            try:
                results = variant.player.run(feeds, symbols, (*self._state, *(outputs if resident else ())))
            except GuardError as failure:
                stalled += found is None and len(failure.observed) <= len(observed)
                observed = failure.observed if found is None else max(observed, failure.observed, key=len)
                continue
            if observed:
                # The next run's data is likely to be like this one's.
                self._variants.sort(key=lambda other: other is not variant)
            state = {name: results.pop(name) for name in self._state}
            self._state = {k: self.upload(v.numpy(), k) if v.stored.itemsize > 4 else v for k, v in state.items()}
            return results
        raise DeviceError("a size that the model computes came out differently each time that it was run.")

    def upload(self, array: Array, name: str = "tensor") -> Resident:
        _require_32_bits(name, array)
        stored = packed(array.dtype)
        with self.gpu.session():
            data = saturate(array, stored)
            buffer = self.gpu.upload(data, data.nbytes + -data.nbytes % 4) if array.size else None
        return Resident(self.gpu, buffer, array.shape, array.dtype, stored)

    def reset(self) -> None:
        self._state = self._first_state

    def statistics(self, feeds: Feeds, outputs: tuple[str, ...]) -> Statistics:
        variant, known = self.variant_for(feeds, outputs)
        # Sizes that only a run can tell count as 1.
        plan, symbols = variant.plan, defaultdict(lambda: 1, known)
        memory = plan.bytes("weight", symbols), plan.bytes("activation", symbols)
        read_backs = sum(isinstance(step, Read | If | Loop) for step in plan.all_steps())
        return Statistics(len(plan.dispatches()), len(plan.shaders), *memory, read_backs)

    def gpu_time(self, feeds: Mapping[str, Array], outputs: tuple[str, ...], repeats: int) -> float:
        self.run(feeds, outputs)
        return self.variant_for(feeds, outputs)[0].player.gpu_time(repeats)

    def close(self) -> None:
        with self.gpu.session():
            self._variants, self._state, self._first_state = [], {}, {}
            self.gpu.flush()

    def _here(self, value: Array | Resident) -> Array | Resident:
        """A tensor on another device passes through the host, as does a constant that was kept in 64 bits."""
        foreign = isinstance(value, Resident) and (value.gpu is not self.gpu or value.stored.itemsize > 4)
        return value.numpy() if isinstance(value, Resident) and foreign else value

    def _matching(self, feeds: Feeds, outputs: tuple[str, ...]) -> Iterator[tuple[Variant, dict[str, int]]]:
        for variant in self._variants:
            if (symbols := variant.symbols_for(feeds, outputs)) is not None:
                yield variant, symbols

    def _fresh(
        self, feeds: Feeds, outputs: tuple[str, ...], observed: Sequence[Array]
    ) -> tuple[Variant, dict[str, int]]:
        variant = self.prepare(examples_of(feeds), outputs, observed)
        symbols = variant.symbols_for(feeds, outputs)
        assert symbols is not None, "a plan holds for the inputs that it was traced with"
        return variant, symbols


def _form(value: Array | Resident) -> tuple[DType, DType | None]:
    return value.dtype, value.stored if isinstance(value, Resident) else None


def _require_32_bits(name: str, array: Array) -> None:
    if array.dtype.itemsize > 4 and array.dtype.kind in "iu":
        require_range(name, array, packed(array.dtype), ", the widest integer of a GPU")
