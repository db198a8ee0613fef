"""Markdown tables, and the marked sections of a page that hold them."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

_MARKERS = re.compile(r"(<!-- begin (\S+) -->\n)(.*?)(<!-- end \2 -->)", re.DOTALL)


def table(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def first_table(section: str) -> list[dict[str, str]]:
    """Each line's cells by their headings."""
    lines = itertools.takewhile(lambda line: line.startswith("|"), section.strip().splitlines())
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return [dict(zip(cells[0], line)) for line in cells[2:]]


def sections(page: Path) -> dict[str, str]:
    return {match[2]: match[3].strip() for match in _MARKERS.finditer(page.read_text(encoding="utf-8"))}


def rewrite(page: Path, new: Mapping[str, str]) -> None:
    """Replace these sections, and leave the others."""
    if missing := set(new) - set(sections(page)):
        raise ValueError(f"{page} has no markers for: {', '.join(sorted(missing))}")
    text = _MARKERS.sub(
        lambda match: f"{match[1]}\n{new[match[2]]}\n\n{match[4]}" if match[2] in new else match[0],
        page.read_text(encoding="utf-8"),
    )
    page.write_text(text, encoding="utf-8")
