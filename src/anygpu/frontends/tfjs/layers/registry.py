"""The tables of layers, of recurrent cells, and of the operations that stand between layers.

A function's positional parameters are the tensors that a layer is called on. Of its keyword parameters, those that
hold a `Weight` are read from the shards, in the order in which Keras makes them. Those in `SUPPLIED` come from the
reader, and the rest from the layer's config and from its call.
"""

import functools
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from anygpu.errors import InputError, ModelError, UnsupportedError, quoted
from anygpu.frontends.registry import F, Operator, Registry
from anygpu.graph import Node

Weight: TypeAlias = Annotated[Node, "weight"]
Activation: TypeAlias = Callable[[Node], Node]
Layout: TypeAlias = Literal["channels_last", "channels_first"]
# One number may stand for all axes.
Sizes: TypeAlias = int | Sequence[int]

# The first input's mask, each input's mask, the Writer, and the number of spatial axes.
SUPPLIED = ("mask", "masks", "writer", "rank")

# These steer training, or repeat what the weights and the inputs show.
_WITHOUT_EFFECT = re.compile(
    r".*(initializer|regularizer|constraint)|name|trainable|dtype|batch_input_shape|input_(length|dim|shape)|seed"
    r"|(recurrent_)?dropout|unit_forget_bias|implementation|unroll|use_cudnn|(renorm_)?momentum|renorm(_clipping)?"
    r"|synchronized|fused|(query|key|value)_shape|flash_attention|autocast|bounding_box_format"
)


class Writer(NamedTuple):
    """Who wrote a file. The same layer does not always mean the same to each."""

    is_tfjs: bool
    # Keras's version. TensorFlow.js follows Keras 2.
    version: tuple[int, ...]

    @classmethod
    def of(cls, version: str) -> "Writer":
        if version.startswith("tfjs"):
            return cls(True, (2,))
        return cls(False, tuple(map(int, re.findall(r"\d{1,9}", version)[:3])))

    @property
    def is_keras_3(self) -> bool:
        return self.version >= (3,)

    @property
    def masks_by_any(self) -> bool:
        """Whether a merged step is kept if any mask keeps it, and masked values stay out of products and extremes."""
        return self.version >= (3, 4)

    @property
    def zeroes_masked_scores(self) -> bool:
        """Whether a softmax gives zeros where every score is masked."""
        return self.version >= (3, 10)

    @property
    def ends_masks_at_sequences(self) -> bool:
        """One release hands no mask on from a recurrent layer or a TimeDistributed, and trains its models so."""
        return self.version == (3, 16, 0)


class Masked(NamedTuple):
    """What passes between layers. A mask has the tensor's first axes, and is false at the steps to skip."""

    values: Node
    mask: Node | None = None

    @property
    def tensors(self) -> list[Node]:
        return [self.values] if self.mask is None else [self.values, self.mask]


@dataclass(frozen=True)
class Kind(Operator):
    """Unless it `keeps_dtype`, its inputs become floats. If it `keeps_mask`, its result has its first input's."""

    keeps_mask: bool = False
    keeps_dtype: bool = False
    rank: int = 0
    # It acts only in training, so none of its settings matters.
    is_idle: bool = False

    @functools.cached_property
    def weights(self) -> list[str]:
        return [name for name, annotation in self.attributes.items() if annotation == Weight]

    def settings(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Raises UnsupportedError with all that the function does not read. An option that is off needs no reading."""
        settings, lacks = {}, []
        for name, value in () if self.is_idle else config.items():
            annotation = self.spec.annotations.get(name) if name in self.attributes and name not in SUPPLIED else None
            if annotation is None:
                if value is not None and value is not False and not _WITHOUT_EFFECT.fullmatch(name):
                    lacks.append(f"setting {quoted(name)}")
            elif annotation == Activation or name in self.weights or _holds(annotation, value):
                settings[name] = value
            elif value is not None:
                if typing.get_origin(self.attributes[name]) is not Literal:
                    raise ModelError(f"its setting {quoted(name)} has the wrong kind of value, {quoted(value)}.")
                lacks.append(f"{name} {quoted(value)}")
        if lacks:
            raise UnsupportedError(" and ".join(lacks))
        return settings


def _holds(annotation: Any, value: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_holds(choice, value) for choice in arguments)
    if origin is Literal:
        return value in arguments
    if origin is Sequence:
        return isinstance(value, list) and all(_holds(arguments[0], item) for item in value)
    return annotation is Any or type(value) in ((int, float) if annotation is float else (annotation,))


def for_each_axis(sizes: Sizes, rank: int) -> tuple[int, ...]:
    if not isinstance(sizes, int) and len(sizes) not in (1, rank):
        raise InputError(f"{tuple(sizes)} should have one entry for each of {rank} axes.")
    return (sizes,) * rank if isinstance(sizes, int) else tuple(sizes) * (rank // len(sizes))


def require_rank(x: Node, rank: int) -> None:
    if x.ndim != rank:
        raise InputError(f"it takes a tensor of rank {rank}, not one of shape {x.shape}.")


def require_shape(name: str, weight: Node | None, *shape: object) -> None:
    if weight is not None and weight.shape != shape:
        raise InputError(f"its {name} has shape {weight.shape}, but its settings and its input need {shape}.")


LAYERS, CELLS, OPERATIONS = Registry(Kind), Registry(Kind), Registry(Kind)
layer = LAYERS.register


def in_each_rank(
    *patterns: str, ranks: Sequence[int] = (1, 2, 3), table: Registry[Kind] = LAYERS, **traits: Any
) -> Callable[[F], F]:
    """Registers a function under names such as "Conv{}D"."""

    def add(function: F) -> F:
        for rank in ranks:
            table.register(*(pattern.format(rank) for pattern in patterns), rank=rank, **traits)(function)
        return function

    return add
