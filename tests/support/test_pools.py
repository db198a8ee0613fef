"""Pools and their futures."""

import subprocess
import sys
import threading
from concurrent import futures

import pytest

from anygpu.support.pools import Pool


@pytest.mark.parametrize("size", [0, 2])
def test_a_future_gives_its_result_or_its_error(size):
    pool = Pool(size)
    good, bad = pool.submit(threading.get_ident), pool.submit(lambda: 1 / 0)
    assert (good.result() == threading.get_ident()) == (size == 0) and good.done()
    assert isinstance(bad.exception(), ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        bad.result()


def test_one_thread_keeps_the_order_and_skips_what_is_cancelled():
    pool, go, seen = Pool(1), threading.Event(), []
    first = pool.submit(go.wait)
    jobs = [pool.submit(lambda number=number: seen.append(number)) for number in range(5)]
    assert jobs[2].cancel() and not first.done()
    with pytest.raises(TimeoutError):
        first.result(timeout=0)
    go.set()
    pool.shutdown()
    assert seen == [0, 1, 3, 4]
    with pytest.raises(futures.CancelledError):
        jobs[2].result()


def test_work_is_done_once_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool, seen = Pool(1), []
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert pool.submit(lambda: seen.append(1)).done()
    pool.submit(lambda: seen.append(2)).result()
    assert seen == [1, 2]


def test_ctrl_c_after_any_call_stops_neither_a_pool_nor_the_exit():
    """A bare ThreadPoolExecutor hangs here."""
    script = """
import itertools, sys, time
from anygpu.support.pools import Pool

def interrupt(frame, event, argument):
    if event in ("call", "c_return") and next(calls) == moment:
        raise KeyboardInterrupt

pools = []
for moment in itertools.count():
    calls = itertools.count()
    pools.append(pool := Pool(1))
    try:
        sys.setprofile(interrupt)
        future = pool.submit(lambda: time.sleep(0.002))
        future.done(), future.result()
        sys.setprofile(None)
        break
    except KeyboardInterrupt:
        assert pool.submit(int).result() == 0
assert moment > 20
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
