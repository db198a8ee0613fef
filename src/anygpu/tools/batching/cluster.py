"""Shares a batch among Ray's workers.

Ray gives a lost worker's share to another. A result has one name and appears whole, so it is there exactly once.
"""

import logging
import math
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence

from anygpu.errors import AnygpuWarning, DeviceError, InputError
from anygpu.runtime import Device
from anygpu.tools.batching import connection, results
from anygpu.tools.batching.items import Item
from anygpu.tools.batching.job import Job, Outcome
from anygpu.tools.batching.stamps import is_done
from anygpu.tools.batching.worker import Worker
from anygpu.tools.workers.cards import leaves_card_open

_LARGEST_SHARE, _SHARES_A_WORKER = 64, 8


def run_on_ray(
    address: str,
    workers: int | None,
    job: Job,
    items: Sequence[Item],
    report: Callable[[Outcome], None],
    devices: list[Device],
) -> None:
    """Each device that a worker used is added to `devices`."""
    unheard = {item.source: item for item in items}

    def hear(outcome: Outcome) -> None:
        if unheard.pop(outcome.source, None) is not None:
            report(outcome)

    try:
        _share_out(address, workers, job, items, hear, devices)
    finally:
        results.clear_partial_files(job.results_folder)
        # Workers report a share at its end, so after an interruption they have written more than they said.
        for item in unheard.values():
            if is_done(job, item):
                report(Outcome(item.source))


def _share_out(
    address: str,
    workers: int | None,
    job: Job,
    items: Sequence[Item],
    report: Callable[[Outcome], None],
    devices: list[Device],
) -> None:
    # Ray starts a process ahead for each CPU that it is told of.
    with connection.connected(address, num_cpus=workers or 1):
        import ray
        import ray.data

        count, resources = placement(ray.cluster_resources(), workers, leaves_card_open(job.device))
        size = max(1, min(_LARGEST_SHARE, len(items) // (count * _SHARES_A_WORKER)))
        shares = [{"share": pickle.dumps(items[start : start + size])} for start in range(0, len(items), size)]
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        replies = ray.data.from_items(shares, override_num_blocks=len(shares)).map_batches(
            Worker,
            fn_constructor_args=(job,),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(count, len(shares))),
            **resources,
        )
        shown: set[str] = set()
        try:
            for block in replies.iter_batches(batch_size=None, prefetch_batches=0):
                for reply in map(pickle.loads, block["reply"]):
                    for message in set(reply.warnings) - shown:
                        shown.add(message)
                        warnings.warn(message, AnygpuWarning, stacklevel=1)
                    if reply.device is not None and reply.device not in devices:
                        devices.append(reply.device)
                    for outcome in reply.outcomes:
                        report(outcome)
                    if reply.error is not None:
                        raise reply.error
        except ray.exceptions.RayError as error:
            raise DeviceError(f"Ray could not finish the batch: {str(error).strip()}") from error


def placement(cluster: Mapping[str, float], workers: int | None, wants_gpus: bool) -> tuple[int, dict[str, float]]:
    """How many workers to start, and what each asks of Ray. Asking for more than there is would wait for ever."""
    gpus, cpus = int(cluster.get("GPU", 0)) if wants_gpus else 0, int(cluster.get("CPU", 0))
    count = workers or gpus or 1
    if gpus:
        # Ray rounds to four places, and never gives one worker parts of two cards.
        return count, {"num_cpus": 0, "num_gpus": math.floor(1e4 / math.ceil(count / gpus)) / 1e4}
    if count > cpus:
        raise InputError(f"{count} worker(s) with no GPU of their own need a CPU each, but Ray has {cpus}.")
    return count, {"num_cpus": 1}
