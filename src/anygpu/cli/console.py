"""Everything that the commands print. Names and paths are shown as text, never as markup or terminal codes."""

import json
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TextIO

from anygpu.formats.source import TensorInfo
from anygpu.runtime import Device


def _printable(text: str, stream: TextIO) -> str:
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = stream.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "") -> None:
    print(_printable(line, sys.stdout))


def complain(kind: str, message: str) -> None:
    lines = (_printable(line, sys.stderr) for line in message.split("\n"))
    print(f"{kind}:", "\n".join(lines), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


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


def shape_text(shape: Sequence[int | str] | None) -> str:
    return "unknown" if shape is None else f"({', '.join(map(str, shape))})"


def bytes_text(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} bytes"


def device_text(device: Device) -> str:
    if device.backend == "NumPy":
        return "NumPy, on the CPU"
    return f"{device.name} ({device.backend}, {'hardware' if device.is_hardware else 'software'})"


def device_record(device: Device) -> dict[str, object]:
    return {"name": device.name, "backend": device.backend, "is_hardware": device.is_hardware}


def tensor_record(info: TensorInfo) -> dict[str, object]:
    return {"name": info.name, "dtype": None if info.dtype is None else info.dtype.name, "shape": info.shape}
