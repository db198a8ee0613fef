"""The matrix product on matrix units: float16 operands, and float32 sums.

Operands pass through workgroup memory, eight values to a vector, while the next step's wait in registers. A matrix
has no elements that a thread could read, so the sums go back through that memory on their way to the epilogue.
"""

import functools
from collections.abc import Callable, Sequence
from typing import cast

from anygpu.codegen import halves
from anygpu.codegen.inline import guarded, turns_rows
from anygpu.codegen.target import Target
from anygpu.codegen.task import Group, Task, stored_dtype
from anygpu.codegen.wgsl import Launch, Shader, Storage, Write
from anygpu.codegen.wgsl.kernels.gemm import Lowered, Product, in_splits
from anygpu.codegen.wgsl.kernels.matrix_tiles import Efforts, Matrices, MatrixTiling, ranked_matrices
from anygpu.codegen.wgsl.kernels.pointwise import each_element
from anygpu.codegen.wgsl.kernels.registry import Candidate
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT16
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    apply,
    as_expr,
    at_most,
    ceil_div,
    clamp_index,
    const,
    divisible,
    less,
    minimum,
    same,
    typical,
    variable,
)
from anygpu.plan import Feature


def on_matrix_units(lower: Callable[[Node, int], Lowered], group: Group, target: Target) -> list[Candidate]:
    """`lower` describes a node as a product whose vectors have so many lanes.

    An operand that is not stored as whole vectors of float16 is rounded as each workgroup loads it, or else first.
    """
    node = group.root
    slow = [place for place, x in enumerate(node.inputs) if not _is_copied(x, group)]
    movable = [place for place in slow if not node.inputs[place].is_constant]
    operands_after = {x for follower in group.epilogue for x in follower.inputs} - group.computed
    addends, options = [x for x in operands_after if same(x.size, node.size)], []
    for first in dict.fromkeys([(), tuple(movable)]):
        operands = [
            Node(ir.Scratch(), (), _padded(node, place), x.dtype) if place in first else x
            for place, x in enumerate(node.inputs)
        ]
        lowered = lower(Node(node.primitive, operands, node.shape, node.dtype), 8)
        a, b = (_effort(x) if place in slow and place not in first else 1 for place, x in enumerate(operands))
        # Runs are as quick to decode as vectors to copy, being smaller.
        efforts = Efforts(
            a, 1 if lowered.run else b, (2 if group.destination in group.halved else 4) + 4 * len(addends)
        )
        rounding = sum(3 + 2.2e-6 * typical(operands[place].size) / target.bandwidth for place in first)
        options += [
            Candidate(
                f"{lowered.family}: {tiling.name}{', rounded first' * bool(first)}",
                functools.partial(_build, lower, first, tiling),
                cost + rounding * (not target.is_software),
            )
            for cost, tiling in ranked_matrices(lowered.extent, efforts, target, lowered.run)
        ]
    return sorted(options, key=lambda candidate: (candidate.cost, candidate.name))


def _is_copied(x: Node, group: Group) -> bool:
    """Whether an operand's vectors are likely to lie in memory as the kernel needs them."""
    if x.is_constant:
        return x.dtype == FLOAT16 and not x.is_a(ir.Unpack) and (x is group.root.inputs[1] or divisible(x.shape[-1], 8))
    if not divisible(x.shape[-1], 8) or (x in group.inlined and not (x.primitive.is_view or x.is_a(ir.Concat))):
        return False
    if x in group.inlined:
        return not turns_rows(x) and all(_is_copied(operand, group) for operand in x.inputs)
    return x in group.halved or stored_dtype(x) == FLOAT16


def _effort(x: Node) -> float:
    """The time of rounding a vector as it is loaded, beside that of copying one."""
    return 2.2 if x.is_constant or divisible(x.shape[-1], 4) else 4.6


def _padded(node: Node, place: int) -> Shape:
    """An operand's shape with its rows in whole vectors. Two pixels of up to four channels share one."""
    *outer, width = node.inputs[place].shape
    if isinstance(node.primitive, ir.Convolution) and (place or node.primitive.groups > 1):
        return *outer, width
    lanes = 4 if node.is_a(ir.Convolution) and at_most(width, 4) else 8
    return *outer, ceil_div(width, lanes) * lanes


def _build(
    lower: Callable[[Node, int], Lowered], first: Sequence[int], tiling: MatrixTiling, task: Task
) -> list[Launch]:
    node, operands, launches = task.node, list(task.node.inputs), []
    for place in first:
        copy = task.scratch(_padded(node, place), node.dtype, FLOAT16)
        launches.append(each_element(copy.shape, functools.partial(_rounded, task, place, copy)))
        operands[place] = cast(Node, copy.key)
    product = lower(Node(node.primitive, operands, node.shape, node.dtype), 8).describe(task)
    return launches + in_splits(
        task, product, tiling.splits, lambda write: _Kernel(task, product, tiling, write).launch()
    )


def _rounded(task: Task, place: int, copy: Storage, index: Shape) -> Write:
    x = task.node.inputs[place]
    value = guarded(functools.partial(task.load, x), index, x.shape)
    return Write(copy, index, halves.watched(value, task.check_operand(place)))


class _Kernel:
    def __init__(self, task: Task, product: Product, tiling: MatrixTiling, write: Callable[..., Write]) -> None:
        self.task, self.product, self.tiling, self.write = task, product, tiling, write
        self.grid = {
            "batch": product.batch,
            "split": tiling.splits,
            "tile_y": ceil_div(product.rows, tiling.tile_rows),
            "tile_x": ceil_div(product.columns, tiling.tile_columns),
        }
        self.steps = ceil_div(product.depth, tiling.step * tiling.splits)
        self.sums = [(i, j) for i in range(tiling.rows) for j in range(tiling.columns)]
        workgroups = product.batch * tiling.splits * self.grid["tile_y"] * self.grid["tile_x"]
        self.shader = Shader(tiling.threads, workgroups, Feature.MATRICES)
        self.matrices = Matrices(tiling.shape, self.shader)
        self._hooks()
        self.loads_ahead = self.shader.load_ahead("store", "row")

    def launch(self) -> Launch:
        shader, tiling = self.shader, self.tiling
        shader.shared("tile", "vec4u", tiling.shared_vectors)
        shader.split("group", self.grid)
        # Subgroups smaller than the largest are more in number. The extra ones repeat the work of others.
        shader.line(f"let own = i32(subgroup % {tiling.subgroups}u);")
        shader.split("own", {"part": tiling.slices, "y": tiling.down, "x": tiling.across})
        shader.line(f"let row = tile_y * {tiling.tile_rows};", f"let column = tile_x * {tiling.tile_columns};")
        shader.line(f"var k = split * {shader.text(self.steps * tiling.step)};")
        if (depth_of := self.product.depth_of) is not None and tiling.splits == 1:
            count = functools.partial(_steps, depth_of, tiling.step)
            shader.loader("step_count", {"batch": self.product.batch}, count)
            shader.line("let steps = step_count(batch);")
        else:
            shader.line(f"let steps = {shader.text(self.steps)};")
        shader.line(*(f"var sum{i}_{j} = {self.matrices.result}();" for i, j in self.sums))
        self._accumulate()
        for i in range(tiling.rows):
            self._store(i)
        return shader.finish()

    def _hooks(self) -> None:
        product, tiling, shader = self.product, self.tiling, self.shader
        depth_limit = self.steps * tiling.step * tiling.splits

        def within_depth(batch: Dim, k: Dim, load: Callable[[Dim], Expr]) -> Expr:
            depth = product.depth if product.depth_of is None else product.depth_of(batch)
            return guarded(lambda index: load(clamp_index(index[0], product.depth)), [k], [depth])

        def load_a(batch: Dim, row: Dim, vector: Dim) -> list[Expr]:
            load = functools.partial(product.a, batch, minimum(row, product.rows - 1))
            lanes = [within_depth(batch, 8 * vector + lane, load) for lane in range(8)]
            return halves.words(lanes, functools.partial(self.task.check_operand, 0))

        def load_b(batch: Dim, k: Dim, vector: Dim) -> list[Expr]:
            def load(lane: int, at: Dim) -> Expr:
                return product.b(batch, at, 8 * minimum(vector, ceil_div(product.columns, 8) - 1) + lane)

            lanes = [within_depth(batch, k, functools.partial(load, lane)) for lane in range(8)]
            return halves.words(lanes, functools.partial(self.task.check_operand, 1))

        def store(split: Dim, batch: Dim, row: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
            return [self.write(split, batch, row, 4 * quad + lane, value) for lane, value in enumerate(lanes)]

        rows, vectors = self.grid["tile_y"] * tiling.tile_rows, self.grid["tile_x"] * tiling.tile_columns // 8
        shader.prefetcher("a", {"batch": product.batch, "row": rows, "vector": depth_limit // 8}, load_a)
        if product.b_run is None:
            shader.prefetcher("b", {"batch": product.batch, "k": depth_limit, "vector": vectors}, load_b)
        else:
            limits = {"column": 8 * vectors, "run": depth_limit // tiling.run}
            shader.prefetcher("b", limits, functools.partial(self._load_run, product.b_run))
        limits = {"split": tiling.splits, "batch": product.batch, "row": product.rows}
        shader.storer("store", limits | {"quad": ceil_div(product.columns, 4)}, store, "f32")

    def _load_run(self, b_run: Callable[..., list[Expr]], column: Dim, run: Dim) -> list[Expr]:
        """Past the depth, it gives zeros."""
        runs, check = self.product.depth // self.tiling.run, functools.partial(self.task.check_operand, 1)
        words = b_run(clamp_index(column, self.product.columns), clamp_index(run, runs), check)
        return [apply("where", less(run, runs), word, const(0, "u32")) for word in words]

    def _copies(self) -> list[tuple[str, str, str, str]]:
        """For each vector or run that a thread copies: its operand, an `if` for whether it exists, load and place."""
        tiling, text = self.tiling, self.shader.text
        copies = []
        b = (tiling.step // tiling.run, tiling.tile_columns) if tiling.run else (tiling.step, tiling.tile_columns // 8)
        sides = (("a", tiling.tile_rows, tiling.step // 8), ("b", *b))
        for operand, lines, vectors in sides:
            for first in range(0, lines * vectors, tiling.threads):
                left = lines * vectors - first
                item = variable("thread", min(left, tiling.threads)) + first
                line, vector = item // vectors, item % vectors
                if operand == "a":
                    if vectors == 4:
                        # Eight threads write at once. Lines that are four apart then fall in different banks.
                        line = item // 32 * 8 + item // 8 % 4 + item // 4 % 2 * 4
                    load = f"fetch_a(batch, row + {text(line)}, (k >> 3u) + {text(vector)})"
                    place = line * tiling.a_pitch + vector
                elif tiling.run:
                    load = f"fetch_b(column + {text(vector)}, i32(u32(k) / {tiling.run}u) + {text(line)})"
                    place = tiling.b_start + vector * tiling.a_pitch + line * (tiling.run // 8)
                else:
                    load = f"fetch_b(batch, k + {text(line)}, (column >> 3u) + {text(vector)})"
                    place = tiling.b_start + line * tiling.b_pitch + vector
                copies.append((operand, f"if (thread < {left}) " * (left < tiling.threads), load, text(place)))
        return copies

    def _accumulate(self) -> None:
        shader, tiling, shape, copies = self.shader, self.tiling, self.tiling.shape, self._copies()
        y, x, part = variable("y", tiling.down), variable("x", tiling.across), variable("part", tiling.slices)

        def fetch() -> None:
            shader.line(*(f"{test}{{ next{n} = {load}; }}" for n, (_, test, load, _) in enumerate(copies)))
            shader.line(f"k += {tiling.step};")

        shader.line(*(f"var next{n}: Fetched_{operand};" for n, (operand, *_) in enumerate(copies)))
        fetch()
        with shader.loop("step", "steps"):
            for n, (operand, test, _, place) in enumerate(copies):
                if operand == "b" and tiling.run > 8:
                    puts = " ".join(f"tile[{place} + {i}] = run[{i}];" for i in range(tiling.run // 8))
                    shader.line(f"{test}{{ let run = finish_b(next{n}); {puts} }}")
                else:
                    shader.line(f"{test}{{ tile[{place}] = finish_{operand}(next{n}); }}")
            shader.barrier()
            if not at_most(self.steps, 1):
                with shader.when("step + 1 < steps"):
                    fetch()
            for turn in range(tiling.unroll):
                k = (part * tiling.unroll + turn) * shape.depth
                with shader.block():
                    for i in range(tiling.rows):
                        start = (y * tiling.rows + i) * shape.rows * tiling.a_pitch + k // 8
                        shader.line(f"let a{i} = {self.matrices.left('tile', start, tiling.a_pitch)};")
                    for j in range(tiling.columns):
                        shader.line(f"let b{j} = {self._right(k, x * tiling.columns + j)};")
                        for i in range(tiling.rows):
                            self.matrices.add_product(f"sum{i}_{j}", f"a{i}", f"b{j}")
            shader.barrier()

    def _right(self, k: Dim, number: Dim) -> str:
        tiling, columns = self.tiling, self.tiling.shape.columns
        if tiling.run:
            start = tiling.b_start + number * columns * tiling.a_pitch + k // 8
            return self.matrices.right("tile", start, tiling.a_pitch, is_transposed=True)
        return self.matrices.right(
            "tile", tiling.b_start + k * tiling.b_pitch + number * (columns // 8), tiling.b_pitch
        )

    def _store(self, i: int) -> None:
        """Each subgroup's ith row of matrices. What the epilogue loads is on its way meanwhile."""
        shader, tiling, shape, product = self.shader, self.tiling, self.tiling.shape, self.product
        y, x, part = variable("y", tiling.down), variable("x", tiling.across), variable("part", tiling.slices)
        count = tiling.down * shape.rows * tiling.tile_columns // 4
        turns = range(0, count, tiling.threads) if self.loads_ahead else range(0)
        for first in turns:
            m, n = self._place(i, minimum(variable("thread", tiling.threads) + first, count - 1))
            last_row, last_quad = shader.text(product.rows - 1), shader.text(ceil_div(product.columns, 4) - 1)
            m = m if divisible(product.rows, tiling.tile_rows) else f"min({m}, {last_row})"
            n = n if divisible(product.columns, tiling.tile_columns) else f"min({n}, {last_quad})"
            shader.line(f"let ahead{i}_{first} = fetch_store(split, batch, {m}, {n});")
        if i:
            shader.barrier()
        for j in range(tiling.columns):
            line = (part * tiling.down + y) * shape.rows
            start = line * tiling.sum_pitch + (x * tiling.columns + j) * (shape.columns // 4)
            self.matrices.store("tile", start, tiling.sum_pitch, f"sum{i}_{j}")
        shader.barrier()
        for first in turns:
            with shader.when(f"thread < {count - first}", needed=count - first < tiling.threads):
                self._store_quad(i, variable("thread", min(count - first, tiling.threads)) + first, f"ahead{i}_{first}")
        if not self.loads_ahead:
            with shader.shared_out("item", count):
                self._store_quad(i, variable("item", count))

    def _place(self, i: int, item: Dim) -> tuple[str, str]:
        """The product's row and quad for an item of the ith row of matrices."""
        rows, quads = self.tiling.shape.rows, self.tiling.tile_columns // 4
        line = item // quads
        row = (line // rows * self.tiling.rows + i) * rows + line % rows
        return f"row + {self.shader.text(row)}", f"(column >> 2u) + {self.shader.text(item % quads)}"

    def _store_quad(self, i: int, item: Dim, *fetched: str) -> None:
        """The slices are added as they are read."""
        shader, tiling, product = self.shader, self.tiling, self.product
        lines, quads = tiling.down * tiling.shape.rows, tiling.tile_columns // 4
        places = [(other * lines + item // quads) * tiling.sum_pitch + item % quads for other in range(tiling.slices)]
        total = " + ".join(f"bitcast<vec4f>(tile[{shader.text(place)}])" for place in places)
        m, n = self._place(i, item)
        shader.line(f"let m = {m};", f"let n = {n};")
        tests = [f"m < {shader.text(product.rows)}"] * (not divisible(product.rows, tiling.tile_rows))
        if not divisible(product.columns, tiling.tile_columns):
            tests.append(f"n < {shader.text(ceil_div(product.columns, 4))}")
        with shader.when(" && ".join(tests), needed=bool(tests)):
            shader.line(f"store({', '.join(['split, batch, m, n', total, *fetched])});")


def _steps(depth_of: Callable[[Dim], Dim], step: int, batch: Dim) -> list[Expr]:
    return [as_expr(ceil_div(depth_of(batch), step))]
