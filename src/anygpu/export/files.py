"""Puts an export's files together."""

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from anygpu.compiler import Compiled
from anygpu.errors import AnygpuWarning, InputError, UnsupportedError, quoted
from anygpu.export import folder
from anygpu.export.declarations import declarations
from anygpu.export.documents import plan_documents
from anygpu.export.example import example_files, page_files
from anygpu.export.module import File, Variant, module_files
from anygpu.export.subject import Exported
from anygpu.export.tiers import PLAIN, Tier, compile_tiers, is_as_general
from anygpu.export.variants import compile_variants
from anygpu.graph.dtypes import format_of
from anygpu.graph.precision import FULL, Precision, precision_named
from anygpu.plan import Feature

_BACKENDS = ("webgpu", "webgl")
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 3e-2


def export(
    subject: Exported,
    destination: str | os.PathLike[str],
    backends: Sequence[str] | None,
    precision: str | None,
    dynamic: bool,
) -> None:
    wanted = list(_BACKENDS if backends is None else [backends] if isinstance(backends, str) else backends)
    if not wanted or not set(wanted) <= set(_BACKENDS):
        given = ", ".join(map(quoted, wanted)) or "nothing"
        raise InputError(f'backends must name "webgpu", "webgl" or both, not {given}.')
    policy = subject.precision if precision is None else precision_named(precision)
    for name, array in (*subject.shown.items(), *subject.results.items()):
        if format_of(array.dtype) is not None:
            raise UnsupportedError(f"{quoted(name)} is {array.dtype}, which a web page can neither feed nor read.")
    variants = _variants(subject, wanted, backends is None, policy._replace(alike=True), dynamic)
    is_full = policy == subject.precision == FULL and not any(Feature.F16 in x.tier.features for x in variants)
    folder.write(Path(destination), _files(subject, variants, _TOLERANCE if is_full else _HALF_TOLERANCE))


def _variants(
    subject: Exported, backends: Sequence[str], webgl_is_optional: bool, precision: Precision, dynamic: bool
) -> list[Variant]:
    compiled: dict[tuple[str, Tier], list[Compiled]] = {}
    if "webgpu" in backends:
        tiers = compile_tiers(functools.partial(compile_variants, subject, dynamic, precision), precision)
        for tier, plans in tiers.items():
            # Declared ranges are covered whole by each tier, in classes of its own.
            if subject.sizes or is_as_general(plans, tiers[PLAIN]):
                compiled["webgpu", tier] = plans
    if "webgl" in backends:
        try:
            compiled["webgl", PLAIN] = compile_variants(subject, dynamic, precision, "webgl")
        except UnsupportedError as error:
            if not webgl_is_optional:
                raise
            warnings.warn(f"The export has no WebGL target, and needs WebGPU: {error}", AnygpuWarning, stacklevel=4)
    every, is_eager = [plan for plans in compiled.values() for plan in plans], subject.sizes is not None
    return [
        Variant(name, tier, functools.partial(plan_documents, subject, plans, backend=name, others=every), is_eager)
        for (name, tier), plans in compiled.items()
    ]


def _files(subject: Exported, variants: Sequence[Variant], tolerance: float) -> Iterator[File]:
    model = yield from module_files(variants, {x.backend: f"runtime-{x.backend}" for x in variants})
    yield "model.d.ts", declarations(model).encode()
    checked, data = example_files(subject.shown, subject.results)
    yield from page_files("model", {"tolerance": tolerance, **checked}, data)
