"""A plan's buffers, pipelines and bind groups on one device. Buffers only grow, and are bound again only then."""

from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from anygpu.errors import OversizeError
from anygpu.graph.dtypes import Array
from anygpu.plan import Dispatch, Plan, Port, grid, resolve
from anygpu.plan.sizes import Resolved, Size
from anygpu.runtime.drivers.base import Binding, Call
from anygpu.runtime.gpu import Gpu
from anygpu.runtime.weights import uploaded
from anygpu.support import stopwatch

Symbols = Mapping[str, int]

_UNIFORM_ALIGNMENT = 256
_MOST_RESERVED = 16 << 20


class Bindings:
    """`weights` holds the model's uploaded weights by key, and `weight_data` supplies those that it lacks.

    Its methods are called inside `Gpu.in_use`.
    """

    def __init__(
        self, gpu: Gpu, plan: Plan, weights: MutableMapping[str, Any], weight_data: Mapping[str, Callable[[], Array]]
    ) -> None:
        self._gpu, self._plan = gpu, plan
        self._buffers: list[Any] = [None] * len(plan.buffers)
        self._sizes = Resolved({})
        self.lent: dict[int, Any] = {}
        self.held_bytes = 0
        self._groups: dict[int, tuple[list[Any], Any]] = {}
        # Each step's last call, with each symbolic size of a buffer and the room there, until a buffer grows.
        self._calls: dict[int, tuple[list[tuple[Size, int]], Call]] = {}
        steps = plan.dispatches()
        # Each list of symbols that a step takes has a slice of one uniform buffer.
        self._uniforms = {names: i for i, names in enumerate(dict.fromkeys(s.symbols for s in steps if s.symbols))}
        self._slice = -(-4 * max(map(len, self._uniforms), default=1) // _UNIFORM_ALIGNMENT) * _UNIFORM_ALIGNMENT
        stopwatch.mark(stopwatch.OPENING)
        self._uniform = gpu.allocate(self._slice * max(len(self._uniforms), 1), "Uniform")
        self._published: dict[str, int] | None = None
        self._values = np.zeros((len(self._uniforms), self._slice // 4), np.int32)
        places: defaultdict[str, list[int]] = defaultdict(list)
        for names, row in self._uniforms.items():
            for place, name in enumerate(names, row * self._values.shape[1]):
                if isinstance(name, int):
                    self._values.put(place, name)
                else:
                    places[name].append(place)
        self._places = {name: np.array(own) for name, own in places.items()}
        stopwatch.mark(stopwatch.UPLOADING_WEIGHTS)
        missing = []
        for number, buffer in enumerate(plan.buffers):
            if buffer.role == "weight":
                self._buffers[number] = weights.get(buffer.name)
                if self._buffers[number] is None:
                    missing.append((number, buffer.name, self._checked(resolve(buffer.bytes, {}), "a weight")))
        for (number, name, _), made in zip(missing, uploaded(gpu, [(weight_data[name], n) for _, name, n in missing])):
            self._buffers[number] = weights[name] = made
        stopwatch.mark(stopwatch.COMPILING_SHADERS)
        users = {step.shader: step for step in steps}
        pipelines = gpu.pipelines([(plan.shaders[shader], step.layout) for shader, step in users.items()])
        self._pipelines = dict(zip(users, pipelines))

    def sizes(self, symbols: Symbols) -> Resolved:
        if self._sizes.symbols is not symbols:
            self._sizes = Resolved(symbols)
        return self._sizes

    def buffer(self, number: int, symbols: Symbols) -> Any:
        described, present = self._plan.buffers[number], self._buffers[number]
        needed = self.sizes(symbols)[described.bytes]
        if present is None or present.size < needed:
            size = grown(self._checked(needed, described.name), present, self._gpu.target.binding_bytes)
            self._buffers[number] = self._gpu.allocate(size)
            self.held_bytes += size - (0 if present is None else present.size)
            if present is not None:
                self._calls = {}
        return self._buffers[number]

    def reserve(self, symbols: Symbols, later: Symbols) -> dict[Size, int]:
        """Grow the working buffers for `later` symbols, where that takes little. Gives each size's room."""
        rooms: dict[Size, int] = {}
        sizes = [(buffer.bytes, number) for number, buffer in enumerate(self._plan.buffers)]
        # A buffer that is appended to must hold its output.
        sizes += [(_bytes(port), port.buffer) for port in self._plan.outputs if port.buffer in self.lent]
        for size, number in sizes:
            if not isinstance(size, int):
                is_roomy = self._plan.buffers[number].role == "activation" and resolve(size, later) <= _MOST_RESERVED
                room = self.buffer(number, later if is_roomy else symbols).size
                rooms[size] = min(room, rooms.get(size, room))
        return rooms

    def release(self) -> None:
        """Let go of all buffers but the weights. They are made again when they are needed."""
        self._groups, self._calls, self.lent, self.held_bytes = {}, {}, {}, 0
        self._buffers = [x if buffer.role == "weight" else None for x, buffer in zip(self._buffers, self._plan.buffers)]

    def lend(self, buffers: Mapping[int, Any]) -> None:
        """Bind these in place of the plan's own, until the next call."""
        if buffers != self.lent:
            self._calls = {}
            for number in {*self.lent, *buffers}:
                if number not in self.lent and self._buffers[number] is not None:
                    self.held_bytes -= self._buffers[number].size
                # Noted first, so that an interruption cannot leave a tensor's buffer among the plan's own.
                self.lent[number] = self._buffers[number] = buffers.get(number)
            self.lent = dict(buffers)

    def call(self, step: Dispatch, symbols: Symbols) -> Call:
        sizes, known = self.sizes(symbols), self._calls.get(id(step))
        if known is None or any(sizes[size] > room for size, room in known[0]):
            call = self._new_call(step, symbols)
            bound = [(self._plan.buffers[n].bytes, self._buffers[n].size) for n in step.reads + step.writes]
            known = self._calls[id(step)] = [(size, room) for size, room in bound if not isinstance(size, int)], call
        call = known[1]
        return call if isinstance(step.workgroups, int) else Call(*call[:2], grid(sizes[step.workgroups]))

    def _new_call(self, step: Dispatch, symbols: Symbols) -> Call:
        buffers = [self.buffer(number, symbols) for number in step.reads + step.writes]
        if id(step) not in self._groups or self._groups[id(step)][0] != buffers:
            resources = [Binding(buffer, 0, buffer.size) for buffer in buffers]
            if step.symbols:
                resources.append(Binding(self._uniform, self._uniforms[step.symbols] * self._slice, self._slice))
            self._groups[id(step)] = buffers, self._gpu.driver.create_bind_group(step.layout, resources)
        return Call(self._pipelines[step.shader], self._groups[id(step)][1], grid(resolve(step.workgroups, symbols)))

    def publish(self, symbols: Symbols) -> None:
        """Give the symbols that are known so far to the shaders of the next submission."""
        if self._uniforms and symbols != self._published:
            for name, places in self._places.items():
                self._values.put(places, symbols.get(name, 1))
            self._published = None
            self._gpu.driver.write(self._uniform, 0, self._values)
            self._published = dict(symbols)

    def _checked(self, size: int, name: str) -> int:
        if size > (limit := self._gpu.target.binding_bytes):
            raise OversizeError(f"{name} takes {size:,} bytes, but {self._gpu.description} binds {limit:,} at most.")
        return size


def _bytes(port: Port) -> Size:
    return ("product", np.dtype(port.stored).itemsize, *port.shape)


def grown(needed: int, present: Any, limit: int) -> int:
    """Growing by half at least keeps a slowly rising size from allocating on every run."""
    return needed if present is None else max(needed, min(present.size * 3 // 2, limit) // 16 * 16)
