"""`anygpu profile`."""

from pathlib import Path
from typing import Annotated

import typer

from anygpu.errors import quoted
from anygpu.profiling import Report
from anygpu.profiling.report import writer_for
from anygpu.support import files
from anygpu.tools.cli import console, options, pictures, subjects

_SAVE_HELP = "Save as .html, .json, .trace.json or .txt. Can be repeated."


def profile(
    source: subjects.SubjectArgument,
    inputs: options.InputsArgument = None,
    destinations: Annotated[list[Path] | None, typer.Option("--save", "-o", metavar="FILE", help=_SAVE_HELP)] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Take two saved profiles, BEFORE.json AFTER.json, and show what changed.")
    ] = False,
    shapes: options.ShapesOption = None,
    runs: options.RunsOption = None,
    sizes: options.SizesOption = None,
    outputs: options.OutputsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    as_json: options.JsonOption = False,
    *,
    picture_options: pictures.PictureOptions,
) -> None:
    """Show where the time of a run goes, and what to do about it."""
    if compare:
        if not inputs or len(inputs) > 1 or destinations:
            raise typer.BadParameter("--compare takes two saved profiles, BEFORE.json AFTER.json, and saves nothing.")
        console.show(Report.load(source).compare(Report.load(inputs[0])), as_json)
        return
    for path in destinations or []:
        writer_for(path)
        files.require_folder(path)
    opened = subjects.opened(source, device, outputs, precision, inputs, shapes, picture_options, sizes)
    with opened as (subject, feeds):
        measured = subject.profile(feeds.arrays, runs).to_dict()
    report = Report({**measured, "notes": [*feeds.note_lines(), *measured["notes"]]})
    console.show(report, as_json)
    for path in destinations or []:
        report.save(path)
        if not as_json:
            console.say(f"Saved {quoted(path)}")
