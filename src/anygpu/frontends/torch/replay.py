"""A stored graph as a module, which calls ATen's operators and arithmetic on sizes, and nothing else."""

import builtins
import functools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from anygpu import limits
from anygpu.errors import UnsupportedError, printable
from anygpu.frontends.reading import first_few
from anygpu.frontends.torch.scalars import function_named

Json: TypeAlias = Mapping[str, Any]

# The schema's numbers.
_DTYPE_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"
_LATER_NAMES = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint32 uint64"
DTYPES = {
    number: getattr(torch, name)
    for first, listed in ((1, _DTYPE_NAMES), (28, _LATER_NAMES))
    for number, name in enumerate(listed.split(), first)
}
_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d, 4: torch.preserve_format}
_STRIDED, _KEYWORD = 7, 2

_MODULES = {"_operator": operator, "math": math, "torch": torch, "builtins": builtins}
_CONTROL = ("cond", "while_loop", "map_impl", "scan")
_CHECKS = re.compile(r"_assert_\w+|sym_constrain_range\w*")
_LISTS = {"as_tensors": "as_tensor", "as_sym_ints": "as_sym_int", "as_sym_floats": "as_sym_float"}
_LISTS |= {
    "as_sym_bools": "as_sym_bool",
    "as_optional_tensors": "as_optional_tensor",
    "as_nested_tensors": "as_tensors",
}
_PLAIN = re.compile(r"as_(?:(?:int|bool|string)s?|int_lists)")


def only(union: Json) -> tuple[str, Any]:
    ((kind, value),) = union.items()
    return kind, value


class StoredModule(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, stored: Json, weights: Mapping[str, Any]) -> None:
        super().__init__()
        self._graph, self._signature = stored["graph"], stored["signature"]
        # Each weight's attribute, by its path in the original. PyTorch writes those into source code.
        self._attributes: dict[str, str] = {}
        for path, tensor in weights.items():
            name = re.sub(r"[^A-Za-z0-9]", "_", path)[:200]
            is_free = re.fullmatch(r"[A-Za-z]\w*_\w+", name) and not hasattr(self, name)
            self._attributes[path] = name if is_free else f"weight{len(self._attributes)}"
            self.register_buffer(self._attributes[path], tensor.detach())

    def forward(self, *flat_args: Any) -> list[Any]:
        given, values, inputs = iter(flat_args), [], {}
        for kind, spec in map(only, self._signature["input_specs"]):
            if kind not in ("user_input", "constant_input", "parameter", "buffer", "tensor_constant"):
                raise UnsupportedError(f"the program has an input of the kind {kind}.")
            values.append(next(given) if kind.endswith("_input") else self._weight(spec[f"{kind}_name"]))
            if kind == "user_input":
                inputs[only(spec["arg"])[1].get("name")] = values[-1]
        results = list(zip(map(only, self._signature["output_specs"]), _run(self._graph, *values), strict=True))
        # A program that was saved after its decomposition gives the new values of what it changes.
        changed = [(kind, spec, result.clone()) for (kind, spec), result in results if kind.endswith("_mutation")]
        own = [result for (kind, _), result in results if kind == "user_output"]
        own = [x.clone() if changed and isinstance(x, torch.Tensor) else x for x in own]
        for kind, spec, result in changed:
            name = spec[f"{kind.removesuffix('_mutation')}_name"]
            (inputs[name] if kind == "user_input_mutation" else self._weight(name)).copy_(result)
        return own

    def _weight(self, path: str) -> Any:
        return getattr(self, self._attributes[path])


def require_known(graph: Json) -> None:
    unknown = defaultdict(list)
    for count, node in enumerate(_nodes(graph, 0)):
        limits.require_nodes(count)
        if _function(node["target"]) is None:
            unknown[node["target"].removeprefix("torch.ops.")].append(node.get("name") or f"node {count}")
    if unknown:
        lines = (f"\n  operator {printable(target)}, in {first_few(nodes)}" for target, nodes in unknown.items())
        raise UnsupportedError(f"the model needs what anygpu does not have:{''.join(lines)}")


def _nodes(graph: Json, depth: int) -> Iterator[Json]:
    limits.require_nesting(depth)
    for node in graph["nodes"]:
        yield node
        for kind, value in (only(given["arg"]) for given in node["inputs"]):
            yield from _nodes(value["graph"], depth + 1) if kind == "as_graph" else ()


@functools.lru_cache(1024)
def _function(target: str) -> Callable[..., Any] | None:
    match target.split("."):
        case ["torch", "ops", "aten", name, overload] if not name.startswith("__") or name.endswith("__"):
            found = getattr(getattr(torch.ops.aten, name, None), overload, None)
            return found if type(found) is type(torch.ops.aten.add.Tensor) and _only_computes(name, found) else None
        case ["torch", "ops", "higher_order", "wrap_with_set_grad_enabled"]:
            return lambda is_enabled, graph, *values: graph(*values)
        case ["torch", "ops", "higher_order", "wrap_with_autocast"]:
            return _with_autocast
        case ["torch", "ops", "higher_order", name] if name in _CONTROL:
            return getattr(torch.ops.higher_order, name)  # type: ignore[no-any-return]
        case [module, name] if module in _MODULES and function_named(name):
            return getattr(_MODULES[module], name, None)
    return None


def _only_computes(name: str, found: Any) -> bool:
    """ATen also has operators that print, and that read and write files."""
    results = [str(result.type) for result in found._schema.returns]
    takes_tensor = any("Tensor" in str(x.type) for x in found._schema.arguments)
    has_result = any("Tensor" in kind for kind in results) or (takes_tensor and (results or "foreach" in name))
    return bool(has_result or _CHECKS.fullmatch(name)) and all(x.name != "filename" for x in found._schema.arguments)


def _with_autocast(
    device: str, dtype: Any, is_enabled: bool, caches: bool, graph: Callable[..., Any], *values: Any
) -> Any:
    """Every tensor is on the CPU here."""
    with torch.autocast("cpu", dtype, is_enabled, caches):
        return graph(*values)


def _run(graph: Json, *given: Any) -> tuple[Any, ...]:
    values: dict[str, Any] = {}
    for formal, value in zip(graph["inputs"], given, strict=True):
        _store(values, *only(formal), value)
    for node in graph["nodes"]:
        function = _function(node["target"])
        assert function is not None
        found = [(x["name"], x.get("kind"), _argument(values, *only(x["arg"]))) for x in node["inputs"]]
        if hasattr(function, "_schema"):
            # Arguments that have their defaults are left out, also between others.
            named = {name: value for name, _, value in found}
            formals = function._schema.arguments
            leading = [named.pop(x.name, x.default_value) for x in formals if not x.kwarg_only]
            result: Any = None if "_assert_tensor_metadata" in node["target"] else function(*leading, **named)
        else:
            result = function(*(value for _, kind, value in found if kind != _KEYWORD))
        outputs = list(map(only, node["outputs"]))
        is_spread = isinstance(result, list | tuple) and [kind for kind, _ in outputs] != ["as_tensors"]
        for output, value in zip(outputs, result if is_spread else [result]):
            _store(values, *output, value)
    results = tuple(_argument(values, *only(output)) for output in graph["outputs"])
    return results[0] if graph.get("is_single_tensor_return") else results


def _store(values: dict[str, Any], kind: str, formal: Any, value: Any) -> None:
    if kind in _LISTS:
        for inner, item in zip(formal, value, strict=True):
            _store(values, _LISTS[kind], inner, item)
    elif isinstance(formal, dict) and (name := formal.get("name", formal.get("as_name"))):
        values[name] = value


def _argument(values: Mapping[str, Any], kind: str, value: Any) -> Any:
    match kind:
        case "as_tensor":
            return values[value["name"]]
        case "as_name":
            return values[value]
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return _argument(values, *only(value))
        case "as_graph":
            return functools.partial(_run, value["graph"])
        case "as_none":
            return None
        case "as_float":
            # Infinities are stored as text.
            return float(value)
        case "as_floats":
            return list(map(float, value))
        case "as_complex":
            return complex(float(value["real"]), float(value["imag"]))
        case "as_scalar_type":
            return DTYPES[value]
        case "as_memory_format":
            return _FORMATS[value]
        case "as_device":
            return torch.device("cpu")
        case "as_layout" if value == _STRIDED:
            return torch.strided
        case _ if kind in _LISTS:
            return [_argument(values, _LISTS[kind], item) for item in value]
        case _ if _PLAIN.fullmatch(kind):
            return value
    raise UnsupportedError(f"the program has an argument of the kind {printable(kind)}.")
