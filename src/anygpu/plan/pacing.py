"""How long a dispatch takes, and how one that is too long is cut into slices of its workgroups.

Windows resets a GPU whose submission runs for 2 s, and other systems are little more patient. The estimate is a rough
one, so a submission ends at a twentieth of that.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

from anygpu.plan.plan import Dispatch, If, Loop, Plan, Step
from anygpu.plan.sizes import GRID_WIDTH, Size, resolve

SUBMISSION_MICROSECONDS = 100_000
# The symbol for a slice's first workgroup. It counts from 1, which is the value of a symbol that is not given.
FIRST_WORKGROUP = "first workgroup"
_LAUNCH_MICROSECONDS = 10


class Speed(NamedTuple):
    """A GPU's width, which is its multiprocessors or their like, and its best rates in float32."""

    units: int
    flops_per_s: float
    bytes_per_s: float


def microseconds(step: Dispatch, speed: Speed) -> Size:
    work, groups = step.work, step.workgroups
    # Fewer workgroups than units leave the others idle.
    arithmetic = _size("product", work.flops, work.slowness, _size("max", groups, speed.units))
    computing = _size("quotient", arithmetic, _size("product", _size("max", groups, 1), _rate(speed.flops_per_s)))
    moving = _size("quotient", work.bytes, _rate(speed.bytes_per_s))
    return _size("sum", _LAUNCH_MICROSECONDS, _size("max", computing, moving))


def slice_length(workgroups: int, microseconds: int, units: int) -> int:
    """The workgroups in each slice of a dispatch. A slice that is narrower than the GPU would be no shorter."""
    if microseconds <= SUBMISSION_MICROSECONDS:
        return workgroups
    return min(max(workgroups * SUBMISSION_MICROSECONDS // microseconds, units), workgroups, GRID_WIDTH)


def sliceable(shader: str) -> str:
    """The same shader, with FIRST_WORKGROUP as one more symbol after its own."""
    header, gap, code = shader.partition("\n\n")
    code, starts = re.subn(r"let group = i32\(group_id", "let group = sizes.first - 1 + i32(group_id", code)
    assert starts == 1, "a shader numbers its workgroup once"
    code, has_symbols = re.subn(r"(struct Sizes \{.*) \}", r"\1, first: i32 }", code)
    if not has_symbols:
        code += f"\n@group(0) @binding({code.count('@binding(')}) var<uniform> sizes: Sizes;\n"
        code += "struct Sizes { first: i32 }\n"
    return header + gap + code


def paced(plan: Plan, speed: Speed) -> Plan:
    """For a runtime that can neither measure nor change shaders.

    Each dispatch gets its time on such a GPU, and a sliceable shader if that time may exceed a submission's.
    """

    def may_be_long(step: Dispatch) -> bool:
        return not isinstance(time := microseconds(step, speed), int) or time > SUBMISSION_MICROSECONDS

    sliced = {step.shader for step in plan.dispatches() if may_be_long(step)}

    def with_pace(step: Dispatch) -> Dispatch:
        symbols = (*step.symbols, FIRST_WORKGROUP) if step.shader in sliced else step.symbols
        return dataclasses.replace(step, symbols=symbols, microseconds=microseconds(step, speed))

    shaders = tuple(sliceable(text) if number in sliced else text for number, text in enumerate(plan.shaders))
    return dataclasses.replace(plan, steps=_changed(plan.steps, with_pace), shaders=shaders, templates=())


def _changed(steps: tuple[Step, ...], change: Callable[[Dispatch], Dispatch]) -> tuple[Step, ...]:
    def changed(step: Step) -> Step:
        match step:
            case Dispatch():
                return change(step)
            case If():
                then, otherwise = _changed(step.then, change), _changed(step.otherwise, change)
                return dataclasses.replace(step, then=then, otherwise=otherwise)
            case Loop():
                return dataclasses.replace(step, body=_changed(step.body, change))
        return step

    return tuple(map(changed, steps))


def _rate(per_second: float) -> int:
    return max(int(per_second / 1e6), 1)


def _size(operation: str, *operands: Size) -> Size:
    size = (operation, *operands)
    return resolve(size, {}) if all(isinstance(operand, int) for operand in operands) else size
