"""Recurrent layers. A row is one sequence in one direction, and a team of threads shares each unit's product.

A small layer gives each row one workgroup, which walks through time with the state in registers. One multiprocessor
cannot read a large layer's weights fast enough, so that takes a launch for each stage of each step, over many
workgroups. Between launches, scratch memory holds two copies of the state and the number of the next step. So the
launches share a few shaders, and nothing is read back.
"""

import dataclasses
import functools
from collections.abc import Sequence

from anygpu.codegen.inline import choose
from anygpu.codegen.target import Target
from anygpu.codegen.task import Task, power_of_two
from anygpu.codegen.wgsl import Launch, Shader, Storage, Write
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.codegen.wgsl.printer import LANES
from anygpu.graph import Node, ir
from anygpu.graph.expr import Dim, Expr, apply, const, example, intern, maximum, minimum, typical

# Some versions of lavapipe silently stop a thread's loops after 65,535 trips in all.
_MOST_TRIPS = 60000
_UNROLLED = 8
# Beyond this many units, one multiprocessor takes longer over a step's weights than a launch does.
_SMALL_LAYER = 256
# With this many rows, their workgroups fill a GPU anyway.
_MANY_ROWS = 64
_PARTIAL_BYTES = 16


@kernel(ir.Recurrent)
def recurrent(node: Node, target: Target) -> list[Candidate]:
    _, directions, batch, units = node.shape
    units, times = int(units), node.inputs[0].shape[1]
    stages = len(ir.Recurrent.of(node).products)

    def scratch(task: Task) -> Storage:
        return task.scratch((directions * batch, 2 * node.inputs[3].shape[0] + 1, units))

    def walking(task: Task, team: int) -> list[Launch]:
        steps = _MOST_TRIPS // (stages * (units // (team * _UNROLLED) + 2) + 1)
        if (count := _launches(times, steps)) == 1:
            return [_Writer(task, None, units, team).walk(steps, is_first=True)]
        memory = scratch(task)
        first, later = (_Writer(task, memory, units, team).walk(steps, is_first) for is_first in (True, False))
        return [first] + [later] * (count - 1)

    def stepping(task: Task, width: int, team: int) -> list[Launch]:
        memory = scratch(task)

        @functools.cache
        def launch(stage: int, side: int) -> Launch:
            return _Writer(task, memory, width, team).step(stage, side)

        launches = [_Writer(task, memory, width, 1).start()]
        for turn in range(_launches(times, 1) * stages):
            whole = launch(turn % stages, turn % 2)
            needed = minimum(maximum(times - turn // stages, 0), 1)
            launches.append(dataclasses.replace(whole, workgroups=maximum(whole.workgroups * needed, 1)))
        return launches

    most = min(target.workgroup_threads, (target.workgroup_bytes - 4 * units - 16) // _PARTIAL_BYTES)
    teams = [team for team in (8, 4, 2, 1) if team * units <= most and (team == 1 or team * _UNROLLED <= units)]
    walks = [
        Candidate(f"recurrent in a workgroup: {team} threads a unit", functools.partial(walking, team=team))
        for team in (teams[::-1] if target.is_software else teams)
    ]
    shapes = [(8, 32), (16, 16), (64, 1)]
    steps = [
        Candidate(f"recurrent by steps: {team} threads a unit", functools.partial(stepping, width=width, team=team))
        for width, team in (shapes[::-1] if target.is_software else shapes)
    ]
    is_large = units > _SMALL_LAYER and typical(directions * batch) < _MANY_ROWS * target.width
    return steps + walks if is_large else walks + steps


def _launches(times: Dim, steps: int) -> int:
    """How many launches of so many steps cover the time. For a symbolic one, comparing records the guard."""
    count = -(-example(times) // steps)
    if not isinstance(times, int):
        count = power_of_two(max(count, 32 // steps))
    covered = times <= count * steps
    assert covered
    return count


def _vector(lanes: Sequence[Expr]) -> list[Expr]:
    return [*lanes, *[const(0, "f32")] * (4 - len(lanes))]


def _lanes(name: str, count: Dim) -> list[Expr]:
    return [intern("value", "f32", payload=f"{name}.{lane}") for lane in LANES[: int(count)]]


class _Writer:
    """Writes one launch, in which a workgroup has `width` units of one row, with `team` threads for each."""

    def __init__(self, task: Task, memory: Storage | None, width: int, team: int) -> None:
        self.task, self.memory, self.width, self.team = task, memory, width, team
        self.layer = ir.Recurrent.of(task.node)
        self.given, self.weights, self.own, self.initial, self.mask = task.node.inputs
        self.directions, self.times, self.batch, self.gates, _ = self.given.shape
        self.variables, self.units = int(self.initial.shape[0]), int(task.node.shape[-1])
        self.place = {"direction": self.directions, "member": self.batch, "unit": self.units}
        slices = -(-self.units // width)
        self.shader = shader = Shader(width * team, self.directions * self.batch * slices)
        shader.declare("var<private> given: vec4f;\nvar<private> own: vec4f;\nvar<private> state: vec4f;")
        shader.split("group", {"direction": self.directions, "member": self.batch, "slice": slices})
        shader.split("thread", {"part": team, "lane": width})
        shader.line(f"let unit = min(slice * {width} + lane, {self.units - 1});")
        shader.line(f"let leads = part == 0 && slice * {width} + lane < {self.units};")

    def walk(self, steps: int, is_first: bool) -> Launch:
        shader = self.shader
        shader.shared("sources", "f32", self.units)
        self._prepare()
        if is_first:
            self._begin()
            shader.line("let first = 0;")
        else:
            self._resume(0)
            shader.declare("var<workgroup> agreed: i32;")
            shader.line("if (thread == 0) { agreed = next_step(direction, member, 0); }", "storageBarrier();")
            shader.line("let first = workgroupUniformLoad(&agreed);")
        with shader.loop("turn", f"min(first + {steps}, {shader.text(self.times)})", "first"):
            self._fetch()
            for stage, (source, _) in enumerate(self.layer.products):
                shader.line(f"if (leads) {{ sources[unit] = state[{source}]; }}", "workgroupBarrier();")
                with shader.block():
                    self._multiply(stage, "sources[{}]")
                    with shader.when("leads"):
                        self._update(stage)
        if self.memory is not None:
            self._save(0, f"first + {steps}")
        return shader.finish()

    def start(self) -> Launch:
        self._begin()
        self._save(0, "0")
        return self.shader.finish()

    def step(self, stage: int, side: int) -> Launch:
        """Reads one side of the state, and writes the other."""
        shader, source = self.shader, self.layer.products[stage][0]
        shader.loader("source", self.place, lambda *at: [self._remembered(side * self.variables + source, *at)])
        self._prepare()
        self._multiply(stage, "source(direction, member, {})")
        with shader.when("leads"):
            self._resume(side)
            shader.line("let turn = next_step(direction, member, unit);")
            with shader.when(f"turn < {shader.text(self.times)}"):
                self._fetch()
                self._update(stage)
                self._save(1 - side, "turn + 1" if stage == len(self.layer.products) - 1 else "turn")
        return shader.finish()

    def _remembered(self, slot: int, direction: Dim, member: Dim, unit: Dim) -> Expr:
        assert self.memory is not None
        return self.memory.load((direction * self.batch + member, slot, unit))

    def _begin(self) -> None:
        def initial(*at: Dim) -> list[Expr]:
            return _vector([self.task.load(self.initial, (variable, *at)) for variable in range(self.variables)])

        self.shader.loader("initial", self.place, initial)
        self.shader.line("state = initial(direction, member, unit);")

    def _resume(self, side: int) -> None:
        shader, slots = self.shader, range(side * self.variables, (side + 1) * self.variables)
        shader.loader("saved", self.place, lambda *at: _vector([self._remembered(slot, *at) for slot in slots]))
        shader.loader("saved_step", self.place, lambda *at: [self._remembered(2 * self.variables, *at)])
        shader.declare("fn next_step(d: i32, m: i32, u: i32) -> i32 { return i32(saved_step(d, m, u)); }")
        shader.line("state = saved(direction, member, unit);")

    def _save(self, side: int, next_step: str) -> None:
        def writes(direction: Dim, member: Dim, unit: Dim, step: list[Expr]) -> list[Write]:
            assert self.memory is not None
            slots = [*enumerate(_lanes("state", self.variables), side * self.variables), (2 * self.variables, step[0])]
            return [Write(self.memory, (direction * self.batch + member, slot, unit), value) for slot, value in slots]

        self.shader.storer("save", self.place, writes, "f32", 1)
        self.shader.line(f"if (leads) {{ save(direction, member, unit, f32({next_step})); }}")

    def _prepare(self) -> None:
        """The hooks and the values that every step uses."""
        shader, load, store = self.shader, self.task.load, self.task.store
        timed = {"time": self.times, **self.place}

        def given(time: Dim, direction: Dim, member: Dim, unit: Dim) -> list[Expr]:
            return _vector([load(self.given, (direction, time, member, gate, unit)) for gate in range(self.gates)])

        def own(direction: Dim, member: Dim, unit: Dim) -> list[Expr]:
            return _vector([load(self.own, (direction, entry, unit)) for entry in range(self.own.shape[1])])

        def last(*at: Dim) -> list[Write]:
            return [store((self.times + i, *at), value) for i, value in enumerate(_lanes("state", self.variables))]

        shader.loader("load_given", timed, given)
        shader.loader("load_own", self.place, own)
        shader.loader("load_mask", {"time": self.times, "member": self.batch}, lambda *at: [load(self.mask, at)])
        shader.storer("store_output", timed, lambda *at: [store(at[:4], at[4][0])], "f32", 1)
        shader.storer("store_state", self.place, last, None)
        if self.team > 1:
            shader.shared("partial", "vec4f", shader.threads)
        backwards = [f"direction == {i}" for i, back in enumerate(self.layer.backwards) if back]
        shader.line(f"let backwards = {' || '.join(backwards) or 'false'};")
        shader.line("own = load_own(direction, member, unit);")

    def _fetch(self) -> None:
        """Ahead of the product, which then hides the wait."""
        self.shader.line(f"let time = select(turn, {self.shader.text(self.times - 1)} - turn, backwards);")
        self.shader.line("if (leads) { given = load_given(time, direction, member, unit); }")
        self.shader.line("let is_due = load_mask(time, member);")

    def _multiply(self, stage: int, source: str) -> None:
        """Define `sums`, and leave the other threads' shares of it in `partial`."""
        shader, gates = self.shader, self.layer.products[stage][1]
        shader.loader(
            f"weights{stage}",
            {"direction": self.directions, "k": self.units, "unit": self.units},
            lambda *at: _vector([self.task.load(self.weights, (*at, gate)) for gate in gates]),
        )

        def term(k: str) -> str:
            return f"sums += {source.format(k)} * weights{stage}(direction, {k}, unit);"

        stride = self.team * _UNROLLED
        whole = self.units - self.units % stride
        shader.line("var sums = vec4f();")
        if whole:
            with shader.loop("k", whole, step=stride):
                shader.line(*(term(f"k + {offset} + part") for offset in range(0, stride, self.team)))
        for first in range(whole, self.units, self.team):
            shader.line(f"if ({first} + part < {self.units}) {{ {term(f'{first} + part')} }}")
        if self.team > 1:
            shader.line("partial[thread] = sums;")
        shader.barrier()

    def _update(self, stage: int) -> None:
        shader, gates = self.shader, self.layer.products[stage][1]
        known = [*_lanes("given", self.gates), *_lanes("own", self.own.shape[1]), *_lanes("state", self.variables)]

        def updated(direction: Dim, sums: list[Expr]) -> list[Expr]:
            arguments = [*known, *sums[: len(gates)]]
            each = [updates[stage].run(arguments, lambda x: const(x, "f32"), apply) for updates in self.layer.updates]
            return _vector([choose(direction, values) for values in zip(*each)])

        shader.loader(f"updated{stage}", {"direction": self.directions}, updated, "f32")
        shader.line(*(f"sums += partial[lane + {part * self.width}];" for part in range(1, self.team)))
        shader.line(f"if (is_due) {{ state = updated{stage}(direction, sums); }}")
        if stage == len(self.layer.products) - 1:
            output = "state.x" if self.layer.holds_outputs else "select(0.0, state.x, is_due)"
            shader.line(f"store_output(time, direction, member, unit, {output});")
            shader.line(f"if (turn == {shader.text(self.times - 1)}) {{ store_state(direction, member, unit); }}")
