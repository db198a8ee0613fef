"""Buffers that the host can map, and the wait for them."""

import contextlib
import threading
import time

from anygpu.errors import DeviceError
from anygpu.graph.dtypes import Array
from anygpu.runtime.drivers.base import Buffer, Copy
from anygpu.runtime.gpu import Gpu

# A sleeping thread takes some 50 microseconds to wake, so a wait on hardware begins by polling for this long.
_POLLING_SECONDS = 0.003
# A driver's own wait would hold up other threads' submissions, and Ctrl-C. So a wait naps, for a share of its length.
_NAP_SHARE, _SHORTEST_NAP, _LONGEST_NAP = 0.01, 0.00005, 0.005
# Dawn asks the system for each staging buffer's memory anew, so `download` keeps one of up to this size.
_LARGEST_SPARE = 16 << 20


class _Request:
    """The driver holds this until it answers. It does not refer to the buffer, which may be dropped before that."""

    succeeded: bool | None = None
    alarm: "threading.Lock | None" = None

    def answer(self, succeeded: bool) -> None:
        self.succeeded = succeeded
        if (alarm := self.alarm) is not None:
            _ring(alarm)


class Staging:
    """It is kept between runs, and serves one at a time. Use it inside `Gpu.in_use`."""

    def __init__(self, gpu: Gpu, size: int, upload: bool) -> None:
        self._gpu, self._driver, self.size, self._upload = gpu, gpu.driver, size, upload
        self.buffer = self._driver.create_staging_buffer(size, upload)
        self._request: _Request | None = None
        if upload:
            self.request()

    def request(self) -> None:
        """Ask for the buffer to be mapped once the work submitted so far is done."""
        self._request = _Request()
        self._driver.map(self.buffer, self._upload, self._request.answer)

    def wait(self, is_urgent: bool = True) -> Array:
        """The mapped bytes. They must not be touched after `release`."""
        if (request := self._request) is not None and request.succeeded is None:
            self._poll(request, _POLLING_SECONDS if is_urgent and self._gpu.description.is_hardware else 0)
        if request is None or not request.succeeded:
            self._driver.require_alive()
            raise DeviceError(f"{self._gpu.description} did not finish a run.")
        return self._driver.mapped(self.buffer)

    def release(self) -> None:
        self._request = None
        self._driver.unmap(self.buffer)

    def _poll(self, request: _Request, eager_seconds: float) -> None:
        """Of the threads that wait, the first polls for all. More would only fight over the interpreter."""
        gpu, driver, start = self._gpu, self._driver, time.perf_counter()
        # Not a SimpleQueue: in Python 3.11, its `get` may sleep for ever if the time-out is this short.
        (alarm := threading.Lock()).acquire()
        request.alarm = alarm
        try:
            # First in the block, as `remove` is in the next, so that Ctrl-C cannot come before either.
            gpu.alarms.append(alarm)
            while request.succeeded is None and not driver.is_lost:
                if gpu.alarms[0] is not alarm:
                    alarm.acquire(timeout=_LONGEST_NAP)
                    continue
                driver.poll()
                waited = time.perf_counter() - start
                if request.succeeded is None and (waited >= eager_seconds or len(gpu.users) > 1):
                    # Not on the alarm: Windows rounds a lock's time-out up to 15.6 ms. The others are woken in time.
                    time.sleep(min(max(waited * _NAP_SHARE, _SHORTEST_NAP), _LONGEST_NAP))
        finally:
            gpu.alarms.remove(alarm)
            for following in gpu.alarms[:1]:
                _ring(following)


def download(gpu: Gpu, buffer: Buffer, size: int) -> Array:
    """A copy of a buffer's first bytes."""
    with gpu.in_use():
        padded = size + -size % 4
        try:
            staging: Staging | None = gpu.spare_staging.pop()
        except IndexError:
            staging = None
        if staging is None or staging.size < padded:
            staging = Staging(gpu, padded, upload=False)
        gpu.driver.submit(gpu.driver.record([Copy(buffer, 0, staging.buffer, 0, padded)]))
        staging.request()
        data = staging.wait()[:size].copy()
        staging.release()
        if staging.size <= _LARGEST_SPARE:
            gpu.spare_staging[:] = [staging]
        return data


def _ring(alarm: threading.Lock) -> None:
    # It may be ringing already.
    with contextlib.suppress(RuntimeError):
        alarm.release()
