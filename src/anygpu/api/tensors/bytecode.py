"""What a piece of code may read, told from its instructions.

An instruction that is not recognised counts as reading the whole value, so another Python can only make this coarser.
"""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


@dataclass(eq=False)
class Use:
    """How a value is used. `self.a.b` reads one attribute of each, and any part of `b`, which is then `whole`."""

    whole: bool = False
    attributes: defaultdict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    assigned: set[str] = field(default_factory=set)


WHOLE = Use(whole=True)


@dataclass
class Reads:
    """`variables` has parameters and closure cells. `names` has every word that may name an attribute."""

    variables: defaultdict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    globals: defaultdict[str, Use] = field(default_factory=lambda: defaultdict(Use))
    imports: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)

    def of_parameter(self, name: str) -> Use:
        # These two reach parameters without naming them.
        return WHOLE if self.names & {"super", "locals"} else self.variables.get(name) or Use()


@functools.lru_cache(1024)
def reads_of(code: CodeType) -> Reads:
    """Functions and comprehensions inside the code count too."""
    reads, pending = Reads(), [code]
    for part in pending:
        pending += [constant for constant in part.co_consts if isinstance(constant, CodeType)]
        reads.names.update(part.co_names, (constant for constant in part.co_consts if isinstance(constant, str)))
        _scan([step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"], reads)
    return reads


def _scan(steps: Sequence[dis.Instruction], reads: Reads) -> None:
    # `count += 1` loads and stores at one place in the source, and hands the value to nothing else.
    updates = {
        step.positions
        for step in steps
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF") and step.positions and step.positions.col_offset is not None
    }
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            reads.imports.add(step.argval)
        elif step.opname in _GLOBAL_LOADS:
            if step.positions not in updates:
                _follow(reads.globals[step.argval], steps, place + 1)
        elif "LOAD_FAST" in step.opname or (step.opname.startswith("LOAD") and step.opname.endswith("DEREF")):
            *others, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            for name in others:
                reads.variables[name].whole = True
            if step.positions not in updates:
                _follow(reads.variables[last], steps, place + 1)


def _follow(use: Use, steps: Sequence[dis.Instruction], place: int) -> None:
    """Note what the steps from `place` on do with the value that was just loaded."""
    while steps[place].opname in _ATTRIBUTE_LOADS:
        use, place = use.attributes[steps[place].argval], place + 1
    first, *rest = (step.opname for step in steps[place : place + 3])
    if first == "STORE_ATTR":
        use.assigned.add(steps[place].argval)
    elif first == "COPY" and rest[:1] == ["LOAD_ATTR"]:
        # value.name += 1
        use.assigned.add(steps[place + 1].argval)
    elif first in _CONSTANT_LOADS and (rest[:1] == ["STORE_SUBSCR"] or rest == ["COPY", "COPY"]):
        # value[0] = 1, or value[0] += 1
        use.attributes["__setitem__"].whole = True
    else:
        use.whole = True
