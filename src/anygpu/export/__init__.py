"""Exports a model to a folder that a web page can load. The JavaScript that replays it is in js/."""

from anygpu.export.files import export
from anygpu.export.folder import summary
from anygpu.export.subject import Example, Exported, examples_in, exported_sizes

__all__ = ["Example", "Exported", "examples_in", "export", "exported_sizes", "summary"]
