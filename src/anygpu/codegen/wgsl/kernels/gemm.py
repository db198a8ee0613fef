"""The matrix product behind matmul and the convolutions, in two forms.

Each thread holds a tile of results in registers. The staged form passes operands through workgroup memory and
suits large products. The direct form reads them straight from the cache and suits small ones, down to a matrix
times a vector. Both can split the depth among a workgroup's threads (`slices`), and among workgroups (`splits`).
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from anygpu.codegen.inline import guarded
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import LANES, Launch, Shader, Write
from anygpu.codegen.wgsl.kernels.gemm_tiles import Extent, Tiling
from anygpu.codegen.wgsl.kernels.pointwise import each_element
from anygpu.graph.dtypes import Kind, summed
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    added,
    as_expr,
    at_most,
    ceil_div,
    clamp_index,
    divisible,
    less,
    minimum,
    typical,
    variable,
)


@dataclass(frozen=True, eq=False)
class Product:
    """out[batch, row, column] = the sum over k of a(batch, row, k) * b(batch, k, column).

    `b` may be asked for columns up to the next multiple of 4, or of 8 on matrix units.
    `write` takes the index, the value and a condition. `depth_of` shortens the sum for some batches.
    `b_run` takes a column, the number of a run of depth and a range check, and gives that run as words of float16.
    """

    batch: Dim
    rows: Dim
    columns: Dim
    depth: Dim
    kind: Kind
    a: Callable[[Dim, Dim, Dim], Expr]
    b: Callable[[Dim, Dim, Dim], Expr]
    write: Callable[[Dim, Dim, Dim, Expr, Expr], Write]
    depth_of: Callable[[Dim], Dim] | None = None
    b_run: Callable[[Dim, Dim, Callable[[], int]], list[Expr]] | None = None


class Lowered(NamedTuple):
    """A node as a product of this `size`: batch, rows, columns and depth. It `gathers` if A's addresses take work.

    With a `run`, matrix units take B by columns, so many values of depth at a time.
    """

    family: str
    size: Shape
    gathers: bool
    describe: Callable[[Task], Product]
    run: int = 0

    @property
    def extent(self) -> Extent:
        batch, rows, columns, depth = map(typical, self.size)
        return Extent(batch, rows, columns, depth, self.gathers)


def multiply(task: Task, product: Product, tiling: Tiling) -> list[Launch]:
    return in_splits(task, product, tiling.splits, lambda write: Kernel(product, tiling, write).launch())


def in_splits(
    task: Task, product: Product, splits: int, kernel: Callable[[Callable[..., Write]], Launch]
) -> list[Launch]:
    """`kernel` gets a function of split, batch, row, column and value. A second launch adds several splits."""
    quads = ceil_div(product.columns, 4)

    def write(batch: Dim, row: Dim, column: Dim, value: Expr) -> Write:
        return product.write(batch, row, clamp_index(column, product.columns), value, less(column, product.columns))

    if splits == 1:
        return [kernel(lambda split, *rest: write(*rest))]

    shape = (product.batch, product.rows, quads * 4)
    partial = task.scratch((splits, *shape), summed(task.node.dtype))

    def total(index: Shape) -> Write:
        parts = [partial.load((split, *index)) for split in range(splits)]
        return write(index[0], index[1], index[2], added(parts))

    return [kernel(lambda *index: Write(partial, index[:-1], index[-1])), each_element(shape, total)]


class _Copy(NamedTuple):
    """`test` is an `if` for threads that have no share. `loads` fill variables, and `places` in the tile take them."""

    operand: str
    test: str
    loads: dict[str, str]
    places: dict[str, str]


class Kernel:
    """Depth and columns are counted in quads, which are vectors of four."""

    def __init__(self, product: Product, tiling: Tiling, write: Callable[..., Write]) -> None:
        self.product, self.tiling, self.write = product, tiling, write
        self.quads = ceil_div(product.columns, 4)
        self.grid = {
            "batch": product.batch,
            "split": tiling.splits,
            "tile_y": ceil_div(product.rows, tiling.tile_rows),
            "tile_x": ceil_div(self.quads, tiling.tile_quads),
        }
        self.steps = ceil_div(ceil_div(product.depth, 4), tiling.step_quads * tiling.splits)
        self.vector = f"vec4<{product.kind}>"
        self.sums = [(i, j) for i in range(tiling.rows) for j in range(tiling.quads)]
        workgroups = product.batch * tiling.splits * self.grid["tile_y"] * self.grid["tile_x"]
        self.shader = Shader(tiling.threads, workgroups)

    def launch(self) -> Launch:
        shader, tiling = self.shader, self.tiling
        self._hooks()
        shader.split("group", self.grid)
        if tiling.staged:
            # In Z order, neighbouring threads share an address in both operands, which halves shared-memory traffic.
            halves = {"y_high": tiling.down // 2, "x_high": tiling.across // 2, "y_low": 2, "x_low": 2}
            shader.split("thread", {"part": tiling.slices, **halves})
            shader.line("let y = 2 * y_high + y_low;", "let x = 2 * x_high + x_low;")
        else:
            shader.split("thread", {"part": tiling.slices, "y": tiling.down, "x": tiling.across})
        shader.line(f"let row = tile_y * {tiling.tile_rows};", f"let quad = tile_x * {tiling.tile_quads};")
        shader.line(f"let start = split * {shader.text(self.steps * tiling.step_quads)};")
        if (depth_of := self.product.depth_of) is not None and tiling.splits == 1:
            step = 4 * tiling.step_quads
            shader.loader("step_count", {"batch": self.product.batch}, lambda b: [as_expr(ceil_div(depth_of(b), step))])
            shader.line("let steps = step_count(batch);")
        else:
            shader.line(f"let steps = {shader.text(self.steps)};")
        shader.line(*(f"var sum{i}_{j} = {self.vector}();" for i, j in self.sums))
        if tiling.shared_quads:
            shader.shared("tile", self.vector, *tiling.shared_shape)
        if tiling.staged:
            self._staged()
        else:
            self.direct()
        if tiling.slices == 1:
            for i, j in self.sums:
                self._store(f"row + y + {i * tiling.down}", f"quad + x + {j * tiling.across}", f"sum{i}_{j}")
        else:
            self._add_slices()
        return shader.finish()

    def _hooks(self) -> None:
        product, tiling = self.product, self.tiling
        depth_limit = self.steps * tiling.step_quads * tiling.splits

        def within_depth(batch: Dim, k: Dim, load: Callable[[Dim], Expr]) -> Expr:
            depth = product.depth if product.depth_of is None else product.depth_of(batch)
            return guarded(lambda index: load(clamp_index(index[0], product.depth)), [k], [depth])

        def load_a(batch: Dim, row: Dim, k: Dim) -> list[Expr]:
            row = minimum(row, product.rows - 1)
            return [within_depth(batch, 4 * k + lane, lambda at: product.a(batch, row, at)) for lane in range(4)]

        def load_b(batch: Dim, k: Dim, quad: Dim) -> list[Expr]:
            columns = [4 * minimum(quad, self.quads - 1) + lane for lane in range(4)]
            return [within_depth(batch, k, functools.partial(_b_at, product, batch, column)) for column in columns]

        def store(split: Dim, batch: Dim, row: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
            return [self.write(split, batch, row, 4 * quad + lane, value) for lane, value in enumerate(lanes)]

        rows, quads = self.grid["tile_y"] * tiling.tile_rows, self.grid["tile_x"] * tiling.tile_quads
        define, prefix = (self.shader.prefetcher, "") if tiling.staged else (self.shader.loader, "load_")
        define(f"{prefix}a", {"batch": product.batch, "row": rows, "k": depth_limit}, load_a)
        define(f"{prefix}b", {"batch": product.batch, "k": 4 * depth_limit, "quad": quads}, load_b)
        limits = {"split": tiling.splits, "batch": product.batch, "row": product.rows, "quad": self.quads}
        self.shader.storer("store", limits, store, product.kind)

    def accumulate(self, a: Callable[[int, int], str], b: Callable[[int, int, int], str]) -> None:
        """One step. Each turn covers a quad of depth, from `a(turn, vector)` and `b(turn, lane, quad)`."""
        shader, tiling = self.shader, self.tiling
        for turn in range(tiling.unroll):
            with shader.block():
                for lane, name in enumerate(LANES):
                    # Turned, vector 4g + lane holds rows 4g to 4g + 3; otherwise vector i holds row i.
                    vectors = range(lane, tiling.rows, 4) if tiling.turned else range(0 if lane else tiling.rows)
                    shader.line(*(f"let a{i} = {a(turn, i)};" for i in vectors))
                    shader.line(*(f"let b{lane}_{j} = {b(turn, lane, j)};" for j in range(tiling.quads)))
                    for i, j in self.sums:
                        factor = f"a{i - i % 4 + lane}.{LANES[i % 4]}" if tiling.turned else f"a{i}.{name}"
                        shader.line(multiply_add(f"sum{i}_{j}", factor, f"b{lane}_{j}", self.product.kind))

    def direct(self) -> None:
        shader, tiling = self.shader, self.tiling
        with shader.loop("step", "steps"):
            shader.line(f"let k = start + step * {tiling.step_quads} + part;")
            self.accumulate(
                lambda turn, i: f"load_a(batch, row + y + {i * tiling.down}, k + {turn * tiling.slices})",
                lambda turn, lane, j: (
                    f"load_b(batch, 4 * k + {4 * turn * tiling.slices + lane}, quad + x + {j * tiling.across})"
                ),
            )

    def _copies(self) -> list[_Copy]:
        """A thread's share in filling the tiles."""
        tiling = self.tiling
        depth, width, down = tiling.step_quads, tiling.tile_quads, tiling.down
        together = 4 if tiling.turned else 1
        copies = []
        for operand, count in (("a", tiling.tile_rows * depth // together), ("b", 4 * depth * width)):
            for first in range(0, count, tiling.threads):
                name, item = f"{operand}{first // tiling.threads}", _counter(first, min(count - first, tiling.threads))
                test = f"if (thread < {count - first})" if count - first < tiling.threads else ""
                if operand == "b":
                    k, quad = item // width, item % width
                    load = f"fetch_b(batch, 4 * k + {self.shader.text(k)}, quad + {self.shader.text(quad)})"
                    vector = k % 4 * tiling.quads + quad // tiling.across
                    copies.append(
                        _Copy(operand, test, {name: load}, {self._b(k // 4, vector, quad % tiling.across): name})
                    )
                    continue
                k, y, vector = item % depth, item // depth % down, item // (depth * down) * together
                rows = [self.shader.text(y + (vector + i) * down) for i in range(together)]
                loads = {
                    f"{name}_{i}": f"fetch_a(batch, row + {row}, k + {self.shader.text(k)})"
                    for i, row in enumerate(rows)
                }
                turned = [f"{self.vector}({', '.join(f'{row}.{lane}' for row in loads)})" for lane in LANES]
                values = turned if tiling.turned else list(loads)
                copies.append(_Copy(operand, test, loads, {self._a(k, vector + i, y): v for i, v in enumerate(values)}))
        return copies

    def _a(self, k: Dim, vector: Dim, y: Dim) -> str:
        """Where the threads of line `y` find one of their vectors for a step's quad of depth `k`."""
        tiling = self.tiling
        column = (vector // tiling.bundle * tiling.slices + k // tiling.unroll) * tiling.a_pitch + y
        return self._entry(vector % tiling.bundle * tiling.unroll + k % tiling.unroll, column)

    def _b(self, k: Dim, vector: Dim, x: Dim) -> str:
        tiling = self.tiling
        column = tiling.a_columns + (vector // tiling.bundle * tiling.slices + k // tiling.unroll) * tiling.across + x
        return self._entry(k % tiling.unroll * tiling.bundle + vector % tiling.bundle, column)

    def _entry(self, line: Dim, column: Dim) -> str:
        return f"tile[{self.shader.text(line)}][{'stage + ' * (self.tiling.stages == 2)}{self.shader.text(column)}]"

    def _staged(self) -> None:
        """The next step's operands wait in registers while this step's are multiplied."""
        shader, tiling, copies = self.shader, self.tiling, self._copies()
        y, x, part = variable("y", tiling.down), variable("x", tiling.across), variable("part", tiling.slices)

        def fetch() -> None:
            for _, test, loads, _ in copies:
                lines = [f"next_{name} = {load};" for name, load in loads.items()]
                shader.line(*([f"{test} {{ {' '.join(lines)} }}"] if test else lines))
            shader.line(f"k += {tiling.step_quads};")

        shader.line("var k = start;")
        shader.line(*(f"var next_{name}: Fetched_{copy.operand};" for copy in copies for name in copy.loads))
        fetch()
        with shader.loop("step", "steps"):
            if tiling.stages == 2:
                shader.line(f"let stage = (step & 1) * {tiling.stage_columns};")
            for operand, test, loads, places in copies:
                with shader.block(test):
                    shader.line(*(f"let {name} = finish_{operand}(next_{name});" for name in loads))
                    shader.line(*(f"{place} = {value};" for place, value in places.items()))
            shader.barrier()
            if not at_most(self.steps, 1):
                with shader.when("step + 1 < steps"):
                    fetch()
            self.accumulate(
                lambda turn, i: self._a(part * tiling.unroll + turn, i, y),
                lambda turn, lane, j: self._b(part * tiling.unroll + turn, lane * tiling.quads + j, x),
            )
            if tiling.stages == 1:
                shader.barrier()
        if tiling.stages == 2 and tiling.slices > 1:
            shader.barrier()

    def _add_slices(self) -> None:
        """Sum the slices through workgroup memory, in as many rounds as it takes to fit, with all threads helping."""
        shader, tiling = self.shader, self.tiling
        rows = tiling.exchanged_rows
        count = rows * tiling.down * tiling.tile_quads
        y, x, part = variable("y", tiling.down), variable("x", tiling.across), variable("part", tiling.slices)
        width = math.ceil(tiling.exchanged_quads / tiling.shared_shape[0])

        def entry(place: Dim) -> str:
            return f"tile[{shader.text(place // width)}][{shader.text(place % width)}]"

        for first in range(0, tiling.rows, rows):
            if first:
                shader.barrier()
            for i, j in self.sums:
                if first <= i < first + rows:
                    place = ((i - first) * tiling.down + y) * tiling.tile_quads + j * tiling.across + x
                    shader.line(f"{entry(part * count + place)} = sum{i}_{j};")
            shader.barrier()
            slices = tiling.slices
            while slices > 16 and count * 8 <= tiling.threads:
                slices //= 8
                thread = _counter(0, slices * count)
                with shader.when(f"thread < {slices * count}"):
                    terms = (entry(thread + other * slices * count) for other in range(8))
                    shader.line(f"{entry(thread)} = {' + '.join(terms)};")
                shader.barrier()
            with shader.shared_out("item", count):
                shader.split("item", {"m": rows * tiling.down, "n": tiling.tile_quads})
                terms = (entry(variable("item", count) + other * count) for other in range(slices))
                shader.line(f"let total = {' + '.join(terms)};")
                self._store(f"row + m + {first * tiling.down}", "quad + n", "total")

    def _store(self, row: str, quad: str, value: str) -> None:
        tests = []
        if not divisible(self.product.rows, self.tiling.tile_rows):
            tests.append(f"{row} < {self.shader.text(self.product.rows)}")
        if not divisible(self.quads, self.tiling.tile_quads):
            tests.append(f"{quad} < {self.shader.text(self.quads)}")
        call = f"store(split, batch, {row}, {quad}, {value});"
        self.shader.line(f"if ({' && '.join(tests)}) {{ {call} }}" if tests else call)


def multiply_add(total: str, scalar: str, vector: str, kind: Kind) -> str:
    return (
        f"{total} = fma(vec4f({scalar}), {vector}, {total});" if kind == "f32" else f"{total} += {scalar} * {vector};"
    )


def _counter(first: int, count: int) -> Dim:
    """The item that a thread takes, where `count` threads take one each from `first` on."""
    return variable("thread", count) + first


def _b_at(product: Product, batch: Dim, column: Dim, k: Dim) -> Expr:
    return product.b(batch, k, column)
