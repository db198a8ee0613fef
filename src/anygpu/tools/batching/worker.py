"""One of Ray's workers in a batch. It reads the inputs and writes the results itself."""

import contextlib
import hashlib
import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anygpu.api.model import Model
from anygpu.errors import DeviceError, Error, InputError, ModelError, quoted
from anygpu.runtime import Device
from anygpu.tools.batching import results
from anygpu.tools.batching.items import Item
from anygpu.tools.batching.job import Job, Outcome, read_and_hash
from anygpu.tools.batching.pipeline import run_items
from anygpu.tools.batching.stamps import is_done

# Ray would hand an input that crashes every worker to the next for ever.
_MOST_DEATHS = 3


@dataclass
class Reply:
    """`error` ends the batch. It travels as a value, since Ray would print a raised one's traceback."""

    outcomes: list[Outcome] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    device: Device | None = None
    error: Error | None = None


class Worker:
    """Each row is a pickled list of items, since Arrow's text cannot hold every file's name."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._model: Model | None = None

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {"reply": [pickle.dumps(self._reply(pickle.loads(share))) for share in batch["share"]]}

    def _reply(self, items: Sequence[Item]) -> Reply:
        reply = Reply()
        with warnings.catch_warnings(record=True) as caught:
            try:
                self._model = self._model or self._load(items[0])
                reply.device = self._model.device
                self._run(self._model, items, reply.outcomes.append)
            except Error as error:
                reply.error = error
        reply.warnings = [str(warning.message) for warning in caught]
        return reply

    def _load(self, first: Item) -> Model:
        job = self._job
        record = results.recorded(job.results_folder)
        if record is None or record["settings"] != job.settings or not job.inputs_folder.is_dir():
            raise InputError(
                f"a worker does not see {quoted(job.inputs_folder)} and {quoted(job.results_folder)} as this machine "
                "does. Both must be on storage that all machines share, under the same paths."
            )
        with self._attempt("load", first) as deaths:
            if deaths >= _MOST_DEATHS:
                raise DeviceError(f"{deaths} workers died while loading the model.")
            if read_and_hash(job.source, job.outputs)[1] != job.settings["model"]:
                raise ModelError(f"on a worker, {quoted(job.source)} is not the model that it was here.")
            return job.load()

    def _run(self, model: Model, items: Sequence[Item], report: Callable[[Outcome], None]) -> None:
        with self._attempt("share", items[0]) as deaths:
            if not deaths:
                run_items(model, self._job, self._not_done(items, report), report)
                return
            # One at a time, to find out whether an input is to blame.
            for item in self._not_done(items, report):
                with self._attempt("item", item) as deaths:
                    if deaths < _MOST_DEATHS:
                        run_items(model, self._job, [item], report)
                    else:
                        report(Outcome(item.source, f"{deaths} workers died on it."))

    def _not_done(self, items: Sequence[Item], report: Callable[[Outcome], None]) -> list[Item]:
        """A lost worker may have written some, and never said so."""
        done = {item for item in items if is_done(self._job, item)}
        for item in done:
            report(Outcome(item.source))
        return [item for item in items if item not in done]

    @contextlib.contextmanager
    def _attempt(self, step: str, item: Item) -> Iterator[int]:
        """Gives how many workers died in this block. The tally is named as a partial file, and cleared with those."""
        key = hashlib.sha256(ascii((step, item.source)).encode()).hexdigest()[:32]
        tally = self._job.results_folder / f".{key}.part"
        try:
            with tally.open("ab") as file:
                deaths = min(file.tell(), _MOST_DEATHS)
                file.write(b".")
        except OSError as error:
            raise InputError(f"a worker cannot write to {quoted(tally.parent)}: {error.strerror}.") from error
        yield deaths
        if deaths < _MOST_DEATHS:
            tally.unlink(missing_ok=True)
