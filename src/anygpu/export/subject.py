"""What a model or a jit function hands over to be exported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from anygpu.errors import InputError
from anygpu.frontends import Source
from anygpu.graph.dtypes import Array
from anygpu.graph.precision import Precision
from anygpu.runtime.engine.sizes import SizeRanges, Sizes, declared_sizes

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
    sizes: Sizes | None = None
    # The class of GPU that kernels are chosen for.
    gpu: str | None = None


def examples_in(example: Example) -> list[Mapping[str, Any]]:
    found = [example] if isinstance(example, Mapping) else list(example) if isinstance(example, list | tuple) else []
    if not found or not all(isinstance(feeds, Mapping) for feeds in found):
        raise InputError("example must be a dict from input names to arrays, or a list of such dicts.")
    return found


def exported_sizes(
    source: Source, ranges: SizeRanges | None, examples: Sequence[Mapping[str, Array]], dynamic: bool
) -> Sizes | None:
    """Unless `dynamic`, a dimension that the ranges leave out is fixed where the examples agree on it."""
    if ranges is None or ranges == {}:
        return None
    shapes = [{name: x.shape for name, x in feeds.items()} for feeds in examples]
    sizes, points = declared_sizes(source, ranges, shapes[0]), []
    for own in shapes:
        if own.keys() != shapes[0].keys() or (point := sizes.point_of(own)) is None:
            raise InputError("with sizes, each example needs the same inputs, and one size for each dimension.")
        if not sizes.includes(point):
            raise InputError(f"an example has {sizes.text(point)}, which lies outside the ranges in sizes.")
        points.append(point)
    agreed = [not dynamic and len(set(seen)) == 1 for seen in zip(*points)]
    dimensions = (replace(x, is_declared=x.is_declared or is_fixed) for x, is_fixed in zip(sizes.dimensions, agreed))
    return replace(sizes, dimensions=tuple(dimensions))
