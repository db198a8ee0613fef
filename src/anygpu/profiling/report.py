"""A profile, and the forms in which it is shown and saved."""

import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from anygpu.errors import InputError, quoted
from anygpu.profiling import page, text
from anygpu.profiling.chrome_trace import chrome_trace
from anygpu.profiling.compare import Comparison, compare
from anygpu.support import files

FORMAT, VERSION = "anygpu-profile", 1

_WRITERS: dict[str, Callable[[Mapping[str, Any]], str]] = {
    ".html": page.render,
    ".trace.json": lambda profile: json.dumps(chrome_trace(profile)),
    ".json": lambda profile: json.dumps(profile, indent=1),
    ".txt": lambda profile: text.render(profile) + "\n",
}


class Report:
    """Where the time of a run goes. Make one with `model.profile`, or open a saved one with `Report.load`."""

    def __init__(self, profile: Mapping[str, Any]) -> None:
        self._profile = profile

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Report":
        """Open a profile that was saved as JSON."""
        try:
            # From bytes, the parser takes UTF-16 and byte-order marks too, as PowerShell's redirection writes them.
            profile = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {quoted(path)}: {error.strerror or error}.") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{quoted(path)} is not a profile saved as JSON: {error}.") from error
        if not isinstance(profile, dict) or profile.get("format") != FORMAT:
            raise InputError(f"{quoted(path)} is not a profile. Save one with `anygpu profile MODEL -o FILE.json`.")
        if profile.get("version") != VERSION:
            version = quoted(profile.get("version"))
            raise InputError(f"{quoted(path)} has version {version}, but this anygpu reads {VERSION}. Upgrade anygpu.")
        try:
            text.render(profile), str(compare(profile, profile))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"the profile {quoted(path)} is damaged: {error!r}.") from error
        return cls(profile)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self._profile))

    def save(self, path: str | os.PathLike[str]) -> None:
        """The name decides the form: `.html`, `.json`, `.trace.json` for Perfetto, or `.txt`."""
        content = writer_for(Path(path))(self._profile)
        with files.replacing(Path(path)) as file:
            file.write(content.encode(errors="backslashreplace"))

    def compare(self, after: "Report") -> Comparison:
        """What changed from this profile to a later one."""
        return compare(self._profile, after._profile)

    def __repr__(self) -> str:
        return text.render(self._profile)

    def _repr_html_(self) -> str:
        return page.embedded(self._profile)


def writer_for(path: Path) -> Callable[[Mapping[str, Any]], str]:
    for ending, writer in _WRITERS.items():
        if path.name.lower().endswith(ending):
            return writer
    raise InputError(f"cannot save a profile to {quoted(path)}: the name must end in {', '.join(_WRITERS)}.")
