"""What a web page needs to turn text into tokens and back. js/text/ reads it."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from anygpu import sources
from anygpu.api.language.templates import Templates, folder_templates
from anygpu.api.language.tokenizer import Tokenizer, folder_tokenizer
from anygpu.errors import Error, InputError, UnsupportedError, quoted
from anygpu.plan.encoding import Json

# A page checks that its library splits this as Python's does.
_SAMPLE = "Hello,  world! It's 12345 o'clock.\n\n\tÉté — Привет 你好 (x+=1)"
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def text_document(tokenizer: Tokenizer, templates: Templates, chat_has_prefix: bool) -> Json:
    pipeline = tokenizer.settings()
    pipeline["pre_tokenizer"] = pipeline["pre_tokenizer"] and _restated(pipeline["pre_tokenizer"])
    return {
        "pipeline": pipeline | {"post_processor": None},
        "prefix": tokenizer.prefix,
        "suffix": tokenizer.suffix,
        "controls": sorted(tokenizer.controls.items()),
        "templates": templates.sources,
        "tokens": templates.tokens,
        "chatHasPrefix": chat_has_prefix,
        "sample": [_SAMPLE, tokenizer.encode(_SAMPLE)],
        "chatSample": _chat_sample(templates),
    }


def _chat_sample(templates: Templates) -> tuple[list[Json], str] | None:
    """None if the template has no one right answer, or none at all."""
    messages = [{"role": role, "content": f" {role} {_SAMPLE}"} for role in ("user", "assistant", "user")]
    with contextlib.suppress(Error):
        if "strftime_now" not in templates.sources.get("default", ""):
            return messages, templates.render({"messages": messages})
    return None


def tokenizer_document(source: str | os.PathLike[str]) -> Json:
    """For a decoder, which is given exactly the tokens of a text."""
    path = Path(sources.resolve(source))
    if not path.is_dir() and path.name != "tokenizer.json":
        raise InputError(f"tokenizer must be a tokenizer.json or its folder, not {quoted(source)}.")
    folder = path if path.is_dir() else path.parent
    return text_document(folder_tokenizer(folder), folder_templates(folder), False) | {"prefix": [], "suffix": []}


def _restated(step: Json) -> Json:
    """JavaScript's library has its own idea of a digit and of a space, except in a pattern that it is given."""

    def split(pattern: str) -> Json:
        return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}

    steps: list[Any] = [step]
    match step:
        case {"type": "Sequence"}:
            steps = list(map(_restated, step["pretokenizers"]))
        case {"type": "Digits"}:
            steps = [split(r"\p{N}" if step["individual_digits"] else r"\p{N}+")]
        case {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}:
            steps = [split(_WORDS), step | {"use_regex": False}]
        case {"type": "Split", "behavior": "Contiguous", "invert": False, "pattern": {"Regex": pattern}}:
            steps = [split(f"(?:{pattern})+")]
        case {"type": "Split", "behavior": "MergedWithPrevious" | "MergedWithNext", "pattern": pattern}:
            # Gemma's splits at spaces, which its normalizer has replaced.
            if pattern != {"String": " "}:
                raise UnsupportedError(f"JavaScript's tokenizer cannot split text as in {json.dumps(step)}.")
    return steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
