"""`anygpu export`."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from anygpu.api.model import Model
from anygpu.errors import quoted
from anygpu.export import summary
from anygpu.frontends.finding import SHARD_INDEX, find_model
from anygpu.graph.precision import PrecisionName
from anygpu.support.display import bytes_text, counted, shape_text
from anygpu.tools.cli import console, options, pictures, subjects


def export(
    source: subjects.SubjectArgument,
    folder: Annotated[Path, typer.Option("--folder", "-o", metavar="FOLDER", help="Where to write the export.")],
    inputs: options.InputsArgument = None,
    fixed: Annotated[bool, typer.Option("--fixed", help="Allow only the example's sizes.")] = False,
    backends: Annotated[
        list[str] | None,
        typer.Option("--backend", metavar="NAME", help="webgpu or webgl. Can be repeated. Default: both."),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option("--gpu", metavar="CLASS", help="Choose kernels for a server, desktop, laptop or phone GPU."),
    ] = None,
    shapes: options.ShapesOption = None,
    sizes: options.SizesOption = None,
    outputs: options.OutputsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    generates: Annotated[
        bool, typer.Option("--generate", help="Generate text in the page. GGUF and safetensors do by default.")
    ] = False,
    context: Annotated[
        int | None, typer.Option(metavar="COUNT", help="The most tokens that a language model keeps.")
    ] = None,
    as_json: options.JsonOption = False,
    *,
    picture_options: pictures.PictureOptions,
) -> None:
    """Write a folder that runs the model in a web page, with the inputs as its example."""
    wants_graph = inputs or fixed or shapes or sizes or outputs or set(backends or ()) - {"webgpu"}
    if generates or (not wants_graph and _is_checkpoint(source)):
        if wants_graph:
            raise typer.BadParameter("--generate takes no inputs, --fixed, --shape, --sizes, --outputs or WebGL.")
        _export_language_model(source, folder, device, context, cast(PrecisionName, precision or "f16"), gpu)
        _report(folder, [], as_json)
        return
    if context is not None:
        raise typer.BadParameter("--context is for a language model. Add --generate.")
    opened = subjects.opened(source, device, outputs, None, inputs, shapes, picture_options, sizes, declares=False)
    with opened as (subject, feeds):
        settings: dict[str, Any] = {}
        if isinstance(subject, Model):
            settings = {"dynamic": not fixed, "sizes": options.size_ranges(sizes)}
        subject.export(
            folder, feeds.arrays, backends or None, cast(PrecisionName | None, precision), gpu=gpu, **settings
        )
    if not as_json:
        feeds.print_notes()
    _report(folder, feeds.records(), as_json)


def _is_checkpoint(source: str) -> bool:
    """An ONNX file may be anything, but these formats hold only language models."""
    is_script = source.rpartition(":")[0].lower().endswith(".py")
    return not is_script and str(find_model(source)).lower().endswith((".gguf", ".safetensors", SHARD_INDEX))


def _export_language_model(
    source: str, folder: Path, device: str | None, context: int | None, precision: PrecisionName, gpu: str | None
) -> None:
    from anygpu.api.language.model import LanguageModel

    # Nothing is run, so no GPU is needed.
    with LanguageModel(source, options.device_choice(device) if device else "numpy", context, precision) as model:
        model.export(folder, gpu)


def _report(folder: Path, example: object, as_json: bool) -> None:
    written = summary(folder)
    if as_json:
        console.print_json({"folder": str(folder), "example": example, **written})
        return
    if rows := [[x["name"], x["dtype"], shape_text(x["shape"])] for x in written["inputs"]]:
        console.print_table(["Input", "Dtype", "Shape"], rows)
    for backend, sizes in written["backends"].items():
        console.say(f"{backend}: {bytes_text(sizes['weight_bytes'])} of weights in {counted(sizes['shards'], 'shard')}")
    if count := len(written["variants"]):
        features = sorted({name for names in written["variants"] for name in names})
        console.say(f"{counted(count, 'more variant')} for adapters with {', '.join(features)}")
    console.say(f"Wrote {quoted(folder)}. Try it with: anygpu serve {quoted(folder)}")
