"""A profile as one HTML document, which needs no other file and no network."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

# Each module comes after those that it imports.
_MODULES = ("dom", "format", "colours", "tooltip", "summary", "breakdown", "timeline", "roofline", "table", "main")
_IMPORTS_AND_EXPORTS = re.compile(r"^import [^;]*;\n|^export ", re.MULTILINE)


def render(profile: Mapping[str, Any]) -> str:
    """The profile enters the document only as JSON, and the scripts write its strings only as text."""
    script = _script()
    return Template(_source("page.html")).substitute(
        style=_source("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Without "<", no string can close the element or open a comment in it.
        profile=json.dumps(dict(profile), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def embedded(profile: Mapping[str, Any]) -> str:
    """The page for a notebook. A sandboxed frame keeps its styles and ids from the notebook and from other reports."""
    return (
        '<iframe title="anygpu profile" sandbox="allow-scripts" '
        'style="width: 100%; height: 800px; border: 1px solid #8884; box-sizing: border-box; resize: vertical" '
        f'srcdoc="{html.escape(render(profile))}"></iframe>'
    )


def _script() -> str:
    """Inline modules cannot import each other, so they are joined into one, and share its top-level names."""
    return "\n".join(_IMPORTS_AND_EXPORTS.sub("", _source(f"{module}.js")) for module in _MODULES)


def _source(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")
