"""A model's config as layers, and the calls that join them. Every writer's way to spell a call ends here."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygpu.errors import ModelError, quoted
from anygpu.frontends.tfjs.layers.registry import Writer

MODELS = ("Sequential", "Functional", "Model")
# What Keras 2 puts for the layer of a first argument that is a number.
_CONSTANT = "_CONSTANT_VALUE"

Config = Mapping[str, Any]


class Port(NamedTuple):
    """One result of one call of a layer."""

    layer: str
    call: int
    place: int


SEQUENTIAL_INPUT = Port("", 0, 0)


class Call(NamedTuple):
    """Tensors are Ports. They may be in lists."""

    arguments: list[Any]
    keywords: dict[str, Any]

    def ports(self) -> list[Port]:
        return [x for x in leaves([*self.arguments, *self.keywords.values()]) if isinstance(x, Port)]


@dataclass(frozen=True)
class LayerDef:
    name: str
    class_name: str
    config: Config
    calls: Sequence[Call] = ()

    @classmethod
    def of(cls, entry: Config, calls: Sequence[Call] = ()) -> "LayerDef":
        class_name, config = entry["class_name"], entry["config"]
        # The oldest Sequentials are only the list of their layers.
        config = {"layers": config} if isinstance(config, list) else config
        # TensorFlow.js reads its own spelling too, as in "batchInputShape", and people mend files with it.
        config = {re.sub("(?<=[a-z])[A-Z]", r"_\g<0>", key).lower(): value for key, value in config.items()}
        name = entry.get("name") or config.get("name") or class_name.lower()
        if not isinstance(name, str) or not isinstance(class_name, str):
            raise ModelError(f"a layer has the name {quoted(name)} and the class {quoted(class_name)}.")
        return cls(name, class_name, config, calls)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return {name: plain(value) for name, value in self.config.items()}

    def __str__(self) -> str:
        return f"layer {quoted(self.name)} ({shown(self.class_name)})"


def shown(class_name: str) -> str:
    return class_name if class_name.isidentifier() else quoted(class_name)


@dataclass(frozen=True)
class Topology:
    """`inputs` and `outputs` have their keys, if the model takes or gives a dict. A Sequential's input has no layer."""

    layers: dict[str, LayerDef]
    inputs: list[tuple[str | None, Port]]
    outputs: list[tuple[str | None, Port]]


def topology_of(model: LayerDef, writer: Writer) -> Topology:
    entries = model.config["layers"]
    if model.class_name == "Sequential":
        layers, last = [], SEQUENTIAL_INPUT
        for entry in entries:
            if entry["class_name"] != "InputLayer":
                layers.append(LayerDef.of(entry, [Call([last], {})]))
                last = Port(layers[-1].name, 0, 0)
        return Topology(_by_name(layers), [(None, SEQUENTIAL_INPUT)], [(None, last)])

    layers = [LayerDef.of(entry, [_call(node) for node in entry["inbound_nodes"]]) for entry in entries]
    inputs, outputs = (list(_ends(model.config[side])) for side in ("input_layers", "output_layers"))
    numbers = _Numbers(_by_name(layers), [port for _, port in outputs], writer)
    layers = [LayerDef(x.name, x.class_name, x.config, [numbers.of_call(call) for call in x.calls]) for x in layers]
    return Topology(_by_name(layers), inputs, [(key, numbers.of_port(port, True)) for key, port in outputs])


class _Numbers:
    """Counts each layer's calls from 0. Some writers count a model's own making as its first call, in some places."""

    def __init__(self, layers: Mapping[str, LayerDef], outputs: Sequence[Port], writer: Writer) -> None:
        self._layers, self._is_keras_3 = layers, writer.is_keras_3
        self._used: dict[str, set[int]] = {}
        inner = [port for layer in layers.values() for call in layer.calls for port in call.ports()]
        for port in inner if writer.is_keras_3 else (*inner, *outputs):
            self._used.setdefault(port.layer, set()).add(port.call)

    def of_port(self, port: Port, is_output: bool = False) -> Port:
        if (layer := self._layers.get(port.layer)) is None:
            raise ModelError(f"a layer reads from {quoted(port.layer)}, which is not in the model.")
        if self._is_keras_3 and len(layer.calls) == 1:
            return port._replace(call=0)
        if layer.class_name not in MODELS:
            return port
        if self._is_keras_3 and is_output:
            return port._replace(call=port.call - (layer.class_name != "Sequential"))
        return port._replace(call=port.call - (max(self._used[port.layer]) == len(layer.calls)))

    def of_call(self, call: Call) -> Call:
        def renumbered(x: Any) -> Any:
            return self.of_port(x) if isinstance(x, Port) else list(map(renumbered, x)) if isinstance(x, list) else x

        return Call(renumbered(call.arguments), {name: renumbered(x) for name, x in call.keywords.items()})


def leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list) else [value]


def plain(value: Any) -> Any:
    """Without the wrappers that Keras puts around tuples, arrays and tensors."""
    if isinstance(value, list):
        return list(map(plain, value))
    if not isinstance(value, dict):
        return value
    match value.get("class_name") or value.get("type"):
        case "__keras_tensor__":
            return _port(value["config"]["keras_history"])
        case "__tuple__" | "__numpy__" | "__tensor__" | "TensorShape" | "ndarray":
            inner = value.get("config", value)
            return plain(inner["items"] if "items" in inner else inner["value"])
    return value


def _by_name(layers: Sequence[LayerDef]) -> dict[str, LayerDef]:
    if twice := [name for name, count in Counter(layer.name for layer in layers).items() if count > 1]:
        raise ModelError(f"two layers of one model are named {quoted(twice[0])}.")
    return {layer.name: layer for layer in layers}


def _is_port(value: Any) -> bool:
    return isinstance(value, list) and len(value) in (3, 4) and list(map(type, value[:3])) == [str, int, int]


def _port(value: Any) -> Port:
    if not _is_port(value):
        raise ModelError(f"{quoted(value)} should be a layer's name, the number of a call, and that of a result.")
    return Port(*value[:3])


def _ends(value: Any, key: str | None = None) -> Iterator[tuple[str | None, Port]]:
    """Keras passes the entries of a dict in the order of their keys."""
    value = plain(value)
    if isinstance(value, dict):
        for name in sorted(value):
            yield from _ends(value[name], name)
    elif isinstance(value, list) and not _is_port(value):
        for item in value:
            yield from _ends(item, key if len(value) == 1 else None)
    else:
        yield key, _port(value)


def _call(node: Any) -> Call:
    """Keras 3 has arguments and keywords. The others list the first argument's tensors, each with all the keywords."""
    if isinstance(node, dict) and "args" in node:
        return Call(_argument(node["args"]), {name: _argument(x) for name, x in node["kwargs"].items()})
    keywords: dict[str, Any] = {}

    def first(value: Any) -> Any:
        if isinstance(value, dict):
            return [first(value[name]) for name in sorted(value)]
        if isinstance(value, list) and not (value and isinstance(value[0], str)):
            return list(map(first, value))
        keywords.update(value[3] if len(value) > 3 else {})
        return value[2] if value[0] == _CONSTANT else _port(value)

    def keyword(value: Any) -> Any:
        return _port(value) if _is_port(value) else list(map(keyword, value)) if isinstance(value, list) else value

    return Call([first(node)], {name: keyword(plain(x)) for name, x in keywords.items()})


def _argument(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, dict) and "class_name" not in value:
        return [_argument(value[name]) for name in sorted(value)]
    return list(map(_argument, value)) if isinstance(value, list) else value
