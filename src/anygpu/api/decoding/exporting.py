"""Traces the plans with which a web page decodes: for the start, for one more token, and for several more.

A page cannot trace another, so they are tried on many lengths, and more are traced where none holds.
"""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.api.decoding.sampling import Sampling
from anygpu.api.decoding.sequence import Sequences
from anygpu.api.decoding.step import HISTORY, MASK, NEXT, SEED, SETTINGS, TOKENS, TYPICAL_DEPTH, Step
from anygpu.codegen.target import Target, browser_target
from anygpu.compiler import Compiled, compile_graph
from anygpu.errors import AnygpuWarning, Error, UnsupportedError, quoted
from anygpu.export.decoders import ExportedDecoder, export_decoder
from anygpu.export.tiers import Tier
from anygpu.export.variants import require_whole_ports
from anygpu.frontends.source import IS_LONG
from anygpu.graph.dtypes import INT32, INT32_MAX, UINT32, Array, widened
from anygpu.graph.precision import Precision
from anygpu.plan import Feature, Read, Size, resolve
from anygpu.plan.encoding import Json
from anygpu.runtime.engine.tracing import Axis, Example, Open, trace

_MOST_PLANS = 12
# The first traces have these many tokens, which few of a model's own sizes equal.
_FIRST_LENGTH, _MORE = 7, 3
_LONGEST_TRIED = 1 << 17

# Each part of the state, with what each of its sizes is in terms of the first run's.
_State = dict[str, tuple[Example, tuple[Size, ...]]]


def export_sequences(
    sequences: Sequences,
    folder: str | os.PathLike[str],
    title: str,
    precision: Precision,
    facts: Json,
    text: Json | None,
    prompt: Sequence[int] = (),
    feeds: Mapping[str, Array] | None = None,
    gpu: str | None = None,
) -> None:
    """`facts` has the "context", the "chunk" of a prompt that one run takes, and how the page is to generate."""
    step, feeds, precision = sequences.step, feeds or {}, precision._replace(alike=True)
    # A page has one sequence, which needs no padding and so no mask.
    state, growing = ([name for name in names if name != MASK] for names in (step.state, sequences.growing))

    def compile(tier: Tier) -> list[Compiled]:
        target = tier.applied_to(browser_target(gpu))
        own = dataclasses.replace(step, state={name: step.state[name] for name in state}, formats={})
        return _Planner(own, target, precision, feeds, sequences, facts["chunk"]).plans(facts["context"])

    names = {"tokens": TOKENS, "next": NEXT, "settings": SETTINGS, "seed": SEED, "isLong": IS_LONG}
    facts = {**facts, "rewinds": not sequences.forgets, "shortContext": step.model.short_context}
    lasting = [
        dataclasses.replace(info, dtype=feeds[name].dtype, shape=_shown(info.shape, feeds[name]))
        for name, info in sequences.lasting.items()
    ]
    parts = names, state, growing, lasting, step.model.state, facts, text, prompt, feeds
    export_decoder(ExportedDecoder(title, compile, precision, *parts), folder)


def sampling_defaults(sampling: Sampling) -> Json:
    """Under the names of a page's options."""
    values = sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty
    return dict(zip(("temperature", "topK", "topP", "repetitionPenalty"), map(float, values)))


def vocabulary_of(step: Step) -> int:
    """As the file declares it. Where it does not, the GPU checks the tokens."""
    shape = next(info.shape for info in step.model.outputs if info.name == step.logits)
    return shape[-1] if shape and isinstance(shape[-1], int) else INT32_MAX


def _shown(declared: Sequence[int | str] | None, example: Array) -> tuple[int | str, ...]:
    """The batch is 1."""
    return (*example.shape[:1], *(declared or example.shape)[1:])


def _zeros(shape: Sequence[int], dtype: Any, stored: Any = None) -> Example:
    return Example(
        tuple(shape), np.dtype(dtype), np.broadcast_to(np.zeros((), dtype), shape), stored and np.dtype(stored)
    )


class _Planner:
    def __init__(
        self, step: Step, target: Target, precision: Precision, feeds: Mapping[str, Array], of: Sequences, chunk: int
    ) -> None:
        self._step, self._target, self._precision, self._chunk = step, target, precision, chunk
        growing = [name for name in of.growing if name in step.state]
        dtypes = step.choose_formats(growing, precision, Feature.F16 in target.features)
        self._first: _State = {
            name: (_zeros((1, 0), dtypes.get(name, INT32), step.formats.get(name)), (1, 0)) for name in step.state
        }
        for name, x in step.model.state.items():
            self._first[name] = Example(x.shape, x.dtype, x, widened(x.dtype)), x.shape
        for name, x in feeds.items():
            declared = _shown(of.lasting[name].shape, x)
            sizes = tuple(f"{name} {axis}" if size == "?" else size for axis, size in enumerate(declared))
            # JavaScript has no float16 to speak of.
            self._first[name] = Example(x.shape, x.dtype, x, widened(x.dtype) if x.dtype.kind == "f" else None), sizes
        # By whether there is a past, and whether the tokens are a prompt. A step's come first.
        self._found: dict[tuple[bool, bool], list[Compiled]] = {(True, False): [], (True, True): [], (False, True): []}

    def plans(self, context: int) -> list[Compiled]:
        self._cover(min(_FIRST_LENGTH, max(context - _MORE, 1)), context)
        tried, failed = set[int](), context + 1
        while lengths := sorted(x for x in self._lengths(context) - tried if x < failed):
            tried.add(lengths[0])
            try:
                self._cover(lengths[0], context)
            except _CannotExportError:
                raise
            except Error as error:
                # The model itself ends here, as one with a table of positions does.
                failed = lengths[0]
                if context < INT32_MAX:
                    message = f"The export may stop at {failed:,} tokens, short of its context: {error}"
                    warnings.warn(message, AnygpuWarning, stacklevel=2)
        return [compiled for plans in self._found.values() for compiled in plans]

    def _lengths(self, context: int) -> set[int]:
        """Those around the powers of two, and around each number in a guard."""
        guards = [guard for plans in self._found.values() for compiled in plans for guard in compiled.plan.guards]
        marks = {1 << power for power in range(_LONGEST_TRIED.bit_length())}
        marks |= {abs(number) for guard in guards for number in _numbers(guard.size)}
        return {x for mark in marks for x in (mark - 1, mark, mark + 1) if 0 < x <= min(context, _LONGEST_TRIED)}

    def _cover(self, length: int, context: int) -> None:
        """Find plans for reaching this length, and for going on from it."""
        state, reached = self._after(self._first, min(length, self._chunk)), min(length, self._chunk)
        while reached < length:
            # Only the sizes matter, so one long stride stands for several chunks where a plan holds for it.
            stride = length - reached
            if stride > self._chunk and not self._holding(state, stride):
                stride = self._chunk
            state, reached = self._after(state, stride), reached + stride
        if length < context:
            self._require_steady(state, self._after(state, 1))
        for count in (_MORE, 2, self._chunk):
            # Whether the model is this long, the next length to be tried will tell.
            with contextlib.suppress(*[Error] * (count != _MORE or length > _FIRST_LENGTH)):
                if length + count <= min(context, _LONGEST_TRIED):
                    self._require_steady(state, self._after(state, count))

    def _examples(self, state: _State, count: int) -> dict[str, Example]:
        examples: dict[str, Example] = {TOKENS: _zeros((1, count), INT32), SEED: _zeros((), UINT32)}
        examples[SETTINGS] = Example((4,), (settings := Sampling().settings()).dtype, settings)
        if self._step.model.short_context is not None:
            examples[IS_LONG] = _zeros((1,), INT32)
        return {**examples, **{name: example for name, (example, _) in state.items()}}

    def _phase(self, state: _State, count: int) -> list[Compiled]:
        has_past = state[HISTORY][0].shape[1] > 0
        return self._found[has_past, count > 1 or not has_past]

    def _holding(self, state: _State, count: int) -> tuple[Compiled, dict[str, int]] | None:
        shapes = {name: example.shape for name, example in self._examples(state, count).items()}
        bound = ((compiled, compiled.plan.bind(shapes)) for compiled in self._phase(state, count))
        return next(((compiled, symbols) for compiled, symbols in bound if symbols is not None), None)

    def _after(self, state: _State, count: int) -> _State:
        if (found := self._holding(state, count)) is None:
            if sum(map(len, self._found.values())) >= _MOST_PLANS:
                raise _CannotExportError("it needs another plan for each length")
            self._phase(state, count).append(self._compiled(state, count))
            found = self._holding(state, count)
        assert found is not None, "a plan holds for the inputs that it was traced with"
        (compiled, symbols), result = found, {}
        for port in compiled.plan.outputs:
            if port.name in state:
                shape = [resolve(size, symbols) for size in port.shape]
                result[port.name] = _zeros(shape, port.dtype, port.stored), port.shape
        return result

    def _compiled(self, state: _State, count: int) -> Compiled:
        """Sizes that came from one formula share a symbol."""
        examples, is_step = self._examples(state, count), self._phase(state, count) is self._found[True, False]
        opened: dict[Axis, Open] = {} if is_step else {(TOKENS, 1): Open("count", min(self._chunk, 512))}
        symbols: dict[Size, Open] = {}
        for name, (example, sizes) in state.items():
            for axis, size in enumerate(sizes):
                if not isinstance(size, int):
                    is_past = size == state[HISTORY][1][1]
                    typical = (TYPICAL_DEPTH if is_step else 512) if is_past else example.shape[axis]
                    opened[name, axis] = symbols.setdefault(size, Open(f"n{len(symbols)}", typical))
        traced = trace(self._step, examples, (NEXT,), pinning=False, opened=opened)
        compiled = compile_graph(traced.graph, traced.signature, self._target, precision=self._precision)
        require_whole_ports(compiled, self._target)
        for read in compiled.plan.steps:
            if isinstance(read, Read):
                raise _CannotExportError(f"node {quoted(read.source)} has a shape that depends on the data")
        return compiled

    def _require_steady(self, before: _State, after: _State) -> None:
        """A page tells plans apart by shapes alone."""
        for name, (example, _) in before.items():
            if 0 not in example.shape and example.stored != after[name][0].stored:
                raise _CannotExportError(f"{quoted(name)} changes its dtype as it runs")


class _CannotExportError(UnsupportedError):
    """The fault is the export's, and not that the model has come to its end."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the decoder cannot be exported: {reason}.")


@functools.cache
def _numbers(size: Size) -> list[int]:
    if isinstance(size, tuple):
        return [number for operand in size[1:] for number in _numbers(operand)]
    return [size] if isinstance(size, int) else []
