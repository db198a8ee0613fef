"""What a plan is compiled for."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from anygpu.plan import Feature


class MatrixShape(NamedTuple):
    """Matrix units multiply `rows` by `depth` with `depth` by `columns`, in a subgroup of up to `threads`.

    Sums of float16 operands are float32, and those of bytes are 32-bit integers.
    """

    operands: Literal["f16", "i8", "u8"]
    rows: int
    columns: int
    depth: int
    threads: int


@dataclass(frozen=True)
class Target:
    """Limits and features, as plain data. The defaults are what every browser grants."""

    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    workgroup_threads: int = 256
    features: frozenset[Feature] = frozenset()
    matrix_shapes: tuple[MatrixShape, ...] = ()
    # The least and the greatest, with `Feature.SUBGROUPS`. A shader may get any power of two between them.
    subgroup_sizes: tuple[int, int] = (4, 128)
    # WGSL's dot4I8Packed compiles, and is likely to be one instruction.
    has_packed_dots: bool = False
    # The GPU's width: its multiprocessors, or their like.
    units: int = 132
    # A software adapter pays for each load and gains nothing from more threads, so it ranks kernels differently.
    is_software: bool = False
    # A browser compiles on two threads while its user waits, so it gets shorter shaders where they are nearly as fast.
    compiles_slowly: bool = False
    # Kernels are fragment shaders, which cannot choose where they write.
    is_webgl: bool = False

    def matrix_shape(self, operands: str = "f16") -> MatrixShape | None:
        """The largest whose lines are whole vectors."""
        shapes = [x for x in self.matrix_shapes if x.operands == operands and x.columns % 8 == x.depth % 8 == 0]
        return max(shapes, key=lambda shape: shape.rows * shape.columns * shape.depth, default=None)
