"""An export's plan files: encoded plans, with what a page needs to check inputs and to word its errors."""

from collections.abc import Mapping, Sequence

import numpy as np

from anygpu.compiler import Compiled
from anygpu.export.ports import array_name, output_arrays, own_shaders, picture_rules
from anygpu.export.subject import Exported
from anygpu.graph.dtypes import Array, widened
from anygpu.graph.ir.noise import is_noise
from anygpu.graph.names import plain_name
from anygpu.plan import Guard, Plan, Port, Size
from anygpu.plan.encoding import Json, Weights, encode
from anygpu.version import __version__

FORMAT, VERSION = "anygpu-export", 3

_SIGNS = {"sum": " + ", "product": " * ", "quotient": " // ", "remainder": " % "}
_RELATIONS = {"zero": "==", "nonzero": "!=", "nonnegative": ">="}


def plan_documents(
    subject: Exported, variants: Sequence[Compiled], weights: Weights, backend: str, others: Sequence[Compiled] = ()
) -> list[Json]:
    """A document for each plan. The first also describes the model. Outputs get the arrays that serve `others` too."""
    arrays = output_arrays(port for compiled in (*variants, *others) for port in compiled.plan.outputs)
    names = _size_names(subject, variants[0].plan)
    documents = [encoded_plan(x, weights, _size_names(subject, x.plan), arrays) for x in variants]
    state = state_entries(subject.source.state, weights)
    taken = {*subject.shown, *subject.outputs.values(), *subject.source.state}
    for entry in (*state, *(port for plan in documents for port in (*plan["inputs"], *plan["outputs"]))):
        entry["name"] = plain_name(entry["name"], taken)
    source, inputs = subject.source, _public_inputs(subject, variants, names)
    model = {
        "title": subject.title,
        "anygpu": __version__,
        "inputs": inputs,
        "outputs": [{**x, "array": arrays[x["port"]]} for x in _public_outputs(subject, variants, names)],
        "aliases": list(source.aliases.items()),
        "unused": [info.name for info in source.unused_inputs],
        "angles": list(subject.angles.items()),
        "state": state,
        "shaders": own_shaders(inputs, backend),
        "weights": weights.sizes,
    }
    return headed(model, documents, backend)


def headed(model: Json, plans: Sequence[Json], backend: str) -> list[Json]:
    documents = {"model": model, **plans[0]}, *plans[1:]
    return [{"format": FORMAT, "version": VERSION, "backend": backend, **document} for document in documents]


def state_entries(state: Mapping[str, Array], weights: Weights) -> list[Json]:
    """What a model keeps between runs starts as a copy of a weight."""
    entries = []
    for name, array in state.items():
        words = np.asarray(array, widened(array.dtype), order="C")
        number = weights.number(("state", name), words.nbytes, words.copy)
        noise = {"count": int(array[0])} if is_noise(name) else {}
        entries.append({"name": name, "shape": array.shape, "weight": number, **noise})
    return entries


def _size_names(subject: Exported, plan: Plan) -> dict[str, str]:
    """Each input symbol under the model's name for it."""
    declared = {info.name: info.shape for info in subject.source.inputs}
    names: dict[str, str] = {}
    for port in plan.inputs:
        for axis, size in enumerate(port.shape):
            given = (declared.get(port.name) or ["?"] * len(port.shape))[axis]
            if isinstance(size, str):
                names.setdefault(size, given if isinstance(given, str) and given != "?" else f"{port.name}[{axis}]")
    return names


def _public_inputs(subject: Exported, variants: Sequence[Compiled], names: Mapping[str, str]) -> list[Json]:
    ports = {port.name: port for port in variants[0].plan.inputs}
    described = []
    for name, x in subject.shown.items():
        dtype, shape = x.dtype.name, _shown([ports[name].shape if name in ports else x.shape], names)
        forms = {"array": array_name(dtype), "picture": picture_rules(dtype, shape)}
        described.append({"name": name, "dtype": dtype, "shape": shape, **forms})
    return described


def _public_outputs(subject: Exported, variants: Sequence[Compiled], names: Mapping[str, str]) -> list[Json]:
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


def encoded_plan(compiled: Compiled, weights: Weights, names: Mapping[str, str], arrays: Mapping[str, str]) -> Json:
    document = encode(compiled.plan, compiled.weights, weights, _port)
    for port in document["outputs"]:
        if port["array"] != arrays.get(port["name"], port["array"]):
            port["wider"] = arrays[port["name"]]
    for encoded, guard in zip(document["guards"], compiled.plan.guards):
        encoded["text"] = _guard_text(guard, names)
    return document


def _port(port: Port) -> Json:
    return vars(port) | {"array": array_name(port.dtype, port.stored)}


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
