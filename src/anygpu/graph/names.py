"""Names for the inputs, outputs and state that anygpu adds to a model's own."""

from collections.abc import Container


class PrivateName(str):
    """Equals only a name of its own class, so whatever a model calls its tensors cannot collide with it."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class NoiseName(PrivateName):
    """The state that random operators read."""


class ShardName(PrivateName):
    """A part of an input or an output that is larger than a binding."""


def plain_name(name: str, taken: Container[str]) -> str:
    """For JSON, which has only plain strings. A private name gets one that is not `taken`."""
    text = str(name)
    while isinstance(name, PrivateName) and text in taken:
        text += "'"
    return text
