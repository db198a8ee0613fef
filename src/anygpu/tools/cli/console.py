"""Everything that the commands print. Names and paths are shown as text, never as markup or terminal codes."""

import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TextIO

from anygpu.errors import printable
from anygpu.frontends.source import TensorInfo
from anygpu.profiling import Comparison, Report
from anygpu.runtime import Device
from anygpu.runtime.tuning import Tuning

# The control characters but for the tab and the line feed.
_TERMINAL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _printable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "") -> None:
    print(_printable(line, sys.stdout))


def write(text: str) -> None:
    """A piece of running text, shown at once. Emoji and several scripts need joiners and other invisible characters."""
    shown = _TERMINAL_CODES.sub(lambda code: printable(code[0]), text)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def say_lines(text: object) -> None:
    for line in str(text).split("\n"):
        say(line)


def complain(kind: str, message: str) -> None:
    lines = (_printable(line, sys.stderr) for line in message.split("\n"))
    print(f"{kind}:", "\n".join(lines), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def show(result: Report | Comparison | Tuning, as_json: bool) -> None:
    if as_json:
        print_json(result.to_dict())
    else:
        say_lines(result)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        heading = Text(_printable(title, sys.stdout))
        table.add_column(heading, justify="right" if title in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(_printable(str(cell), sys.stdout)) for cell in row))
    # A name that is folded over two lines cannot be found with grep.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def device_text(device: Device) -> str:
    if device.backend == "NumPy":
        return "NumPy, on the CPU"
    return f"{device.name} ({device.backend}, {'hardware' if device.is_hardware else 'software'})"


def device_record(device: Device) -> dict[str, object]:
    return {"name": device.name, "backend": device.backend, "is_hardware": device.is_hardware}


def tensor_record(info: TensorInfo) -> dict[str, object]:
    return {"name": info.name, "dtype": None if info.dtype is None else info.dtype.name, "shape": info.shape}
