"""Cuts tensors that are larger than a binding into shards, and restates their producers and readers piecewise.

`boxes` has the geometry, `slicing` says how a box of each operation's result is computed, `partial` restates what no
box of the result makes small enough, and `cutter` drives them.
"""

from anygpu.compiler.passes.split.boxes import Region
from anygpu.compiler.passes.split.cutter import Cutter

__all__ = ["Cutter", "Region"]
