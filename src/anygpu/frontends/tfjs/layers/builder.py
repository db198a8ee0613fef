"""Makes one flat program of a model and the models inside it, with a step for each call of a layer."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anygpu import limits
from anygpu.errors import InputError, LimitError, ModelError, UnsupportedError, quoted
from anygpu.frontends.program import Scope, Step
from anygpu.frontends.tfjs.graph import Edge
from anygpu.frontends.tfjs.layers.binding import Bound, Distributed, Lacking, Nested, Plain, Recurrent
from anygpu.frontends.tfjs.layers.registry import SUPPLIED, Kind, Masked, Writer
from anygpu.frontends.tfjs.layers.sequences import States, recurrent_layer
from anygpu.frontends.tfjs.layers.topology import SEQUENTIAL_INPUT, Call, Port, leaves, shown
from anygpu.graph import Node, ir
from anygpu.graph.dtypes import FLOAT32, INT32

_PREPARING = ("Random", "Resizing", "CenterCrop")

Function = Callable[[list[Any], "Values"], Sequence[Masked]]


class Values(Scope[Edge]):
    """TensorFlow.js gives the `last_mask` that any layer had to all later ones that have none of their own."""

    def __init__(self, states: States) -> None:
        super().__init__()
        self.states = states
        self.last_mask: Node | None = None
        # For each inner model that is being traced, whether there was a last mask when it began.
        self.had_masks: list[bool] = []

    def store(self, step: Step[Edge], results: Sequence[Any]) -> None:
        self.update((Edge(step.name, port), x) for port, x in enumerate(results))

    def __missing__(self, edge: Edge) -> Masked:
        raise ModelError(f"layer {quoted(edge.node)} has no output {edge.port}.")


@dataclass
class Builder:
    """A step has its layer's name. A layer in an inner model, or one that is called again, may need "#1" after it."""

    writer: Writer
    taken: set[str] = field(default_factory=set)
    steps: list[Step[Edge]] = field(default_factory=list)
    # What keeps each step from running.
    lacks: dict[str, str] = field(default_factory=dict)
    # The steps that only hand on the results of an inner model, or regroup its axes.
    helpers: set[str] = field(default_factory=set)
    stateful: set[str] = field(default_factory=set)
    _repeats: dict[str, int] = field(default_factory=dict)

    def model(self, model: Nested, given: Sequence[Edge]) -> list[Edge]:
        topology = model.topology
        if len(given) != len(topology.inputs):
            raise ModelError(f"a model takes {len(topology.inputs)} input(s), but is called on {len(given)}.")
        edges = {port: edge for (_, port), edge in zip(topology.inputs, given)}
        names: dict[tuple[str, int], str] = {}

        def resolved(x: Any) -> Any:
            if isinstance(x, Port):
                return edges.get(x) or Edge(names[x[:2]], x.place)
            return list(map(resolved, x)) if isinstance(x, list) else x

        for port, call in _in_order(model, set(edges)):
            layer, class_name = model.layers[port.layer], topology.layers[port.layer].class_name
            if isinstance(layer, Nested) and call.arguments == [SEQUENTIAL_INPUT]:
                # A Sequential takes over the layers of a model that comes first in it, so masks pass freely.
                results = self.model(layer, given)
                names[port[:2]] = self._helper(port.layer, class_name, results, _unchanged)
                continue
            call = Call(resolved(call.arguments), {name: resolved(x) for name, x in call.keywords.items()})
            names[port[:2]] = self._call(layer, port.layer, class_name, call)
        return [resolved(port) for _, port in topology.outputs]

    def _call(self, layer: Bound, name: str, class_name: str, call: Call) -> str:
        keywords = {key: x for key, x in call.keywords.items() if x is not None and x is not False and key != "name"}
        tensors = [x for x in leaves([*call.arguments, *keywords.values()]) if isinstance(x, Edge)]
        try:
            # Keras 3 saves its preprocessing layers with their default, and overrides that when it predicts.
            if keywords.pop("training", False) and not (self.writer.is_keras_3 and class_name.startswith(_PREPARING)):
                raise UnsupportedError(f"{class_name} called with training=True")
            match layer:
                case Lacking(what):
                    raise UnsupportedError(what)
                case Nested() | Distributed():
                    return self._outer(layer, name, class_name, call.arguments, keywords)
                case Recurrent():
                    inputs, function = self._recurrent(layer, class_name, call.arguments, keywords)
                case Plain():
                    inputs, function = self._plain(layer, class_name, call.arguments, keywords)
        except UnsupportedError as lack:
            if isinstance(lack, LimitError):
                raise
            self.lacks[own := self._add(name, class_name, tensors, lambda values, scope: ())] = str(lack)
            return own
        except ModelError as error:
            raise type(error)(f"layer {quoted(name)}: {error}") from error
        own = self._add(name, class_name, inputs, function)
        if isinstance(layer, Recurrent) and any(side.stateful for side in layer.sides):
            self.stateful.add(own)
        return own

    def _add(self, name: str, class_name: str, inputs: Sequence[Any], function: Function) -> str:
        limits.require_nodes(len(self.steps) + 1)
        own = name
        while own in self.taken:
            self._repeats[name] = self._repeats.get(name, 0) + 1
            own = f"{name}#{self._repeats[name]}"
        self.taken.add(own)
        self.steps.append(Step(own, shown(class_name), inputs, (), function))
        return own

    def _helper(self, name: str, class_name: str, inputs: Sequence[Edge | None], function: Function) -> str:
        self.helpers.add(own := self._add(name, class_name, inputs, function))
        return own

    def _outer(
        self, layer: Nested | Distributed, name: str, class_name: str, arguments: list[Any], keywords: dict[str, Any]
    ) -> str:
        given, masks = _tensors(arguments), leaves(keywords.pop("mask", []))
        _require_none(class_name, keywords)
        for place, mask in enumerate(masks[: len(given)]):
            if isinstance(mask, Edge):
                given[place] = Edge(self._helper(f"{name}/mask", class_name, [given[place], mask], _with_mask))
        if isinstance(layer, Nested) and self.writer.is_tfjs:
            start = self._helper(f"{name}/start", class_name, given, _entering)
            inner_outputs = self.model(layer, [Edge(start, place) for place in range(len(given))])
            return self._helper(name, class_name, inner_outputs, _leaving)
        if isinstance(layer, Nested):
            return self._helper(name, class_name, self.model(layer, given), _unchanged)
        if len(given) != 1:
            raise UnsupportedError(f"{class_name} on {len(given)} tensors")
        frames = Edge(self._helper(f"{name}/frames", class_name, given, _as_batch))
        inner = Edge(self._call(layer.inner, f"{name}/layer", class_name, Call([frames], {})))
        return self._helper(name, class_name, [inner, *given], functools.partial(_as_sequences, self.writer))

    def _recurrent(
        self, layer: Recurrent, class_name: str, arguments: list[Any], keywords: dict[str, Any]
    ) -> tuple[list[Edge | Node | None], Function]:
        mask, initial = leaves(keywords.pop("mask", None))[0], keywords.pop("initial_state", [])
        tensors = _tensors([x for x in leaves([arguments, initial]) if x is not None])
        _require_none(class_name, keywords)

        def function(values: list[Any], scope: Values) -> list[Masked]:
            given, (x, own), *first = values
            mask = self._mask(given.values if given else own, scope)
            # Keras 3 passes a mask on, but gives it to no layer that has initial states as well.
            skips = given is not None or not (first and self.writer.is_keras_3)
            if self.writer.is_tfjs and mask is not None and mask.ndim == 2 and x.ndim > 2 and own is None:
                # TensorFlow.js takes as many steps of it as it needs, from where the layer starts.
                mask = mask[:, mask.shape[1] - x.shape[1] :] if layer.sides[0].go_backwards else mask[:, : x.shape[1]]
            x, *states = (ir.cast(y, FLOAT32) for y in (x, *(state.values for state in first)))
            return recurrent_layer(
                layer.sides, layer.merge_mode, self.writer, Masked(x, mask), skips, states, scope.states
            )

        return [None if mask is None else _tensors([mask])[0], *tensors], function

    def _plain(
        self, layer: Plain, class_name: str, arguments: list[Any], keywords: dict[str, Any]
    ) -> tuple[list[Edge | Node | None], Function]:
        kind = layer.kind
        mask = leaves(keywords.pop("mask", None))[0]
        # A list holds tensors, or else it is one.
        operands = [y for x in arguments for y in (leaves(x) if any(isinstance(z, Edge) for z in leaves(x)) else [x])]
        operands += [keywords.pop(name, None) for name in kind.inputs[len(operands) :]]
        if None in operands[: kind.fewest_inputs] or (len(operands) > len(kind.inputs) and not kind.spec.varargs):
            raise ModelError(
                f"it is called on {len(operands) - operands.count(None)} tensor(s), but takes {', '.join(kind.inputs)}."
            )
        try:
            settings = {**layer.keywords, **kind.settings(keywords)}
        except UnsupportedError as lack:
            raise UnsupportedError(f"{class_name} with {lack}") from None
        if missing := kind.missing(*settings, *SUPPLIED):
            raise ModelError(f"it lacks the setting {quoted(missing)}.")
        inputs = [x if x is None or isinstance(x, Edge) else _constant(x) for x in (mask, *operands)]
        return inputs, functools.partial(self._apply, kind, settings)

    def _apply(self, kind: Kind, settings: Mapping[str, Any], values: list[Any], scope: Values) -> list[Masked]:
        given, *operands = (x if x is None or isinstance(x, Masked) else Masked(x) for x in values)
        masks = [x and x.mask for x in operands]
        mask = given.values if given else masks[0]
        if any(own is not None for own in masks):
            scope.last_mask = masks[0]
        supplied = {"mask": self._mask(mask, scope), "masks": masks}
        tensors = [x and (x.values if kind.keeps_dtype else ir.cast(x.values, FLOAT32)) for x in operands]
        results = kind.function(
            *tensors, **settings, **{key: x for key, x in supplied.items() if key in kind.attributes}
        )
        if isinstance(results, Node):
            return [Masked(results, mask if kind.keeps_mask else None)]
        return [results] if isinstance(results, Masked) else list(results)

    def _mask(self, own: Node | None, scope: Values) -> Node | None:
        if not self.writer.is_tfjs:
            return own
        scope.last_mask = scope.last_mask if own is None else own
        return scope.last_mask


def _in_order(model: Nested, given: set[Port]) -> Iterator[tuple[Port, Call]]:
    """Each call that an output needs, after those that it reads from. TensorFlow.js has the same order."""
    done: set[tuple[str, int]] = set()
    begun: set[tuple[str, int]] = set()
    pending = [(port, False) for _, port in reversed(model.topology.outputs)]
    while pending:
        port, is_ready = pending.pop()
        if port in given or port[:2] in done:
            continue
        layer = model.topology.layers[port.layer]
        if port.layer not in model.layers or not 0 <= port.call < len(layer.calls):
            raise ModelError(f"{layer} has no call {port.call}, and is none of the model's inputs.")
        if is_ready:
            done.add(port[:2])
            yield port, layer.calls[port.call]
        elif port[:2] in begun:
            raise ModelError(f"{layer} depends on its own result.")
        else:
            begun.add(port[:2])
            pending += [(port, True), *((source, False) for source in layer.calls[port.call].ports())]


def _tensors(arguments: list[Any]) -> list[Edge]:
    if not (found := leaves(arguments)) or not all(isinstance(x, Edge) for x in found):
        raise ModelError(f"it is called on {quoted(found)}, but takes tensors.")
    return found


def _require_none(class_name: str, keywords: Mapping[str, Any]) -> None:
    if keywords:
        raise UnsupportedError(f"{class_name} called with {' and '.join(map(quoted, keywords))}")


def _constant(value: Any) -> Node:
    kinds = set(map(type, leaves(value)))
    if not kinds <= {bool, int, float}:
        raise ModelError(f"it is called on {quoted(value)}, which is no tensor.")
    return ir.constant(value, INT32 if float not in kinds else FLOAT32)


def _unchanged(values: list[Masked], scope: Values) -> list[Masked]:
    return values


def _with_mask(values: list[Masked], scope: Values) -> list[Masked]:
    return [Masked(values[0].values, values[1].values)]


def _entering(values: list[Masked], scope: Values) -> list[Masked]:
    scope.last_mask = scope.last_mask if values[0].mask is None else values[0].mask
    scope.had_masks.append(scope.last_mask is not None)
    return values


def _leaving(values: list[Masked], scope: Values) -> list[Masked]:
    """In TensorFlow.js, the first mask of a run does not leave the inner model that made it."""
    if not scope.had_masks.pop():
        scope.last_mask = None
    return [Masked(x.values) for x in values]


def _as_batch(values: list[Masked], scope: Values) -> list[Masked]:
    """Each step of each sequence is a member of one batch."""
    ((x, mask),) = values
    if x.ndim < 3:
        raise InputError(f"shape {x.shape} is no batch of sequences.")
    frames = x.shape[0] * x.shape[1]
    inner = None if mask is None or mask.ndim < 3 else ir.reshape(mask, (frames, *mask.shape[2:]))
    return [Masked(ir.reshape(x, (frames, *x.shape[2:])), inner)]


def _as_sequences(writer: Writer, values: list[Masked], scope: Values) -> list[Masked]:
    """Keras 2 gives the inner layer's mask if that has one, and otherwise keeps a step of which anything is kept."""
    (y, inner), (x, mask) = values
    if inner is not None and not writer.is_keras_3:
        mask = ir.reshape(inner, (*x.shape[:2], *inner.shape[1:]))
    elif mask is not None and mask.ndim > 2 and not writer.is_keras_3:
        mask = ir.reduce("max", mask, range(2, mask.ndim))
    return [Masked(ir.reshape(y, (*x.shape[:2], *y.shape[1:])), None if writer.ends_masks_at_sequences else mask)]
