"""Gives each layer of a config its function, its settings and its weights, and says what anygpu lacks."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias, get_args

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.tfjs.layers.kinds import CELLS, LAYERS, OPERATIONS
from anygpu.frontends.tfjs.layers.kinds.activations import activation_named, linear
from anygpu.frontends.tfjs.layers.kinds.recurrent import Cell
from anygpu.frontends.tfjs.layers.registry import SUPPLIED, Activation, Kind, Writer
from anygpu.frontends.tfjs.layers.sequences import Direction, MergeMode
from anygpu.frontends.tfjs.layers.topology import MODELS, LayerDef, Topology, topology_of
from anygpu.frontends.tfjs.layers.weights import LayerWeights, Place
from anygpu.graph import ir
from anygpu.graph.dtypes import FLOAT32

RECURRENT = ("RNN", *(name.removesuffix("Cell") for name in CELLS))
# The layers that hold others, or that have no function.
STRUCTURAL = (*MODELS, *RECURRENT, "InputLayer", "Bidirectional", "TimeDistributed", "StackedRNNCells", "TFOpLambda")

# The setting that says whether a layer has a weight.
_SWITCHES = {"bias": "use_bias", "gamma": "scale", "beta": "center"}
_DIRECTION = [field.name for field in fields(Direction) if field.type is bool]


@dataclass(frozen=True)
class Plain:
    kind: Kind
    keywords: Mapping[str, Any]


@dataclass(frozen=True)
class Recurrent:
    sides: Sequence[Direction]
    merge_mode: MergeMode | None = None


@dataclass(frozen=True)
class Distributed:
    inner: "Bound"


@dataclass(frozen=True)
class Nested:
    topology: Topology
    layers: Mapping[str, "Bound"]


@dataclass(frozen=True)
class Lacking:
    """It keeps the model from running only if a wanted output needs it."""

    what: str


Bound: TypeAlias = Plain | Recurrent | Distributed | Nested | Lacking


class Binder:
    def __init__(self, weights: LayerWeights, writer: Writer) -> None:
        self._weights, self._writer, self._layers = weights, writer, 0

    def bound(self, layer: LayerDef, place: Place) -> Bound:
        self._layers += 1
        limits.require_nodes(self._layers)
        limits.require_nesting(len(place.scopes) + len(place.names))
        if layer.class_name in MODELS:
            return self._nested(layer, place)
        if layer.class_name == "TimeDistributed":
            inner = LayerDef.of(layer.config["layer"])
            return Distributed(self.bound(inner, replace(place.inside("layer"), names=(*place.names, inner.name))))
        try:
            with _naming(layer):
                return self._single(layer, place)
        except UnsupportedError as lack:
            return Lacking(str(lack))

    def _nested(self, model: LayerDef, place: Place) -> Nested:
        topology, layers = topology_of(model, self._writer), {}
        counts: Counter[str] = Counter()
        for name, layer in topology.layers.items():
            if (kind := layer.class_name) != "InputLayer":
                layers[name] = self.bound(layer, self._weights.member(place, kind, counts[kind], name))
            counts[kind] += 1
        return Nested(topology, layers)

    def _single(self, layer: LayerDef, place: Place) -> Bound:
        name, settings = layer.class_name, dict(layer.settings)
        if name == "Bidirectional":
            return self._bidirectional(layer, place)
        if name in RECURRENT:
            return Recurrent([self._direction(layer, place)])
        if name == "TFOpLambda":
            if (kind := OPERATIONS.find(function := str(settings.pop("function")))) is None:
                raise UnsupportedError(f"function {quoted(function)}")
        else:
            # An operation of Keras 3 may have a layer's name. It takes its tensors one by one, and the layer in a list.
            is_operation = any(len(call.arguments) > 1 for call in layer.calls)
            kind = (OPERATIONS.find(name) if is_operation else None) or LAYERS.find(name) or OPERATIONS.find(name)
            if kind is None:
                raise UnsupportedError(f"layer {quoted(name)}")
        return Plain(kind, self._keywords(name, kind, settings, place))

    def _keywords(self, name: str, kind: Kind, config: Mapping[str, Any], place: Place) -> dict[str, Any]:
        switches = {role: _SWITCHES.get(role.rpartition("__")[2]) for role in kind.weights}
        policy = config.get("dtype")
        if "_from_" in (policy := str(policy["config"].get("name") if isinstance(policy, dict) else policy)):
            raise UnsupportedError(f"{name} with dtype {quoted(policy)}")
        try:
            keywords = kind.settings({key: x for key, x in config.items() if key not in switches.values()})
        except UnsupportedError as lack:
            raise UnsupportedError(f"{name} with {lack}") from None
        for key, value in keywords.items():
            if key in kind.weights and value is not None:
                keywords[key] = ir.constant(value, FLOAT32)
            elif kind.attributes[key] == Activation:
                keywords[key] = self._activation(value)
        stored = [
            x for x, switch in switches.items() if keywords.get(x) is None and config.get(switch or "") is not False
        ]
        keywords |= self._weights.read(place, stored)
        supplied = {"writer": self._writer, "rank": kind.rank}
        return keywords | {key: value for key, value in supplied.items() if key in kind.attributes}

    def _activation(self, given: Any) -> Activation:
        """A name, a function with its name, or a layer without weights."""
        if isinstance(given, dict) and isinstance(given["config"], dict):
            layer = LayerDef.of(given)
            if (kind := LAYERS.find(layer.class_name)) is None or kind.weights or not kind.keeps_mask:
                raise UnsupportedError(f"activation {quoted(layer.class_name)}")
            return functools.partial(kind.function, **self._keywords(layer.class_name, kind, layer.settings, Place()))
        name = given["config"] if isinstance(given, dict) else given
        if (function := linear if name is None else activation_named(name, self._writer)) is None:
            raise UnsupportedError(f"activation {quoted(name)}")
        return function

    def _bidirectional(self, layer: LayerDef, place: Place) -> Recurrent:
        config = layer.config
        if (merge_mode := config.get("merge_mode", "concat")) not in (None, *get_args(MergeMode)):
            raise UnsupportedError(f"Bidirectional with merge_mode {quoted(merge_mode)}")
        sides = []
        for side, is_forward in (("forward_layer", True), ("backward_layer", False)):
            inner = LayerDef.of(config.get(side) or config["layer"])
            if inner.class_name not in RECURRENT:
                raise UnsupportedError(f"Bidirectional around layer {quoted(inner.class_name)}")
            own = self._direction(inner, replace(place.inside(side), is_forward=is_forward))
            is_turned = not is_forward and not config.get(side)
            own = replace(own, go_backwards=own.go_backwards != is_turned, zero_output_for_mask=own.return_sequences)
            sides.append(replace(own, name=f"{own.name} {side}"))
        return Recurrent(sides, merge_mode)

    def _direction(self, layer: LayerDef, place: Place) -> Direction:
        config, place = dict(layer.settings), place.inside("cell")
        options: dict[str, Any] = {name: bool(config.pop(name, False)) for name in _DIRECTION}
        if layer.class_name != "RNN":
            cells = [self._cell(f"{layer.class_name}Cell", config, place)]
        elif lacks := [name for name in ("time_major", "num_constants") if config.get(name)]:
            raise UnsupportedError(f"RNN with setting {quoted(lacks[0])}")
        elif (cell := LayerDef.of(config["cell"])).class_name != "StackedRNNCells":
            cells = [self._cell(cell.class_name, cell.settings, place)]
        else:
            cells, counts = [], Counter[str]()
            for depth, inner in enumerate(map(LayerDef.of, cell.config["cells"])):
                folder = place.inside("cells", f"{inner.class_name}{counts[inner.class_name] or ''}")
                cells.append(self._cell(inner.class_name, inner.settings, replace(folder, depth=depth)))
                counts[inner.class_name] += 1
        if not cells:
            raise ModelError("it has no cell.")
        return Direction("/".join((*place.scopes, *place.names)), cells, **options)

    def _cell(self, name: str, config: Mapping[str, Any], place: Place) -> Callable[[], Cell]:
        if (kind := CELLS.find(name)) is None:
            raise UnsupportedError(f"cell {quoted(name)}")
        # A convolutional cell repeats its filters as units, and a layer of TensorFlow.js may repeat its own cell.
        config = {key: x for key, x in config.items() if key != "cell" and (key != "units" or "filters" not in config)}
        keywords = self._keywords(name.removesuffix("Cell"), kind, config, place)
        if missing := kind.missing(*keywords, *SUPPLIED):
            raise ModelError(f"it lacks the setting {quoted(missing)}.")
        return functools.partial(kind.function, **keywords)


@contextlib.contextmanager
def _naming(layer: LayerDef) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise type(error)(f"{layer}: {error}") from error
