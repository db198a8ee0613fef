"""One sequence of a language model, whose cache serves each prompt that begins as the last one did."""

import numbers
from collections.abc import Iterator, Sequence

import numpy as np

from anygpu.api.decoding.engine import StepEngine
from anygpu.api.decoding.sampling import Sampling
from anygpu.api.decoding.sequence import Sequences
from anygpu.api.decoding.step import LOGITS
from anygpu.api.feeds import host_array
from anygpu.api.model import Model
from anygpu.errors import DeviceError, InputError, UnsupportedError, quoted
from anygpu.graph.dtypes import INT32_MAX, Array
from anygpu.support.threads import new_lock

__all__ = ["Continuation", "Sampling"]

# The most tokens of a run. Fewer where their logits are stored, since each has a row as long as the vocabulary.
_CHUNK, _LOGITS_CHUNK = 512, 128


class Continuation:
    """`reused` is the number of the last prompt's tokens that were in the cache."""

    def __init__(self, model: Model, context: int) -> None:
        self._model, self._context, self._lock = model, context, new_lock()
        self._sequences = Sequences(model, chunk=self.chunk)
        for name in self._sequences.lasting:
            raise UnsupportedError(f"the model needs input {quoted(name)}, but a language model is given only tokens.")
        # The cache holds the first of these. They are noted first, so that an interruption cannot part the two.
        self._tokens: list[int] = []
        self._is_closed = False
        self.reused = 0

    @property
    def sequences(self) -> Sequences:
        return self._sequences

    @property
    def chunk(self) -> int:
        """The most tokens of a run."""
        return min(_CHUNK, self._context)

    @property
    def plans(self) -> int:
        """How many have been compiled."""
        engine = self._sequences.engine
        return engine.plans if isinstance(engine, StepEngine) else 0

    def generate(self, tokens: Sequence[int] | Array, sampling: Sampling, count: int) -> Iterator[int]:
        """The `count` tokens that follow the whole sequence `tokens`. The iterator may be dropped at any point."""
        if not isinstance(count, numbers.Integral) or count < 0:
            raise InputError(f"the number of tokens to generate must be a whole number, 0 or more, not {count!r}.")
        prompt, seed = self._checked(tokens), int(np.random.default_rng(sampling.seed).integers(2**32))
        with self._lock:
            self._require_open()
            self.reused = self._reusable(prompt)
        return self._generated(prompt, sampling, seed, count)

    def logits(self, tokens: Sequence[int] | Array) -> Array:
        """Of shape (len(tokens), vocabulary)."""
        prompt = self._checked(tokens)
        with self._lock:
            self._require_open()
            self._sequences.rewind(0)
            self._tokens, self.reused = prompt, 0
            self._sequences.is_long = self._is_long(prompt)
            chunks = self._chunks(_LOGITS_CHUNK)
            return np.concatenate([self._sequences.read(chunk, output=LOGITS)[0] for chunk in chunks])

    def close(self) -> None:
        """Free the cache and the plans. The model stays open."""
        with self._lock:
            self._is_closed = True
            self._sequences.close()

    def _generated(self, tokens: list[int], sampling: Sampling, seed: int, count: int) -> Iterator[int]:
        sequences = self._sequences
        for left in range(count, 0, -1):
            with self._lock:
                self._require_open()
                self._require_room(len(tokens))
                if self._tokens is tokens and sequences.is_long == self._is_long(tokens):
                    picked = sequences.advance(np.array([tokens[-1:]]), min(left, self._context + 1 - len(tokens)))
                else:
                    # This is the first token, or another call has used the cache, or the sequence has become long.
                    sequences.rewind(self._reusable(tokens))
                    sequences.is_long = self._is_long(tokens)
                    self._tokens = tokens
                    sequences.sample(sampling, seed)
                    for chunk in self._chunks(_CHUNK):
                        picked = sequences.read(chunk)
                tokens.append(token := picked.item())
            yield token

    def _reusable(self, tokens: list[int]) -> int:
        """The last token is always read, as its logits are not kept."""
        if self._sequences.is_long != self._is_long(tokens):
            return 0
        most = min(self._sequences.length, len(tokens) - 1)
        differing = np.flatnonzero(np.not_equal(self._tokens[:most], tokens[:most]))
        return self._sequences.reachable(int(differing[0]) if differing.size else most)

    def _is_long(self, tokens: list[int]) -> bool:
        short = self._sequences.step.model.short_context
        return short is not None and len(tokens) > short

    def _chunks(self, size: int) -> list[Array]:
        """Of the tokens that have not been read."""
        starts = range(self._sequences.length, len(self._tokens), size)
        return [np.array([self._tokens[start : start + size]]) for start in starts]

    def _checked(self, tokens: Sequence[int] | Array) -> list[int]:
        array = host_array(tokens, subject="tokens")
        if not array.size:
            raise InputError("a language model needs at least one token to go on from.")
        if array.ndim != 1 or array.dtype.kind not in "iu":
            raise InputError(f"tokens must be a list of whole numbers, not {array.dtype} of shape {array.shape}.")
        for token in array[(array < 0) | (array > INT32_MAX)]:
            raise InputError(f"there is no token {token}.")
        self._require_room(len(array))
        return list(array.tolist())

    def _require_room(self, length: int) -> None:
        if length > self._context:
            raise InputError(f"{length:,} tokens do not fit the context of {self._context:,}.")

    def _require_open(self) -> None:
        self._model._open()
        if self._is_closed:
            raise DeviceError("the model is closed. Load it again to run it.")
