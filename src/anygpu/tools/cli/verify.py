"""`anygpu verify`."""

from typing import Annotated

import typer

from anygpu.tools.cli import console, options, pictures, subjects


def verify(
    source: subjects.SubjectArgument,
    inputs: options.InputsArgument = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, metavar="SHARE", help="The largest difference, over a tensor's largest value: 0.001."),
    ] = None,
    shapes: options.ShapesOption = None,
    sizes: options.SizesOption = None,
    outputs: options.OutputsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    as_json: options.JsonOption = False,
    *,
    picture_options: pictures.PictureOptions,
) -> None:
    """Run the GPU beside NumPy, and name the first node that differs, or turns NaN or infinite."""
    opened = subjects.opened(source, device, outputs, precision, inputs, shapes, picture_options, sizes)
    with opened as (subject, feeds):
        verdict = subject.verify(feeds.arrays, tolerance)
    if as_json:
        console.print_json({**verdict.to_dict(), "inputs": feeds.records()})
    else:
        feeds.print_notes()
        console.say_lines(verdict)
    raise typer.Exit(0 if verdict.ok else 1)
