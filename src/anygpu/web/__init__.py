"""Exports a model to a folder that a web page can load. `runtime` is the JavaScript that replays it."""

from anygpu.web.export import export
from anygpu.web.folder import summary
from anygpu.web.subject import Example, Exported, examples_in

__all__ = ["Example", "Exported", "examples_in", "export", "summary"]
