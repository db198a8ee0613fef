"""How the next token is picked."""

import math
import numbers
from dataclasses import dataclass

import numpy as np

from anygpu.errors import InputError
from anygpu.graph.dtypes import FLOAT32, Array

# Within these, a temperature or a penalty can divide a score in float32.
_LEAST, _MOST = 1e-30, 1e30


@dataclass(frozen=True)
class Sampling:
    """As transformers defines them: the penalty comes first, then the temperature, top-k and top-p.

    With `temperature` 0 the likeliest token is taken, and `top_k` 0 means all.
    """

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    repetition_penalty: float = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, kind, fits, wanted in (
            ("temperature", numbers.Real, lambda x: 0 <= x < math.inf, "0 or more"),
            ("top_k", numbers.Integral, lambda x: x >= 0, "a whole number, 0 or more"),
            ("top_p", numbers.Real, lambda x: 0 <= x <= 1, "between 0 and 1"),
            ("repetition_penalty", numbers.Real, lambda x: 0 < x < math.inf, "more than 0"),
            ("seed", numbers.Integral | None, lambda x: x is None or x >= 0, "a whole number, 0 or more"),
        ):
            if not isinstance(value := getattr(self, name), kind) or not fits(value):
                raise InputError(f"{name} must be {wanted}, not {value!r}.")

    def settings(self) -> Array:
        """As `ir.pick` takes them."""
        values = self.temperature, self.top_k, self.top_p, self.repetition_penalty
        return np.array([min(max(value, _LEAST), _MOST) if value else 0 for value in values], FLOAT32)
