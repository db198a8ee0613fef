"""What the compiler makes and the runtimes replay."""

from anygpu.plan.plan import (
    GRID_WIDTH,
    Buffer,
    Check,
    Copy,
    Dispatch,
    Guard,
    If,
    Layout,
    Loop,
    Plan,
    Port,
    Read,
    Step,
    Work,
    grid,
)
from anygpu.plan.sizes import Size, resolve, to_size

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
