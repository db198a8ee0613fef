"""What a model has read so far, and how it reads more. `Decoder` and `Continuation` are both built on it."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from anygpu.api.decoding.caches import find_caches
from anygpu.api.decoding.engine import StepEngine
from anygpu.api.decoding.sampling import Sampling
from anygpu.api.decoding.step import DERIVED, HISTORY, LOGITS, MASK, NEW_MASK, NEXT, SEED, SETTINGS, TOKENS, Step
from anygpu.api.feeds import unknown_name
from anygpu.api.model import Model
from anygpu.errors import InputError
from anygpu.frontends.source import IS_LONG
from anygpu.graph.dtypes import INT32, INT32_MAX, UINT32, Array
from anygpu.graph.ir.noise import is_noise
from anygpu.runtime.engine import GpuEngine, NumpyEngine
from anygpu.runtime.repeat import Repeat
from anygpu.runtime.spans import RangeError


class Sequences:
    """A batch of sequences of one length, for one thread at a time. A call that fails leaves them as they were.

    Only if they `may_be_padded` is a mask kept. Kernels for prompts are chosen for `chunk` tokens or more.
    """

    def __init__(
        self,
        model: Model,
        tokens: str = "input_ids",
        logits: str = "logits",
        caches: Mapping[str, str] | None = None,
        suppress: Iterable[int] = (),
        may_be_padded: bool = False,
        chunk: int = 0,
    ) -> None:
        function, engine = model._open()
        source = function.source
        inputs, outputs = {info.name: info for info in source.inputs}, [info.name for info in source.outputs]
        if tokens not in inputs:
            raise InputError(unknown_name("input", tokens, list(inputs)))
        if logits not in outputs:
            raise InputError(unknown_name("output", logits, outputs))
        found = find_caches(source, caches)
        self.growing = [HISTORY, *[MASK] * (may_be_padded and MASK in inputs)]
        self.growing += [cache.past.name for cache in found if cache.axis is not None]
        fixed = [cache.past.name for cache in found if cache.axis is None]
        self.forgets = bool(fixed) or not all(map(is_noise, source.state))
        supplied = {tokens, *DERIVED, *self.growing, *fixed}
        # The inputs that hold for the whole sequence.
        self.lasting = {name: info for name, info in inputs.items() if name not in supplied}
        state = dict.fromkeys([*self.growing, *fixed, *self.lasting], np.zeros((1, 0), INT32)) | dict(source.state)
        self.step = Step(source, inputs[tokens], logits, found, tuple(suppress), state=state)
        self.engine: StepEngine | NumpyEngine = (
            StepEngine(self.step, engine, self.growing, chunk)
            if isinstance(engine, GpuEngine)
            else NumpyEngine(self.step)
        )
        self._picking: dict[str, Array] = {}
        # Whether what is read belongs to a sequence beyond the model's short context.
        self.is_long = False
        self._repeat: Repeat | None = None
        # The feeds of the last run, while more like it may follow on the GPU alone.
        self._steady: dict[str, Array] | None = None
        self._before_read: Mapping[str, Any] = {}
        self.sample(Sampling(), 0)

    @property
    def length(self) -> int:
        return int(self.engine.state[HISTORY].shape[1]) + (self._repeat.done if self._repeat else 0)

    def sample(self, sampling: Sampling, seed: int) -> None:
        self._settle()
        self._picking = {SETTINGS: sampling.settings(), SEED: np.array(seed, UINT32)}

    def restart(self, lasting: Mapping[str, Any]) -> None:
        self._settle()
        self.engine.reset()
        state: dict[str, Any] = {**self.engine.state, **lasting}
        self.engine.state = state

    def reachable(self, length: int) -> int:
        """The most that `rewind` can keep of so many tokens. A state of fixed size cannot give any back."""
        self._settle()
        is_whole = all(self.engine.state[name].shape[1] == self.length for name in self.growing)
        return length if length == self.length or (is_whole and not self.forgets) else 0

    def rewind(self, length: int) -> None:
        """To a length that is `reachable`."""
        self._settle()
        if not length:
            self.restart({})
        elif length < self.length:
            state: dict[str, Any] = dict(self.engine.state)
            for name in self.growing:
                x = state[name]
                state[name] = x[:, :length] if isinstance(x, np.ndarray) else x.shortened(length)
            self.engine.state = state

    def read(self, tokens: Array, mask: Array | None = None, output: str = NEXT) -> Array:
        """Tokens of shape (batch, length) go in, and the next of each or all their LOGITS come out."""
        self._settle()
        feeds = {TOKENS: np.clip(tokens, -INT32_MAX, np.int64(INT32_MAX)).astype(INT32), **self._picking}
        if self.step.model.short_context is not None:
            feeds[IS_LONG] = np.array([self.is_long], INT32)
        if MASK in self.growing:
            feeds[NEW_MASK] = np.ones(tokens.shape, INT32) if mask is None else mask
        is_step = self.length > 0 and tokens.shape[1] == 1 and output != LOGITS
        self._before_read = self.engine.state
        result: Array = self.engine.run(feeds, (output,))[output]
        self._steady = feeds if is_step else None
        return result

    def advance(self, picked: Array, most: int) -> Array:
        """Read the tokens that came out last. Up to `most` steps, this one among them, may be started meanwhile."""
        # Taken away meanwhile, so that after any interruption the next call starts afresh.
        steady, self._steady, self._before_read = self._steady, None, {}
        if steady is not None and isinstance(self.engine, StepEngine):
            self._repeat = self._repeat or self.engine.repeat(steady)
            try:
                if self._repeat and (result := self._repeat.next(most)) is not None:
                    self._steady = steady
                    return result
            except RangeError:
                # An ordinary run meets it again, and changes to float32.
                pass
        return self.read(picked)

    def undo(self) -> None:
        """Take back the last `read` or `advance`, whose result an interruption has lost."""
        self._steady = None
        if self._repeat:
            self._repeat.done -= 1
        else:
            self.engine.state = self._before_read

    def close(self) -> None:
        self._repeat, self._steady, self._before_read = None, None, {}
        self.engine.close()

    def _settle(self) -> None:
        """Steps that were started but not read are dropped. What they append lies beyond the caches' ends."""
        self._steady = None
        if self._repeat and isinstance(self.engine, StepEngine):
            self.engine.state, self._repeat = self._repeat.state(), None
