"""What both engines do with the state that a model keeps between runs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

Data = TypeVar("Data")


class Stateful(Generic[Data]):
    """A run replaces `state`, and never changes the data in it."""

    def __init__(self, first: Mapping[str, Data]) -> None:
        self.state = self._first_state = first

    def reset(self) -> None:
        self.state = self._first_state

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        state = self.state
        try:
            yield
        finally:
            self.state = state
