"""Plans as JSON, and weights as shards. js/formats.d.ts describes both."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu import plan as steps
from anygpu.compiler import Compiled
from anygpu.export.ports import array_name, output_arrays, own_shaders, picture_rules
from anygpu.export.subject import Exported
from anygpu.graph.dtypes import Array, widened
from anygpu.graph.ir.noise import is_noise
from anygpu.plan import Guard, Plan, Size
from anygpu.plan.webgl import Check, Host
from anygpu.version import __version__

FORMAT, VERSION = "anygpu-export", 2

# Small enough for a browser's cache to keep, and for several to download side by side.
SHARD_BYTES = 4 << 20

_SIGNS = {"sum": " + ", "product": " * ", "quotient": " // ", "remainder": " % "}
_RELATIONS = {"zero": "==", "nonzero": "!=", "nonnegative": ">="}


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


def encode(
    subject: Exported, variants: Sequence[Compiled], weights: Weights, backend: str, others: Sequence[Compiled] = ()
) -> list[dict[str, Any]]:
    """A document for each plan. The first also describes the model. Outputs get the arrays that serve `others` too."""
    arrays = output_arrays(port for compiled in (*variants, *others) for port in compiled.plan.outputs)
    names = size_names(subject, variants[0].plan)
    documents = [_plan(compiled, weights, size_names(subject, compiled.plan), arrays) for compiled in variants]
    state = []
    for name, array in subject.source.state.items():
        words = np.asarray(array, widened(array.dtype), order="C")
        number = weights.number(("state", name), words.nbytes, words.copy)
        noise = {"count": int(array[0])} if is_noise(name) else {}
        state.append({"name": name, "shape": array.shape, "weight": number, **noise})
    source, inputs = subject.source, public_inputs(subject, variants, names)
    model = {
        "title": subject.title,
        "anygpu": __version__,
        "inputs": inputs,
        "outputs": [{**x, "array": arrays[x["port"]]} for x in public_outputs(subject, variants, names)],
        "aliases": list(source.aliases.items()),
        "unused": [info.name for info in source.unused_inputs],
        "angles": list(subject.angles.items()),
        "state": state,
        "shaders": own_shaders(inputs, backend),
        "weights": weights.sizes,
    }
    documents[0] = {"model": model, **documents[0]}
    return [{"format": FORMAT, "version": VERSION, "backend": backend, **document} for document in documents]


def compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def size_names(subject: Exported, plan: Plan) -> dict[str, str]:
    """Each input symbol under the model's name for it."""
    declared = {info.name: info.shape for info in subject.source.inputs}
    names: dict[str, str] = {}
    for port in plan.inputs:
        for axis, size in enumerate(port.shape):
            given = (declared.get(port.name) or ["?"] * len(port.shape))[axis]
            if isinstance(size, str):
                names.setdefault(size, given if isinstance(given, str) and given != "?" else f"{port.name}[{axis}]")
    return names


def public_inputs(subject: Exported, variants: Sequence[Compiled], names: Mapping[str, str]) -> list[dict[str, Any]]:
    ports = {port.name: port for port in variants[0].plan.inputs}
    described = []
    for name, x in subject.shown.items():
        dtype, shape = x.dtype.name, _shown([ports[name].shape if name in ports else x.shape], names)
        forms = {"array": array_name(dtype), "picture": picture_rules(dtype, shape)}
        described.append({"name": name, "dtype": dtype, "shape": shape, **forms})
    return described


def public_outputs(subject: Exported, variants: Sequence[Compiled], names: Mapping[str, str]) -> list[dict[str, Any]]:
    described = []
    for name, own in subject.outputs.items():
        ports = [port for compiled in variants for port in compiled.plan.outputs if port.name == own]
        shape = _shown([port.shape for port in ports], names)
        described.append({"name": name, "port": own, "dtype": ports[0].dtype, "shape": shape})
    return described


def _shown(shapes: Sequence[Sequence[Size]], names: Mapping[str, str]) -> list[int | str]:
    """A size that plans disagree on, or that takes a formula, is "?"."""
    sizes = [set(sizes) if len(set(sizes)) == 1 else {"?"} for sizes in zip(*shapes)]
    return [size if isinstance(size, int) else names.get(str(size), "?") for (size,) in sizes]


def _plan(compiled: Compiled, weights: Weights, names: Mapping[str, str], arrays: Mapping[str, str]) -> dict[str, Any]:
    plan = compiled.plan
    buffers: list[dict[str, Any]] = []
    for buffer in plan.buffers:
        if buffer.role == "weight":
            size = steps.resolve(buffer.bytes, {})
            buffers.append(
                {"role": "weight", "weight": weights.number(buffer.name, size, compiled.weights[buffer.name])}
            )
        else:
            buffers.append(dict(vars(buffer)))
    return {
        "inputs": list(map(_port, plan.inputs)),
        "outputs": [_port(port, arrays[port.name]) for port in plan.outputs],
        "guards": [{**vars(guard), "text": _guard_text(guard, names)} for guard in plan.guards],
        "checks": [_check(check.source, check.size) for check in plan.checks],
        "buffers": buffers,
        "steps": list(map(_step, plan.steps)),
        "shaders": plan.shaders,
    }


def _port(port: steps.Port, wanted: str | None = None) -> dict[str, Any]:
    array = array_name(port.dtype, port.stored)
    return {**vars(port), "array": array} | ({} if wanted in (None, array) else {"wider": wanted})


def _check(source: str, size: Size | None) -> dict[str, Any]:
    complaint = {"complaint": steps.Check(source, size).complaint(0, {})} if size is None else {}
    return {"source": source, "size": size, **complaint}


def _step(step: steps.Step) -> dict[str, Any]:
    fields = {"op": type(step).__name__.lower(), **vars(step)}
    match step:
        case steps.Dispatch():
            work = {name: value for name, value in vars(step.work).items() if name != "principal"}
            if isinstance(step, Host):
                fields |= {"operands": list(map(_port, step.operands)), "result": _port(step.result)}
            if isinstance(step, Check):
                fields |= _check(step.sources[0], step.size)
            return fields | {"sources": step.main_source_first, "work": work}
        case steps.Read():
            return fields | {"guards": [vars(guard) for guard in step.guards]}
        case steps.If():
            return fields | {"then": list(map(_step, step.then)), "otherwise": list(map(_step, step.otherwise))}
        case steps.Loop():
            del fields["is_counted"]
            return fields | {"body": list(map(_step, step.body))}
    return fields


def _guard_text(guard: Guard, names: Mapping[str, str]) -> str:
    """With negative terms moved to the right, as in "512 >= length"."""
    terms = guard.size[1:] if isinstance(guard.size, tuple) and guard.size[0] == "sum" else (guard.size,)
    sides: tuple[list[str], list[str]] = [], []
    for term in terms:
        factors = list(term[1:]) if isinstance(term, tuple) and term[0] == "product" else [term]
        factor = factors.pop(0) if isinstance(factors[0], int) else 1
        shown = [str(abs(factor))] * (abs(factor) != 1 or not factors) + [_size_text(x, names) for x in factors]
        sides[factor < 0].append(" * ".join(shown))
    return f" {_RELATIONS[guard.relation]} ".join(" + ".join(side) or "0" for side in sides)


def _size_text(size: Size, names: Mapping[str, str]) -> str:
    if not isinstance(size, tuple):
        return names.get(size, size) if isinstance(size, str) else str(size)
    operands = [_size_text(operand, names) for operand in size[1:]]
    return f"({_SIGNS[size[0]].join(operands)})" if size[0] in _SIGNS else f"{size[0]}({', '.join(operands)})"
