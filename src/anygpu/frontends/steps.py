"""What the three readers do around each of a file's nodes, as they trace it."""

import contextlib
from collections.abc import Iterable, Iterator

from anygpu import limits
from anygpu.errors import Error, InputError, UnsupportedError
from anygpu.graph import Node, tracing
from anygpu.graph.ir import budget


@contextlib.contextmanager
def tracing_node(name: str, subject: object, inputs: Iterable[object]) -> Iterator[None]:
    """Counts the node, and makes whatever goes wrong in it an error that begins with `subject`."""
    left = budget.current.get()
    assert left is not None, "a reader traces under a budget"
    limits.require_nesting(left.depth)
    left.spend()
    left.depth += 1
    try:
        with tracing(name):
            yield
    except Error as error:
        raise type(error)(f"{subject}: {error}") from error
    except MemoryError as error:
        raise UnsupportedError(f"{subject}: it needs more memory than this machine has.") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # Operators check what users get wrong. A damaged file can break them in more ways than those.
        shapes = ", ".join(f"{x.dtype} {x.shape}" for x in inputs if isinstance(x, Node))
        raise InputError(f"{subject}: its attributes and inputs ({shapes}) do not fit: {error}.") from error
    finally:
        left.depth -= 1
