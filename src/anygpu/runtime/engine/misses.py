"""Warns, once, when a model keeps compiling for one reason."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from anygpu.errors import AnygpuWarning, quoted
from anygpu.graph.dtypes import Array
from anygpu.plan import Plan, Read
from anygpu.runtime.engine.classes import blamed
from anygpu.runtime.engine.regions import symbols_in
from anygpu.runtime.engine.tracing import Axis
from anygpu.runtime.executor import Feeds

# Fewer plans for one reason may be all that there are, as for a flag, or for odd and even sizes.
_MOST_MISSES = 4
_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"


class Misses:
    def __init__(self, names: Mapping[Axis, str]) -> None:
        self._names, self._counts, self._has_warned = names, Counter[str](), False

    def add(self, feeds: Feeds, observed: Sequence[Array], plans: Iterable[tuple[Plan, Mapping[str, bytes]]]) -> None:
        """None of the plans, each with its pinned inputs, held for a run. The newest comes first."""
        causes = (self._cause(plan, pinned, feeds, observed) for plan, pinned in plans)
        if self._has_warned or (cause := next(filter(None, causes), None)) is None:
            return
        self._counts[cause] += 1
        if self._counts[cause] >= _MOST_MISSES:
            self._has_warned = True
            warnings.warn(f"The model keeps compiling, as {cause}", AnygpuWarning, stacklevel=_callers_level())

    def _cause(self, plan: Plan, pinned: Mapping[str, bytes], feeds: Feeds, observed: Sequence[Array]) -> str | None:
        if (symbols := replace(plan, guards=()).bind({name: x.shape for name, x in feeds.items()})) is None:
            return None
        for name, value in pinned.items():
            if np.asarray(feeds[name]).tobytes() != value:
                return (
                    f"the value of input {quoted(name)} decides a shape or a branch, and each new value needs a plan. "
                    "Keep it to a few values."
                )
        if broken := next((guard for guard in plan.guards if not guard.holds(symbols)), None):
            used = symbols_in(broken.size)
            axes = [(port.name, axis) for port in plan.inputs for axis, size in enumerate(port.shape) if size in used]
            names = dict.fromkeys(quoted(self._names.get(axis, f"{axis[0]}[{axis[1]}]")) for axis in axes)
            return (
                f"{blamed(broken)} pins the size of {' and '.join(names)}, so that new sizes need new plans. "
                "Pad or resize the inputs to a few sizes, or change that node."
            )
        for read, words in zip((step for step in plan.steps if isinstance(step, Read)), observed):
            if not read.bind(words.tolist(), symbols):
                return (
                    f"node {quoted(read.source)} needs a plan for each value that it gets from the data. "
                    "Ask only for outputs that come before it, or change that node."
                )
        return None


def _callers_level() -> int:
    """Runs get here by many paths, and the warning should point at the user's line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level
