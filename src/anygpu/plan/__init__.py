"""What the compiler makes and the runtimes replay."""

from anygpu.plan.plan import Buffer, Check, Copy, Dispatch, Guard, If, Layout, Loop, Plan, Port, Read, Step, Work
from anygpu.plan.sizes import GRID_WIDTH, Size, grid, resolve, to_size

__all__ = [
    "GRID_WIDTH",
    "Buffer",
    "Check",
    "Copy",
    "Dispatch",
    "Guard",
    "If",
    "Layout",
    "Loop",
    "Plan",
    "Port",
    "Read",
    "Size",
    "Step",
    "Work",
    "grid",
    "resolve",
    "to_size",
]
