"""A few rows times weights in blocks. The time goes on reading each weight once.

Neighbouring threads take neighbouring outputs, so they read the same inputs from workgroup memory at no cost. A
workgroup's `slices` share out the depth, and in each step a thread decodes `turns` groups of 32 weights:

    one step of depth:  | turn 0: slice 0, slice 1, ... | turn 1: slice 0, slice 1, ... |

An RMS norm's factor is the same for a whole row, so it is applied to the sum.
"""

import functools
import itertools
import math
from dataclasses import dataclass

from anygpu.codegen import inline
from anygpu.codegen.blocks import QUADS, Matrix
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Shader, Write
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    apply,
    ceil_div,
    const,
    product,
    typical,
    unravel,
    variable,
)
from anygpu.graph.node import Parameter
from anygpu.graph.primitives.block_products import GATES
from anygpu.graph.primitives.packed import FIELDS, GROUP

# A group's inputs take one vector more than they need, so that slices read from different banks.
_PITCH = QUADS + 1


@dataclass(frozen=True)
class _Tiling:
    rows: int
    across: int
    slices: int
    turns: int

    @property
    def threads(self) -> int:
        return self.across * self.slices

    @property
    def groups(self) -> int:
        return self.slices * self.turns

    @property
    def shared_vectors(self) -> int:
        return self.rows * max(self.groups * _PITCH, self.threads + self.across)

    @property
    def name(self) -> str:
        return f"blocks by vector: {self.rows}x{self.across}, {self.slices} slices, {self.turns} turns"


class _Kernel:
    def __init__(self, task: Task, tiling: _Tiling) -> None:
        self.task, self.tiling, self.node, self.primitive = task, tiling, task.node, ir.BlockVectors.of(task.node)
        self.x, data, self.gain, self.chosen = self.primitive.operands(task.node.inputs)
        self.matrices = [Matrix(task, *pair) for pair in zip(data, self.primitive.layouts)]
        self.rows, self.columns = product(self.node.shape[:-1]), int(self.node.shape[-1])
        self.stored_rows, self.groups = int(product(data[0].shape[:-1])), int(self.x.shape[-1]) // GROUP
        self.steps = math.ceil(self.groups / tiling.groups)
        self.grid = {"tile_y": ceil_div(self.rows, tiling.rows), "tile_x": math.ceil(self.columns / tiling.across)}
        self.shader = Shader(tiling.threads, product(self.grid.values()))

    def launch(self) -> Launch:
        shader, tiling, rows = self.shader, self.tiling, range(self.tiling.rows)
        self._hooks()
        shader.shared("tile", "vec4f", tiling.shared_vectors)
        shader.split("group", self.grid)
        shader.split("thread", {"part": tiling.slices, "x": tiling.across})
        shader.line(f"let row = tile_y * {tiling.rows};", f"let own = tile_x * {tiling.across} + x;")
        shader.line(f"let column = min(own, {self.columns - 1});")
        shader.line(f"let line = column + {'expert(row)' if self.chosen else 0} * {self.columns};")
        for turn in range(tiling.turns):
            self._fetch(turn, "0", "var ")
        ahead = shader.load_ahead("store", "column")
        shader.line(*(f"let ahead{i} = fetch_store(row + {i}, column);" for i in rows if ahead))
        # The lanes of a sum are the products, and then the squares of the inputs.
        shader.line(*(f"var sum{i} = vec4f();" for i in rows))
        with shader.loop("first", self.groups, step=tiling.groups) if self.steps > 1 else shader.block():
            shader.line(*["let first = 0;"] * (self.steps == 1))
            self._stage()
            for turn in range(tiling.turns):
                self._multiply(turn)
            shader.barrier()
        self._join()
        with shader.when(f"part == 0 && own < {self.columns}"):
            shader.line(*(f"store(row + {i}, column, sum{i}{f', ahead{i}' * ahead});" for i in rows))
        return shader.finish()

    def _load(self, operand: Node, row: Dim, column: Dim) -> Expr:
        return self.task.load(operand, inline.broadcast_index((*unravel(row, self.node.shape[:-1]), column), operand))

    def _hooks(self) -> None:
        def quad_of(operand: Node, row: Dim, quad: Dim) -> list[Expr]:
            return [self._load(operand, row, 4 * quad + lane) for lane in range(4)]

        def expert(chosen: Node, row: Dim) -> list[Expr]:
            last = self.stored_rows // self.columns - 1
            return [apply("minimum", apply("maximum", self._load(chosen, row, 0), const(0, "i32")), const(last, "i32"))]

        for name, operand in (("input", self.x), ("gain", self.gain)):
            if operand is not None:
                limits = {"row": self.rows, "quad": self.groups * QUADS}
                self.shader.loader(f"load_{name}", limits, functools.partial(quad_of, operand))
        if self.chosen is not None:
            self.shader.loader("expert", {"row": self.rows}, functools.partial(expert, self.chosen))
        for side, matrix in enumerate(self.matrices):
            limits = {"line": self.stored_rows, "group": self.groups}
            self.shader.prefetcher(f"weights{side}", limits, functools.partial(_weights, matrix))
        self.shader.storer("store", {"row": self.rows, "column": self.columns}, self._store, "f32")

    def _store(self, row: Dim, column: Dim, sums: list[Expr]) -> list[Write]:
        value, up, squares, _ = sums
        if self.primitive.epsilon is not None:
            mean = apply("multiply", squares, const(1 / (self.groups * GROUP), "f32"))
            factor = apply("rsqrt", apply("add", mean, const(self.primitive.epsilon, "f32")))
            value, up = apply("multiply", value, factor), apply("multiply", up, factor)
        if self.primitive.gate:
            gate, gated = Node(Parameter(), (), (), FLOAT32), value

            def element(node: Node, index: Shape) -> Expr:
                return gated if node is gate else inline.element(node, index, element, self.task.check)

            value = apply("multiply", element(GATES[self.primitive.gate](gate), ()), up)
        return [self.task.store((*unravel(row, self.node.shape[:-1]), column), value)]

    def _fetch(self, turn: int, first: str, declaration: str = "") -> None:
        group = f"min({first} + part + {turn * self.tiling.slices}, {self.groups - 1})"
        for side in range(len(self.matrices)):
            self.shader.line(f"{declaration}next{side}_{turn} = fetch_weights{side}(line, {group});")

    def _stage(self) -> None:
        """All loads come before the first use of one."""
        shader, tiling, count = self.shader, self.tiling, self.groups * QUADS
        items = list(itertools.product(range(tiling.rows), range(0, tiling.groups * QUADS, tiling.threads)))
        for i, start in items:
            place = f"row + {i}, min(first * {QUADS} + thread + {start}, {count - 1})"
            shader.line(f"let x{i}_{start} = load_input({place});")
            shader.line(*[f"let gain{i}_{start} = load_gain({place});"] * (self.gain is not None))
        for i, start in items:
            item, value = variable("thread", tiling.threads) + start, f"x{i}_{start}"
            with shader.when(f"thread + {start} < min({tiling.groups * QUADS}, {count} - first * {QUADS})"):
                if self.gain is not None:
                    shader.line(f"sum{i}.z += dot({value}, {value});")
                    value += f" * gain{i}_{start}"
                shader.line(
                    f"tile[{shader.text((i * tiling.groups + item // QUADS) * _PITCH + item % QUADS)}] = {value};"
                )
        shader.barrier()

    def _multiply(self, turn: int) -> None:
        shader, tiling, sides = self.shader, self.tiling, range(len(self.matrices))
        shader.line(*(f"let now{side}_{turn} = next{side}_{turn};" for side in sides))
        if self.steps > 1:
            with shader.when(f"first + {tiling.groups + turn * tiling.slices} < {self.groups}"):
                self._fetch(turn, f"first + {tiling.groups}")
        exists = f"first + part + {turn * tiling.slices} < {self.groups}"
        with shader.when(exists, needed=self.groups % tiling.groups > 0):
            shader.line(*(f"let w{side} = finish_weights{side}(now{side}_{turn});" for side in sides))
            for i in range(tiling.rows):
                start = (i * tiling.groups + turn * tiling.slices) * _PITCH
                shader.line(*(f"let a{i}_{q} = tile[part * {_PITCH} + {start + q}];" for q in range(QUADS)))
                for side, half in itertools.product(sides, range(2)):
                    terms = " + ".join(f"dot(w{side}[{q}], a{i}_{q})" for q in range(4 * half, 4 * half + 4))
                    shader.line(f"sum{i}[{side}] += w{side}[{QUADS}][{half}] * ({terms});")

    def _join(self) -> None:
        """The first slice adds up the others. The squares lie in all threads, and so take a second round."""
        shader, tiling = self.shader, self.tiling
        starts = {f"sum{i}": i * (tiling.threads + tiling.across) for i in range(tiling.rows)}
        shader.line(*(f"tile[{start} + thread] = {name};" for name, start in starts.items()))
        shader.barrier()
        with shader.when("part == 0"):
            for name, start in starts.items():
                others = range(start + tiling.across, start + tiling.threads, tiling.across)
                shader.line(*(f"{name} += tile[{other} + x];" for other in others))
                shader.line(*[f"tile[{start + tiling.threads} + x] = {name};"] * (self.gain is not None))
        if self.gain is not None:
            shader.barrier()
            with shader.when("part == 0"):
                for name, start in starts.items():
                    places = range(start + tiling.threads, start + tiling.threads + tiling.across)
                    shader.line(f"{name}.z = {' + '.join(f'tile[{place}].z' for place in places)};")


def _weights(matrix: Matrix, line: Dim, group: Dim) -> list[Expr]:
    """A group's 32 numbers, and then a vector with the factor of each half. That saves a product for each number."""
    if matrix.is_quantised and (quads := [matrix.quad(line, group, q) for q in range(QUADS)])[0].offset is None:
        return [quad.code(lane) for quad in quads for lane in range(4)] + [quads[0].scale, quads[-1].scale] * 2
    return [matrix.value(line, GROUP * group + k) for k in range(GROUP)] + [const(1, "f32")] * 4


def _estimate(node: Node, tiling: _Tiling, target: Target) -> float:
    """Microseconds on a large GPU: the time that its units are busy, blended with the time that one wave waits.

    The constants are fitted to times on an NVIDIA H100.
    """
    x, matrices, *_ = ir.BlockVectors.of(node).operands(node.inputs)
    groups, columns = int(x.shape[-1]) // GROUP, int(node.shape[-1])
    steps, row_bytes = math.ceil(groups / tiling.groups), sum(int(data.shape[-1]) for data in matrices)
    workgroups = math.ceil(typical(product(node.shape[:-1])) / tiling.rows) * math.ceil(columns / tiling.across)
    per_unit, decoding = math.ceil(workgroups / target.units), len(matrices) * (90 + 40 * tiling.rows)
    issued = groups * (tiling.across * decoding + 100 * tiling.rows) + 30 * tiling.threads * steps
    busy = math.hypot(per_unit * issued / 147_000, workgroups * tiling.across * row_bytes / (3.5e6 * target.bandwidth))
    registers = 56 + 8 * tiling.turns * len(matrices)
    resident = max(1, min(65536 // (tiling.threads * registers), 6144 // tiling.shared_vectors))
    waiting = math.ceil(per_unit / resident) * steps * (0.24 + tiling.turns * decoding * 1.34e-3)
    # Larger workgroups wait longer at their barriers.
    return 2.6 + math.hypot(busy, waiting) * (1 + 5e-4 * max(tiling.threads - 128, 0))


@kernel(ir.BlockVectors)
def block_vectors(node: Node, target: Target) -> list[Candidate]:
    x, matrices, _, chosen = ir.BlockVectors.of(node).operands(node.inputs)
    groups, rows = int(x.shape[-1]) // GROUP, 1 if chosen else int(product(node.shape[:-1]))
    # Registers hold what a step's turns load. With too many in use, the kernel slows sharply.
    loaded = sum(sum(map(functools.partial(min, 32), FIELDS[layout])) for layout in ir.BlockVectors.of(node).layouts)
    loaded = max(loaded, sum(int(data.shape[-1]) for data in matrices) // groups)
    most_turns = 1 if target.is_software else max(1, 80 * target.registers // 256 // loaded)
    options = set()
    for across, threads, turns in itertools.product((8, 16), (64, 128, 256), (1, 2, 4)):
        slices = min(threads // across, math.ceil(groups / turns))
        tiling = _Tiling(rows, across, slices, min(turns, math.ceil(groups / slices)))
        fits = tiling.threads <= target.workgroup_threads and 16 * tiling.shared_vectors <= target.workgroup_bytes
        if fits and tiling.turns <= most_turns:
            options.add(tiling)
    costs = {tiling: _estimate(node, tiling, target) for tiling in options}

    def build(tiling: _Tiling, task: Task) -> list[Launch]:
        return [_Kernel(task, tiling).launch()]

    def rank(tiling: _Tiling) -> tuple[float, str]:
        return (tiling.slices / tiling.across if target.is_software else costs[tiling]), tiling.name

    return [Candidate(x.name, functools.partial(build, x), costs[x]) for x in sorted(options, key=rank)]
