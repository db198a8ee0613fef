"""Reads a TFLite model into a Source."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from anygpu.errors import InputError, ModelError, UnsupportedError, quoted
from anygpu.frontends.reading import FileSource, metadata, output_list, unknown_tensor
from anygpu.frontends.source import Source, TensorInfo
from anygpu.frontends.tflite.batches import has_batch, trace_any_batch
from anygpu.frontends.tflite.flatbuffer import described, parse_file
from anygpu.frontends.tflite.parser import Parser
from anygpu.frontends.tflite.program import Subgraph
from anygpu.frontends.tflite.registry import Variables
from anygpu.frontends.tflite.structure import Declaration, File, Signature
from anygpu.frontends.tflite.weights import DTYPES
from anygpu.graph import Node, ir
from anygpu.graph.budget import budgeted

_DEFAULT_SIGNATURE = "serving_default"


@dataclass(eq=False, kw_only=True)
class TfliteSource(FileSource):
    program: Subgraph
    # The variables that no run changes.
    frozen: Mapping[str, Node]

    def _results(self, inputs: Mapping[str, Node]) -> dict[str, Node]:
        variables = {**self.frozen, **{name: inputs[name] for name in self.state}}
        budget = functools.partial(self._budget, inputs)
        results = trace_any_batch(self.program, [inputs[info.name] for info in self.inputs], variables, budget)
        for name, initial in self.state.items():
            if (shape := variables[name].shape) != initial.shape:
                raise UnsupportedError(f"{quoted(name)} changes its shape between runs: {initial.shape} to {shape}.")
        return {info.name: x for info, x in zip(self.outputs, results)} | {name: variables[name] for name in self.state}


def read_tflite(model: Path | bytes, outputs: Sequence[str] | None = None) -> Source:
    """Parse a model, keeping what `outputs` need. What anygpu lacks is listed in the result, and not raised."""
    file = parse_file(model)
    try:
        return _source(file, outputs)
    except ModelError as error:
        raise ModelError(f"{described(model)} is damaged: {error}") from error
    except MemoryError:
        raise ModelError(f"{described(model)} declares a tensor that does not fit in memory.") from None


def _source(file: File, outputs: Sequence[str] | None) -> Source:
    entry, wanted = _chosen(file, outputs)
    graph, parser = file.graphs[entry.graph], Parser(file)
    program = parser.program(entry.graph, wanted, every_input=False)
    for tensor in (*program.parameters, *program.outputs):
        if tensor.type not in DTYPES:
            parser.refuse(f"an input or output of dtype {tensor.type}", tensor.name)
    unsupported = tuple(parser.unsupported())
    with budgeted(parser.operators.total(), file.size, ()):
        variables = {} if unsupported else _initial_variables(parser)
    declared = [graph.tensors[index] for index in dict.fromkeys(graph.inputs)]
    names = {tensor.name for tensor in (*declared, *program.outputs)}
    aliases = {alias: graph.tensors[index].name for alias, index in _aliases(entry)}
    return TfliteSource(
        format="tflite",
        inputs=tuple(map(_info, program.parameters)),
        outputs=tuple(map(_info, program.outputs)),
        signature=tuple(map(_info, declared if outputs is None else program.parameters)),
        unused_inputs=tuple(_info(tensor) for tensor in declared if tensor not in program.parameters),
        operators=dict(parser.operators.most_common()),
        unsupported=unsupported,
        metadata=metadata(graph_name=entry.key or graph.name, description=file.description, version=file.version),
        aliases={alias: name for alias, name in aliases.items() if name in names and alias not in names},
        state={name: ir.value_of(x) for name, x in variables.items() if name in program.assigned},
        frozen={name: x for name, x in variables.items() if name not in program.assigned},
        program=program,
        stored_bytes=file.size,
    )


def _initial_variables(parser: Parser) -> Variables:
    variables = {name: ir.constant(value) for name, value in parser.variable_tensors.items()}
    for initialiser in parser.initialisers:
        initialiser.call([], variables)
    return variables


def _aliases(entry: Signature) -> list[tuple[str, int]]:
    """Where an input and an output share a name, it means the input. Signatures can share names too."""
    qualified = [(f"{entry.key}/{name}", index) for name, index in entry.outputs.items()]
    return [*qualified, *entry.outputs.items(), *entry.inputs.items()]


def _chosen(file: File, outputs: Sequence[str] | None) -> tuple[Signature, list[int]]:
    """The first signature that has all the outputs, and their positions in its subgraph."""
    entries = sorted(file.signatures, key=lambda entry: entry.key != _DEFAULT_SIGNATURE) or [Signature("", 0, {}, {})]
    first = file.graphs[entries[0].graph]
    if outputs is None:
        if not first.outputs:
            raise ModelError("it declares no outputs.")
        return entries[0], list(dict.fromkeys(first.outputs))
    declared = [first.tensors[index].name for index in first.outputs]
    wanted = output_list(outputs, declared)
    known: set[str] = set()
    for entry in entries:
        tensors = {tensor.name: index for index, tensor in enumerate(file.graphs[entry.graph].tensors)}
        positions = dict(_aliases(entry)) | tensors | dict(entry.outputs)
        if all(name in positions for name in wanted):
            return entry, list(dict.fromkeys(positions[name] for name in wanted))
        known.update(positions)
    for name in wanted:
        if name not in known:
            raise unknown_tensor(name, known, declared)
    raise InputError(f"no one signature has all of {', '.join(map(quoted, wanted))}. Load the model once for each.")


def _info(tensor: Declaration) -> TensorInfo:
    shape = None if tensor.signature is None else tuple(size if size >= 0 else "?" for size in tensor.signature)
    return TensorInfo(tensor.name, DTYPES.get(tensor.type), shape, resizable_batch=has_batch(tensor))
