"""The keys and values that describe a model, each checked as it is read."""

import json
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from anygpu.errors import ModelError, UnsupportedError, printable, quoted
from anygpu.graph.dtypes import INT32_MAX

# Products of a few such numbers stay within float64, and each is a normal float32.
_SMALLEST, _LARGEST = 1e-30, 1e30


@dataclass
class Settings:
    """Null counts as absent, and a key that is absent needs a default. Errors begin with `subject`."""

    values: Mapping[str, Any]
    subject: str
    prefix: str = ""
    _read: set[str] = field(default_factory=set)

    def has(self, key: str) -> bool:
        self._read.add(key)
        return self.values.get(key) is not None

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and least <= value <= INT32_MAX and value == int(value)

        return int(self._checked(key, default, fits, f"a whole number from {least} to {INT32_MAX:,}"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._checked(key, default, _is_positive, "a positive number"))

    def numbers(self, key: str, length: int) -> list[float]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and len(value) == length and all(map(_is_positive, value))

        return list(map(float, self._checked(key, None, fits, f"a list of {length} positive numbers")))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._checked(key, default, lambda value: value in (True, False), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._checked(key, default, lambda value: isinstance(value, str), "a string"))

    def choice(self, key: str, known: Iterable[str], default: str | None = None) -> str:
        if (value := self.text(key, default)) not in known:
            self.refuse(key, f"It has {', '.join(known)}.")
        return value

    def items(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        def fits(value: Any) -> bool:
            return isinstance(value, list) and length in (None, len(value)) and all(type(x) is kind for x in value)

        count = "" if length is None else f"{length} "
        return list(
            self._checked(key, None if length else [], fits, f"a list of {count}values of type {kind.__name__}")
        )

    def section(self, key: str) -> "Settings":
        values = self._checked(key, {}, lambda value: isinstance(value, dict), "an object")
        return Settings(values, self.subject, f"{self.prefix}{key}.")

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        return Settings({**defaults, **self.values}, self.subject, self.prefix)

    def refuse(self, key: str, hint: str = "") -> NoReturn:
        raise UnsupportedError(f"{self._stated(key)}, which anygpu does not support. {hint}".rstrip())

    def refuse_unread(self, harmless: tuple[str, ...]) -> None:
        """A key that is zero or false switches nothing on. `harmless` has the beginnings of others that do not."""
        for key, value in self.values.items():
            if value and key not in self._read and not key.startswith(harmless):
                self.refuse(key)

    def invalid(self, key: str, expected: str) -> ModelError:
        return ModelError(f"{self._stated(key)}, but it must be {expected}.")

    def _checked(self, key: str, default: Any, fits: Callable[[Any], bool], expected: str) -> Any:
        if not self.has(key):
            if default is None:
                raise ModelError(f"{self.subject} lacks {quoted(self.prefix + key)}.")
            return default
        if not fits(self.values[key]):
            raise self.invalid(key, expected)
        return self.values[key]

    def _stated(self, key: str) -> str:
        value = self.values.get(key)
        shown = quoted(value[:80]) if isinstance(value, str) else printable(reprlib.repr(value))
        return f"{self.subject} has {quoted((self.prefix + key)[:200])} = {shown}"


def json_settings(data: bytes, subject: str) -> Settings:
    try:
        values = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{subject} is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ModelError(f"{subject} does not hold a JSON object.")
    return Settings(values, subject)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and _SMALLEST <= value <= _LARGEST
