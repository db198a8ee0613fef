"""A language model with its tokenizer, its chat template and its defaults."""

import contextlib
import dataclasses
import functools
import itertools
import numbers
import os
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, cast

import numpy as np

from anygpu.api.decoding.continuation import Continuation, Sampling
from anygpu.api.language import prompts
from anygpu.api.language.defaults import folder_defaults, gguf_defaults
from anygpu.api.language.gguf_tokenizer import gguf_tokenizer
from anygpu.api.language.prompts import Message
from anygpu.api.language.stops import checked_stops, until
from anygpu.api.language.templates import Templates, folder_templates, gguf_templates
from anygpu.api.language.tokenizer import Tokenizer, folder_tokenizer
from anygpu.api.opening import opened, require_supported
from anygpu.errors import InputError, OutOfMemoryError, UnsupportedError, quoted
from anygpu.frontends.language import read_checkpoint
from anygpu.frontends.language.settings import Settings
from anygpu.graph.dtypes import FLOAT32, Array
from anygpu.graph.precision import PrecisionName, precision_named
from anygpu.runtime import DeviceChoice, select
from anygpu.runtime.gpu import opening_ahead
from anygpu.support.display import bytes_text
from anygpu.support.pools import Pool
from anygpu.support.threads import new_lock

# A generator that has lost the cache to another must read its tokens again. It then makes this many in one go.
_TURN = 32


@dataclasses.dataclass
class Generation:
    """Figures of one call of `generate`, which grow as it goes. `tokens` counts an end token too."""

    prompt_tokens: int
    reused_tokens: int = 0
    tokens: int = 0
    first_token_seconds: float = 0.0
    tokens_per_second: float | None = None
    plans: int = 0
    reason: Literal["end", "stop", "max_tokens", "context"] | None = None


class LanguageModel:
    """A GGUF file, or a folder of safetensors or ONNX, from a path or "hf://owner/repo".

    `context` is the most tokens that a prompt and its answer may have together: by default, all that the model allows.
    `device` and `precision` are those of `anygpu.load`. The weights go to the GPU when they are first needed.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        device: DeviceChoice = None,
        context: int | None = None,
        precision: PrecisionName = "f16",
    ) -> None:
        policy = precision_named(precision)
        if context is not None:
            _require_count("context", context, least=1)
        with opening_ahead(device):
            checkpoint = read_checkpoint(source)
            require_supported(checkpoint.source)
            if context is not None and context > checkpoint.context:
                raise InputError(f"context is {context:,}, but the model allows {checkpoint.context:,} tokens at most.")
            self._folder, self._metadata = checkpoint.folder, Settings(checkpoint.metadata, quoted(source))
            self._defaults = folder_defaults(self._folder) if self._folder else gguf_defaults(self._metadata)
            # Built while the device opens. What is wrong with it matters only once text is used.
            self._building = Pool(1).submit(functools.partial(_tokenizer_of, self._folder, self._metadata))
        self.device, self.context = select(device), int(context or checkpoint.context)
        self.vocabulary, self._weight_bytes = checkpoint.vocabulary, checkpoint.weight_bytes
        with self._fitting():
            self.model = opened(checkpoint.source, self.device, policy, tuned=True)
            self._continuation = Continuation(self.model, self.context)
        # The figures of the generator that ran last, which is also the one whose tokens are in the cache.
        self.generation: Generation | None = None
        self._lock, self._title = new_lock(), Path(os.fsdecode(source)).name or "model"

    @property
    def has_chat_template(self) -> bool:
        return "default" in self._templates.sources

    def encode(self, text: str | Sequence[Message], variables: Mapping[str, Any] | None = None) -> list[int]:
        """The tokens of a text, with any BOS that the model expects, or of chat messages in the model's template."""
        if isinstance(text, str):
            _refuse_variables(variables)
            return self._tokenizer.prefix + self._tokenizer.encode(text) + self._tokenizer.suffix
        if not prompts.is_chat(text):
            raise InputError(f"encode takes text or a list of chat messages, not {type(text).__name__}.")
        tokens = prompts.chat_tokens(text, {} if variables is None else variables, self._templates, self._tokenizer)
        # transformers leaves BOS to the template. A template in GGUF may count on llama.cpp to add it.
        return tokens if self._folder else prompts.with_prefix(tokens, self._tokenizer)

    def decode(self, tokens: Sequence[int] | Array) -> str:
        """The text of tokens. Control tokens are spelled out, except for those that `encode` adds."""
        return self._tokenizer.decode(prompts.checked_tokens(tokens, self.vocabulary))

    def logits(self, tokens: Sequence[int] | Array) -> Array:
        """float32 of shape (len(tokens), vocabulary). Each row has the scores of the token that follows."""
        checked = prompts.checked_tokens(tokens, self.vocabulary)
        with self._fitting():
            return self._continuation.logits(checked) if checked else np.zeros((0, self.vocabulary), FLOAT32)

    def generate(
        self,
        prompt: str | Sequence[Message] | Sequence[int] | Array,
        max_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_end: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> Generator[Any, None, None]:
        """Continue a text or answer chat messages, in pieces of text. A list of token ids is continued in ids.

        It ends before an end token or a `stop` string, or after `max_tokens`. None means the model's own default.
        `variables` are given to the chat template, such as {"enable_thinking": False}.
        """
        self.model._open()
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": repetition_penalty}
        chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        sampling = dataclasses.replace(self._defaults.sampling, **chosen, seed=seed)
        if (most := self._defaults.max_tokens if max_tokens is None else max_tokens) is not None:
            _require_count("max_tokens", most, least=0)
        ends = frozenset() if ignore_end else self._defaults.end_tokens

        is_chat = prompts.is_chat(prompt)
        if not is_chat:
            _refuse_variables(variables)
        if not is_chat and not isinstance(prompt, str):
            if stop:
                raise InputError("stop strings need a prompt of text or messages, not of token ids.")
            tokens = self._fitted(prompt)
            return self._ids(tokens, sampling, most, ends, Generation(len(tokens)))

        tokenizer, stops = self._tokenizer, self._defaults.stop if stop is None else checked_stops(stop)
        if isinstance(prompt, str):
            tokens = prompts.with_prefix(tokenizer.encode(prompt), tokenizer)
        else:
            tokens = self.encode(cast(Sequence[Message], prompt), variables)
        # A control token gives no text in which to find a stop string. A turn ends with the tokenizer's own EOS, which
        # a chat model's config may not list.
        closers = (*stops, self._templates.tokens.get("eos_token") if is_chat and not ignore_end else None)
        ends |= {token for token, text in tokenizer.controls.items() if text in closers}
        figures = Generation(len(tokens))
        ids = self._ids(self._fitted(tokens), sampling, most, ends, figures)
        return _text(tokenizer.stream(ids, starts_text=is_chat or tokens == tokenizer.prefix), stops, figures)

    def export(self, folder: str | os.PathLike[str], gpu: str | None = None) -> None:
        """Write a folder whose `model.js` generates in a web page, with this context, precision and defaults."""
        from anygpu.api.decoding.exporting import export_sequences, sampling_defaults
        from anygpu.api.language.exporting import text_document

        precision, text, no_text = self.model._open()[0].precision, None, ""
        try:
            tokenizer = self._tokenizer
        except UnsupportedError as error:
            no_text = str(error)
        else:
            text = text_document(tokenizer, self._templates, chat_has_prefix=not self._folder)
        own = self._defaults
        defaults = sampling_defaults(own.sampling) | {"maxTokens": own.max_tokens, "stop": own.stop}
        facts = {"context": self.context, "chunk": self._continuation.chunk, "vocabulary": self.vocabulary}
        page = {**facts, "ends": sorted(own.end_tokens), "defaults": defaults, "noText": no_text}
        export_sequences(self._continuation.sequences, folder, self._title, precision, page, text, gpu=gpu)

    def close(self) -> None:
        """Give back the model's memory. Closing twice is harmless."""
        self._continuation.close()
        self.model.close()
        self.__dict__.pop("_templates", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<anygpu.LanguageModel with a context of {self.context:,} tokens on {self.device}>"

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._building.result()

    @functools.cached_property
    def _templates(self) -> Templates:
        return folder_templates(self._folder) if self._folder else gguf_templates(self._metadata)

    def _fitted(self, prompt: object) -> list[int]:
        tokens = prompts.checked_tokens(prompt, self.vocabulary)
        if not tokens:
            raise InputError("the prompt is empty, and the model needs at least one token to go on from.")
        if len(tokens) >= self.context:
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, which leaves no room in the context of {self.context:,}."
            )
        return tokens

    def _ids(
        self, prompt: list[int], sampling: Sampling, most: int | None, ends: frozenset[int], figures: Generation
    ) -> Generator[int, None, None]:
        room = self.context - len(prompt)
        for token in self._picked(prompt, sampling, room if most is None else min(most, room), ends, figures):
            if token in ends:
                figures.reason = "end"
                return
            yield token
        figures.reason = "max_tokens" if most is not None and most <= room else "context"
        if figures.reason == "context":
            raise InputError(
                f"the context of {self.context:,} tokens is full, with {len(prompt):,} of the prompt and {room:,} more."
            )

    def _picked(
        self, prompt: list[int], sampling: Sampling, count: int, ends: frozenset[int], figures: Generation
    ) -> Iterator[int]:
        """No lock is held between tokens, where a generator may be dropped."""
        continuation, start = self._continuation, time.perf_counter()
        with self._lock:
            picked, self.generation = continuation.generate(prompt, sampling, count), figures
            figures.reused_tokens = continuation.reused
        while figures.tokens < count:
            turn = []
            with self._lock, self._fitting():
                length, self.generation = 1 if self.generation is figures else _TURN, figures
                for token in itertools.islice(picked, length):
                    turn.append(token)
                    if token in ends:
                        break
            for token in turn:
                seconds = time.perf_counter() - start
                if figures.tokens:
                    figures.tokens_per_second = figures.tokens / (seconds - figures.first_token_seconds)
                else:
                    figures.first_token_seconds = seconds
                figures.tokens, figures.plans = figures.tokens + 1, continuation.plans
                yield token

    @contextlib.contextmanager
    def _fitting(self) -> Iterator[None]:
        try:
            yield
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"the model does not fit in the memory of {self.device}. Its weights take "
                f"{bytes_text(self._weight_bytes)}, and its cache grows with the text, up to {self.context:,} tokens. "
                "Try a smaller quantisation, a shorter context, or another device."
            ) from error


def _tokenizer_of(folder: Path | None, metadata: Settings) -> Tokenizer:
    return folder_tokenizer(folder) if folder else gguf_tokenizer(metadata)


def _text(pieces: Iterator[str], stops: Sequence[str], figures: Generation) -> Generator[str, None, None]:
    if (yield from until(pieces, stops)):
        figures.reason = "stop"


def _require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _refuse_variables(variables: object) -> None:
    if variables is not None:
        raise InputError("variables are for the chat template, which only a prompt of messages uses.")
