"""What a model or a jit function hands over to be exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anygpu.errors import InputError
from anygpu.frontends import Source
from anygpu.graph.dtypes import Array
from anygpu.graph.precision import Precision

Example = Mapping[str, Any] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Exported:
    """`examples` are the source's own feeds. `shown` and `results` are the first one's, under the public names."""

    title: str
    source: Source
    examples: Sequence[Mapping[str, Array]]
    shown: Mapping[str, Array]
    results: Mapping[str, Array]
    # The source's name for each output.
    outputs: Mapping[str, str]
    precision: Precision
    # The source's inputs that are the terms of an angle, each with the input that gives it in radians.
    angles: Mapping[str, str] = field(default_factory=dict)


def examples_in(example: Example) -> list[Mapping[str, Any]]:
    found = [example] if isinstance(example, Mapping) else list(example) if isinstance(example, list | tuple) else []
    if not found or not all(isinstance(feeds, Mapping) for feeds in found):
        raise InputError("example must be a dict from input names to arrays, or a list of such dicts.")
    return found
