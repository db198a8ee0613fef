"""Reductions, softmax and the norms. Each takes one or two statistics of a row, the second given the first.

A `unit` is one row where the reduced axes include the last; otherwise it is four neighbouring rows, so loads are
vectors either way. A team of threads shares a unit. Long rows are split among workgroups, and a second launch
merges their statistics.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from anygpu.codegen.target import Target
from anygpu.codegen.task import Task, power_of_two
from anygpu.codegen.wgsl import Launch, Shader, Storage, Write, literal
from anygpu.codegen.wgsl.kernels.registry import Candidate, kernel
from anygpu.codegen.wgsl.kernels.sorting import sort_key
from anygpu.codegen.wgsl.kernels.teams import Team
from anygpu.graph import Node, ir, is_one
from anygpu.graph.dtypes import (
    FLOAT32,
    FLOAT32_MAX,
    INT32,
    INT32_MAX,
    INT32_MIN,
    DType,
    highest,
    kind_of,
    lowest,
    summed,
)
from anygpu.graph.expr import (
    Dim,
    Expr,
    Shape,
    apply,
    ceil_div,
    clamp_index,
    const,
    divisible,
    example,
    less,
    product,
    typical,
    unravel,
)
from anygpu.plan import Feature

# Rows up to this many vectors a thread are read once and kept in registers.
_CACHED = 8
# Microseconds.
_LAUNCH = 2.6


@dataclass(frozen=True)
class _Statistic:
    """WGSL on vectors. `term` sees `x` and `position`; `merged` sees a split's `part_a`, `part_b` and `part_count`.

    Both see the first statistic as `a` when they belong to the second. An `averaged` sum is divided by its count.
    """

    join: str
    neutral: float
    term: str
    merged: str
    averaged: bool = False


@dataclass(frozen=True)
class _Recipe:
    """`result` sees the statistics `a` and `b`, and `x` if there is one result for each element, or else `length`.

    If it `is_exact`, averages are correctly rounded.
    """

    statistics: tuple[_Statistic, ...]
    result: str
    dtype: DType = FLOAT32
    each_element: bool = False
    is_exact: bool = False
    prepare: Callable[[Expr], Expr] = lambda value: value


_ADD, _MAX, _MIN = "{} + {}", "max({}, {})", "min({}, {})"


def _mean(term: str, merged: str = "part_a * part_count") -> _Statistic:
    return _Statistic(_ADD, 0, term, merged, averaged=True)


def _recipe(node: Node) -> _Recipe:
    primitive = node.primitive
    is_exact = isinstance(primitive, ir.Rescaling) and primitive.is_exact
    if isinstance(primitive, ir.Softmax):
        largest = _Statistic(_MAX, -FLOAT32_MAX, "x", "part_a")
        if primitive.log:
            total = _Statistic("split_add({}, {})", 0, "split_term(x - a)", "split_scale(part_b, part_a - a)")
            return _Recipe((largest, total), "(x - a) - split_log(b)", each_element=True)
        total = _Statistic(_ADD, 0, "exp(x - a)", "part_b * exp(part_a - a)")
        return _Recipe((largest, total), "divide4(exp(x - a), b)" if is_exact else "exp(x - a) / b", each_element=True)
    if isinstance(primitive, ir.Normalize):
        epsilon = literal(primitive.epsilon, "f32")
        scaled = "divide4({}, sqrt4({} + {}))" if is_exact else "{} * inverseSqrt({} + {})"
        if not primitive.centred:
            return _Recipe((_mean("x * x"),), scaled.format("x", "a", epsilon), each_element=True, is_exact=is_exact)
        variance = _mean("(x - a) * (x - a)", "(part_b + (part_a - a) * (part_a - a)) * part_count")
        result = scaled.format("(x - a)", "b", epsilon)
        return _Recipe((_mean("x"), variance), result, each_element=True, is_exact=is_exact)
    if isinstance(primitive, ir.ArgReduce):
        none = f"vec4i({INT32_MAX})"
        first = _Statistic(_MIN, INT32_MAX, f"select({none}, position, x == a)", f"select({none}, part_b, part_a == a)")
        key = functools.partial(_preference, primitive.kind == "max")
        return _Recipe((_Statistic(_MAX, INT32_MIN, "x", "part_a"), first), "b", INT32, prepare=key)
    dtype, kind = summed(node.dtype), ir.Reduce.of(node).kind
    floats = dtype == FLOAT32
    statistic = {
        "sum": _Statistic(_ADD, 0, "x", "part_a"),
        "mean": _Statistic(_ADD, 0, "x", "part_a"),
        "prod": _Statistic("{} * {}", 1, "x", "part_a"),
        "max": _Statistic("maximum4({}, {})" if floats else _MAX, lowest(dtype), "x", "part_a"),
        "min": _Statistic("minimum4({}, {})" if floats else _MIN, highest(dtype), "x", "part_a"),
    }[kind]
    return _Recipe((statistic,), "divide4(a, vec4f(f32(length)))" if kind == "mean" else "a", dtype)


def _preference(largest: bool, value: Expr) -> Expr:
    """A key whose maximum is the element sought. As in NumPy, that is a NaN if there is one."""
    if largest:
        return sort_key(value)
    return sort_key(apply("negative", value)) if value.kind == "f32" else apply("not", sort_key(value))


class _Rows:
    """A node's input, seen as units by steps, with a vector at each place."""

    def __init__(self, node: Node) -> None:
        self.shape, self.axes = node.inputs[0].shape, ir.OnAxes.of(node).axes
        self.kept = [size for axis, size in enumerate(self.shape) if axis not in self.axes]
        self.reduced = [size for axis, size in enumerate(self.shape) if axis in self.axes]
        last = max((axis for axis, size in enumerate(self.shape) if not is_one(size)), default=0)
        self.along = last in self.axes
        self.count, self.length = product(self.kept), product(self.reduced)
        self.units = self.count if self.along else ceil_div(self.count, 4)
        self.steps = ceil_div(self.length, 4) if self.along else self.length

    def element(self, unit: Dim, step: Dim, lane: int) -> tuple[Shape, Expr]:
        """A lane's index in the input, and whether it exists."""
        row, place = (unit, 4 * step + lane) if self.along else (4 * unit + lane, step)
        kept = iter(unravel(clamp_index(row, self.count), self.kept))
        reduced = iter(unravel(clamp_index(place, self.length), self.reduced))
        index = tuple(next(reduced if axis in self.axes else kept) for axis in range(len(self.shape)))
        return index, apply("and", less(row, self.count), less(place, self.length))


@dataclass(frozen=True)
class _Teams:
    """A workgroup takes `units` units, each with a `team` of threads, over one of `splits` parts of the row.

    With `subgroup_sizes`, a team joins its values by subgroup operations.
    """

    units: int
    team: int
    splits: int
    subgroup_sizes: tuple[int, int] | None = None

    def in_subgroups(self, rows: _Rows) -> Team | None:
        return self.subgroup_sizes and Team(self.team, 1 if rows.along else self.units, self.subgroup_sizes)


class _Kernel:
    def __init__(self, task: Task, rows: _Rows, recipe: _Recipe, teams: _Teams, parts: int) -> None:
        """`parts` is how many workgroups share a unit in this launch."""
        self.task, self.rows, self.recipe, self.teams = task, rows, recipe, teams
        self.kind = kind_of(recipe.dtype)
        self.vector = f"vec4<{self.kind}>"
        self.chunk = ceil_div(rows.steps, teams.splits)
        blocks = ceil_div(rows.units, teams.units)
        self.limits = {"unit": blocks * teams.units, "step": rows.steps}
        self.cached: list[str] | None = None
        team = self.team = teams.in_subgroups(rows)
        shader = self.shader = Shader(teams.units * teams.team, blocks * parts, *[Feature.SUBGROUPS] * bool(team))
        if team:
            team.number_threads(shader)
        shader.split("group", {"block": blocks, "split": parts})
        order = {"own": teams.units, "member": teams.team}
        shader.split("place" if team else "thread", order if rows.along else dict(reversed(order.items())))
        shader.line(f"let unit = block * {teams.units} + own;", f"let start = split * {shader.text(self.chunk)};")
        shader.line(f"let end = min(start + {shader.text(self.chunk)}, {shader.text(rows.steps)});")
        if teams.team > 1 and not team:
            shader.shared("exchange", self.vector, shader.threads)

    def each_step(self, body: Callable[[], None]) -> None:
        """Run `body` with `step` and `x` defined, for this thread's share of the row."""
        shader, team = self.shader, self.teams.team
        if self.cached is None:
            self.cached = self._start_loading()
        for turn, name in enumerate(self.cached):
            with shader.when(f"start + member + {turn * team} < end"):
                shader.line(f"let step = start + member + {turn * team};", f"let x = {name};")
                body()
        if not self.cached:
            with shader.loop("step", "end", "start + member", team):
                shader.line("let x = load(unit, step);")
                body()

    def measure(self) -> None:
        """Define `a` and `b` for this workgroup's part of the row."""
        for name, statistic in zip("ab", self.recipe.statistics):
            self._begin(name, statistic)
            self.each_step(functools.partial(self._add_term, name, statistic))
            if self.rows.along:
                for swapped in ("zwxy", "yxwz"):
                    self.shader.line(f"own_{name} = {statistic.join.format(f'own_{name}', f'own_{name}.{swapped}')};")
            self._share(name, statistic, self._count("split"))

    def save(self, partial: Storage) -> None:
        def write(which: Dim, split: Dim, unit: Dim, lanes: list[Expr]) -> list[Write]:
            return [Write(partial, (which, split, unit, lane), value) for lane, value in enumerate(lanes)]

        self.shader.storer("save", self._partial_limits(), write, self.kind)
        with self.shader.when("member == 0"):
            self.shader.line(*(f"save({i}, split, unit, {'ab'[i]});" for i in range(len(self.recipe.statistics))))

    def merge(self, partial: Storage) -> None:
        """Define `a` and `b` for the whole row, from what the splits saved."""
        shader = self.shader
        shader.loader("saved", self._partial_limits(), lambda *index: [partial.load((*index, k)) for k in range(4)])
        for name, statistic in zip("ab", self.recipe.statistics):
            self._begin(name, statistic)
            with shader.loop("other", self.teams.splits, "member", self.teams.team):
                for i in range(len(self.recipe.statistics)):
                    shader.line(f"let part_{'ab'[i]} = saved({i}, other, unit);")
                shader.line(f"let part_count = f32({self._count('other')});", f"let term = {statistic.merged};")
                shader.line(f"own_{name} = {statistic.join.format(f'own_{name}', 'term')};")
            self._share(name, statistic, shader.text(self.rows.length))

    def finish(self) -> Launch:
        rows, recipe, shader = self.rows, self.recipe, self.shader

        def store(unit: Dim, step: Dim, lanes: list[Expr]) -> list[Write]:
            used = lanes if recipe.each_element or not rows.along else lanes[:1]
            places = [rows.element(unit, step, lane) for lane in range(len(used))]
            return [self.task.store(index, value, exists) for (index, exists), value in zip(places, used)]

        if recipe.each_element:
            shader.storer("store", self.limits, store, self.kind)
            self.each_step(lambda: shader.line(f"store(unit, step, {recipe.result});"))
        else:
            shader.storer("store", self.limits | {"step": 1}, store, self.kind)
            shader.line(f"let length = {shader.text(rows.length)};")
            shader.line(f"if (member == 0) {{ store(unit, 0, {recipe.result}); }}")
        return shader.finish()

    def _start_loading(self) -> list[str]:
        def load(unit: Dim, step: Dim) -> list[Expr]:
            indices = [self.rows.element(unit, step, lane)[0] for lane in range(4)]
            return [self.recipe.prepare(self.task.load(self.task.node.inputs[0], index)) for index in indices]

        self.shader.loader("load", self.limits, load)
        turns = ceil_div(self.chunk, self.teams.team)
        if not isinstance(turns, int) or turns > _CACHED:
            return []
        last = self.shader.text(self.rows.steps - 1)
        for turn in range(turns):
            self.shader.line(f"let x{turn} = load(unit, min(start + member + {turn * self.teams.team}, {last}));")
        return [f"x{turn}" for turn in range(turns)]

    def _neutral(self, statistic: _Statistic) -> str:
        return f"{self.vector}({literal(const(statistic.neutral, self.kind).payload, self.kind)})"

    def _begin(self, name: str, statistic: _Statistic) -> None:
        self.shader.line(f"var own_{name} = {self._neutral(statistic)};")

    def _add_term(self, name: str, statistic: _Statistic) -> None:
        rows, term = self.rows, statistic.term
        if rows.along and not divisible(rows.length, 4):
            term = f"select({self._neutral(statistic)}, {term}, position < vec4i({self.shader.text(rows.length)}))"
        if "position" in term:
            self.shader.line(f"let position = {'4 * step + vec4i(0, 1, 2, 3)' if rows.along else 'vec4i(step)'};")
        self.shader.line(f"let term = {term};", f"own_{name} = {statistic.join.format(f'own_{name}', 'term')};")

    def _share(self, name: str, statistic: _Statistic, count: str) -> None:
        """Join the team's values, and give every member the result."""
        shader, own = self.shader, f"own_{name}"
        if self.team is None:
            self._join_in_two_rounds(name, statistic)
        elif self.rows.along:
            # The lanes of a vector are all the same by now.
            shader.line(f"var one_{name} = {own}.x;")
            join = f"({statistic.join.format(*[self.vector + '({})'] * 2)}).x"
            self.team.join(shader, [f"one_{name}"], self.kind, join.format)
            shader.line(f"{own} = {self.vector}(one_{name});")
        else:
            self.team.join(shader, [own], self.vector, statistic.join.format)
        average = "divide4({}, vec4f(f32(max({}, 1))))" if self.recipe.is_exact else "{} / f32(max({}, 1))"
        shader.line(f"let {name} = {average.format(own, count) if statistic.averaged else own};")

    def _join_in_two_rounds(self, name: str, statistic: _Statistic) -> None:
        shader, team = self.shader, self.teams.team
        spacing = 1 if self.rows.along else self.teams.units
        own = f"own_{name}"

        def join(first: str, members: range) -> None:
            for member in members:
                shader.line(f"{own} = {statistic.join.format(own, f'exchange[{first} + {member * spacing}]')};")

        if team > 1:
            if name == "b":
                shader.barrier()
            shader.line(f"exchange[thread] = {own};")
            shader.barrier()
            leaders = team if team <= 8 else 8 if team <= 64 else 16
            if leaders < team:
                with shader.when(f"member < {leaders}"):
                    join("thread", range(leaders, team, leaders))
                    shader.line(f"exchange[thread] = {own};")
                shader.barrier()
            shader.line(f"{own} = exchange[thread - member * {spacing}];")
            join(f"thread - member * {spacing}", range(1, leaders))

    def _count(self, split: str) -> str:
        """How many elements of a row fall to a split."""
        span = self.shader.text(self.chunk * (4 if self.rows.along else 1))
        return f"max(min({self.shader.text(self.rows.length)} - {split} * {span}, {span}), 0)"

    def _partial_limits(self) -> dict[str, Dim]:
        return {"which": len(self.recipe.statistics), "split": self.teams.splits, "unit": self.limits["unit"]}


def _build(rows: _Rows, recipe: _Recipe, teams: _Teams, task: Task) -> list[Launch]:
    first = _Kernel(task, rows, recipe, teams, teams.splits)
    first.measure()
    if teams.splits == 1:
        return [first.finish()]
    partial = task.scratch((len(recipe.statistics), teams.splits, first.limits["unit"], 4), recipe.dtype)
    first.save(partial)
    second = _Kernel(task, rows, recipe, teams, teams.splits if recipe.each_element else 1)
    second.merge(partial)
    return [first.shader.finish(), second.finish()]


def _options(rows: _Rows, target: Target, value: Callable[[Dim], int] = typical) -> list[_Teams]:
    units, steps = value(rows.units), value(rows.steps)
    options = set()
    for side_by_side in (1,) if rows.along else {min(power_of_two(units), most) for most in (2, 8, 32)}:
        for per_thread in (1, 4, 16):
            team = min(power_of_two(-(-steps // per_thread)), 256 // side_by_side)
            shared = min(max(side_by_side, 128 // team), power_of_two(units))
            options.add(_Teams(shared, team, 1))
            splits = min(-(-steps // (team * max(per_thread, 4))), 512)
            options.add(_Teams(shared, team, splits))
    if Feature.SUBGROUPS in target.features:
        # A workgroup must be whole subgroups.
        sizes, joined = target.subgroup_sizes, [teams for teams in options if teams.team > 1]
        options |= {replace(x, units=max(x.units, sizes[1] // x.team), subgroup_sizes=sizes) for x in joined}
    return sorted(options, key=lambda teams: (_estimate(rows, teams, target, value), teams.units, teams.team))


def _estimate(rows: _Rows, teams: _Teams, target: Target, value: Callable[[Dim], int] = typical) -> float:
    """Microseconds on a large GPU, roughly: a launch, a wait for each load in turn, and the memory traffic."""
    units, steps = value(rows.units), value(rows.steps)
    turns = -(-steps // (teams.team * teams.splits))
    threads = -(-units // teams.units) * teams.units * teams.team * teams.splits
    waves = max(1, threads / (200_000 * target.width))
    contiguous = min(teams.team if rows.along else max(teams.units, 4 * (teams.units >= units)), 4)
    busy_units = min(target.units, threads / (teams.units * teams.team))
    traffic = units * steps * 16 / (busy_units * 20_000 * target.balance) * (4 / contiguous) ** 0.5
    joining = 0.15 * teams.team.bit_length() ** 0.7
    if team := teams.in_subgroups(rows):
        joining *= 0.6 if team.may_exchange else 0.4
    waiting = waves * (turns * (0.05 if turns <= _CACHED else 0.25) + joining)
    return float(traffic + waiting + (3.5 + 0.2 * teams.splits / teams.team) * (teams.splits > 1))


@kernel(ir.Reduce, ir.ArgReduce, ir.Softmax, ir.Normalize)
def reduction(node: Node, target: Target) -> list[Candidate]:
    name, rows, recipe = node.primitive.name, _Rows(node), _recipe(node)
    options = _options(rows, target)
    if node.is_a(ir.Normalize) and options[0].splits > 1 and _options(rows, target, example)[0].splits == 1:
        # A picture's typical size may be far above those seen, at which a second launch costs more than the norm.
        options.sort(key=lambda teams: teams.splits > 1)
    return [
        Candidate(
            f"{name}: {teams.units} by {teams.team} threads"
            + " in subgroups" * bool(teams.subgroup_sizes)
            + f", {teams.splits} splits" * (teams.splits > 1),
            functools.partial(_build, rows, recipe, teams),
            _LAUNCH + _estimate(rows, teams, target),
        )
        for teams in options
    ]
