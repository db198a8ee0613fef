"""Ends streamed text at a stop string."""

from collections.abc import Generator, Iterable, Sequence


def until(pieces: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """The text before the first stop string. Returns whether there was one.

    Text that may be the start of a stop string is held back until that is clear, and no other.
    """
    held = ""
    for piece in pieces:
        held += piece
        if found := [(at + len(stop), at) for stop in stops if (at := held.find(stop)) >= 0]:
            # The first to end, as it would be if the text came a character at a time.
            if before := held[: min(found)[1]]:
                yield before
            return True
        free = next((at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)), len(held))
        if free:
            yield held[:free]
            held = held[free:]
    if held:
        yield held
    return False
