"""Builds a tokenizer from the vocabulary in a GGUF file's metadata."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from anygpu.api.language.tokenizer import Tokenizer, library_errors
from anygpu.errors import ModelError, UnsupportedError, quoted
from anygpu.frontends.language.settings import Settings

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\u2581"
# GGUF has room for one EOS, and converters often leave out the token that ends a turn.
_END_TEXTS = frozenset(
    ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
)


class _Splitting(NamedTuple):
    """Each pattern splits what the one before left. With `whole_words`, a word that is a token needs no merges."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_ENDING = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_ENDING}|{_LEAD}\p{{L}}+"
_CASED_WORD = rf"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"

_LLAMA3 = _Splitting((rf"{_WORD}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",), whole_words=True, adds_bos=True)
_QWEN2 = _Splitting((rf"{_WORD}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",))
# By the value of tokenizer.ggml.pre.
_SPLITTINGS = {
    "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "dbrx": _Splitting(_LLAMA3.patterns),
    "gpt-4o": _Splitting((rf"{_CASED_WORD}{_ENDING}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",)),
    "tekken": _Splitting((rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",), whole_words=True, adds_bos=True),
}


def gguf_tokenizer(metadata: Settings) -> Tokenizer:
    kind = metadata.text("tokenizer.ggml.model", "none")
    if kind in ("none", "no_vocab"):
        raise UnsupportedError("the model's file has no vocabulary, so it takes token ids and no text.")
    if kind not in ("gpt2", "llama"):
        raise UnsupportedError(f'the tokenizer {quoted(kind)} is not supported, only "gpt2" and "llama" are.')
    tokens = metadata.items("tokenizer.ggml.tokens", str)
    if not tokens:
        raise ModelError(f"the model's file names the tokenizer {quoted(kind)}, but has no tokenizer.ggml.tokens.")
    types = _for_each(metadata, "tokenizer.ggml.token_type", _NORMAL, len(tokens))
    vocabulary = {token: id for id, token in enumerate(tokens)}
    if kind == "llama":
        pipeline, adds_bos = _sentencepiece(metadata, vocabulary, tokens, types), True
    else:
        name = metadata.text("tokenizer.ggml.pre", "") or "default"
        if name not in _SPLITTINGS:
            raise UnsupportedError(f"the pre-tokenizer {quoted(name)} is not supported, only {', '.join(_SPLITTINGS)}.")
        pipeline, adds_bos = _byte_level(metadata, vocabulary, _SPLITTINGS[name]), _SPLITTINGS[name].adds_bos

    # Phi-3's tokens swallow the white space after them, for which GGUF has no key.
    strips = kind == "llama" and metadata.text("general.architecture", "") == "phi3"
    ends = end_tokens(metadata)
    pipeline.add_tokens(
        [
            tokenizers.AddedToken(
                token,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=False,
                special=type != _USER_DEFINED or id in ends,
            )
            for id, (token, type) in enumerate(zip(tokens, types))
            if type in (_UNKNOWN, _CONTROL, _USER_DEFINED) or id in ends
        ]
    )
    return Tokenizer(pipeline, _added(metadata, "bos", adds_bos), _added(metadata, "eos", False))


def named_token(metadata: Settings, name: str) -> int | None:
    """The id of "bos", "eos" and so on. Converters say that there is none with an id outside the vocabulary."""
    usual = {"unknown": 0, "bos": 1, "eos": 2} if metadata.text("tokenizer.ggml.model", "") == "llama" else {}
    token = metadata.values.get(key := f"tokenizer.ggml.{name}_token_id", usual.get(name, -1))
    if type(token) is not int:
        raise metadata.invalid(key, "a whole number")
    tokens = metadata.values.get("tokenizer.ggml.tokens")
    return None if token < 0 or (isinstance(tokens, list) and token >= len(tokens)) else token


def end_tokens(metadata: Settings) -> frozenset[int]:
    named = (named_token(metadata, name) for name in ("eos", "eot", "eom"))
    spelled = (id for id, token in enumerate(metadata.items("tokenizer.ggml.tokens", str)) if token in _END_TEXTS)
    return frozenset(token for token in (*named, *spelled) if token is not None)


def _for_each(metadata: Settings, key: str, default: float, count: int) -> list[Any]:
    return metadata.items(key, type(default), count) if metadata.has(key) else [default] * count


def _added(metadata: Settings, name: str, by_default: bool) -> list[int]:
    token = named_token(metadata, name)
    return [token] if token is not None and metadata.flag(f"tokenizer.ggml.add_{name}_token", by_default) else []


def _byte_level(metadata: Settings, vocabulary: dict[str, int], splitting: _Splitting) -> tokenizers.Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in metadata.items("tokenizer.ggml.merges", str)]
    if not metadata.has("tokenizer.ggml.merges"):
        raise ModelError("the model's file has a byte-level vocabulary, but no tokenizer.ggml.merges.")
    # The library would panic on some such merges, and print that.
    for left, right in merges:
        if left + right not in vocabulary:
            raise ModelError(f"the vocabulary lacks {quoted(left + right)}, which tokenizer.ggml.merges makes.")
    with library_errors("tokenizer.ggml.merges does not fit the vocabulary"):
        pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _sentencepiece(
    metadata: Settings, vocabulary: dict[str, int], tokens: Sequence[str], types: Sequence[int]
) -> tokenizers.Tokenizer:
    scores = _for_each(metadata, "tokenizer.ggml.scores", 0.0, len(tokens))
    if any(map(math.isnan, scores)):
        raise ModelError("tokenizer.ggml.scores holds NaN.")
    pieces = {token: score for token, score, type in zip(tokens, scores, types) if type not in (_UNKNOWN, _CONTROL)}
    unknown = tokens[types.index(_UNKNOWN)] if _UNKNOWN in types else "<unk>"
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, _merges(pieces), unk_token=unknown, byte_fallback=True))
    prefixes = metadata.flag("tokenizer.ggml.add_space_prefix", True)
    pipeline.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefixes, normalizers.Replace(" ", _SPACE)]
    )
    pipeline.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.Fuse(), decoders.Strip(" ", int(prefixes), 0)]
    )
    return pipeline


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the piece of the highest score, and of equals the leftmost.

    Merges cannot be of equal rank. Preferring the longest left half comes to the same, since it lets the leftmost
    piece go on growing. That matters for runs of spaces, which all have one score.
    """
    lengths = {len(piece) for piece in scores}
    merges = [
        (left, right)
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in range(len(piece) - 1, 0, -1)
        if cut in lengths and (right := piece[cut:]) in scores and (left := piece[:cut]) in scores
    ]
    runs = [index for index, (left, right) in enumerate(merges) if right[0] == _SPACE and {*left, *right} == {_SPACE}]
    ordered = sorted((merges[index] for index in runs), key=lambda pair: (-scores["".join(pair)], -len(pair[0])))
    for index, pair in zip(runs, ordered):
        merges[index] = pair
    return merges
