"""One of a model's plans, and the runs that it serves."""

import math
from dataclasses import dataclass

import numpy as np

from anygpu.errors import quoted
from anygpu.graph.dtypes import Array, DType
from anygpu.plan import Plan
from anygpu.runtime import DeviceArray
from anygpu.runtime.executor import Executor, Feeds

# Inputs this many times larger than a plan's kernels were chosen for get a plan of their own.
_OUTGROWN = 8


@dataclass(frozen=True, eq=False)
class Variant:
    """A plan, and what it holds for besides its own guards."""

    plan: Plan
    executor: Executor
    outputs: tuple[str, ...]
    forms: dict[str, tuple[DType, DType | None]]
    pinned: dict[str, bytes]
    typical: dict[str, int]

    def symbols_for(self, feeds: Feeds, outputs: tuple[str, ...]) -> dict[str, int] | None:
        symbols = self.plan.bind({name: value.shape for name, value in feeds.items()})
        if symbols is None or outputs != self.outputs or any(_form(feeds[k]) != v for k, v in self.forms.items()):
            return None
        growth = [symbols[name] / size for name, size in self.typical.items() if name in symbols]
        if math.prod(growth) > _OUTGROWN or max(growth, default=1) > _OUTGROWN**2:
            return None
        return (
            symbols if all(np.asarray(feeds[name]).tobytes() == value for name, value in self.pinned.items()) else None
        )

    def mismatch(self, feeds: Feeds, outputs: tuple[str, ...]) -> str:
        """Why the plan does not serve these feeds."""
        if outputs != self.outputs or feeds.keys() != self.forms.keys():
            return "other inputs or outputs were asked for"
        for name, value in feeds.items():
            if _form(value) != self.forms[name]:
                return f"input {quoted(name)} changed its dtype, or moved between the host and the GPU"
            if name in self.pinned and np.asarray(value).tobytes() != self.pinned[name]:
                return f"input {quoted(name)} decides a shape or a branch, and had a new value"
        ports = [port for port in self.plan.inputs if port.shape != feeds[port.name].shape]
        return f"input {quoted(ports[0].name)} had a size that no earlier plan serves" if ports else "a size changed"


def _form(value: Array | DeviceArray) -> tuple[DType, DType | None]:
    return value.dtype, value.stored if isinstance(value, DeviceArray) else None
