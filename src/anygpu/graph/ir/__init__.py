"""One namespace for the primitives, and for the NumPy-like functions that build nodes. Readers and passes use it.

The files here build on primitives/, and define none. Each file lists what it offers in its own `__all__`.
"""

# ruff: noqa: F403

from anygpu.graph.ir.activations import *
from anygpu.graph.ir.blocks import *
from anygpu.graph.ir.control import *
from anygpu.graph.ir.einsum import *
from anygpu.graph.ir.experts import *
from anygpu.graph.ir.fourier import *
from anygpu.graph.ir.grouped_attention import *
from anygpu.graph.ir.images import *
from anygpu.graph.ir.rearrange import *
from anygpu.graph.ir.resize import *
from anygpu.graph.ir.rotary import *
from anygpu.graph.ir.selection import *
from anygpu.graph.ir.sets import *
from anygpu.graph.ir.slicing import *
from anygpu.graph.ir.spans import *
from anygpu.graph.primitives.block_products import *
from anygpu.graph.primitives.bytes import *
from anygpu.graph.primitives.constants import *
from anygpu.graph.primitives.control import *
from anygpu.graph.primitives.convolution import *
from anygpu.graph.primitives.elementwise import *
from anygpu.graph.primitives.emit import *
from anygpu.graph.primitives.formulas import *
from anygpu.graph.primitives.gguf import *
from anygpu.graph.primitives.indexing import *
from anygpu.graph.primitives.inputs import *
from anygpu.graph.primitives.joins import *
from anygpu.graph.primitives.linear_attention import *
from anygpu.graph.primitives.packed import *
from anygpu.graph.primitives.picking import *
from anygpu.graph.primitives.points import *
from anygpu.graph.primitives.products import *
from anygpu.graph.primitives.quantised import *
from anygpu.graph.primitives.recurrent import *
from anygpu.graph.primitives.reductions import *
from anygpu.graph.primitives.sampling import *
from anygpu.graph.primitives.sorting import *
from anygpu.graph.primitives.suppression import *
from anygpu.graph.primitives.views import *
from anygpu.graph.primitives.windows import *
from anygpu.graph.reference import Control as Control
from anygpu.graph.shapes import normal_axes as normal_axes
from anygpu.graph.shapes import normal_axis as normal_axis
