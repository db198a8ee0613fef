"""How much precision a float32 model may give up for speed."""

from typing import Literal, NamedTuple

from anygpu.errors import InputError, quoted
from anygpu.graph.dtypes import FLOAT16, FLOAT32, DType

PrecisionName = Literal["f32", "f16"]


class Precision(NamedTuple):
    """The narrowest storage that each kind of tensor may get. Arithmetic and sums are as `dtypes` says.

    `exempt` names the products whose operands have turned out not to fit float16. Plans that share their weights
    with those for other targets, as an export's do, must have them `alike`.
    """

    name: PrecisionName
    weights: DType
    activations: DType
    exempt: frozenset[str] = frozenset()
    alike: bool = False


FULL, HALF = Precision("f32", FLOAT32, FLOAT32), Precision("f16", FLOAT16, FLOAT16)


def precision_named(name: object) -> Precision:
    for precision in (FULL, HALF):
        if precision.name == name:
            return precision
    raise InputError(f'precision must be "f32" or "f16", not {quoted(name)}.')
