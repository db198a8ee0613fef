"""What the compiler makes and the runtimes replay."""

from anygpu.plan.plan import (
    Buffer,
    Check,
    Copy,
    Dispatch,
    Feature,
    Guard,
    If,
    Layout,
    Loop,
    Plan,
    Port,
    RangeCheck,
    Read,
    Step,
    Work,
)
from anygpu.plan.sizes import GRID_WIDTH, Size, grid, resolve, to_size
from anygpu.plan.template import ShaderTemplate

__all__ = [
    "GRID_WIDTH", "Buffer", "Check", "Copy", "Dispatch", "Feature", "Guard", "If", "Layout", "Loop", "Plan", "Port",
    "RangeCheck", "Read", "ShaderTemplate", "Size", "Step", "Work", "grid", "resolve", "to_size",
]  # fmt: skip
