"""Traces every plan that a page will need, since it cannot trace one itself.

Sizes become symbols as far as the graph allows. A plan that reads a value back holds for some of its values only, so
the other outcomes, such as that nothing was detected, are traced too.
"""

import contextlib
import math
import warnings
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygpu.codegen.target import Target, browser_target
from anygpu.compiler import Compiled, compile_graph
from anygpu.compiler.webgl import TARGET, compile_webgl
from anygpu.errors import AnygpuWarning, Error, UnsupportedError, quoted
from anygpu.export.subject import Exported
from anygpu.export.tiers import PLAIN, Tier
from anygpu.graph import Graph, ir
from anygpu.graph.dtypes import INT32, Array, widened
from anygpu.graph.expr import Guards, Int, example
from anygpu.graph.precision import Precision
from anygpu.plan import Guard, Plan, Read, Size
from anygpu.runtime.engine.classes import COARSE, SizeClass, class_for, size_classes
from anygpu.runtime.engine.sizes import Point, Sizes, symbol_name
from anygpu.runtime.engine.tracing import Axis, Example, Open, Trace, history_of, trace, typical_size

_MOST_PLANS = 8
_LARGEST_TRIED = 1024

Shapes = dict[str, tuple[int, ...]]
Outcome = list[list[int]]


@dataclass(frozen=True)
class _Variant:
    compiled: Compiled
    # The inputs' shapes, and the words of each read-back, in the run that was traced.
    shapes: Shapes
    outcome: Outcome
    kinds: list[str]

    @property
    def reads(self) -> list[Read]:
        return [step for step in self.compiled.plan.steps if isinstance(step, Read)]

    def serves(self, outcome: Outcome, shapes: Shapes | None = None) -> bool:
        symbols = self.compiled.plan.bind(shapes or self.shapes)
        return symbols is not None and all(read.bind(words, symbols) for read, words in zip(self.reads, outcome))

    def is_exact_at(self, place: int) -> bool:
        words = self.outcome[place]
        others = (
            [*words[:at], other, *words[at + 1 :]]
            for at, word in enumerate(words)
            for other in {word - 1, word + 1, 2 * word, word // 2} - {word}
        )
        return max(words) > 1 and not any(self.serves([*self.outcome[:place], other]) for other in others)


def compile_variants(
    subject: Exported, dynamic: bool, precision: Precision, backend: str = "webgpu", tier: Tier = PLAIN
) -> list[Compiled]:
    """Without declared sizes, the first example's plan comes first."""
    plain = browser_target(subject.gpu)
    target = TARGET if backend == "webgl" else tier.applied_to(plain)
    if subject.sizes is not None:
        return _for_ranges(subject, subject.sizes, precision, target)
    tracer = _Tracer(subject, precision, target)
    variants = [tracer.first(dynamic)]
    _require_general(tracer, variants[0])
    for feeds in subject.examples[1:]:
        variant = tracer.variant(feeds)
        if not any(known.serves(variant.outcome, variant.shapes) for known in variants):
            variants.append(variant)
    _add_outcomes(tracer, variants)
    return [variant.compiled for variant in variants]


def _for_ranges(subject: Exported, sizes: Sizes, precision: Precision, target: Target) -> list[Compiled]:
    """Each class of size has its plans, which a page tries in this order."""

    def tracer_for(feeds: Mapping[str, Array], opened: Mapping[Axis, Open]) -> _Tracer:
        return _Tracer(replace(subject, examples=[feeds]), precision, target, opened)

    def compiled(sizes: Sizes, point: Point, guards: Guards) -> tuple[Plan, tuple[_Tracer, _Variant]]:
        feeds = {name: np.resize(subject.examples[0][name], shape) for name, shape in sizes.shapes_at(point).items()}
        variant = (tracer := tracer_for(feeds, sizes.opened(point))).variant(guards=guards)
        return variant.compiled.plan, (tracer, variant)

    sizes, classes = size_classes(sizes, compiled, target.binding_bytes, COARSE)
    found = []
    # The first plan describes the inputs, so it must not be one for empty tensors.
    for own in sorted(classes, key=lambda own: 0 in own.point):
        tracer, variants = own.made[0], [own.made[1]]
        _require_general(tracer, variants[0])
        for feeds in subject.examples if variants[0].reads else ():
            point = sizes.point_of({name: x.shape for name, x in feeds.items()})
            if point is not None and class_for(sizes, classes, point) is own:
                variant = tracer_for(feeds, sizes.opened(point, own.point)).variant()
                variants += [variant] * (not any(x.serves(variant.outcome, variant.shapes) for x in variants))
        _add_outcomes(tracer, variants)
        found += [_limited(variant.compiled, sizes, own) for variant in variants]
    return found


def _limited(compiled: Compiled, sizes: Sizes, own: SizeClass[Any]) -> Compiled:
    """The ranges come first, as a page reports the first guard that fails."""
    present = {size for port in compiled.plan.inputs for size in port.shape}
    ranged = {name: x for n, x in enumerate(sizes.dimensions) if x.is_declared and (name := symbol_name(n)) in present}
    ends: list[Size] = [("sum", name, -x.low) for name, x in ranged.items() if x.low > 1]
    ends += [("sum", x.high, ("product", -1, name)) for name, x in ranged.items()]
    volume = [("sum", int(own.limit), ("product", -1, *ranged))] if ranged and own.limit < math.inf else []
    first, last = ([Guard(size, "nonnegative") for size in side] for side in (ends, volume))
    guards = dict.fromkeys([*first, *compiled.plan.guards, *own.fits, *last])
    return replace(compiled, plan=replace(compiled.plan, guards=tuple(guards)))


class _Tracer:
    def __init__(
        self, subject: Exported, precision: Precision, target: Target, opened: Mapping[Axis, Open] | None = None
    ) -> None:
        self._subject, self._precision, self._target, self._opened = subject, precision, target, opened
        self._earlier: list[Shapes] = [{name: x.shape for name, x in feeds.items()} for feeds in subject.examples]
        # The model's name for each axis that is to stay open.
        self._labels: dict[Axis, Hashable] = {}

    def first(self, dynamic: bool) -> _Variant:
        """Sizes that the model leaves open become symbols, unless the graph turns out to fix them."""
        source, feeds = self._subject.source, self._subject.examples[0]
        declared = {info.name: info.shape for info in (*source.inputs, *source.optional_inputs) if dynamic}
        self._labels = {
            (name, axis): (name, axis) if size == "?" else size
            for name, shape in declared.items()
            for axis, size in enumerate(shape or ())
            if name in feeds and isinstance(size, str)
        }
        while True:
            variant = self.variant()
            if not (fixed := set(_fixed_sizes(variant.compiled.plan, variant.shapes)) & self._labels.keys()):
                return variant
            self._labels = {place: label for place, label in self._labels.items() if place not in fixed}

    def _labelled(self, examples: Mapping[str, Example]) -> dict[Axis, Open]:
        """Axes of one name share a symbol, unless the examples tell them apart."""
        symbols: dict[Hashable, Open] = {}
        opened = {}
        for axis, label in self._labels.items():
            if axis[0] in examples:
                history = history_of(axis, examples, self._earlier)
                own = Open(f"m{len(symbols)}", typical_size(history[-1], axis[1]))
                opened[axis] = symbols.setdefault((label, history), own)
        return opened

    def variant(
        self, feeds: Mapping[str, Array] | None = None, outcome: Sequence[list[int]] = (), guards: Guards | None = None
    ) -> _Variant:
        source, feeds = self._subject.source, self._subject.examples[0] if feeds is None else feeds
        is_webgl = self._target.is_webgl
        # JavaScript has no float16 to speak of, and a run leaves its state in 32-bit words.
        examples = {
            name: Example(x.shape, x.dtype, x, widened(x.dtype) if is_webgl or x.dtype.kind == "f" else None)
            for name, x in feeds.items()
        }
        examples |= {name: Example(x.shape, x.dtype, x, widened(x.dtype)) for name, x in source.state.items()}
        observed = [np.array(words, INT32) for words in outcome]
        names = tuple(dict.fromkeys(self._subject.outputs.values()))
        opened = self._opened or self._labelled(examples)
        traced = trace(source, examples, names, self._earlier, observed, pinning=False, opened=opened, guards=guards)
        if is_webgl:
            compiled = compile_webgl(_in_words(traced, source.state), traced.signature, self._precision, source.state)
        else:
            compiled = compile_graph(_in_words(traced), traced.signature, self._target, precision=self._precision)
        require_whole_ports(compiled, self._target)
        reads = traced.signature.reads
        words = [[example(word) for word in read.words] for read in reads.values()]
        shapes = {name: given.shape for name, given in examples.items()}
        return _Variant(compiled, shapes, words, [node.dtype.kind for node in reads])


def _in_words(traced: Trace, flat: Container[str] = ()) -> Graph:
    """Constants and inputs may be packed, but every output that the runtime reads has whole words."""
    outputs = dict(traced.graph.outputs)
    for name, node in outputs.items():
        if (node.is_constant or node.is_a(ir.Input) or name in flat) and (isinstance(node.size, Int) or node.size):
            outputs[name] = ir.stored(node)
    return Graph(outputs)


def _fixed_sizes(plan: Plan, shapes: Shapes) -> Iterator[tuple[str, int]]:
    """The inputs' axes at which the guards let no other size pass, alone or with the sizes that equal it."""
    symbols = plan.bind(shapes) or {}

    def is_free(name: str) -> bool:
        own = symbols[name]
        sizes = {*range(1, _LARGEST_TRIED + 1), 2 * own, own - 1, own + 1} - {own, 0}
        groups = [name], [other for other, size in symbols.items() if size == own]
        trials = ({**symbols, **dict.fromkeys(group, size)} for size in sizes for group in groups)
        doubled = {other: 2 * size for other, size in symbols.items()}
        return any(all(guard.holds(trial) for guard in plan.guards) for trial in (doubled, *trials))

    fixed = {name for name in symbols if not is_free(name)}
    return ((port.name, axis) for port in plan.inputs for axis, size in enumerate(port.shape) if size in fixed)


def require_whole_ports(compiled: Compiled, target: Target) -> None:
    """Tensors inside the model may be in shards, but a page's runtime does not cut or join its own."""
    for role, names in (("input", compiled.input_shards), ("output", compiled.output_shards)):
        if names:
            raise UnsupportedError(
                f"{role} {quoted(next(iter(names)))} takes more than the {target.binding_bytes:,} bytes "
                "that browsers promise for one tensor."
            )


def _require_general(tracer: _Tracer, variant: _Variant) -> None:
    """Refuse a node that needs a plan for each value. A few may be special, as a count near its limit is."""

    def stays_exact(place: int, change: Callable[[int], int]) -> bool:
        other = [change(word) if word > 1 else word for word in variant.outcome[place]]
        with contextlib.suppress(Error):
            return tracer.variant(outcome=[*variant.outcome[:place], other]).is_exact_at(place)
        return False

    changes: list[Callable[[int], int]] = [lambda word: word // 2 if word >= 8 else word + 2, lambda word: word + 5]
    for place, (read, kind) in enumerate(zip(variant.reads, variant.kinds)):
        is_exact = kind in "iu" and variant.is_exact_at(place)
        if kind == "f" or (is_exact and all(stays_exact(place, change) for change in changes)):
            raise UnsupportedError(
                f"node {quoted(read.source)} cannot be exported: it has to be compiled again for each new value of "
                "a tensor that it reads, which takes Python. If that comes from an input, call the model in a jit "
                "function that passes it a constant. Or export only outputs that come before the node."
            )


def _add_outcomes(tracer: _Tracer, variants: list[_Variant]) -> None:
    """Those in which every count is zero, or none is, come first."""
    # The last read-backs tend to be the counts that users see change.
    outcomes = deque(reversed(list(_other_outcomes(variants[0]))))
    if not outcomes:
        return
    for uniform in (2, 0):
        outcomes.appendleft([[uniform if kind != "b" else min(uniform, 1)] for kind in variants[0].kinds])
    left_out: dict[str, None] = {}
    while outcomes:
        outcome = outcomes.popleft()
        if any(variant.serves(outcome, variants[0].shapes) for variant in variants):
            continue
        if len(variants) >= _MOST_PLANS:
            left_out[variants[0].reads[min(len(outcome), len(variants[0].reads)) - 1].source] = None
            continue
        # An outcome that the model cannot have, or fails on, needs no plan.
        with contextlib.suppress(Error):
            variants.append(tracer.variant(outcome=outcome))
            outcomes += _other_outcomes(variants[-1])
    if left_out:
        message = (
            f"The export has plans for {_MOST_PLANS} outcomes of its read-backs, but not for every mix of empty and "
            f"other results, as at node {quoted(next(iter(left_out)))}. A run that meets one fails with an error. "
            "Give more examples to cover those that matter."
        )
        warnings.warn(message, AnygpuWarning, stacklevel=7)


def _other_outcomes(variant: _Variant) -> Iterator[Outcome]:
    for place, (words, kind) in enumerate(zip(variant.outcome, variant.kinds)):
        if len(words) == 1:
            for word in (0, 1) if kind == "b" else (0, 2, 1):
                yield [*variant.outcome[:place], [word]]
