"""Arguments and options that several commands share."""

import re
from collections.abc import Sequence
from typing import Annotated, cast

import typer

from anygpu.api.loading import load
from anygpu.api.model import Model
from anygpu.errors import InputError, quoted
from anygpu.frontends.containers import require_tensors
from anygpu.graph.precision import PrecisionName

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A file, an https URL, or hf://owner/repo/file.", show_default=False)
]
InputsArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...",
        help="A .npy, .npz or picture file, as FILE or NAME=FILE. Files without a name fill the inputs in order.",
        show_default=False,
    ),
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        "--device",
        "-d",
        metavar="DEVICE",
        help="gpu, webgpu, numpy, a backend, an index from `anygpu devices`, or part of a name. "
        "Default: ANYGPU_DEVICE, or else the best.",
    ),
]
OutputsOption = Annotated[
    list[str] | None,
    typer.Option("--outputs", metavar="NAME,...", help="Only these tensors, inner ones too. Can be repeated."),
]
ShapesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="NAME=SIZES",
        help="For synthetic inputs: a whole shape, as in image=1x3x224x224, or a named dimension, as in length=128. "
        "Can be repeated.",
    ),
]
SizesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--sizes",
        metavar="NAME=LEAST:MOST",
        help="Compile ahead for a range, as in batch=1:64, or for one size, as in batch=8. Can be repeated.",
    ),
]
RunsOption = Annotated[
    int | None, typer.Option(min=1, metavar="COUNT", help="How many runs to time. Default: a second or two's worth.")
]
PrecisionOption = Annotated[
    str | None, typer.Option(metavar="f32|f16", help="f16 multiplies in half precision. Default: f32.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def output_names(option: Sequence[str] | None) -> list[str] | None:
    return [name for group in option for name in group.split(",")] if option else None


def device_choice(option: str | None) -> str | int | None:
    return int(option) if option is not None and option.isdecimal() else option


def size_ranges(option: Sequence[str] | None) -> dict[str, tuple[int, int]] | None:
    """Commas may part several in one option."""
    ranges = {}
    for text in (part.strip() for group in option or () for part in re.split(r"(?<=[0-9]),(?=.*=)", group)):
        if not (match := re.fullmatch(r"(.+)=([0-9]{1,18})(?::([0-9]{1,18}))?", text)):
            raise InputError(f"--sizes is {quoted(text)}. Expected DIMENSION=1:64 or DIMENSION=8.")
        if match[1] in ranges:
            raise InputError(f"--sizes gives {quoted(match[1])} twice.")
        ranges[match[1]] = int(match[2]), int(match[3] or match[2])
    return ranges or None


def load_model(
    source: str,
    device: str | None,
    outputs: Sequence[str] | None,
    precision: str | None,
    sizes: Sequence[str] | None = None,
) -> Model:
    chosen, policy = device_choice(device), cast(PrecisionName, precision or "f32")
    model = load(source, device=chosen, outputs=output_names(outputs), precision=policy, sizes=size_ranges(sizes))
    require_tensors((*model.inputs, *model.outputs), "the command line")
    return model
