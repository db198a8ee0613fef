"""The `anygpu` command. Each subcommand has a module, which imports onnx, wgpu or Pillow only when it runs."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from anygpu.errors import Error
from anygpu.tools.cli import (
    batch,
    bench,
    cache,
    chat,
    devices,
    doctor,
    export,
    inspect,
    profile,
    run,
    serve,
    tune,
    verify,
)
from anygpu.tools.cli.console import complain
from anygpu.tools.cli.pictures import with_picture_options
from anygpu.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    devices.devices,
    doctor.doctor,
    inspect.inspect,
    run.run,
    chat.chat,
    bench.bench,
    profile.profile,
    verify.verify,
    tune.tune,
    export.export,
    serve.serve,
    cache.cache,
):
    app.command()(with_picture_options(command))
app.command(cls=batch.BatchCommand)(with_picture_options(batch.batch))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"anygpu {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run neural networks on any GPU, through WebGPU."""


def _show_warning(message: Warning | str, *_origin: object, **_destination: object) -> None:
    complain("warning", " ".join(str(message).split()))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with 0, with 1 after an error, or with 2 after a misuse of the options."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="anygpu")
        except Error as error:
            complain("error", str(error))
            sys.exit(1)
        except MemoryError:
            complain("error", "this machine has too little memory for this model and these inputs.")
            sys.exit(1)
