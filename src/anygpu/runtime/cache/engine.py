"""An engine that looks on disk before it compiles, and leaves there what it has compiled."""

import contextlib
import json
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.compiler import Compiled
from anygpu.graph.dtypes import Array
from anygpu.graph.ir import ValueNeededError
from anygpu.graph.precision import Precision
from anygpu.plan import Plan
from anygpu.plan.decoding import decode, decode_guards
from anygpu.plan.encoding import Json, compact, encode_whole
from anygpu.runtime import Device
from anygpu.runtime.cache.keys import key_of, present_limits
from anygpu.runtime.cache.plan_file import MissingError, Reader, Writer, required
from anygpu.runtime.cache.source import CachedSource
from anygpu.runtime.cache.store import file_name
from anygpu.runtime.engine.classes import SizeClass
from anygpu.runtime.engine.gpu_engine import GpuEngine
from anygpu.runtime.engine.sizes import Sizes
from anygpu.runtime.engine.tracing import Example, examples_of
from anygpu.runtime.engine.variant import Variant
from anygpu.runtime.executor import Executor, Feeds
from anygpu.runtime.tuning import Choices
from anygpu.support import stopwatch
from anygpu.support.collector import collector_paused

# For one model with one set of options. A miss looks at them all.
_MOST_STORED = 32


class CachingEngine(GpuEngine):
    source: CachedSource

    def __init__(self, source: CachedSource, device: Device, precision: Precision, choices: Choices) -> None:
        super().__init__(source, device, precision, choices)
        self._choices = choices
        self._files: weakref.WeakKeyDictionary[Variant, str] = weakref.WeakKeyDictionary()
        self._writer: Writer | None = None
        self._storable: weakref.WeakSet[Executor] = weakref.WeakSet()

    def declare(self, sizes: Sizes, outputs: tuple[str, ...]) -> None:
        """A note lists the classes, so that the search for them is not made again."""
        if (group := self._group(sizes)) is None:
            super().declare(sizes, outputs)
            return
        note = file_name(key_of(group, outputs), "note")
        with contextlib.suppress(MissingError):
            self._adopt_classes(json.loads(bytes(required(self.source, note))), sizes, outputs)
            return
        with self._writing() as writer:
            super().declare(sizes, outputs)
            assert self._declared is not None
            if group == self._group(sizes) and all(own.made.executor in self._storable for own in self._classes):
                classes = []
                for number, own in enumerate(self._classes):
                    writer.add(
                        name := file_name(key_of(note, number, own.point), "plan"), own.plan, self._terms(own.made)
                    )
                    regions = [list(map(vars, guards)) for guards in (own.region, own.fits)]
                    classes.append([name, own.point, *regions, str(own.limit)])
                ranges = [(x.low, x.high, x.is_declared) for x in self._declared[0].dimensions]
                writer.batch.add(note, compact({"classes": classes, "ranges": ranges}))
                self.source.commit(writer.batch)

    @collector_paused()
    def prepare(
        self, examples: Mapping[str, Example], outputs: tuple[str, ...], observed: Sequence[Array] = ()
    ) -> Variant:
        """Ahead of a run, only the plan for this very request will do. A run has tried the others in `_matching`."""
        if (group := self._group()) is None:
            return super().prepare(examples, outputs, observed)
        is_ahead = all(example.value is None for example in examples.values())
        given = {**examples, **examples_of(self.state)}
        forms = [(name, x.shape, x.dtype, getattr(x.value, "stored", x.stored)) for name, x in given.items()]
        request = key_of(forms, outputs, self._traced_shapes, [words.tolist() for words in observed])
        name, note = file_name(f"{group}-{request}", "plan"), file_name(key_of(group, request), "note")
        if is_ahead:
            with contextlib.suppress(MissingError):
                return self._adopted(name, Reader(self.source, name))
            if (reason := self.source.store.read(note)) is not None:
                raise ValueNeededError(str(reason, "utf-8"))
        with self._writing() as writer:
            try:
                variant = super().prepare(examples, outputs, observed)
            except ValueNeededError as error:
                # Or the next load would parse and trace the model, only to find this out again.
                if is_ahead:
                    writer.batch.add(note, str(error).encode(errors="replace"))
                    self.source.commit(writer.batch)
                raise
            if variant.executor in self._storable and group == self._group():
                name = file_name(f"{group}-{key_of(request, variant.pinned)}", "plan") if variant.pinned else name
                writer.add(name, variant.plan, self._terms(variant))
                self.source.commit(writer.batch)
                self._files[variant] = name
                self.source.store.remove(x.name for x in self.source.store.entries(group)[:-_MOST_STORED])
        return variant

    def executor(self, compiled: Compiled) -> Executor:
        if self._writer is None or not self._may_store(compiled):
            return super().executor(compiled)
        executor = super().executor(replace(compiled, weights=self._writer.passing(compiled.weights)))
        self._storable.add(executor)
        return executor

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Writer]:
        self._writer = writer = Writer(self.source)
        try:
            yield writer
        finally:
            self._writer = None
            writer.batch.discard()

    def _matching(self, feeds: Feeds, outputs: tuple[str, ...]) -> Iterator[tuple[Variant, dict[str, int]]]:
        """After the plans in memory, those on disk: first the one with the fewest symbols and the nearest sizes."""
        yield from super()._matching(feeds, outputs)
        if (group := self._group()) is None:
            return
        found, known = [], {self._files.get(variant) for variant in self._variants}
        for name in set(self.source.store.names(group)) - known:
            with contextlib.suppress(MissingError):
                reader = Reader(self.source, name)
                outline = self._on_terms(reader.terms, self._named(decode(reader.terms["outline"])), None)
                if (symbols := outline.symbols_for(feeds, outputs)) is not None:
                    distance = sum(abs(np.log(size / outline.typical[x])) for x, size in symbols.items())
                    found.append((len(symbols), distance, name, reader, symbols))
        for *_, name, reader, symbols in sorted(found):
            try:
                variant = self._adopted(name, reader)
            except MissingError:
                continue
            yield variant, symbols

    def _group(self, sizes: Sizes | None = None) -> str | None:
        """The start of the names of the plans that could be compiled now. None while tuning tries other kernels."""
        if self.choose is not self._choices:
            return None
        target = vars(self.target) | {"features": sorted(self.target.features)}
        options = self.precision.name, sorted(self._exempt), self._choices.in_force()
        sizes = sizes or (self._declared[0] if self._declared else None)
        return key_of(self.source.key, target, options, sizes and sizes.dimensions, present_limits())

    def _may_store(self, compiled: Compiled) -> bool:
        plan = compiled.plan
        names = [port.name for port in plan.inputs], [port.name for port in plan.outputs]
        return (
            not (compiled.input_shards or compiled.output_shards)
            # JSON has only plain strings, and those that are state must tell that by their text.
            and all(isinstance(name, str) and self._own_name(str(name)) == name for side in names for name in side)
            # Only the readers import the package that has the other dtypes.
            and all(np.dtype(port.dtype).isbuiltin == 1 for port in (*plan.inputs, *plan.outputs))
            and plan.bytes("weight", {}) <= self.source.store.limit // 2
        )

    def _terms(self, variant: Variant) -> Json:
        plan = variant.plan
        return {
            "outline": encode_whole(Plan(plan.inputs, (), plan.guards, (), (), (), ())),
            "outputs": variant.outputs,
            "forms": {name: [x is not None and x.name for x in form] for name, form in variant.forms.items()},
            "pinned": {name: value.hex() for name, value in variant.pinned.items()},
            "typical": variant.typical,
            "shapes": self._traced_shapes,
        }

    @collector_paused()
    def _read(self, reader: Reader) -> Variant:
        stopwatch.mark(stopwatch.READING_PLAN)
        # As a trace would, so that an error does not depend on what the cache holds.
        for file in self.source.contents.open_files:
            file.require_unchanged()
        document, weights = reader.contents(self._weights)
        plan = self._named(decode(document))
        for step in {step.shader: step for step in plan.dispatches()}.values():
            self.gpu.begin_compiling(plan.shaders[step.shader].partition("\n\n")[2], step.layout)
        return self._on_terms(reader.terms, plan, Executor(self.gpu, plan, self._weights, weights))

    def _adopt_classes(self, note: Json, sizes: Sizes, outputs: tuple[str, ...]) -> None:
        classes = []
        for name, point, region, fits, limit in note["classes"]:
            made = self._read(Reader(self.source, name))
            classes.append(
                SizeClass(made.plan, made, tuple(point), decode_guards(region), decode_guards(fits), float(limit))
            )
        settled = (replace(x, low=a, high=b, is_declared=c) for x, (a, b, c) in zip(sizes.dimensions, note["ranges"]))
        self._declared = replace(sizes, dimensions=tuple(settled)), outputs
        self._classes, self._has_fresh_classes = classes, True

    def _adopted(self, name: str, reader: Reader) -> Variant:
        variant = self._read(reader)
        self._files[variant] = name
        # A later plan is as general as if this process had seen the same sizes.
        seen = [{self._own_name(x): tuple(shape) for x, shape in shapes.items()} for shapes in reader.terms["shapes"]]
        self.keep(variant, seen)
        return variant

    def _on_terms(self, terms: Json, plan: Plan, executor: Any) -> Variant:
        forms = {self._own_name(x): (np.dtype(a), np.dtype(b) if b else None) for x, (a, b) in terms["forms"].items()}
        pinned = {self._own_name(name): bytes.fromhex(value) for name, value in terms["pinned"].items()}
        return Variant(plan, executor, tuple(terms["outputs"]), forms, pinned, terms["typical"])

    def _named(self, plan: Plan) -> Plan:
        inputs, outputs = (
            tuple(replace(x, name=self._own_name(x.name)) for x in side) for side in (plan.inputs, plan.outputs)
        )
        return replace(plan, inputs=inputs, outputs=outputs)

    def _own_name(self, text: str) -> str:
        """State may have a private name, which equals no plain string."""
        return next((name for name in self.source.state if str(name) == text), text)
