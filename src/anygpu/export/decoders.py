"""The files of a language model or a decoder, whose page generates tokens."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from anygpu.compiler import Compiled
from anygpu.export import folder
from anygpu.export.declarations import decoder_declarations
from anygpu.export.documents import encoded_plan, headed, state_entries
from anygpu.export.example import example_files, page_files
from anygpu.export.module import File, Variant, module_files
from anygpu.export.ports import array_name, own_shaders
from anygpu.export.tiers import DECODER_TIERS, compile_tiers
from anygpu.frontends import TensorInfo
from anygpu.graph.dtypes import Array
from anygpu.graph.names import PrivateName, plain_name
from anygpu.graph.precision import Precision
from anygpu.plan.encoding import Json, Weights
from anygpu.version import __version__


@dataclass(frozen=True)
class ExportedDecoder:
    """`compile` takes a `tier`, and gives the plans in the order in which a page is to try them.

    `names` has the ports that the page feeds and reads, and `state` those that pass from run to run. Of these, the
    `growing` ones have positions, `lasting` ones are the caller's, and the model's `own` start as they are given.
    `facts` is the rest of `Decoding` in js/formats.d.ts.
    """

    title: str
    compile: Callable[..., list[Compiled]]
    precision: Precision
    names: Mapping[str, str]
    state: Sequence[str]
    growing: Sequence[str]
    lasting: Sequence[TensorInfo]
    own: Mapping[str, Array]
    facts: Json
    text: Json | None
    # For the export's own page.
    prompt: Sequence[int]
    feeds: Mapping[str, Array]


def export_decoder(subject: ExportedDecoder, destination: str | os.PathLike[str]) -> None:
    tiers = compile_tiers(subject.compile, subject.precision, DECODER_TIERS)
    variants = [Variant("webgpu", tier, functools.partial(_documents, subject, x), True) for tier, x in tiers.items()]
    folder.write(Path(destination), _files(subject, variants))


def _files(subject: ExportedDecoder, variants: Sequence[Variant]) -> Iterator[File]:
    model = yield from module_files(variants, {"webgpu": "runtime-decoder"}, subject.text)
    yield "model.d.ts", decoder_declarations(model).encode()
    example, data = example_files(subject.feeds, {})
    yield from page_files("decoder", {**example, "prompt": subject.prompt}, data)


def _documents(subject: ExportedDecoder, plans: Sequence[Compiled], weights: Weights) -> list[Json]:
    plain = functools.partial(plain_name, taken={name for name in subject.state if not isinstance(name, PrivateName)})
    documents = [encoded_plan(compiled, weights, {}, {}) for compiled in plans]
    own = state_entries(subject.own, weights)
    for entry in (*own, *(port for plan in documents for port in (*plan["inputs"], *plan["outputs"]))):
        entry["name"] = plain(entry["name"])
    inputs = [
        {
            "name": x.name,
            "dtype": (dtype := str(x.dtype)),
            "shape": x.shape,
            "array": array_name(dtype),
            "picture": None,
        }
        for x in subject.lasting
    ]
    ports = {"state": list(map(plain, subject.state)), "growing": list(map(plain, subject.growing))}
    names = {role: plain(name) for role, name in subject.names.items()}
    model = {
        "title": subject.title,
        "anygpu": __version__,
        "inputs": inputs,
        **{key: [] for key in ("outputs", "aliases", "unused", "angles")},
        "state": own,
        "shaders": own_shaders(inputs, "webgpu"),
        "decoding": {**subject.facts, **ports, "names": names},
    }
    return headed(model, documents, "webgpu")
