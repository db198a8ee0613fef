"""Text to tokens and back, on a pipeline of the `tokenizers` library."""

import codecs
import contextlib
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers

from anygpu.api.language.files import named_tokens, read_settings, read_text
from anygpu.errors import InputError, ModelError, UnsupportedError, printable, quoted

# Put inside a control token's text, this keeps it from being matched. The normalizer, which runs after the matching,
# takes it out again. It is random cuneiform: no text holds it, and a template's filters leave it alone.
GUARD = "".join(chr(0x12000 + secrets.randbelow(0x300)) for _ in range(8))

# Some files do not mark the tokens that frame a turn as special.
_LIKE_CONTROL = re.compile("<[|\uff5c].+[|\uff5c]>")
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a byte as its own character if that is visible, and count the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


class Tokenizer:
    """`prefix` and `suffix` are the tokens that the model expects around a text, such as BOS."""

    def __init__(self, pipeline: tokenizers.Tokenizer, prefix: Sequence[int], suffix: Sequence[int]) -> None:
        self.prefix, self.suffix = list(prefix), list(suffix)
        added = pipeline.get_added_tokens_decoder()
        controls = {id: token for id, token in added.items() if token.special or _LIKE_CONTROL.fullmatch(token.content)}
        self.controls = {id: token.content for id, token in controls.items()}
        # These would be matched after the guard is gone.
        late = [token for token in controls.values() if token.normalized]
        pipeline.add_special_tokens(
            [tokenizers.AddedToken(x.content, lstrip=x.lstrip, rstrip=x.rstrip, normalized=False) for x in late]
        )
        steps = [] if pipeline.normalizer is None else [pipeline.normalizer]
        pipeline.normalizer = normalizers.Sequence([normalizers.Replace(GUARD, ""), *steps])
        self._pipeline, self._added = pipeline, added.keys()
        self._is_byte_level = isinstance(pipeline.decoder, decoders.ByteLevel)

    def encode(self, text: str) -> list[int]:
        """Without the prefix and the suffix."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text has a lone surrogate, {text[error.start]!a}, which is no character.") from None
        with library_errors("the model's tokenizer cannot encode the text"):
            tokens: list[int] = self._pipeline.encode(text, add_special_tokens=False).ids
        return tokens

    def settings(self) -> dict[str, Any]:
        """The pipeline as in tokenizer.json. Its normalizer is a sequence, which does not know this process's guard."""
        settings: dict[str, Any] = json.loads(self._pipeline.to_str())
        del settings["normalizer"]["normalizers"][0]
        return settings

    def guarded(self, text: str) -> str:
        """The same text, in which `encode` finds no control token."""
        cuts = {0, len(text)}
        for control in self.controls.values():
            if control in text:
                cuts.update(match.start() + 1 for match in re.finditer(f"(?={re.escape(control)})", text))
        ordered = sorted(cuts)
        return GUARD.join(text[start:end] for start, end in itertools.pairwise(ordered))

    def decode(self, tokens: Sequence[int]) -> str:
        """The inverse of `encode` with its prefix and suffix. Bytes that are not UTF-8 become U+FFFD."""
        tokens = list(tokens)
        if tokens[: len(self.prefix)] == self.prefix:
            del tokens[: len(self.prefix)]
        if self.suffix and tokens[-len(self.suffix) :] == self.suffix:
            del tokens[-len(self.suffix) :]
        return b"".join(self._bytes(token, index == 0) for index, token in enumerate(tokens)).decode(errors="replace")

    def stream(self, tokens: Iterable[int], starts_text: bool) -> Iterator[str]:
        """Whole characters, as the tokens complete them. Control tokens give none."""
        characters = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            if token not in self.controls:
                if piece := characters.decode(self._bytes(token, starts_text)):
                    yield piece
                starts_text = False

    def _bytes(self, token: int, starts_text: bool) -> bytes:
        spelling: str | None = self._pipeline.id_to_token(token)
        # An embedding is often padded with rows that have no token.
        if spelling is None:
            return b""
        if self._is_byte_level:
            if token in self._added or not _BYTES.keys() >= set(spelling):
                return spelling.encode()
            return bytes(map(_BYTES.__getitem__, spelling))
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        if self._pipeline.decoder is None:
            return (spelling if starts_text else f" {spelling}").encode()
        # A decoder drops the space before a text's first token, so a later one is decoded behind a letter.
        before = [] if starts_text else ["a"]
        text: str = self._pipeline.decoder.decode([*before, spelling])
        return text[len(before) :].encode()


@contextlib.contextmanager
def library_errors(message: str) -> Iterator[None]:
    """The library raises plain Exceptions. Some damaged files make it panic, with a class that cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise ModelError(f"{message}: {printable(str(error))}") from error


def folder_tokenizer(folder: Path) -> Tokenizer:
    if not (path := folder / "tokenizer.json").exists():
        raise UnsupportedError(f"the model's folder has no {path.name}, so it takes token ids and no text.")
    with library_errors(f"{quoted(path)} is not a valid tokenizer"):
        pipeline = tokenizers.Tokenizer.from_str(read_text(path))
        pipeline.no_truncation()
        pipeline.no_padding()
        _add_configured_tokens(pipeline, folder)
        # The post-processor shows what it adds only by adding it.
        framed = pipeline.post_process(tokenizers.Tokenizer(models.WordLevel({"a": 0})).encode("a"))
    if (mask := framed.special_tokens_mask).count(0) != 1:
        raise UnsupportedError(f"the post-processor of {quoted(path)} drops or repeats the text.")
    return Tokenizer(pipeline, framed.ids[: mask.index(0)], framed.ids[mask.index(0) + 1 :])


def _add_configured_tokens(pipeline: tokenizers.Tokenizer, folder: Path) -> None:
    """As in transformers, tokenizer_config.json may add tokens, and make control tokens of ordinary ones."""
    known = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    listed = read_settings(folder / "tokenizer_config.json").section("added_tokens_decoder")
    for id in sorted(listed.values, key=lambda id: (len(id), id)):
        entry = listed.section(id)
        if (text := entry.text("content")) not in known:
            flags = {flag: entry.flag(flag) for flag in ("single_word", "lstrip", "rstrip", "normalized", "special")}
            pipeline.add_tokens([tokenizers.AddedToken(text, **flags)])
            known.add(text)
            if str(pipeline.token_to_id(text)) != id:
                raise listed.invalid(id, "the token that tokenizer.json has there")
    named = {text for text in named_tokens(folder).values() if pipeline.token_to_id(text) is not None}
    pipeline.add_special_tokens(sorted(named - known))
