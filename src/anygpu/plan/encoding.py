"""Plans as JSON, and weights as shards. js/formats.d.ts describes both, and `decoding.py` reads a plan back."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from anygpu.graph.dtypes import Array
from anygpu.plan import webgl
from anygpu.plan.plan import Check, Dispatch, If, Loop, Plan, Port, RangeCheck, Read, Step
from anygpu.plan.sizes import resolve

# Small enough for a browser's cache to keep, and for several to download side by side.
SHARD_BYTES = 4 << 20

Json = dict[str, Any]


class Weights:
    """Numbers the weights of all plans. They lie end to end, each padded to 16 bytes, and shards cut across them."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}
        self._data: list[Callable[[], Array]] = []
        self.sizes: list[int] = []

    def number(self, key: object, size: int, data: Callable[[], Array]) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.sizes)
            self.sizes.append(max(size + -size % 16, 16))
            self._data.append(data)
        return self._numbers[key]

    def shards(self) -> Iterator[bytes]:
        pending = bytearray()
        for size, data in zip(self.sizes, self._data):
            pending += data().tobytes().ljust(size, b"\0")
            while len(pending) >= SHARD_BYTES:
                yield bytes(pending[:SHARD_BYTES])
                del pending[:SHARD_BYTES]
        if pending:
            yield bytes(pending)


def encode(plan: Plan, data: Mapping[str, Callable[[], Array]], weights: Weights, port: Callable[[Port], Json]) -> Json:
    """`data` gives each weight by its key, and `weights` takes them in. `port` describes an input or an output."""
    return {
        "inputs": list(map(port, plan.inputs)),
        "outputs": list(map(port, plan.outputs)),
        "guards": [dict(vars(guard)) for guard in plan.guards],
        "checks": list(map(_check, plan.checks)),
        "buffers": [
            {"role": "weight", "weight": weights.number(buffer.name, resolve(buffer.bytes, {}), data[buffer.name])}
            if buffer.role == "weight"
            else vars(buffer)
            for buffer in plan.buffers
        ],
        "steps": [_step(step, port) for step in plan.steps],
        "shaders": plan.shaders,
    }


def encode_whole(plan: Plan) -> Json:
    """The same form, with all that a page has no use for. Weights keep their keys."""
    tables = ("inputs", "outputs", "guards", "checks", "buffers")
    return {
        **{name: list(map(vars, getattr(plan, name))) for name in tables},
        "steps": [_step(step, vars, is_whole=True) for step in plan.steps],
        "shaders": plan.shaders,
        "templates": plan.templates,
    }


def compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def _check(check: Check | RangeCheck) -> Json:
    if isinstance(check, RangeCheck):
        # A page has one plan to fall back on, whichever products are concerned.
        return {"range": bool(check.products)}
    return vars(check) | ({"complaint": check.complaint(0, {})} if check.size is None else {})


def _step(step: Step, port: Callable[[Port], Json], is_whole: bool = False) -> Json:
    fields = {"op": type(step).__name__.lower(), **vars(step)}
    match step:
        case Dispatch() if is_whole:
            return fields | {"work": vars(step.work)}
        case Dispatch():
            work = {name: value for name, value in vars(step.work).items() if name != "principal"}
            if isinstance(step, webgl.Host):
                fields |= {"operands": list(map(port, step.operands)), "result": port(step.result)}
            if isinstance(step, webgl.Check):
                fields |= _check(Check(step.sources[0], step.size))
            return fields | {"sources": step.main_source_first, "work": work}
        case Read():
            return fields | {"guards": [vars(guard) for guard in step.guards]}
        case If():
            return fields | {side: [_step(x, port, is_whole) for x in fields[side]] for side in ("then", "otherwise")}
        case Loop():
            if not is_whole:
                del fields["is_counted"]
            return fields | {part: [_step(x, port, is_whole) for x in fields[part]] for part in ("body", "stacks")}
    return fields
