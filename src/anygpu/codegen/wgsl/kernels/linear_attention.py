"""Linear attention. The columns of a head's state are independent, so each walks through time in registers.

A team of threads shares one column, a stretch of rows each, and adds up its sums in workgroup memory.
"""

import functools

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task
from anygpu.codegen.wgsl import Launch, Shader
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.errors import UnsupportedError
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, ceil_div

_COLUMNS = 16
# Some software drivers end a shader's loops after 65,535 turns in all.
_MOST_SOFTWARE_TOKENS = 60_000


@kernel(ir.LinearAttention)
def linear_attention(node: Node, target: Target) -> list[Candidate]:
    _, _, times, depth = node.inputs[1].shape
    if target.is_software and times > _MOST_SOFTWARE_TOKENS:
        raise UnsupportedError(f"linear attention over {int(times):,} tokens is too long for a software adapter.")
    teams = [team for team in (8, 16, 4, 2, 1) if int(depth) % team == 0]
    return [
        Candidate(f"linear attention: {team} threads a column", functools.partial(_build, team=team)) for team in teams
    ]


def _build(task: Task, team: int) -> list[Launch]:
    query, key, value, decay, rate, state = task.node.inputs
    batch, heads, times = query.shape[:3]
    queries, depth, width = int(query.shape[3]), int(query.shape[4]), value.shape[3]
    rows, slices = range(depth // team), ceil_div(width, _COLUMNS)
    shader = Shader(_COLUMNS * team, batch * heads * slices)

    def loader(name: str, x: Node, **limits: Dim) -> None:
        shader.loader(name, {"member": batch, "head": heads, **limits}, lambda *at: [task.load(x, at)])

    loader("load_query", query, time=times, query=queries, row=depth)
    loader("load_key", key, time=times, row=depth)
    loader("load_value", value, time=times, column=width)
    loader("load_decay", decay, time=times, row=depth)
    loader("load_rate", rate, time=times, column=1)
    loader("load_state", state, row=depth, column=width)
    places = dict(zip(("member", "head", "row", "column"), task.node.shape))
    shader.storer("store", places, lambda *at: [task.store(at[:4], at[4][0])], "f32", 1)
    if team > 1:
        shader.shared("partial", "f32", shader.threads)

    def add_up(name: str, terms: list[str]) -> None:
        total = " + ".join(terms)
        if team > 1:
            shader.line("workgroupBarrier();", f"partial[thread] = {total};", "workgroupBarrier();")
            total = " + ".join(f"partial[lane + {part * _COLUMNS}]" for part in range(team))
        shader.line(f"let {name} = {total};")

    shader.split("group", {"member": batch, "head": heads, "slice": slices})
    shader.split("thread", {"part": team, "lane": _COLUMNS})
    shader.line(f"let column = min(slice * {_COLUMNS} + lane, {shader.text(width - 1)});")
    shader.line(f"let inside = slice * {_COLUMNS} + lane == column;", f"let first = part * {len(rows)};")
    shader.line(*(f"var s{row} = load_state(member, head, first + {row}, column);" for row in rows))
    with shader.loop("time", times):
        at = "member, head, time"
        shader.line(*(f"let k{row} = load_key({at}, first + {row});" for row in rows))
        shader.line(*(f"s{row} *= load_decay({at}, first + {row});" for row in rows))
        shader.line(f"var change = load_value({at}, column);", f"let rate = load_rate({at}, 0);")
        if ir.LinearAttention.of(task.node).delta:
            add_up("recalled", [f"k{row} * s{row}" for row in rows])
            shader.line("change -= recalled;")
        shader.line("change *= rate;", *(f"s{row} += k{row} * change;" for row in rows))
        for number in range(queries):
            add_up(f"y{number}", [f"load_query({at}, {number}, first + {row}) * s{row}" for row in rows])
            with shader.when("inside && part == 0"):
                shader.line(f"store(member, head, {depth + number} + time * {queries}, column, y{number});")
    with shader.when("inside"):
        shader.line(*(f"store(member, head, first + {row}, column, s{row});" for row in rows))
    return [shader.finish()]
