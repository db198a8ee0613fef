"""What the compiler makes and the runtimes replay."""

from anygpu.plan.plan import GRID_WIDTH, Buffer, Dispatch, Guard, IndexCheck, Plan, Port, grid
from anygpu.plan.sizes import Size, resolve, to_size

__all__ = [
    "GRID_WIDTH",
    "Buffer",
    "Dispatch",
    "Guard",
    "IndexCheck",
    "Plan",
    "Port",
    "Size",
    "grid",
    "resolve",
    "to_size",
]
