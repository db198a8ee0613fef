"""Reads a layers model into a Source."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anygpu.errors import Error, ModelError, UnsupportedError, quoted
from anygpu.frontends.program import Program, Step
from anygpu.frontends.reading import FileSource, first_few, output_list, unknown_tensor
from anygpu.frontends.source import TensorInfo
from anygpu.frontends.tfjs.graph import Edge
from anygpu.frontends.tfjs.layers.binding import Binder, Nested
from anygpu.frontends.tfjs.layers.builder import Builder, Values
from anygpu.frontends.tfjs.layers.registry import Masked, Writer
from anygpu.frontends.tfjs.layers.topology import MODELS, LayerDef, plain
from anygpu.frontends.tfjs.layers.weights import LayerWeights, Place
from anygpu.frontends.tfjs.weights import Weights
from anygpu.graph import Node
from anygpu.graph.dtypes import BOOL, FLOAT32, INT32
from anygpu.graph.expr import Dim, Guards, symbol
from anygpu.graph.node import Parameter

_BATCH = "batch"
_USUAL_KERAS_3 = "3.11"
# What an open size is taken to be while the outputs' shapes are worked out.
_TRIAL_SIZE = 256


@dataclass(eq=False, kw_only=True)
class LayersSource(FileSource):
    program: Program[Edge]

    def _results(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        states = {name: inputs[name] for name in self.state}
        given = {Edge(info.name): Masked(inputs[info.name]) for info in self.inputs}
        with self._budget(inputs):
            values = self.program.trace(given, Values(states))
        return {info.name: x.values for info, x in zip(self.outputs, values)} | states


def read_layers(
    topology: Mapping[str, Any], weights: Weights, outputs: Sequence[str] | None, metadata: Mapping[str, object]
) -> LayersSource:
    model = LayerDef.of(topology.get("model_config", topology))
    if model.class_name not in MODELS:
        raise ModelError(
            f"it holds a {quoted(model.class_name)}, which is neither a Sequential nor a functional model."
        )
    # What `to_json` gives in Keras 3 names no version, but its inputs have a setting of their own.
    version = topology.get("keras_version") or (_USUAL_KERAS_3 if "batch_shape" in _first_layer(model).config else "2")
    writer = Writer.of(str(version))
    bound = Binder(LayerWeights(weights), writer).bound(model, Place((model.name,)))
    assert isinstance(bound, Nested)
    ends = bound.topology
    layers = (
        [_first_layer(model)] if model.class_name == "Sequential" else [ends.layers[x.layer] for _, x in ends.inputs]
    )
    infos = [_input(key or layer.name, layer) for (key, _), layer in zip(ends.inputs, layers)]
    if len({info.name for info in infos}) < len(infos):
        raise ModelError("two of its inputs have one name.")

    builder = Builder(writer, {info.name for info in infos})
    edges = builder.model(bound, [Edge(info.name) for info in infos])
    declared = {key or str(edge): edge for (key, _), edge in zip(ends.outputs, edges)}
    wanted = _wanted(declared, builder.taken, outputs)
    steps, needed = _needed(builder.steps, list(wanted.values()))
    used = tuple(info for info in infos if info.name in needed)

    lacks: defaultdict[str, list[str]] = defaultdict(list)
    for name, lack in builder.lacks.items():
        lacks[lack] += [name] * (name in needed)
    for info, layer in zip(infos, layers):
        lacks[f"an input of type {quoted(layer.config.get('dtype'))}"] += [info.name] * (
            info in used and not info.dtype
        )
    aliases = {layer.name: info.name for info, layer in zip(infos, layers)} | {
        str(x): name for name, x in wanted.items()
    }
    source = LayersSource(
        format="tfjs",
        inputs=used,
        outputs=tuple(TensorInfo(name, None, None) for name in wanted),
        signature=tuple(infos) if outputs is None else used,
        unused_inputs=tuple(info for info in infos if info not in used),
        aliases={alias: name for alias, name in aliases.items() if alias not in (*wanted, *(x.name for x in infos))},
        operators=dict(Counter(x.op_type for x in steps if x.name not in builder.helpers).most_common()),
        unsupported=tuple(f"{lack} (node{'s' * (len(x) > 1)} {first_few(x)})" for lack, x in lacks.items() if x),
        metadata=metadata,
        program=Program([Edge(info.name) for info in used], {}, steps, list(wanted.values())),
        stored_bytes=weights.stored_bytes,
    )
    return source if source.unsupported else _with_shapes(source, not needed.isdisjoint(builder.stateful))


def _first_layer(model: LayerDef) -> LayerDef:
    """A model's first input. A Sequential's may be implied by its first layer, or by the shape it was built for."""
    if not model.config["layers"]:
        raise ModelError(f"its model {quoted(model.name)} has no layers.")
    first = LayerDef.of(model.config["layers"][0])
    if first.class_name == "InputLayer":
        return first
    if first.class_name in MODELS:
        return _first_layer(first)
    shape = first.config.get("batch_input_shape") or model.config.get("build_input_shape")
    dtype = first.config.get("dtype") if "batch_input_shape" in first.config else None
    return LayerDef(f"{first.name}_input", "InputLayer", {"batch_input_shape": shape, "dtype": dtype})


def _input(name: str, layer: LayerDef) -> TensorInfo:
    """As in graph models, every integer type is int32 and every float type is float32."""
    kind = str(layer.config.get("dtype") or "float")
    dtype = next((x for word, x in (("float", FLOAT32), ("int", INT32), ("bool", BOOL)) if word in kind), None)
    sizes = plain(layer.config.get("batch_shape") or layer.config.get("batch_input_shape"))
    if sizes is None:
        return TensorInfo(name, dtype, None)
    if not all(size is None or (type(size) is int and size >= 0) for size in sizes):
        raise ModelError(f"input {quoted(name)} has the impossible shape {quoted(sizes)}.")
    return TensorInfo(name, dtype, tuple(("?" if axis else _BATCH) if x is None else x for axis, x in enumerate(sizes)))


def _wanted(declared: Mapping[str, Edge], known: set[str], outputs: Sequence[str] | None) -> dict[str, Edge]:
    if not declared:
        raise ModelError("the model declares no outputs.")
    wanted = {}
    for name in declared if outputs is None else map(str, output_list(outputs, declared)):
        layer, _, port = name.rpartition(":")
        edge = declared.get(name) or (Edge(layer, int(port)) if name not in known and port.isdecimal() else Edge(name))
        if edge.node not in known:
            raise unknown_tensor(name, [*declared, *sorted(known)], declared)
        wanted[name] = edge
    return wanted


def _needed(steps: Sequence[Step[Edge]], outputs: Sequence[Edge]) -> tuple[list[Step[Edge]], set[str]]:
    names = {edge.node for edge in outputs}
    for step in reversed(steps):
        names.update(x.node for x in step.inputs if step.name in names and isinstance(x, Edge))
    return [step for step in steps if step.name in names], names


def _with_shapes(source: LayersSource, is_stateful: bool) -> LayersSource:
    """The file has neither the outputs' shapes nor the state's, so they come from a trace on symbols."""
    guards, sizes = Guards(), dict[str, Dim]()

    def stand_in(info: TensorInfo) -> Node:
        if info.shape is None or info.dtype is None:
            raise ModelError(f"input {quoted(info.name)} has no shape.")
        for size in info.shape:
            if isinstance(size, str) and size not in sizes:
                value = 2 if size == _BATCH else _TRIAL_SIZE
                sizes[size] = symbol(f"size{len(sizes)}", value, value, guards)
        return Node(Parameter(), (), tuple(sizes[x] if isinstance(x, str) else x for x in info.shape), info.dtype)

    def declared(size: Dim) -> int | str:
        return size if isinstance(size, int) else _BATCH if size is sizes.get(_BATCH) else "?"

    try:
        results = source.trace({info.name: stand_in(info) for info in source.inputs})
    except Error as error:
        if type(error) is UnsupportedError:
            return replace(source, unsupported=(str(error).rstrip("."),))
        if is_stateful:
            raise ModelError(f"the shape of its state is unknown: {error}") from error
        # Other sizes may suit it. If not, its first run says why.
        return source
    outputs = tuple(
        TensorInfo(x.name, (y := results[x.name]).dtype, tuple(map(declared, y.shape))) for x in source.outputs
    )
    state = {}
    for name in results.keys() - {info.name for info in outputs}:
        if not all(isinstance(size, int) for size in results[name].shape):
            raise ModelError("a stateful layer needs a fixed batch size, and frames of one size.")
        state[name] = np.zeros(tuple(map(int, results[name].shape)), FLOAT32)
    return replace(source, outputs=outputs, state=dict(sorted(state.items())))
