"""What kind of value each field of a model.json holds. It is checked only once reading has failed, to say why."""

from collections.abc import Iterator
from typing import Any

from anygpu.errors import quoted

# A dict describes an object, where "*" stands for any key. A list describes each item of one.
_INTEGER, _NUMBER = "an integer", "a number"
_KINDS: dict[Any, str] = {dict: "an object", list: "a list", str: "a string"}
_SHAPE = {"dim": [{"size": _INTEGER}]}
_VALUES = {"i": _INTEGER, "f": _NUMBER, "s": (str, list), "type": (str, int), "shape": _SHAPE, "func": {"name": str}}
_ATTRIBUTE = {**_VALUES, "list": {"b": list, **{kind: [value] for kind, value in _VALUES.items()}}}
_NODES = [{"name": str, "op": str, "input": [str], "attr": {"*": _ATTRIBUTE}}]
_ARGUMENTS = [{"name": str}]
_FUNCTION = {
    "signature": {"name": str, "inputArg": _ARGUMENTS, "outputArg": _ARGUMENTS},
    "nodeDef": _NODES,
    "ret": {"*": str},
}
_TENSORS = {"*": {"name": str, "dtype": (str, int), "tensorShape": _SHAPE}}
_SIGNATURE = {"inputs": _TENSORS, "outputs": _TENSORS}
_WEIGHT = {"name": str, "dtype": str, "shape": list, "quantization": {"dtype": str, "scale": _NUMBER, "min": _NUMBER}}
_LAYER: dict[str, Any] = {"class_name": str, "name": str, "inbound_nodes": [(list, dict)]}
_LAYER["config"] = {"layers": [_LAYER], "cells": [_LAYER], "layer": _LAYER, "backward_layer": _LAYER, "cell": _LAYER}
_DOCUMENT = {
    "modelTopology": {"node": _NODES, "library": {"function": [_FUNCTION]}, "model_config": _LAYER, **_LAYER},
    "weightsManifest": [{"paths": [str], "weights": [_WEIGHT]}],
    "signature": _SIGNATURE,
    "userDefinedMetadata": {"signature": _SIGNATURE},
}


def first_fault(document: object) -> str | None:
    """Writers put null for what they leave out, so a null is blamed only if nothing else is wrong."""
    faults = sorted(_faults(document, _DOCUMENT, ""), key=lambda fault: fault[2] is None)
    return f"{quoted(faults[0][0][1:])} should be {faults[0][1]}" if faults else None


def _faults(value: Any, layout: Any, path: str) -> Iterator[tuple[str, str, object]]:
    if layout in (_INTEGER, _NUMBER):
        try:
            (int if layout == _INTEGER else float)(value)
        except (OverflowError, TypeError, ValueError):
            yield path, layout, value
        return
    kinds = (type(layout),) if isinstance(layout, dict | list) else layout if isinstance(layout, tuple) else (layout,)
    if not isinstance(value, kinds):
        yield path, _KINDS[kinds[0]], value
    elif isinstance(layout, list):
        for place, item in enumerate(value):
            yield from _faults(item, layout[0], f"{path}[{place}]")
    elif isinstance(layout, dict):
        for key, item in value.items():
            if (inner := layout.get(key, layout.get("*"))) is not None:
                yield from _faults(item, inner, f"{path}.{key}")
