"""`anygpu chat`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from anygpu.errors import InputError, UnsupportedError
from anygpu.graph.precision import PrecisionName
from anygpu.support.display import counted, time_text
from anygpu.tools.cli import console, options
from anygpu.tools.cli.classes import decoded_text

if TYPE_CHECKING:
    from anygpu.api.language.model import LanguageModel

_Generate = Callable[[Any], Generator[str, None, None]]
_INTERRUPTED = 130


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def chat(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A .gguf file or a folder, here or at hf://.", show_default=False)
    ],
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="Default: piped input, or a chat.", show_default=False)
    ] = None,
    system: Annotated[str | None, _option("TEXT", "A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_tokens: Annotated[int | None, _option("COUNT", "The longest answer.")] = None,
    temperature: Annotated[float | None, _option("NUMBER", "0 always picks the likeliest token.")] = None,
    top_k: Annotated[int | None, _option("COUNT", "Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, _option("NUMBER", "Sample from the likeliest tokens that add up to this.")] = None,
    repetition_penalty: Annotated[float | None, _option("NUMBER", "Above 1, makes repeats less likely.")] = None,
    seed: Annotated[int | None, _option("NUMBER", "Makes the sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _option("TEXT", "End the answer before this text. Can be repeated.")] = None,
    context: Annotated[int | None, _option("COUNT", "The most tokens that the model keeps.")] = None,
    device: options.DeviceOption = None,
    precision: Annotated[str, _option("f32|f16", "Default: f16.")] = "f16",
    as_json: options.JsonOption = False,
) -> None:
    """Ask a language model, or chat with it. Sampling follows the model's own defaults."""
    from anygpu.api.language.model import LanguageModel

    if prompt is None and not sys.stdin.isatty():
        prompt = _piped()
    if prompt is None and (raw or as_json):
        raise typer.BadParameter("--raw and --json need a prompt.")
    if raw and system is not None:
        raise typer.BadParameter("--raw has no place for a --system message.")
    with _waiting("Loading"):
        model = LanguageModel(source, options.device_choice(device), context, cast(PrecisionName, precision))
    with model:
        if not raw and not model.has_chat_template:
            if prompt is None or system is not None:
                raise UnsupportedError("the model has no chat template. Give it a PROMPT to continue, and no --system.")
            console.complain("warning", "the model has no chat template, so it continues the prompt as it is.")
            raw = True
        generate: _Generate = functools.partial(
            model.generate,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop=stop,
        )
        opening = [] if system is None else [{"role": "system", "content": system}]
        if prompt is None:
            _converse(model, generate, opening)
            return
        pieces = generate(prompt if raw else [*opening, {"role": "user", "content": prompt}])
        if not _answer(model, pieces, as_json)[1]:
            raise typer.Exit(_INTERRUPTED)


def _piped() -> str:
    data = sys.stdin.buffer.read()
    try:
        text = decoded_text(data).rstrip("\n") if data else ""
    except ValueError as error:
        raise InputError(f"cannot read the piped input: {error}.") from error
    if not text.strip():
        raise InputError("the piped input is empty. Give a PROMPT, or run this in a terminal to chat.")
    return text


def _converse(model: LanguageModel, generate: _Generate, opening: list[dict[str, str]]) -> None:
    # Where it exists, importing it gives `input` line editing and a history.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401

    # A wrong option shows before anything is typed.
    generate([*opening, {"role": "user", "content": ""}])
    print("/clear starts afresh, and /exit leaves. Ctrl-C ends an answer.", file=sys.stderr)
    history = opening
    while True:
        try:
            line = input("> ")
        except (EOFError, KeyboardInterrupt):
            console.say()
            return
        if line.strip() == "/exit":
            return
        if line.strip() == "/clear":
            history = opening
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                text, _ = _answer(model, generate(asked), as_json=False)
            except InputError as error:
                console.complain("error", f"{error} /clear starts afresh.")
            else:
                history = [*asked, {"role": "assistant", "content": text}] if text else history


def _answer(model: LanguageModel, pieces: Generator[str, None, None], as_json: bool) -> tuple[str, bool]:
    """Prints the answer and its figures. Gives its text, and False if Ctrl-C cut it short."""
    said, is_whole = [], True
    try:
        with contextlib.closing(pieces):
            with _waiting("Reading the prompt" if model.generation else "Loading the weights and compiling"):
                piece = next(pieces, None)
            while piece is not None:
                said.append(piece)
                if not as_json:
                    console.write(piece)
                piece = next(pieces, None)
    except KeyboardInterrupt:
        is_whole = False
    finally:
        if said and not as_json and not said[-1].endswith("\n"):
            console.write("\n")
    text, figures = "".join(said), model.generation
    if figures is not None and as_json:
        console.print_json({"text": text, **dataclasses.asdict(figures), "device": console.device_record(model.device)})
    elif figures is not None and said or is_whole:
        pass
    return text, is_whole


@contextlib.contextmanager
def _waiting(label: str) -> Iterator[None]:
    """A spinner and a clock, if standard error is a terminal."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), label, TimeElapsedColumn()
    is_hidden = not sys.stderr.isatty()
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=is_hidden) as progress:
        progress.add_task("", total=None)
        yield
