"""Keeps Ctrl-C from getting lost.

Python raises KeyboardInterrupt in whatever code runs next. If that is a finalizer, such as those that free a run's GPU
objects, it prints the error and goes on. So Ctrl-C is then pressed again.
"""

import _thread
import signal
import sys
import threading
import time

# At once, it would strike each of a row of finalizers in turn, and none of them would free its object.
_DELAY_SECONDS = 0.002


def repeated(error: BaseException | None) -> bool:
    """Whether this error, which cannot be raised here, is a Ctrl-C that will now come again."""
    is_ctrl_c = isinstance(error, KeyboardInterrupt) and threading.get_ident() == threading.main_thread().ident
    # A program's own handler has done its work, and might do something else the second time.
    if not is_ctrl_c or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return False
    try:
        _thread.start_new_thread(_press, (threading.get_ident(),))
    except RuntimeError:
        return False
    return True


def _press(main_thread: int) -> None:
    time.sleep(_DELAY_SECONDS)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        # Only the thread that gets a signal is woken by it.
        signal.pthread_kill(main_thread, signal.SIGINT)


def watch_finalizers() -> None:
    """All other errors go to the hook that was there before."""
    earlier = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        # With no caller, the program has ended, and Ctrl-C has cut short the clean-up that it was meant for.
        if sys._getframe().f_back is None or not repeated(dropped.exc_value):
            earlier(dropped)

    sys.unraisablehook = hook
