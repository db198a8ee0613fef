"""Checks what a caller gives as a prompt, and makes tokens of it."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.api.language.templates import Templates
from anygpu.api.language.tokenizer import GUARD, Tokenizer
from anygpu.errors import InputError, printable, quoted

Message = Mapping[str, Any]


def checked_tokens(given: object, vocabulary: int) -> list[int]:
    tokens = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(tokens, list | tuple | range):
        raise InputError(f"tokens must be a list of ids, not {_shown(given)}.")
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, int | np.integer):
            raise InputError(f"tokens must be one flat list of integers, but hold {_shown(token)}.")
        if not 0 <= token < vocabulary:
            raise InputError(f"there is no token {token}: the model's are 0 to {vocabulary - 1}.")
    return list(map(int, tokens))


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)


def with_prefix(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """With one BOS, whether or not the text spelled it out."""
    return tokens if tokens[: len(tokenizer.prefix)] == tokenizer.prefix else tokenizer.prefix + tokens


def chat_tokens(
    messages: Sequence[Message], variables: Mapping[str, Any], templates: Templates, tokenizer: Tokenizer
) -> list[int]:
    """Only the template can write a control token."""

    def guarded(value: object) -> Any:
        if isinstance(value, str):
            return tokenizer.guarded(value)
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {guarded(key): guarded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(guarded, value))
        if value is None or isinstance(value, int | float):
            return value
        raise InputError(f"messages and variables may hold only what JSON can, not {_shown(value)}.")

    if not isinstance(variables, Mapping) or "messages" in variables:
        raise InputError(f'variables must be a dict with no key "messages", not {_shown(variables)}.')
    try:
        given = guarded({**variables, "messages": [_checked(*entry) for entry in enumerate(messages)]})
    except RecursionError:
        raise InputError("the messages or variables are nested too deeply.") from None
    # A template's tojson may have escaped the guard.
    return tokenizer.encode(templates.render(given).replace(json.dumps(GUARD)[1:-1], GUARD))


def _checked(index: int, message: object) -> Message:
    """Content in parts is joined, since few templates of text models expect it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'message {index} must be a dict with a "role" and a "content", not {_shown(message)}.')
    content = message.get("content")
    if isinstance(content, list | tuple):
        for part in content:
            if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                kind = quoted(part.get("type")) if isinstance(part, Mapping) else _shown(part)
                raise InputError(f'message {index} has a part {kind}. Parts must be {{"type": "text", "text": ...}}.')
        return {**message, "content": "".join(part["text"] for part in content)}
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise InputError(f'the "content" of message {index} must be text, not {_shown(content)}.')
    return message


def _shown(value: object) -> str:
    return printable(reprlib.repr(value))
