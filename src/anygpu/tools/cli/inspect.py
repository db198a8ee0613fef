"""`anygpu inspect`."""

from collections.abc import Sequence

from anygpu.api.opening import read_model
from anygpu.frontends.source import Source, TensorInfo
from anygpu.support.display import shape_text
from anygpu.tools.cli import console
from anygpu.tools.cli.options import JsonOption, ModelArgument, OutputsOption, output_names


def inspect(model: ModelArgument, outputs: OutputsOption = None, as_json: JsonOption = False) -> None:
    """Show a model's inputs, outputs and operators, and anything unsupported.

    This needs no GPU.
    """
    source = read_model(model, output_names(outputs))
    if as_json:
        console.print_json(_record(source))
    else:
        _print(source)


def _record(source: Source) -> dict[str, object]:
    return {
        "format": source.format,
        "inputs": [console.tensor_record(info) for info in source.inputs],
        "optional_inputs": [console.tensor_record(info) for info in source.optional_inputs],
        "unused_inputs": [console.tensor_record(info) for info in source.unused_inputs],
        "outputs": [console.tensor_record(info) for info in source.outputs],
        "operators": dict(source.operators),
        "unsupported": list(source.unsupported),
        "metadata": dict(source.metadata),
    }


def _type_text(info: TensorInfo) -> str:
    element = "unknown" if info.dtype is None else info.dtype.name
    return "optional " * info.is_optional + "sequence of " * info.is_sequence + element


def _print_tensors(title: str, tensors: Sequence[TensorInfo]) -> None:
    if tensors:
        rows = [[info.name, _type_text(info), shape_text(info.shape)] for info in tensors]
        console.print_table([title, "Type", "Shape"], rows)
        console.say()


def _print(source: Source) -> None:
    producer = source.metadata.get("producer_name")
    console.say(f"Format: {source.format}" + (f", written by {producer}" if producer else ""))
    for line in source.summary.splitlines():
        console.say(line)
    console.say()
    _print_tensors("Input", source.inputs)
    _print_tensors("Optional input", source.optional_inputs)
    _print_tensors("Unused input", source.unused_inputs)
    _print_tensors("Output", source.outputs)
    by_count = sorted(source.operators.items(), key=lambda entry: (-entry[1], entry[0]))
    console.print_table(["Operator", "Nodes"], by_count, ["Nodes"])
    console.say()
    console.say("anygpu cannot run this model. It lacks:" if source.unsupported else "Every operator is supported.")
    for line in source.unsupported:
        console.say(f"  {line}")
