"""A small graph with its inputs, and how its results are judged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from anygpu.frontends import Source
from anygpu.graph import Node
from anygpu.graph.dtypes import Array
from anygpu.graph.precision import FULL, Precision
from anygpu.runtime.engine import NumpyEngine


@dataclass(eq=False)
class Check(Source):
    """`right` gives the results from the inputs. Without it, the NumPy evaluator does.

    A float may be off by `tolerance` times its size, or times `least_size` if that is more. By default, that is the
    size of the largest result.
    """

    name: str
    build: Callable[..., Sequence[Node]]
    arrays: Sequence[Array]
    right: Callable[..., Sequence[Array]] | None = None
    tolerance: float = 2e-5
    least_size: float | None = None
    precision: Precision = FULL
    # The inputs are put on the GPU first, and the results stay there, as caches do.
    is_on_device: bool = False
    results: int = 1

    @property
    def feeds(self) -> dict[str, Array]:
        return {f"x{number}": array for number, array in enumerate(self.arrays)}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"y{number}" for number in range(self.results))

    def trace(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        return dict(zip(self.names, self.build(*inputs.values()), strict=True))

    def expected(self) -> Sequence[Array]:
        if self.right is None:
            return list(NumpyEngine(self).run(self.feeds, self.names).values())
        with np.errstate(all="ignore"):
            return self.right(*self.arrays)

    def judged(self, results: Sequence[Array], expected: Sequence[Array]) -> tuple[float, str]:
        """The largest error of a finite float, and what is wrong if anything is."""
        largest = 0.0
        for number, (got, right) in enumerate(zip(results, expected, strict=True)):
            subject = f"result {number + 1}" if self.results > 1 else "the result"
            if got.shape != right.shape:
                return largest, f"{subject} has the shape {got.shape}, not {right.shape}"
            errors = self._errors(got, right)
            largest = max(largest, float(errors.max(initial=0, where=np.isfinite(errors))))
            if wrong := int((errors > self.tolerance).sum()):
                at = errors.argmax()
                example = f"element {at} is {got.flat[at]!s}, not {right.flat[at]!s}"
                return largest, f"{subject} is wrong in {wrong:,} of {got.size:,} elements: {example}"
        return largest, ""

    def _errors(self, got: Array, right: Array) -> Array:
        if right.dtype.kind != "f":
            return np.where(got == right, 0, np.inf)
        got, right = got.astype(np.float64), right.astype(np.float64)
        sizes = np.abs(right)
        least = sizes.max(initial=0, where=np.isfinite(sizes)) if self.least_size is None else self.least_size
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.abs(got - right) / np.maximum(sizes, least), nan=np.inf, posinf=np.inf)
        return np.where((got == right) | (np.isnan(got) & np.isnan(right)), 0, errors)


def floats(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def integers(low: int, high: int, *shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, np.int32)
