"""Running sums and products along the last axis."""

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task, power_of_two
from anygpu.codegen.wgsl import Launch, Shader, literal, type_of
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.graph import JOINS, Node, ir, neutral
from anygpu.graph.dtypes import kind_of, summed
from anygpu.graph.expr import SCALARS, ceil_div, product, typical, unravel


@kernel(ir.Scan)
def scan(node: Node, target: Target) -> list[Candidate]:
    """Each thread totals a stretch of a row, adds up the stretches before it, and then writes its own."""
    x, kind = node.inputs[0], kind_of(summed(node.dtype))
    count, length = product(node.shape[:-1]), node.shape[-1]
    join = SCALARS[JOINS[ir.Scan.of(node).kind]].template(kind)
    assert join is not None
    team = min(power_of_two(typical(length) // 16), 256)
    shared = max(64 // team, 1)
    # Some software drivers end a shader's loops after 65,535 turns in all.
    unrolled = 8 if typical(length) > 1 << 19 else 1

    def build(task: Task) -> list[Launch]:
        shader = Shader(team * shared, ceil_div(count, shared))
        limits = {"row": count, "i": length}
        shader.loader("load", limits, lambda row, i: [task.load(x, (*unravel(row, x.shape[:-1]), i))])
        shader.storer("store", limits, lambda row, i, v: [task.store((*unravel(row, x.shape[:-1]), i), v[0])], kind, 1)
        shader.shared("totals", type_of(kind), shader.threads)
        shader.split("thread", {"own": shared, "member": team})
        stretch, start = shader.text(ceil_div(length, team)), literal(neutral(ir.Scan.of(node).kind, node.dtype), kind)
        shader.line(f"let row = group * {shared} + own;", f"let start = member * {stretch};")
        shader.line(f"let end = select(0, min(start + {stretch}, {shader.text(length)}), row < {shader.text(count)});")
        shader.line(f"var total = {start};")

        def walk(statements: str) -> None:
            with shader.loop("first", "end", "start", unrolled):
                for turn in range(unrolled):
                    shader.line(f"if (first + {turn} < end) {{ let i = first + {turn}; {statements} }}")

        add = f"total = {join.format('total', 'load(row, i)')};"
        walk(add)
        shader.line("totals[thread] = total;", "workgroupBarrier();", f"total = {start};")
        with shader.loop("other", "thread", "thread - member"):
            shader.line(f"total = {join.format('total', 'totals[other]')};")
        walk(f"{add} store(row, i, total);")
        return [shader.finish()]

    return [Candidate(f"scan: {team} threads a row", build)]
