"""The options that say how a picture becomes an input. A model's file does not tell which scaling it was trained on."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer


class Layout(StrEnum):
    NCHW = "nchw"
    NHWC = "nhwc"
    CHW = "chw"
    HWC = "hwc"
    HW = "hw"


RangeOption = Annotated[
    str | None,
    typer.Option(
        "--range", metavar="LOW,HIGH", help="Pictures: what black and white become. Default: 0,1 for a float input."
    ),
]
MeanOption = Annotated[
    str | None, typer.Option("--mean", metavar="R,G,B", help="Pictures: subtract this, after --range.")
]
StdOption = Annotated[
    str | None, typer.Option("--std", metavar="R,G,B", help="Pictures: divide by this, after --mean.")
]
SizeOption = Annotated[
    str | None,
    typer.Option("--size", metavar="HEIGHTxWIDTH", help="Pictures: the size, where the model leaves it open."),
]
LayoutOption = Annotated[
    Layout | None,
    typer.Option("--layout", case_sensitive=False, help="Pictures: the order of axes, if the shape does not tell."),
]
CropOption = Annotated[bool, typer.Option("--crop", help="Pictures: crop the centre instead of stretching.")]
BgrOption = Annotated[bool, typer.Option("--bgr", help="Pictures: blue first, as in OpenCV. So are --mean and --std.")]


@dataclass(frozen=True)
class PictureOptions:
    """The options as they were typed."""

    range: str | None = None
    mean: str | None = None
    std: str | None = None
    size: str | None = None
    layout: Layout | None = None
    crop: bool = False
    bgr: bool = False
