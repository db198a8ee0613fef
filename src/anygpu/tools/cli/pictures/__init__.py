"""The options that say how a picture becomes an input. A model's file does not tell which scaling it was trained on."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer


class Layout(StrEnum):
    NCHW = "nchw"
    NHWC = "nhwc"
    CHW = "chw"
    HWC = "hwc"
    HW = "hw"


def _option(metavar: str | None, help: str) -> Any:
    return typer.Option(metavar=metavar, help=f"Pictures: {help}", case_sensitive=False)


@dataclass(frozen=True)
class PictureOptions:
    """The options as they were typed."""

    range: Annotated[str | None, _option("LOW,HIGH", "what black and white become. For floats: 0,1.")] = None
    mean: Annotated[str | None, _option("R,G,B", "subtract this, after --range.")] = None
    std: Annotated[str | None, _option("R,G,B", "divide by this, after --mean.")] = None
    size: Annotated[str | None, _option("HEIGHTxWIDTH", "the size, where the model leaves it open.")] = None
    layout: Annotated[Layout | None, _option(None, "the order of axes, if the shape does not tell.")] = None
    crop: Annotated[bool, typer.Option("--crop", help="Pictures: crop the centre instead of stretching.")] = False
    bgr: Annotated[bool, typer.Option("--bgr", help="Pictures: blue first, also in --mean and --std.")] = False


def with_picture_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees each field of `PictureOptions` as an option, and the command gets them as `picture_options`."""
    fields, own = inspect.signature(PictureOptions).parameters, dict(inspect.signature(command).parameters)
    if own.pop("picture_options", None) is None:
        return command

    def wrapper(**given: Any) -> None:
        command(picture_options=PictureOptions(**{name: given.pop(name) for name in fields}), **given)

    parameters = [x.replace(kind=x.KEYWORD_ONLY) for x in (*own.values(), *fields.values())]
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper
