"""The public face of decoding."""

import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.api.decoding.sampling import Sampling
from anygpu.api.decoding.sequence import Sequences
from anygpu.api.decoding.step import MASK
from anygpu.api.feeds import converted, host_array, unknown_name
from anygpu.api.model import Model, input_value
from anygpu.api.tensors import Tensor, execution
from anygpu.errors import InputError, quoted
from anygpu.frontends import TensorInfo
from anygpu.graph.dtypes import INT32, INT32_MAX, INT64, Array
from anygpu.graph.precision import PrecisionName, precision_named
from anygpu.runtime.engine.tracing import typical_size
from anygpu.support.threads import new_lock


class Decoder:
    """Steps a model that takes past keys and values. They stay on the GPU, where the next token is picked too.

    With `temperature` 0 that is the likeliest one, and otherwise a draw from the `top_k` likeliest, or from all.
    `caches` maps inputs to outputs, where they are not named "past..." and "present...".
    """

    def __init__(
        self,
        model: Model,
        temperature: float = 0.0,
        top_k: int = 0,
        suppress: Iterable[int] = (),
        seed: int | None = None,
        tokens: str = "input_ids",
        logits: str = "logits",
        caches: Mapping[str, str] | None = None,
    ) -> None:
        self._sampling = Sampling(temperature, top_k)
        suppressed = map(int, host_array(list(suppress), subject="suppress"))
        self._sequences = Sequences(model, tokens, logits, caches, suppressed, may_be_padded=True)
        self._step, self._engine, self._lasting = self._sequences.step, self._sequences.engine, self._sequences.lasting
        self._model, self._random, self._lock = model, np.random.default_rng(seed), new_lock()
        self._last: Array | None = None
        self.length, self._seed = 0, seed and int(seed)

    def start(self, tokens: Any, feeds: Mapping[str, Any] | None = None) -> Array:
        """Begin new sequences with tokens of shape (batch, length), and give the next token of each.

        `feeds` has the inputs that hold for the whole sequence, and "attention_mask" if prompts are padded in front.
        """
        feeds = dict(feeds or {})
        mask = feeds.pop(MASK, None) if MASK in self._step.state else None
        for name in feeds.keys() - self._lasting.keys():
            raise InputError(
                f"start takes no {quoted(name)}, only {', '.join(map(quoted, self._lasting)) or 'tokens'}."
            )
        for name in self._lasting.keys() - feeds.keys():
            raise InputError(f"the model needs a value for input {quoted(name)}.")
        with self._lock:
            self._model._open()
            prompt = self._checked(tokens)
            if mask is not None:
                given = host_array(mask, subject=f"input {quoted(MASK)}") != 0
                mask = converted(TensorInfo(MASK, INT32, prompt.shape), given.astype(INT32))
            lasting = {name: self._kept(self._lasting[name], value) for name, value in feeds.items()}
            self._last, self.length = None, 0
            self._sequences.restart(lasting)
            self._sequences.sample(self._sampling, int(self._random.integers(2**32)))
            return self._noted(self._sequences.read(prompt, mask))

    def step(self, tokens: Any = None) -> Array:
        """Go on with the tokens picked last, or with others of shape (batch,) or (batch, length)."""
        with self._lock:
            self._model._open()
            if self._last is None:
                raise InputError("there is no sequence to go on with. Call start first.")
            if self._sequences.length != self.length:
                self._sequences.undo()
            if tokens is None:
                # The step after this one runs while the caller looks at these tokens.
                return self._noted(self._sequences.advance(self._last, 2))
            given = converted(replace(self._step.tokens, shape=None), tokens)
            more = self._checked(given.reshape(-1, 1) if given.ndim < 2 else given)
            if len(more) != len(self._last):
                raise InputError(f"step got tokens for {len(more)} sequences, but {len(self._last)} were started.")
            return self._noted(self._sequences.read(more))

    def export(
        self,
        folder: str | os.PathLike[str],
        example: Mapping[str, Any] | None = None,
        *,
        precision: PrecisionName | None = None,
        end_tokens: Iterable[int] = (),
        context: int | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        gpu: str | None = None,
    ) -> None:
        """Write a folder whose `model.js` generates one sequence in a web page, with this decoder's sampling.

        `example` has inputs that hold for the whole sequence, for whose sizes kernels are chosen, and may have a
        prompt. Generating stops before one of the `end_tokens`, and needs room in the `context`. `tokenizer` is a
        tokenizer.json, or its folder, with which the page takes and gives text.
        """
        from anygpu.api.decoding.exporting import export_sequences, sampling_defaults, vocabulary_of
        from anygpu.api.language.exporting import tokenizer_document

        own, given = self._model._open()[0].precision, dict(example or {})
        policy = own if precision is None else precision_named(precision)
        if context is not None and (not isinstance(context, numbers.Integral) or context < 2):
            raise InputError(f"context must be a whole number, 2 or more, not {context!r}.")
        ends = host_array(list(end_tokens), subject="end_tokens")
        if ends.size and (ends.ndim != 1 or ends.dtype.kind not in "iu"):
            raise InputError(f"end_tokens must be a list of whole numbers, not {ends.dtype} of shape {ends.shape}.")
        prompt = self._checked(given.pop(name))[0].tolist() if (name := self._step.tokens.name) in given else []
        for name in given.keys() - self._lasting.keys():
            raise InputError(unknown_name("input", name, [self._step.tokens.name, *self._lasting]))
        feeds = {name: _example_of(info, given.get(name)) for name, info in self._lasting.items()}
        limit = int(context or INT32_MAX)
        facts = {
            "context": limit,
            "chunk": limit,
            "vocabulary": vocabulary_of(self._step),
            "ends": ends.tolist(),
            "defaults": sampling_defaults(self._sampling) | {"seed": self._seed and self._seed % 2**32},
            "noText": "the export has no tokenizer, so it takes token ids and no text.",
        }
        text = None if tokenizer is None else tokenizer_document(tokenizer)
        export_sequences(self._sequences, folder, self._model._title, policy, facts, text, prompt, feeds, gpu=gpu)

    def _kept(self, info: TensorInfo, value: Any) -> Any:
        device = self._model.device
        if not isinstance(value, Tensor):
            return execution.upload(converted(info, value), device)
        return execution.data_of(input_value(info, value), device)

    def _checked(self, tokens: Any) -> Array:
        array = converted(TensorInfo(self._step.tokens.name, self._step.tokens.dtype, ("batch", "length")), tokens)
        if not array.size:
            raise InputError("a decoder needs at least one token.")
        return array

    def _noted(self, picked: Array) -> Array:
        self._last, self.length = picked, self._sequences.length
        return picked[:, 0].astype(INT64)


def _example_of(info: TensorInfo, given: Any) -> Array:
    """For one sequence. Without a value, it is zeros."""
    if given is not None:
        array = converted(info, given.numpy() if isinstance(given, Tensor) else given)
        return array[:1] if info.shape and isinstance(info.shape[0], str) else array
    if info.shape is None or info.dtype is None:
        raise InputError(
            f"the model does not say what input {quoted(info.name)} is like, so the export needs an example."
        )
    return np.zeros(
        [size if isinstance(size, int) else typical_size(1, axis) for axis, size in enumerate(info.shape)], info.dtype
    )
