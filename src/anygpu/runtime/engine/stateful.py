"""What both engines do with the state that a model keeps between runs."""

import contextlib
import functools
import random
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np

from anygpu.graph.dtypes import UINT32, Array
from anygpu.graph.ir.noise import is_noise
from anygpu.support.threads import new_lock

Data = TypeVar("Data")
_Engine = TypeVar("_Engine", bound="Stateful[Any]")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Noise:
    """Counts the runs of one loaded model that has random operators, also those inside jit functions."""

    def __init__(self) -> None:
        self._count, self._lock = 0, new_lock()
        self._random_bits: Callable[[int], int] = secrets.randbits

    def seed(self, seed: int) -> None:
        """From now on, even the operators that have no seed of their own follow this one."""
        self._random_bits = random.Random(seed).getrandbits

    def take(self) -> Array:
        """A run's words. The system gives the unseeded ones each time, so that not even a fork repeats them."""
        with self._lock:
            count, self._count = self._count, (self._count + 1) % 2**32
        return np.array([count, self._random_bits(32), self._random_bits(32)], UINT32)

    def give_back(self, words: Array) -> None:
        """The run failed. If another has begun since, its place in the sequence stays empty."""
        with self._lock:
            if self._count == words[0] + 1:
                self._count -= 1

    def reset(self) -> None:
        with self._lock:
            self._count = 0


class Stateful(Generic[Data]):
    """A run replaces `state`, and never changes the data in it."""

    def __init__(self, first: Mapping[str, Data]) -> None:
        self.state = self._first_state = first
        # Where each part of the state that random operators read comes from.
        self.noise: Mapping[str, Noise] = {name: Noise() for name in first if is_noise(name)}

    def upload(self, array: Array, name: str = "tensor") -> Data:
        raise NotImplementedError

    def reset(self) -> None:
        self.state = self._first_state
        for noise in self.noise.values():
            noise.reset()

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """Meanwhile, random numbers follow from `state` alone, so that a run can be repeated and compared."""
        state, noise = self.state, self.noise
        try:
            self.noise = {}
            yield
        finally:
            self.state, self.noise = state, noise


def drawing_anew(
    run: Callable[Concatenate[_Engine, _Arguments], _Result],
) -> Callable[Concatenate[_Engine, _Arguments], _Result]:
    """For an engine's method that makes one run, and raises if that fails."""

    @functools.wraps(run)
    def drawn(engine: _Engine, /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if not engine.noise:
            return run(engine, *arguments, **keywords)
        taken = {name: noise.take() for name, noise in engine.noise.items()}
        try:
            engine.state = {**engine.state, **{name: engine.upload(words, name) for name, words in taken.items()}}
            return run(engine, *arguments, **keywords)
        except BaseException:
            for name, words in reversed(taken.items()):
                engine.noise[name].give_back(words)
            raise

    return drawn
