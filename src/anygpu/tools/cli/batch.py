"""`anygpu batch`."""

import contextlib
import dataclasses
import functools
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand

from anygpu.api.opening import require_supported
from anygpu.errors import Error, InputError, quoted
from anygpu.frontends import Source
from anygpu.frontends.containers import require_tensors
from anygpu.graph.precision import PrecisionName, precision_named
from anygpu.runtime import Device
from anygpu.runtime.devices import or_default
from anygpu.support.display import counted, time_text
from anygpu.tools.batching import results
from anygpu.tools.batching.items import Listing, list_inputs
from anygpu.tools.batching.job import Job, Outcome, read_and_hash
from anygpu.tools.batching.pipeline import run_items
from anygpu.tools.cli import console, options, pictures
from anygpu.tools.cli.inputs import decode_feeds
from anygpu.tools.cli.pictures.decoding import Picture, picture_suffixes
from anygpu.tools.cli.pictures.fitting import fit_picture, require_no_options

_ARRAY_SUFFIXES = (".npy", ".npz")
_ADDRESS = re.compile(r"auto|local|ray://.*|[^/\\]+:\d+")
_INTERRUPTED = 130


class BatchCommand(TyperCommand):
    """Typer has no option whose value may be left out, so a bare `--ray` is given one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = [
            "--ray=local" if word == "--ray" and not _ADDRESS.fullmatch(following) else word
            for word, following in zip(args, [*args[1:], ""])
        ]
        return super().parse_args(ctx, words)


@dataclass
class _Summary:
    results: str
    inputs: int
    ignored: int
    already_done: int
    written: int = 0
    failed: list[dict[str, str]] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    # Why the batch ended early.
    stopped: str | None = None
    seconds: float = 0.0

    @property
    def left(self) -> int:
        return self.inputs - self.already_done - self.written - len(self.failed)


def batch(
    source: options.ModelArgument,
    inputs: Annotated[
        Path, typer.Argument(metavar="INPUTS", help="A folder of pictures, .npy or .npz files.", show_default=False)
    ],
    destination: Annotated[
        Path, typer.Option("--out", "-o", metavar="OUT", help="The folder for results: a.png gives a.png.npz.")
    ],
    outputs: options.OutputsOption = None,
    device: options.DeviceOption = None,
    precision: options.PrecisionOption = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Delete the results in OUT, instead of going on from them.")
    ] = False,
    ray: Annotated[
        str | None,
        typer.Option(metavar="[ADDRESS]", help="Use Ray: the cluster at HOST:PORT or auto, or else a private one."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=4096, metavar="COUNT", help="With --ray. Default: one for each GPU.")
    ] = None,
    as_json: options.JsonOption = False,
    *,
    picture_options: pictures.PictureOptions,
) -> None:
    """Run a model on every file in a folder. Run it again to go on where it stopped."""
    start = time.perf_counter()
    if ray is not None:
        from anygpu.tools.batching import cluster, connection

        connection.require_ray()
    elif workers is not None:
        raise typer.BadParameter("--workers is for --ray.")
    listing = list_inputs(inputs.expanduser(), {*_ARRAY_SUFFIXES, *picture_suffixes()})
    if not listing.items:
        raise InputError(f"{quoted(inputs)} holds no pictures, .npy files or .npz files.")
    job = _job(source, device, outputs, precision or "f32", picture_options, inputs, destination, listing)

    failure: Error | None = None
    with results.claimed(job, listing.items, restart) as pending:
        count = len(listing.items)
        summary = _Summary(str(destination), count + len(listing.unreadable), listing.ignored, count - len(pending))
        try:
            with _reporting(summary) as report:
                for name, message in listing.unreadable.items():
                    report(Outcome(name, message))
                if pending and ray is not None:
                    cluster.run_on_ray(ray, workers, job, pending, report, summary.devices)
                elif pending:
                    with job.load() as model:
                        summary.devices.append(model.device)
                        run_items(model, job, pending, report)
        except KeyboardInterrupt:
            summary.stopped = "interrupted"
        except Error as error:
            if not summary.devices:
                raise
            failure, summary.stopped = error, str(error)
    summary.seconds = time.perf_counter() - start
    _print(summary, as_json)
    if failure is not None:
        raise failure
    raise typer.Exit(_INTERRUPTED if summary.stopped else 1 if summary.failed else 0)


def _job(
    source: str,
    device: str | None,
    outputs: list[str] | None,
    precision: str,
    picture_options: pictures.PictureOptions,
    inputs: Path,
    destination: Path,
    listing: Listing,
) -> Job:
    """What would fail for every item fails here, once, and before any result is deleted."""
    precision_named(precision)
    names = options.output_names(outputs)
    parsed, digest = read_and_hash(source, names)
    require_supported(parsed)
    require_tensors((*parsed.signature, *parsed.outputs), "the command line")
    _check_pictures(parsed, picture_options, listing)
    picture_settings = {f"--{name}": value for name, value in dataclasses.asdict(picture_options).items()}
    return Job(
        # Ray's workers may start in another folder.
        source if "://" in source else str(Path(source).expanduser().absolute()),
        or_default(options.device_choice(device)),
        names,
        cast(PrecisionName, precision),
        functools.partial(decode_feeds, options=picture_options),
        inputs.expanduser().resolve(),
        destination.expanduser().resolve(),
        {"model": digest, "--outputs": names, "--precision": precision, **picture_settings},
    )


def _check_pictures(parsed: Source, picture_options: pictures.PictureOptions, listing: Listing) -> None:
    from PIL import Image

    arrays = sum(item.source.lower().endswith(_ARRAY_SUFFIXES) for item in listing.items)
    if arrays == len(listing.items):
        require_no_options(picture_options)
    elif parsed.signature and (not arrays or picture_options != pictures.PictureOptions()):
        fit_picture(Picture(Image.new("L", (1, 1), 128)), parsed.signature[0], picture_options)


@contextlib.contextmanager
def _reporting(summary: _Summary) -> Iterator[Callable[[Outcome], None]]:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False, disable=not sys.stderr.isatty()
    )
    task = bar.add_task("", total=summary.inputs, completed=summary.already_done)

    def report(outcome: Outcome) -> None:
        if outcome.error is None:
            summary.written += 1
        else:
            summary.failed.append({"input": outcome.source, "error": outcome.error})
            name = quoted(outcome.source)
            console.complain("failed", outcome.error if name in outcome.error else f"{name}: {outcome.error}")
        bar.advance(task)

    with bar:
        yield report


def _print(summary: _Summary, as_json: bool) -> None:
    summary.failed.sort(key=lambda failure: failure["input"])
    if as_json:
        devices = [console.device_record(device) for device in summary.devices]
        console.print_json({**vars(summary), "devices": devices, "left": summary.left})
        return
    for device in summary.devices:
        console.say(f"Device: {console.device_text(device)}")
    counts = {"already done": summary.already_done, "failed": len(summary.failed), "left": summary.left}
    parts = [f"{summary.written:,} written", *(f"{count:,} {what}" for what, count in counts.items() if count)]
    console.say(f"{counted(summary.inputs, 'input')}: {', '.join(parts)}, in {time_text(1e3 * summary.seconds)}.")
    if summary.ignored:
        console.say(f"Ignored {counted(summary.ignored, 'file')} of other kinds.")
    console.say(f"Results are in {quoted(summary.results)}.")
    if summary.left:
        console.say("Run the same command again to go on.")
