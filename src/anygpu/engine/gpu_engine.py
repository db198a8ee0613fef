"""Keeps a model's plans, and finds or compiles the one for each run."""

import math
import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from anygpu.compiler import Chooser, compile_graph, first_candidate
from anygpu.dtypes import FLOAT64, Array, DType
from anygpu.engine.tracing import Example, examples_of, trace
from anygpu.errors import AnygpuWarning
from anygpu.feeds import require_range
from anygpu.formats import Source
from anygpu.plan import Plan
from anygpu.runtime import Device

if TYPE_CHECKING:
    from anygpu.runtime.player import Player

_MOST_PLANS = 32
# Sizes this many times larger than a plan's kernels were chosen for get a plan of their own.
_OUTGROWN = 8


@dataclass(frozen=True)
class Statistics:
    """What a run with given inputs takes."""

    dispatches: int
    shaders: int
    weight_bytes: int
    activation_bytes: int


@dataclass(frozen=True, eq=False)
class Variant:
    """A plan, and what it holds for besides its own guards."""

    plan: Plan
    player: "Player"
    outputs: tuple[str, ...]
    dtypes: dict[str, DType]
    pinned: dict[str, bytes]
    typical: dict[str, int]

    def symbols_for(self, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> dict[str, int] | None:
        symbols = self.plan.bind({name: array.shape for name, array in feeds.items()})
        if symbols is None or outputs != self.outputs or any(feeds[k].dtype != v for k, v in self.dtypes.items()):
            return None
        if math.prod(max(1, value / self.typical[name]) for name, value in symbols.items()) > _OUTGROWN:
            return None
        return symbols if all(feeds[name].tobytes() == value for name, value in self.pinned.items()) else None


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

    def prepare(self, examples: Mapping[str, Example], outputs: tuple[str, ...]) -> Variant:
        from anygpu.runtime.player import Player

        traced = trace(self._source, examples, outputs, self._traced_shapes)
        if not self._warned_of_float64 and any(x.dtype == FLOAT64 and not x.is_constant for x in traced.graph.nodes()):
            self._warned_of_float64 = True
            warnings.warn("The model uses float64, which the GPU computes in float32.", AnygpuWarning, stacklevel=2)
        compiled = compile_graph(traced.graph, traced.signature, self.target, self._choose, self._half)
        player = Player(self.gpu, compiled.plan, self._weights, compiled.weights)
        dtypes = {name: example.dtype for name, example in examples.items()}
        variant = Variant(compiled.plan, player, outputs, dtypes, traced.pinned, traced.typical)
        self._variants = [*self._variants[1 - _MOST_PLANS :], variant]
        shapes = {name: example.shape for name, example in examples.items()}
        if shapes not in self._traced_shapes:
            self._traced_shapes = [*self._traced_shapes[1 - _MOST_PLANS :], shapes]
        return variant

    def variant_for(self, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> tuple[Variant, dict[str, int]]:
        for variant in self._variants:
            if (symbols := variant.symbols_for(feeds, outputs)) is not None:
                return variant, symbols
        variant = self.prepare(examples_of(feeds), outputs)
        symbols = variant.symbols_for(feeds, outputs)
        assert symbols is not None, "a plan holds for the inputs that it was traced with"
        return variant, symbols

    def run(self, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> dict[str, Array]:
        variant, symbols = self.variant_for(feeds, outputs)
        for port in variant.plan.inputs:
            if port.buffer is not None and port.dtype in ("int64", "uint64"):
                require_range(port.name, feeds[port.name], np.dtype(port.stored), ", the widest integer of a GPU")
        return variant.player.run(feeds, symbols)

    def statistics(self, feeds: Mapping[str, Array], outputs: tuple[str, ...]) -> Statistics:
        variant, symbols = self.variant_for(feeds, outputs)
        plan = variant.plan
        return Statistics(
            len(plan.steps), len(plan.shaders), plan.bytes("weight", symbols), plan.bytes("activation", symbols)
        )

    def gpu_time(self, feeds: Mapping[str, Array], outputs: tuple[str, ...], repeats: int) -> float:
        self.run(feeds, outputs)
        return self.variant_for(feeds, outputs)[0].player.gpu_time(repeats)

    def close(self) -> None:
        with self.gpu.session():
            self._variants = []
            self.gpu.flush()
