"""Puts an export's files together."""

import hashlib
import os
import warnings
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from anygpu.errors import AnygpuWarning, InputError, UnsupportedError, quoted
from anygpu.export import folder
from anygpu.export.assets import asset
from anygpu.export.declarations import declarations
from anygpu.export.documents import plan_documents
from anygpu.export.example import example_files
from anygpu.export.subject import Exported
from anygpu.export.variants import compile_variants
from anygpu.graph.dtypes import format_of
from anygpu.graph.precision import FULL, Precision, precision_named
from anygpu.plan import encoding
from anygpu.version import __version__

_BACKENDS = ("webgpu", "webgl")
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 3e-2

_MODEL = """\
// Made by anygpu {version}.
const exported = {{
{backends}}};
"""

# Bundlers need literal addresses.
_BACKEND = """\
  {name}: {{
    code: new URL("./runtime-{name}.js", import.meta.url),
    plans: [
{plans}    ],
    shards: [
{shards}    ],
  }},
"""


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
    folder.write(Path(destination), _files(subject, wanted, backends is None, policy, dynamic))


def _files(
    subject: Exported, backends: Sequence[str], webgl_is_optional: bool, precision: Precision, dynamic: bool
) -> Iterator[tuple[str, bytes]]:
    """Each file comes before those that refer to it."""
    compiled = {}
    for backend in (name for name in _BACKENDS if name in backends):
        try:
            compiled[backend] = compile_variants(subject, dynamic, precision, backend=backend)
        except UnsupportedError as error:
            if backend != "webgl" or not webgl_is_optional:
                raise
            warnings.warn(f"The export has no WebGL target, and needs WebGPU: {error}", AnygpuWarning, stacklevel=5)
    models, listed, every = [], "", [variant for variants in compiled.values() for variant in variants]
    for backend, variants in compiled.items():
        weights = encoding.Weights()
        documents = plan_documents(subject, variants, weights, backend, every)
        models.append(documents[0]["model"])
        listed += yield from _backend_files(backend, documents, weights)
    yield "model.js", _MODEL.format(version=__version__, backends=listed).encode() + asset("model.min.js")
    yield "model.d.ts", declarations(models[0]).encode()
    checked, data = example_files(subject, _TOLERANCE if precision == subject.precision == FULL else _HALF_TOLERANCE)
    yield "example/inputs.bin", data
    yield "example/expected.json", encoding.compact(checked)
    yield "example/page.js", asset("demo/page.js")
    yield "example/page.css", asset("demo/page.css")
    yield "index.html", asset("demo/index.html")


def _backend_files(
    backend: str, documents: Sequence[encoding.Json], weights: encoding.Weights
) -> Generator[tuple[str, bytes], None, str]:
    """Returns their entry in model.js."""
    listed = {"plans": "", "shards": ""}
    for kind, pattern, contents in (
        ("shards", "weights-{}.bin", weights.shards()),
        ("plans", "plan-{}.json", map(encoding.compact, documents)),
    ):
        for content in contents:
            digest = hashlib.sha256(content).hexdigest()[:16]
            name = pattern.format(digest)
            listed[kind] += f'      [new URL("./{name}", import.meta.url), {len(content)}, "{digest}"],\n'
            yield name, content
    yield f"runtime-{backend}.js", asset(f"runtime-{backend}.min.js")
    return _BACKEND.format(name=backend, **listed)
