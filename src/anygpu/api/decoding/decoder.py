"""The public face of decoding."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anygpu.api.decoding.caches import find_caches
from anygpu.api.decoding.engine import StepEngine
from anygpu.api.decoding.step import DERIVED, DRAW, MASK, NEW_MASK, NEXT, TOKENS, Picking, Step
from anygpu.api.feeds import converted, host_array, unknown_name
from anygpu.api.model import Model, input_value
from anygpu.api.tensors import Tensor, execution
from anygpu.errors import InputError, quoted
from anygpu.frontends import TensorInfo
from anygpu.graph.dtypes import INT32, UINT32, Array
from anygpu.runtime.engine import GpuEngine, NumpyEngine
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
        if not 0 <= temperature < math.inf or top_k < 0:
            raise InputError(f"temperature and top_k must be 0 or more, not {temperature} and {top_k}.")
        function, engine = model._open()
        source = function.source
        inputs, outputs = {info.name: info for info in source.inputs}, [info.name for info in source.outputs]
        if tokens not in inputs:
            raise InputError(unknown_name("input", tokens, list(inputs)))
        if logits not in outputs:
            raise InputError(unknown_name("output", logits, outputs))
        found = find_caches(source, caches)
        # An encoder's keys do not count the tokens.
        found.sort(key=lambda cache: "encoder" in cache.past.name or "cross" in cache.past.name)
        stored = [MASK] * (MASK in inputs) + [cache.past.name for cache in found]
        self._lasting = {name: info for name, info in inputs.items() if name not in (tokens, *DERIVED, *stored)}
        state = dict.fromkeys([*stored, *self._lasting], np.zeros((1, 0), INT32)) | dict(source.state)
        picking = Picking(float(temperature), top_k, tuple(map(int, host_array(list(suppress), subject="suppress"))))
        self._step = Step(source, inputs[tokens], logits, found, picking, state=state)
        self._engine: GpuEngine | NumpyEngine = (
            StepEngine(self._step, engine, stored) if isinstance(engine, GpuEngine) else NumpyEngine(self._step)
        )
        self._model, self._random, self._lock = model, np.random.default_rng(seed), new_lock()
        self._last: Array | None = None
        self.length = 0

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
            mask = None if mask is None else host_array(mask, subject=f"input {quoted(MASK)}")
            lasting = {name: self._kept(self._lasting[name], value) for name, value in feeds.items()}
            self._last, self.length = None, 0
            self._engine.reset()
            state: dict[str, Any] = {**self._engine.state, **lasting}
            self._engine.state = state
            return self._run(prompt, mask)

    def step(self, tokens: Any = None) -> Array:
        """Go on with the tokens picked last, or with others of shape (batch,) or (batch, length)."""
        with self._lock:
            self._model._open()
            if self._last is None:
                raise InputError("there is no sequence to go on with. Call start first.")
            given = self._last if tokens is None else converted(replace(self._step.tokens, shape=None), tokens)
            more = self._checked(given.reshape(-1, 1) if given.ndim < 2 else given)
            if len(more) != len(self._last):
                raise InputError(f"step got tokens for {len(more)} sequences, but {len(self._last)} were started.")
            return self._run(more, None)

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

    def _run(self, tokens: Array, mask: Array | None) -> Array:
        feeds: dict[str, Array] = {TOKENS: tokens}
        if MASK in self._step.state:
            given = np.ones(tokens.shape, INT32) if mask is None else mask != 0
            feeds[NEW_MASK] = converted(TensorInfo(MASK, INT32, tokens.shape), given.astype(INT32))
        if self._step.picking.temperature:
            feeds[DRAW] = self._random.integers(2**32, size=(), dtype=UINT32)
        picked: Array = self._engine.run(feeds, (NEXT,))[NEXT]
        self._last, self.length = picked.copy(), self.length + tokens.shape[1]
        return picked
