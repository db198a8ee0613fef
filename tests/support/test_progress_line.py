import io
import sys
import threading

from anygpu.support import progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_text = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.has_text.set()


def test_a_slow_block_gets_a_line_of_plain_text_that_is_wiped(monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with progress.progress_line(lambda: "Loading \x1b[2J"):
        assert terminal.has_text.wait(60)
    *_, last, wipe, rest = terminal.getvalue().split("\r")
    assert last.startswith("Loading ")
    assert "\x1b" not in last
    assert (wipe, rest) == (" " * len(last), "")


def test_a_quick_block_or_a_pipe_gets_nothing(monkeypatch):
    for stream, delay in ((Terminal(), 600), (io.StringIO(), 0)):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
        with progress.progress_line(lambda: "Loading"):
            pass
        assert stream.getvalue() == ""
