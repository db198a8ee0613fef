"""What `profile` and `verify` work on: a model or a jit function, with inputs that are read or synthetic."""

import contextlib
import inspect
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from anygpu import sources
from anygpu.api.model import Model
from anygpu.api.tensors import Function
from anygpu.errors import InputError, ModelError, quoted
from anygpu.frontends import TensorInfo, find_model
from anygpu.tools.cli import options
from anygpu.tools.cli.inputs import Feeds, read_feeds
from anygpu.tools.cli.pictures import PictureOptions
from anygpu.tools.cli.synthetic import synthesise_missing

SubjectArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A file, an https URL, hf://owner/repo/file, or a jit function as script.py:name.",
        show_default=False,
    ),
]


@contextlib.contextmanager
def opened(
    source: str,
    device: str | None,
    outputs: Sequence[str] | None,
    precision: str | None,
    inputs: Sequence[str] | None,
    shapes: Sequence[str] | None,
    pictures: PictureOptions,
    sizes: Sequence[str] | None = None,
    declares: bool = True,
) -> Iterator[tuple[Model | Function, Feeds]]:
    """Synthetic inputs keep within the `sizes`. If it `declares` them, the model is compiled for them too."""
    script, _, name = source.rpartition(":")
    subject: Model | Function
    if script.lower().endswith(".py") and name.isidentifier():
        if device is not None or outputs or precision:
            raise InputError(
                "--device, --outputs and --precision are for models. A jit function's script chooses its own."
            )
        if sizes:
            raise InputError("--sizes is for models. A jit function's dimensions have no names.")
        subject = _function(Path(script), name)
        parameters = inspect.signature(subject).parameters.values()
        needed = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        infos: Sequence[TensorInfo] = [TensorInfo(parameter.name, None, None) for parameter in needed]
    else:
        # A download is no part of the time to load.
        sources.resolve(find_model(source))
        subject = options.load_model(source, device, outputs, precision, sizes if declares else None)
        infos = subject.inputs
    with subject:
        feeds = read_feeds(inputs or [], infos, pictures)
        synthesise_missing(feeds, infos, shapes or [], options.size_ranges(sizes))
        yield subject, feeds


def _function(script: Path, name: str) -> Function:
    if not script.is_file():
        raise ModelError(f"there is no script {quoted(script)}.")
    sys.path.insert(0, str(script.resolve().parent))
    # What the script prints must not mix with JSON.
    with contextlib.redirect_stdout(sys.stderr):
        defined = runpy.run_path(str(script))
    functions = {key: value for key, value in defined.items() if isinstance(value, Function)}
    if name not in functions:
        others = ", ".join(map(quoted, functions)) or "none"
        raise ModelError(f"{quoted(script)} has no jit function {quoted(name)}. It has {others}.")
    return functions[name]
