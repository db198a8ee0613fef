"""Puts an export's files together."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from anygpu.dtypes import format_of
from anygpu.errors import InputError, UnsupportedError, quoted
from anygpu.version import __version__
from anygpu.web import encoding, folder
from anygpu.web.assets import asset
from anygpu.web.declarations import declarations
from anygpu.web.example import example_files
from anygpu.web.subject import Exported
from anygpu.web.variants import compile_variants

_TOLERANCE, _HALF_TOLERANCE = 2e-3, 3e-2

_MODEL = """\
// Made by anygpu {version}. Bundlers find the files by these literal addresses.
import {{ open }} from "./runtime.js";

const files = {{
  plans: [
{plans}  ],
  shards: [
{shards}  ],
}};

const startWorker = () => new Worker(new URL("./worker.js", import.meta.url), {{ type: "module" }});

export const load = (options) => open(files, startWorker, options);
"""


def export(
    subject: Exported,
    destination: str | os.PathLike[str],
    backends: Sequence[str] | None,
    precision: str | None,
    dynamic: bool,
) -> None:
    wanted = ["webgpu"] if backends is None else [backends] if isinstance(backends, str) else list(backends)
    if not wanted or not set(wanted) <= {"webgpu", "webgl"}:
        raise InputError(f'backends must name "webgpu", not {", ".join(map(quoted, wanted)) or "nothing"}.')
    if "webgl" in wanted:
        raise UnsupportedError('there is no WebGL target yet. Export with backends=["webgpu"].')
    if precision not in (None, "f32", "f16"):
        raise InputError(f'precision must be "f32" or "f16", not {quoted(precision)}.')
    for name, array in (*subject.shown.items(), *subject.results.items()):
        if format_of(array.dtype) is not None:
            raise UnsupportedError(f"{quoted(name)} is {array.dtype}, which a web page can neither feed nor read.")
    half = subject.half if precision is None else precision == "f16"
    folder.write(Path(destination), _files(subject, half, dynamic))


def _files(subject: Exported, half: bool, dynamic: bool) -> Iterator[tuple[str, bytes]]:
    """Each file comes before those that refer to it."""
    weights = encoding.Weights()
    documents = encoding.encode(subject, compile_variants(subject, dynamic, half), weights)
    listed = {"plans": "", "shards": ""}
    for kind, pattern, contents in (
        ("shards", "weights-{}.bin", weights.shards()),
        ("plans", "plan-{}.json", map(encoding.compact, documents)),
    ):
        for content in contents:
            digest = hashlib.sha256(content).hexdigest()[:16]
            name = pattern.format(digest)
            listed[kind] += f'    [new URL("./{name}", import.meta.url), {len(content)}, "{digest}"],\n'
            yield name, content
    yield "runtime.js", asset("runtime.min.js")
    yield "worker.js", b'import { serve } from "./runtime.js";\n\nserve();\n'
    yield "model.js", _MODEL.format(version=__version__, **listed).encode()
    yield "model.d.ts", declarations(documents[0]["model"]).encode()
    checked, data = example_files(subject, _HALF_TOLERANCE if half or subject.half else _TOLERANCE)
    yield "example/inputs.bin", data
    yield "example/expected.json", encoding.compact(checked)
    yield "example/page.js", asset("demo/page.js")
    yield "example/page.css", asset("demo/page.css")
    yield "index.html", asset("demo/index.html")
