"""`anygpu run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from anygpu.graph.dtypes import Array
from anygpu.support.display import shape_text
from anygpu.tools import saving
from anygpu.tools.cli import classes, console, options, pictures
from anygpu.tools.cli.inputs import read_feeds

_VALUES_SHOWN = 4
_ROWS_SHOWN = 8


def run(
    source: options.ModelArgument,
    inputs: options.InputsArgument = None,
    destination: Annotated[
        Path | None, typer.Option("--save", "-o", metavar="FILE", help="Save the outputs as .npz, or one as .npy.")
    ] = None,
    sizes: options.SizesOption = None,
    outputs: options.OutputsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    labels_file: Annotated[
        str | None,
        typer.Option("--labels", metavar="FILE", help="Show the top classes by these names: one a line, or JSON."),
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="COUNT", help="How many classes to show. Default with --labels: 5.")
    ] = None,
    as_json: options.JsonOption = False,
    *,
    picture_options: pictures.PictureOptions,
) -> None:
    """Run a model on arrays or pictures, and summarise its outputs."""
    labels = None if labels_file is None else classes.read_labels(labels_file)
    with options.load_model(source, device, outputs, precision, sizes) as model:
        if destination is not None:
            saving.check_destination(destination, len(model.outputs))
        feeds = read_feeds(inputs or [], model.inputs, picture_options)
        results = model.run(feeds.arrays)
    ranked = classes.top_classes(results, labels, top or 5) if labels is not None or top else {}
    if destination is not None:
        saving.save(destination, results)

    summaries = [_summary(name, array) for name, array in results.items()]
    if as_json:
        console.print_json(
            {
                "device": console.device_record(model.device),
                "inputs": feeds.records(),
                "outputs": summaries,
                "top": ranked,
                "saved": None if destination is None else str(destination),
            }
        )
        return
    console.say(f"Device: {console.device_text(model.device)}")
    feeds.print_notes()
    console.say()
    _print_summaries(summaries, results)
    _print_classes(ranked)
    if destination is not None:
        console.say()
        console.say(f"Saved {destination}")


def _summary(name: str, array: Array) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those are counted, and left out of the statistics."""
    finite = array[np.isfinite(array)]
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": array.shape,
        "min": finite.min().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "mean": finite.mean(dtype=np.float64).item() if finite.size else None,
        "not_finite": array.size - finite.size,
        "first_values": [value.item() if np.isfinite(value) else None for value in array.flat[:_VALUES_SHOWN]],
    }


def _number(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _print_summaries(summaries: list[dict[str, Any]], results: Mapping[str, Array]) -> None:
    rows = []
    for summary, array in zip(summaries, results.values()):
        values = [_number(value.item()) for value in array.flat[:_VALUES_SHOWN]]
        rows.append(
            [
                summary["name"],
                summary["dtype"],
                shape_text(array.shape),
                *(_number(summary[statistic]) for statistic in ("min", "max", "mean")),
                " ".join([*values, "..."] if array.size > _VALUES_SHOWN else values),
            ]
        )
    console.print_table(["Output", "Type", "Shape", "Min", "Max", "Mean", "Values"], rows, ["Min", "Max", "Mean"])
    for summary in summaries:
        if summary["not_finite"]:
            console.say(f"{summary['name']}: {summary['not_finite']} values are NaN or infinite.")


def _print_classes(ranked: Mapping[str, list[list[classes.Ranked]]]) -> None:
    for name, rows in ranked.items():
        for number, row in enumerate(rows[:_ROWS_SHOWN]):
            console.say()
            title = f"Top of {name}" + (f", row {number}" if len(rows) > 1 else "")
            lines = [[entry["label"] or "", entry["index"], _number(entry["score"])] for entry in row]
            console.print_table([title, "Class", "Score"], lines, ["Class", "Score"])
        if len(rows) > _ROWS_SHOWN:
            console.say(f"{len(rows) - _ROWS_SHOWN} more rows are left out. --json has them all.")
