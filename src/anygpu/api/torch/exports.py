"""Keeps the exports of one piece of code, and finds the one for a call."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_MOST_EXPORTS, _MOST_KEYS = 16, 4096

_Export = TypeVar("_Export")


class Exports(Generic[_Export]):
    def __init__(self) -> None:
        self.kept: list[_Export] = []
        self._by_key: dict[Hashable, _Export] = {}

    def find(self, key: Hashable, fits: Callable[[_Export], bool], make: Callable[[], _Export]) -> _Export:
        """`key` stands for all that `fits` looks at, which is slow to check."""
        if (found := self._by_key.get(key)) is None:
            if (found := next(filter(fits, self.kept), None)) is None:
                self.kept = [*self.kept[1 - _MOST_EXPORTS :], found := make()]
            if len(self._by_key) >= _MOST_KEYS or len(self.kept) == _MOST_EXPORTS:
                self._by_key = {key: x for key, x in list(self._by_key.items())[-_MOST_KEYS // 2 :] if x in self.kept}
            self._by_key[key] = found
        return found
