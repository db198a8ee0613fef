"""Reads a TensorFlow.js model into a Source. A layers model goes on to a reader of its own."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anygpu import limits
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.folder import Fetch
from anygpu.frontends.program import Program
from anygpu.frontends.reading import FileSource, metadata, output_list, unknown_tensor
from anygpu.frontends.source import Source, TensorInfo
from anygpu.frontends.tfjs.attributes import DataType, DeclaredShape, data_type, declared_shape
from anygpu.frontends.tfjs.builder import RUN_COUNT, Builder
from anygpu.frontends.tfjs.files import is_layers_model, model_file, open_model
from anygpu.frontends.tfjs.graph import Edge, NodeDef, NodeDefs, edge_of, parse_nodes
from anygpu.frontends.tfjs.layers import read_layers
from anygpu.frontends.tfjs.layout import first_fault
from anygpu.frontends.tfjs.program import traced
from anygpu.frontends.tfjs.weights import Weights
from anygpu.graph import Node
from anygpu.graph.ir.noise import first_noise

_PLACEHOLDERS = ("Placeholder", "PlaceholderWithDefault")
# Left unread, these are no results: they are what pruning left behind, or they only order other nodes.
_NEVER_OUTPUTS = (*_PLACEHOLDERS, "Const", "NoOp", "Assert", "TensorArrayCloseV3")


@dataclass(eq=False, kw_only=True)
class TfjsSource(FileSource):
    program: Program[Edge]

    def _results(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        with self._budget(inputs):
            values = traced(self.program, {Edge(name): x for name, x in inputs.items()})
        results = {}
        for info, value in zip(self.outputs, values):
            if not isinstance(value, Node):
                raise UnsupportedError(f"output {quoted(info.name)} is a list or is complex, which is unsupported.")
            results[info.name] = value
        return results


def read_tfjs(model: Path | bytes, outputs: Sequence[str] | None = None, fetch: Fetch | None = None) -> Source:
    """Parse a model, keeping what `outputs` need. What anygpu lacks is listed in the result, and not raised."""
    model = model_file(model) if isinstance(model, Path) else model
    subject = quoted(model) if isinstance(model, Path) else "the data given"
    document, folder = open_model(model, subject, fetch)
    try:
        weights = Weights(document.get("weightsManifest") or (), folder)
        if is_layers_model(document):
            return read_layers(document["modelTopology"], weights, outputs, _metadata(document))
        return _read(document, outputs, weights)
    except ModelError as error:
        raise ModelError(f"{subject}: {error}") from error
    # JSON has no schema, so any field can be missing or hold the wrong kind of value.
    except KeyError as error:
        raise ModelError(f"{subject} is damaged: the field {quoted(error.args[0])} is missing.") from error
    except (AttributeError, IndexError, OverflowError, RecursionError, TypeError, ValueError) as error:
        fault = first_fault(document) or f"a field holds the wrong kind of value ({error})"
        raise ModelError(f"{subject} is damaged: {fault}.") from error


def _read(document: Mapping[str, Any], outputs: Sequence[str] | None, weights: Weights) -> TfjsSource:
    topology = document["modelTopology"]
    limits.require_nodes(len(topology["node"]))
    nodes = parse_nodes(topology["node"])
    signature = (document.get("userDefinedMetadata") or {}).get("signature") or document.get("signature") or {}
    input_keys, output_keys = (_keys(signature.get(side) or {}, nodes) for side in ("inputs", "outputs"))
    wanted = _wanted(nodes, output_keys, outputs)
    library = (topology.get("library") or {}).get("function") or ()
    builder = Builder(weights, library)
    program = builder.program(nodes, wanted)

    ordered = dict.fromkeys([*(edge.node for edge in input_keys.values()), *nodes])
    placeholders = {name: _input(nodes[name]) for name in ordered if nodes[name].op in _PLACEHOLDERS}
    needed = {edge.node for edge in program.reads} | {step.name for step in program.steps}
    required = [name for name in placeholders if nodes[name].op == "Placeholder"]
    inputs = [name for name in required if name in needed]
    for name in inputs:
        if placeholders[name].dtype is None and "dtype" in nodes[name].attributes:
            builder.refuse(f"an input of type {quoted(nodes[name].attributes['dtype'].name)}", name)
    described = {edge: signature["outputs"][key] for key, edge in output_keys.items()}
    optional = [name for name in placeholders if name in needed and name not in required]
    return TfjsSource(
        format="tfjs",
        inputs=tuple(placeholders[name] for name in inputs),
        outputs=tuple(_output(edge, described.get(edge, {})) for edge in wanted),
        signature=tuple(placeholders[name] for name in (required if outputs is None else inputs)),
        unused_inputs=tuple(info for name, info in placeholders.items() if name not in needed),
        optional_inputs=tuple(placeholders[name] for name in optional),
        operators=dict(builder.operators.most_common()),
        unsupported=builder.unsupported(),
        metadata=_metadata(document),
        aliases=_aliases([*map(Edge, placeholders), *wanted], [*output_keys.items(), *input_keys.items()]),
        state={RUN_COUNT.node: first_noise()} if RUN_COUNT in program.reads else {},
        program=replace(program, reads=[*program.reads, *map(Edge, optional)]),
        stored_bytes=weights.stored_bytes,
    )


def _keys(entries: Mapping[str, Any], nodes: NodeDefs) -> dict[str, Edge]:
    keys = {key: edge_of(entry.get("name", key)) for key, entry in entries.items()}
    return {key: edge for key, edge in keys.items() if edge.node in nodes}


def _wanted(nodes: NodeDefs, keys: Mapping[str, Edge], outputs: Sequence[str] | None) -> list[Edge]:
    declared = list(dict.fromkeys(keys.values())) or _unread(nodes)
    if outputs is None:
        if not declared:
            raise ModelError("the model declares no outputs. Name the nodes to compute with `outputs`.")
        return declared
    wanted = []
    for name in map(str, output_list(outputs, declared)):
        edge = keys[name] if name in keys and edge_of(name) not in declared else edge_of(name)
        if edge.node not in nodes:
            raise unknown_tensor(name, [*keys, *nodes], declared)
        wanted.append(edge)
    return list(dict.fromkeys(wanted))


def _unread(nodes: NodeDefs) -> list[Edge]:
    read = {name for node in nodes.values() for name in (*(edge.node for edge in node.inputs), *node.after)}
    return [Edge(name) for name, node in nodes.items() if name not in read and node.op not in _NEVER_OUTPUTS]


def _aliases(edges: Sequence[Edge], keys: Sequence[tuple[str, Edge]]) -> dict[str, str]:
    aliases = {f"{edge.node}:{edge.port}": edge for edge in edges} | {key: edge for key, edge in keys if edge in edges}
    names = set(map(str, edges))
    return {alias: str(edge) for alias, edge in aliases.items() if alias not in names}


def _input(node: NodeDef) -> TensorInfo:
    return _info(node.name, node.attributes.get("dtype"), node.attributes.get("shape"))


def _output(edge: Edge, entry: Mapping[str, Any]) -> TensorInfo:
    shape = declared_shape(entry["tensorShape"]) if "tensorShape" in entry else None
    return _info(str(edge), data_type(entry["dtype"]) if "dtype" in entry else None, shape)


def _info(name: str, kind: DataType | None, shape: DeclaredShape | None) -> TensorInfo:
    dtype = None
    with contextlib.suppress(UnsupportedError):
        dtype = None if kind is None else kind.dtype
    sizes = None if shape is None else shape.sizes
    return TensorInfo(name, dtype, None if sizes is None else tuple(size if size >= 0 else "?" for size in sizes))


def _metadata(document: Mapping[str, Any]) -> dict[str, object]:
    custom = document.get("userDefinedMetadata") or {}
    return metadata(
        producer_name=str(document.get("convertedBy") or document.get("generatedBy") or ""),
        custom_metadata_map={key: str(value) for key, value in custom.items() if key != "signature"},
    )
