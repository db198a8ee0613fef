"""`anygpu doctor`."""

from typing import Annotated

import typer

from anygpu.runtime import select
from anygpu.tools.cli import console, options


def doctor(
    device: options.DeviceOption = None,
    seconds: Annotated[
        float, typer.Option("--seconds", min=0, metavar="SECONDS", help="When to stop trying other forms of kernels.")
    ] = 45,
    as_json: options.JsonOption = False,
) -> None:
    """Check every family of kernels on this device, and print a report. Exits with 1 if a check fails."""
    from anygpu.profiling.doctor import examine

    choice = options.device_choice(device)
    diagnosis = examine(select("webgpu" if choice is None else choice), seconds)
    if as_json:
        console.print_json(diagnosis.to_dict())
    else:
        console.say_lines(diagnosis)
    if not diagnosis.ok:
        raise typer.Exit(1)
