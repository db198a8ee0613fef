"""The product of bytes, by packed dot products or on matrix units. Sums are exact.

Both operands are made signed, and are multiplied as they are. With zero points p and q, the sum over the depth is

    sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * sum(b - q)

of which the last sum is a constant, and the middle one is needed only where q is not 0.

Each whole block of 64 steps of depth is shuffled alike in both operands. Vector v holds the words v, v + 4, v + 8 and
v + 12, so four neighbouring threads, which pack a vector each, read side by side.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from anygpu.codegen.inline import clamped, inside
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import LANES, Launch, Shader, Write
from anygpu.codegen.wgsl.kernels.byte_tiles import BLOCK, DOTS, ByteTiling, ranked_bytes
from anygpu.codegen.wgsl.kernels.gemm_tiles import Extent
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import INT8, INT32, UINT8, UINT32
from anygpu.graph.expr import (
    Dim,
    Expr,
    apply,
    ceil_div,
    clamp_index,
    const,
    convert,
    divisible,
    less,
    minimum,
    product,
    typical,
    unravel,
    variable,
)
from anygpu.plan import Feature

# These are not in the library, which has only what GLSL can do too.
_ADD_DOTS = """\
// A chain, since the instruction adds as it multiplies.
fn add_dots(sum: i32, a: vec4u, b: vec4u) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}"""
_DYNAMIC_CODES = """\
// `dynamic_code` for four values, whose quotients are at most 256. A product with the scale's inverse is then within
// 4e-5 of the quotient, so only values near a tie need the division. Adding 1.5 * 2^23 rounds faster than `round`.
fn dynamic_codes(x: vec4f, scale: f32, inverse: f32, zero: i32) -> vec4i {
    let bits = bitcast<vec4u>(fma(x, vec4f(inverse), vec4f(12582912.0))) + opaque_zero;
    let whole = bitcast<vec4u>(bitcast<vec4f>(bits) - 12582912.0) + opaque_zero;
    let errors = abs(fma(x, vec4f(inverse), -bitcast<vec4f>(whole)));
    var codes = clamp(bitcast<vec4i>(bits) + (zero - 0x4b400000), vec4i(0), vec4i(255));
    let is_extreme = bitcast<u32>(scale) - 0x10000000u > 0x60000000u;
    if (is_extreme || max(max(errors.x, errors.y), max(errors.z, errors.w)) > 0.4999) {
        // A loop whose length no compiler knows stays short.
        var rest = x;
        for (var lane = opaque_zero; lane < 4u; lane++) {
            codes = vec4i(codes.yzw, dynamic_code(rest.x, scale, zero));
            rest = rest.yzwx;
        }
    }
    return codes;
}"""


@kernel(ir.ByteProduct)
def byte_product(node: Node, target: Target) -> list[Candidate]:
    *taps, inputs, columns = map(int, node.inputs[1].shape)
    extent = Extent(1, typical(product(node.shape[:-1])), columns, math.prod(taps) * inputs, math.prod(taps) > 1)

    def build(tiling: ByteTiling, task: Task) -> list[Launch]:
        return [_Kernel(task, tiling).launch()]

    ranked = ranked_bytes(extent, target)
    return [Candidate(f"bytes: {tiling.name}", functools.partial(build, tiling), cost) for cost, tiling in ranked]


class _Weights:
    """Constants: each column's signed codes as shuffled `words`, its signed `zero` point, and its `sums` less that."""

    def __init__(self, task: Task) -> None:
        codes, _, zero = task.node.inputs[1].inputs
        depth, width = math.prod(map(int, codes.shape[:-1])), int(codes.shape[-1])
        codes, zero = ir.reshape(codes, (depth, width)), ir.cast(ir.reshape(zero, (zero.size,)), INT32)
        self.depth, self.padded_depth = depth, depth + -depth % 16
        self.shuffled_depth = self.padded_depth // BLOCK * BLOCK
        self.sums = ir.reduce("sum", ir.cast(codes, INT32), 0) - zero * depth
        self.zero = zero - 128 * (codes.dtype == UINT8)
        self.is_centred = not task.value_of(self.zero).any()
        if more := self.padded_depth - depth:
            # These count for nothing, whatever they are multiplied by.
            codes = ir.concat([codes, ir.broadcast_to(ir.cast(zero, codes.dtype), (more, width))], 0)
        parts = [ir.cast(ir.cast(codes[byte::4], UINT8), UINT32) * 256**byte for byte in range(4)]
        words, end = functools.reduce(operator.or_, parts), self.shuffled_depth // 4
        blocks = ir.transpose(ir.reshape(words[:end], (end // 16, 4, 4, width)), (0, 2, 1, 3))
        words = ir.concat([ir.reshape(blocks, (end, width)), words[end:]], 0)
        self.words = ir.transpose(words if codes.dtype == INT8 else words ^ 0x80808080)


class _Kernel:
    def __init__(self, task: Task, tiling: ByteTiling) -> None:
        self.task, self.tiling, self.weights = task, tiling, _Weights(task)
        self.rows, self.columns = product(task.node.shape[:-1]), task.node.shape[-1]
        self.is_dynamic = len(task.node.inputs) == 4
        self.grid = {
            "tile_y": ceil_div(self.rows, tiling.tile_rows),
            "tile_x": ceil_div(self.columns, tiling.tile_columns),
        }
        self.steps = math.ceil(self.weights.padded_depth / tiling.step)
        self.sums = [(i, j) for i in range(tiling.rows) for j in range(tiling.columns)]
        self.shader = Shader(
            tiling.threads, product(self.grid.values()), *[Feature.MATRICES] * (tiling.shape is not DOTS)
        )
        self.part, self.y, self.x = map(variable, ("part", "y", "x"), (tiling.slices, tiling.down, tiling.across))
        # A matrix starts at an entry of the array, so the shallowest need entries of half a vector.
        self.entries = 2 if tiling.shape.depth % 16 else 1

    def launch(self) -> Launch:
        shader, tiling, shape = self.shader, self.tiling, self.tiling.shape
        self._hooks()
        if shape is DOTS or not self.weights.is_centred:
            shader.declare(_ADD_DOTS)
        shader.shared("tile", f"vec{4 // self.entries}u", self.entries * tiling.shared_vectors)
        shader.split("group", self.grid)
        # Subgroups smaller than the largest are more in number. The extra ones repeat the work of others.
        worker = "thread" if shape is DOTS else f"subgroup % {tiling.workers}u"
        shader.split(f"({worker})", {"part": tiling.slices, "y": tiling.down, "x": tiling.across})
        shader.line(f"let row = tile_y * {tiling.tile_rows};", f"let column = tile_x * {tiling.tile_columns};")
        kind = "vec4i" if shape is DOTS else f"subgroup_matrix_result<i32, {shape.columns}, {shape.rows}>"
        shader.line(*(f"var sum{i}_{j} = {kind}();" for i, j in self.sums))
        self._accumulate()
        for first in range(0, tiling.rows, tiling.exchanged_rows):
            self._store(first)
        return shader.finish()

    def _number(self, place: int) -> Expr:
        operand = self.task.node.inputs[place]
        return self.task.load(operand, (0,) * operand.ndim)

    def _data(self, row: Dim, k: Dim) -> Expr:
        """Past the depth it is any element, and in a convolution's padding what stands for zero."""
        node, (x, weights, *_) = self.task.node, self.task.node.inputs
        place, k = unravel(minimum(row, self.rows - 1), node.shape[:-1]), clamp_index(k, self.weights.depth)
        if not isinstance(conv := ir.ByteProduct.of(node).linear, ir.Conv):
            return self.task.load(x, (*place, k))
        *tap, channel = unravel(k, weights.shape[:-1])
        index = (place[0], *conv.position(place[1:], tap), channel)
        fill = const(0, "f32") if self.is_dynamic else self._number(2)
        return apply("where", inside(index, x.shape), self.task.load(x, clamped(index, x.shape)), fill)

    def _hooks(self) -> None:
        task, tiling, shader, weights = self.task, self.tiling, self.shader, self.weights
        quads, last_vector = ceil_div(weights.depth, 4), weights.padded_depth // 16 - 1

        def load_a(row: Dim, quad: Dim) -> list[Expr]:
            return [self._data(row, 4 * minimum(quad, quads - 1) + lane) for lane in range(4)]

        def load_b(column: Dim, vector: Dim) -> list[Expr]:
            column, vector = minimum(column, self.columns - 1), minimum(vector, last_vector)
            return [task.load(weights.words, (column, 4 * vector + lane)) for lane in range(4)]

        def by_column(values: Node, quad: Dim) -> list[Expr]:
            return [task.load(values, (4 * quad + lane if values.size > 1 else 0,)) for lane in range(4)]

        def store(row: Dim, quad: Dim, lanes: list[Expr]) -> list[Write]:
            place, columns = unravel(row, task.node.shape[:-1]), [4 * quad + lane for lane in range(4)]
            return [
                task.store((*place, clamp_index(column, self.columns)), value, less(column, self.columns))
                for column, value in zip(columns, lanes)
            ]

        depth, quad = self.steps * tiling.step, {"quad": ceil_div(self.columns, 4)}
        shader.prefetcher("a", {"row": self.grid["tile_y"] * tiling.tile_rows, "quad": depth // 4}, load_a)
        shader.prefetcher("b", {"column": self.grid["tile_x"] * tiling.tile_columns, "vector": depth // 16}, load_b)
        shader.loader("load_zero", {}, lambda: [convert(self._number(2), "i32")])
        shader.loader("column_sums", quad, functools.partial(by_column, weights.sums))
        if self.is_dynamic:
            shader.declare(_DYNAMIC_CODES)
            shader.loader("load_scale", {}, lambda: [self._number(3)])
        if not weights.is_centred:
            shader.loader("column_zeros", quad, functools.partial(by_column, weights.zero))
            shader.shared("row_sums", "atomic<i32>", tiling.tile_rows)
        shader.storer("store", {"row": self.rows, **quad}, store, "i32")

    def _shares(self, lines: int) -> Iterator[tuple[int, str, Dim, Dim]]:
        """For each vector of an operand that a thread copies: its number, a test that it exists, its line and place."""
        threads, vectors = self.tiling.threads, self.tiling.step // 16
        for number, first in enumerate(range(0, lines * vectors, threads)):
            left = lines * vectors - first
            item = variable("thread", min(left, threads)) + first
            yield number, f"if (thread < {left})" * (left < threads), item // vectors, item % vectors

    def _fetch(self) -> None:
        shader, text = self.shader, self.shader.text
        for n, test, line, vector in self._shares(self.tiling.tile_rows):
            with shader.block(test):
                quads = f"vec4i(0, 4, 8, 12) + {text(vector // 4 * 16 + vector % 4)}"
                if (end := self.weights.shuffled_depth) < self.weights.padded_depth:
                    quads = (
                        f"select({quads}, vec4i(0, 1, 2, 3) + {text(4 * vector)}, k + {text(vector)} >= {end // 16})"
                    )
                shader.line(f"let quads = 4 * k + {quads};")
                shader.line(*(f"next_a{n}_{i} = fetch_a(row + {text(line)}, quads[{i}]);" for i in range(4)))
        for n, test, line, vector in self._shares(self.tiling.tile_columns):
            with shader.block(test):
                shader.line(f"next_b{n} = fetch_b(column + {text(line)}, k + {text(vector)});")

    def _stage(self) -> None:
        shader, tiling = self.shader, self.tiling
        codes = "dynamic_codes({}, scale, inverse, zero)" if self.is_dynamic else "{}"
        for n, test, line, vector in self._shares(tiling.tile_rows):
            with shader.block(test):
                words = ", ".join(f"pack_bytes({codes.format(f'finish_a(next_a{n}_{word})')})" for word in range(4))
                shader.line(f"var words = vec4u({words}) ^ vec4u({self._shift * 0x01010101:#x}u);")
                if self.steps * tiling.step > self.weights.padded_depth:
                    is_past = f"k + {shader.text(vector)} >= {self.weights.padded_depth // 16}"
                    shader.line(f"words = select(words, vec4u(), {is_past});")
                if not self.weights.is_centred:
                    shader.line(f"row_sum{n} = add_dots(row_sum{n}, words, vec4u(0x01010101u));")
                self._put(line * tiling.pitch + vector, "words")
        for n, test, line, vector in self._shares(tiling.tile_columns):
            with shader.block(test):
                shader.line(f"let words = finish_b(next_b{n});")
                self._put(self._column_line(line) * tiling.pitch + vector, "words")

    @property
    def _shift(self) -> int:
        """What makes the data's codes signed."""
        return 0 if self.task.node.inputs[0].dtype == INT8 else 128

    def _column_line(self, column: Dim) -> Dim:
        """A thread's four columns lie apart, so that neighbouring threads read neighbouring lines."""
        tiling = self.tiling
        spread = column % 4 * (tiling.tile_columns // 4) + column // 4
        return tiling.tile_rows + (spread if tiling.shape is DOTS else column)

    def _put(self, place: Dim, vector: str) -> None:
        parts = [vector] if self.entries == 1 else [f"{vector}.xy", f"{vector}.zw"]
        self.shader.line(*(f"tile[{self.shader.text(place * self.entries + i)}] = {x};" for i, x in enumerate(parts)))

    def _get(self, place: Dim) -> str:
        entries = [f"tile[{self.shader.text(place * self.entries + i)}]" for i in range(self.entries)]
        return f"vec4u({', '.join(entries)})"

    def _accumulate(self) -> None:
        """The next step's operands wait in registers while this step's are multiplied."""
        shader, tiling = self.shader, self.tiling
        own_rows = list(self._shares(tiling.tile_rows))
        shader.line(*(f"var next_a{n}_{word}: Fetched_a;" for n, *_ in own_rows for word in range(4)))
        shader.line(*(f"var next_b{n}: Fetched_b;" for n, *_ in self._shares(tiling.tile_columns)), "var k = 0;")
        self._fetch()
        shader.line("let zero = load_zero();")
        if self.is_dynamic:
            shader.line("let scale = load_scale();", "let inverse = divide_f32(1.0, scale);")
        if not self.weights.is_centred:
            shader.line(*(f"var row_sum{n} = 0;" for n, *_ in own_rows))
            with shader.shared_out("line", tiling.tile_rows):
                shader.line("atomicStore(&row_sums[line], 0);")
        with shader.loop("step", self.steps) if self.steps > 1 else shader.block():
            self._stage()
            shader.barrier()
            if self.steps > 1:
                shader.line(f"k += {tiling.step // 16};")
                with shader.when(f"step + 1 < {self.steps}"):
                    self._fetch()
            for turn in range(tiling.turns):
                with shader.block():
                    multiply = self._multiply_vectors if tiling.shape is DOTS else self._multiply_matrices
                    multiply(turn * tiling.slices + self.part)
            shader.barrier()
        for n, test, line, _ in () if self.weights.is_centred else own_rows:
            with shader.block(test):
                shader.line(f"atomicAdd(&row_sums[{shader.text(line)}], row_sum{n});")

    def _multiply_vectors(self, vector: Dim) -> None:
        shader, tiling = self.shader, self.tiling
        for i in range(tiling.rows):
            shader.line(f"let a{i} = {self._get((i * tiling.down + self.y) * tiling.pitch + vector)};")
        for j in range(tiling.columns):
            for lane, name in enumerate(LANES):
                line = self._column_line(4 * (j * tiling.across + self.x) + lane)
                shader.line(f"let b{j}{name} = {self._get(line * tiling.pitch + vector)};")
                for i in range(tiling.rows):
                    shader.line(f"sum{i}_{j}.{name} = add_dots(sum{i}_{j}.{name}, a{i}, b{j}{name});")

    def _multiply_matrices(self, turn: Dim) -> None:
        shader, tiling, shape = self.shader, self.tiling, self.tiling.shape
        pitch, start = tiling.pitch * self.entries, turn * (shape.depth * self.entries // 16)

        def load(kind: str, order: str, line: Dim) -> str:
            return f"subgroupMatrixLoad<{kind}, {order}>(&tile, u32({shader.text(line * pitch + start)}), {pitch}u)"

        left = f"subgroup_matrix_left<i8, {shape.depth}, {shape.rows}>"
        right = f"subgroup_matrix_right<i8, {shape.columns}, {shape.depth}>"
        for i in range(tiling.rows):
            shader.line(f"let a{i} = {load(left, 'row_major', (i * tiling.down + self.y) * shape.rows)};")
        for j in range(tiling.columns):
            line = self._column_line((j * tiling.across + self.x) * shape.columns)
            shader.line(f"let b{j} = {load(right, 'col_major', line)};")
            for i in range(tiling.rows):
                shader.line(f"sum{i}_{j} = subgroupMatrixMultiplyAccumulate(a{i}, b{j}, sum{i}_{j});")

    def _store(self, first: int) -> None:
        """Some of each worker's rows of sums, from the `first` on. The slices are added as they are read."""
        shader, tiling, shape = self.shader, self.tiling, self.tiling.shape
        lines, quads = tiling.exchanged_rows * tiling.down * shape.rows, tiling.tile_columns // 4
        if first:
            shader.barrier()
        for i, j in self.sums:
            if first <= i < first + tiling.exchanged_rows:
                line = self.part * lines + ((i - first) * tiling.down + self.y) * shape.rows
                place = line * tiling.sum_pitch + (j * tiling.across + self.x) * (shape.columns // 4)
                if shape is DOTS:
                    self._put(place, f"bitcast<vec4u>(sum{i}_{j})")
                else:
                    start, pitch = shader.text(place * self.entries), tiling.sum_pitch * self.entries
                    shader.line(f"subgroupMatrixStore<row_major>(&tile, u32({start}), sum{i}_{j}, {pitch}u);")
        shader.barrier()
        # Written out, the turns' loads for the epilogue can all be under way at once.
        for start_item in range(0, lines * quads, tiling.threads):
            left = lines * quads - start_item
            item = variable("thread", min(left, tiling.threads)) + start_item
            with shader.when(f"thread < {left}", needed=left < tiling.threads):
                places = [(n * lines + item // quads) * tiling.sum_pitch + item % quads for n in range(tiling.slices)]
                self._finish(first * tiling.down * shape.rows + item // quads, item % quads, places)

    def _finish(self, line: Dim, quad: Dim, places: Sequence[Dim]) -> None:
        shader, tiling = self.shader, self.tiling
        shader.line(f"let m = row + {shader.text(line)};", f"let n = (column >> 2u) + {shader.text(quad)};")
        tests = [f"m < {shader.text(self.rows)}"] * (not divisible(self.rows, tiling.tile_rows))
        if not divisible(self.columns, tiling.tile_columns):
            tests.append(f"n < {shader.text(ceil_div(self.columns, 4))}")
        total = f"bitcast<vec4i>({' + '.join(map(self._get, places))}) - (zero - {self._shift}) * column_sums(n)"
        if not self.weights.is_centred:
            total += f" - atomicLoad(&row_sums[{shader.text(line)}]) * column_zeros(n)"
        with shader.when(" && ".join(tests), needed=bool(tests)):
            shader.line(f"store(m, n, {total});")
