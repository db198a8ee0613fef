"""A bar chart of the models' and detectors' times, as SVG.

It is drawn from the page's tables, which may come from different runs, so that the two always agree.
"""

import re
from collections.abc import Iterator, Mapping
from html import escape

from benchmarks.page import first_table

_PANELS = {"models": "Models", "detectors": "TensorFlow.js detectors"}
# Mid-tones throughout, since an image cannot know the colour of the page behind it.
_INK = "#767d86"
_COLOURS = {
    "anygpu": "#2f81f7",
    "ORT default": "#dba15b",
    "ORT captured": "#d1701c",
    "PyTorch eager": "#aab0b8",
    "PyTorch CUDA graph": "#6e7681",
    "TensorFlow.js": "#2da58e",
}
_WIDTH, _LEFT, _LONGEST = 800, 170, 450
_BAR, _PITCH, _GAP = 12, 15, 14


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}"{style and " "}{style}>{escape(words)}</text>'


def _times(section: str) -> Iterator[tuple[str, dict[str, float]]]:
    for line in first_table(section):
        cells = {engine: line.get(f"{engine} ms", "") for engine in _COLOURS}
        if times := {engine: float(cell) for engine, cell in cells.items() if re.fullmatch(r"\d+\.\d+", cell)}:
            yield line["Model"], times


def draw(sections: Mapping[str, str]) -> str:
    """Each panel has a linear scale of its own, from zero."""
    shapes, y = [], 0
    for marker, title in _PANELS.items():
        section = sections.get(marker, "")
        if not (models := dict(_times(section))):
            continue
        card = re.search(r"\bcard (.+?)(?:, backend|, driver|\.$)", section, re.MULTILINE)
        heading = f"{title}{f' on {card[1]}' if card else ''}: ms for one run, shorter is faster"
        shapes.append(_text(8, y + 22, heading, 'font-size="15" font-weight="bold"'))
        y += 38
        scale = _LONGEST / max(0.01, *(time for times in models.values() for time in times.values()))
        for model, times in models.items():
            shapes.append(_text(_LEFT - 10, y + 10, model, 'text-anchor="end" font-size="13" font-weight="bold"'))
            for engine, time in times.items():
                size = f'width="{time * scale:.1f}" height="{_BAR}"'
                shapes.append(f'<rect x="{_LEFT}" y="{y}" {size} fill="{_COLOURS[engine]}"/>')
                style = f'font-weight="bold" fill="{_COLOURS[engine]}"' if engine == "anygpu" else ""
                shapes.append(_text(_LEFT + time * scale + 6, y + 10, f"{time:.2f} {engine}", style))
                y += _PITCH
            y += _GAP
    frame = f'width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame} {font}>'
    return "\n".join([opening, "<title>Time for one run of each model, by engine</title>", *shapes, "</svg>", ""])
