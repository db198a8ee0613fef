"""A line on the terminal that says what a slow load is doing."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

from anygpu.errors import printable
from anygpu.support.pools import Pool

DELAY_SECONDS, _REFRESH_SECONDS = 1.0, 0.1


@contextlib.contextmanager
def progress_line(text: Callable[[], str | None]) -> Iterator[None]:
    """Shows `text` and a clock once the block has taken a while, and wipes them at its end. None shows nothing."""
    stream, start = sys.stderr, time.perf_counter()
    if stream is None or stream.closed or not stream.isatty():
        yield
        return
    caller, running = threading.get_ident(), threading.Lock()

    def show() -> None:
        shown, wait = "", DELAY_SECONDS
        # With no thread to be had, a pool calls this before the block.
        while threading.get_ident() != caller and not running.acquire(timeout=wait):
            wait = _REFRESH_SECONDS
            if (label := text()) is not None:
                line = printable(f"{label}, {time.perf_counter() - start:.1f} s").ljust(len(shown))
                shown = line.encode("ascii", "replace").decode()[: shutil.get_terminal_size().columns - 1]
                print(f"\r{shown}", end="", file=stream, flush=True)
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=stream, flush=True)

    running.acquire()
    showing = None
    try:
        showing = Pool(1).submit(show)
        yield
    finally:
        running.release()
        if showing is not None:
            showing.exception()
