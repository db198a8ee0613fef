"""Figures and names as people read them. A name is shown as text, never as terminal codes."""

from collections.abc import Collection, Iterable, Sequence

from anygpu.errors import printable


def shortened(name: str, most: int = 44) -> str:
    """The end of a node's name tells it from the others."""
    return name if len(name) <= most else f"...{name[3 - most :]}"


def shape_text(shape: Sequence[int | str] | None) -> str:
    return "unknown" if shape is None else f"({', '.join(map(str, shape))})"


def bytes_text(count: float) -> str:
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


def flops_text(per_second: float) -> str:
    unit, size = ("T", 1e12) if per_second >= 1e12 else ("G", 1e9) if per_second >= 1e9 else ("M", 1e6)
    return f"{per_second / size:.1f} {unit}FLOP/s"


def time_text(ms: float) -> str:
    if abs(ms) >= 999.5:
        return f"{ms / 1e3:.2f} s"
    return f"{ms:.3g} ms" if abs(ms) >= 0.09995 else f"{ms * 1e3:.1f} us"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()) -> list[str]:
    """Lines of aligned columns. The `numeric` ones are aligned on the right."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    formats = [f"{'>' if title in numeric else '<'}{width}" for title, width in zip(header, widths)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in cells]
