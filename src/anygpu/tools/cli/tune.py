"""`anygpu tune`."""

from typing import Annotated

import typer

from anygpu.tools.cli import console, options, pictures, subjects


def tune(
    source: subjects.SubjectArgument,
    inputs: options.InputsArgument = None,
    seconds: Annotated[float, typer.Option("--seconds", metavar="SECONDS", help="About how long to search.")] = 30.0,
    shapes: options.ShapesOption = None,
    sizes: options.SizesOption = None,
    outputs: options.OutputsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure each kernel's candidates on this device, and keep the fastest for later loads."""
    opened = subjects.opened(source, device, outputs, precision, inputs, shapes, pictures.PictureOptions(), sizes)
    with opened as (subject, feeds):
        if not as_json:
            feeds.print_notes()
        console.show(subject.tune(feeds.arrays, seconds), as_json)
