"""Keeps a heater in a process of its own, so that every engine starts from the same GPU clock."""

import threading
from typing import Any

from benchmarks.engines import Settings
from benchmarks.worker import Worker, WorkerError

_HOLDING_SECONDS = 0.5


def _heat(device: str | None) -> bool:
    from benchmarks import heater

    return heater.heat(device)


class Clock:
    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings, self._heater = settings, Worker(timeout)
        self._failure: str | None = None

    def raise_to_full(self) -> list[str]:
        """Returns a note if the clock may still be low. The first call takes seconds."""
        if self._settings.quick:
            return []
        if self._failure is None:
            try:
                steady = self._heater.call(_heat, self._settings.device)
                return [] if steady else ["the GPU did not reach its full speed in the warm-up"]
            except WorkerError as error:
                self._failure = str(error)
        return [f"the GPU was not warmed up: {self._failure}"]

    def hold(self, until: threading.Event) -> None:
        """A clock falls after a few idle seconds, and then the heater may not get it all the way back."""
        self.raise_to_full()
        while not until.wait(_HOLDING_SECONDS):
            self.raise_to_full()

    def finish(self, worker: Worker) -> tuple[Any, list[str]]:
        """Wait for a worker's call, and raise the clock at each of its pauses. Gives its result, and any doubts."""
        doubts: set[str] = set()
        return worker.finish(on_pause=lambda: doubts.update(self.raise_to_full())), sorted(doubts)

    def close(self) -> None:
        self._heater.stop()
