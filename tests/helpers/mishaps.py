"""What could abort or hang an interpreter. Each function is run in one of its own: python mishaps.py NAME DEVICE."""

import asyncio
import dataclasses
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from batches import assert_complete, names_in, save_affine, save_inputs
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from serving_models import DENSE, FEEDS, PICTURES

import anygpu
from anygpu.runtime import stream
from anygpu.runtime.gpu import open_gpu
from anygpu.tools.batching import pipeline
from anygpu.tools.batching.items import named
from anygpu.tools.batching.job import Job
from anygpu.tools.cli.inputs import decode_feeds
from anygpu.tools.cli.pictures import PictureOptions

X = FEEDS[PICTURES](0)
EXPECTED = run_onnxruntime(PICTURES, X)


def check(model):
    assert_same(list(model.run(X).values()), EXPECTED)


def raise_dropped():
    """Python drops a Ctrl-C that lands in a finalizer. The function that this gives raises it, and no other."""
    dropped = []

    def hook(failure):
        dropped.append(None) if failure.exc_type is KeyboardInterrupt else sys.__unraisablehook__(failure)

    def again():
        if dropped:
            dropped.clear()
            raise KeyboardInterrupt

    sys.unraisablehook = hook
    return again


def lost_device(device):
    model, other, kept = (
        anygpu.load(PICTURES, device),
        anygpu.load(PICTURES, device),
        anygpu.tensor([1.0], device=device),
    )
    check(model), check(other), np.asarray(kept + 1)
    results = model.map([X] * 99, return_errors=True)
    next(results)
    # Destroying a device frees memory that another thread may be reading, which a real loss does not.
    time.sleep(0.5)
    (driver := open_gpu(model.device).driver).poll(wait=True)
    driver._lib.wgpuDeviceDestroy(driver._device)
    uses = [lambda: list(results), lambda: other.run(X), lambda: model.profile(X), lambda: np.asarray(kept)]
    for use in [*uses, lambda: np.asarray(kept + 1), lambda: asyncio.run(model.run_async(X))]:
        with pytest.raises(anygpu.DeviceError, match="was lost"):
            use()
    model.close()
    check(anygpu.load(PICTURES, device))
    assert np.asarray(anygpu.tensor([1.0], device=device) + 1) == 2


def fork(device):
    model, on_numpy, kept = (
        anygpu.load(PICTURES, device),
        anygpu.load(PICTURES, "numpy"),
        anygpu.tensor([1.0], device=device),
    )
    asyncio.run(model.run_async(X)), asyncio.run(on_numpy.run_async(X))
    check(model)
    stop = threading.Event()

    def work():
        while not stop.is_set():
            check(model), check(on_numpy)

    (busy := threading.Thread(target=work)).start()
    for _ in range(5):
        time.sleep(0.01)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            continue
        signal.alarm(60)
        uses = [lambda: model.run(X), lambda: list(model.map([X])), lambda: asyncio.run(model.run_async(X))]
        for use in [*uses, lambda: anygpu.load(DENSE, device), lambda: np.asarray(kept)]:
            with pytest.raises(anygpu.DeviceError, match="fork"):
                use()
        assert_same(list(asyncio.run(on_numpy.run_async(X)).values()), EXPECTED)
        model.close()
        gc.collect()
        # As multiprocessing does. At an ordinary exit, the driver's own handlers would wait for its threads.
        os._exit(0)
    stop.set()
    busy.join()


def interrupts(device):
    """Ctrl-C at random moments of loading, compiling, running and mapping. Each must arrive, and just once."""
    model, dense, dice = anygpu.load(PICTURES, device), anygpu.load(DENSE, device), random.Random(0)
    stream._RUNS_BEFORE_STACKING, again = 3, raise_dropped()
    uses = [
        lambda: model.run(X),
        lambda: model.run(X),
        lambda: list(model.map([X] * 20)),
        lambda: dense(floats(dice.randrange(1, 99), 8)),
        lambda: np.asarray(model(anygpu.tensor(X["x"], device=device) + 0)[0]),
        lambda: anygpu.load(PICTURES, device).close(),
    ]
    # Python itself does not survive an interrupted import.
    for use in uses:
        use()
    for number in (signal.SIGINT, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler)
    for _ in range(int(os.environ.get("ANYGPU_INTERRUPTS", 300))):
        try:
            signal.setitimer(signal.ITIMER_REAL, dice.expovariate(500) + 1e-6)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                dice.choice(uses)()
            again()
            time.sleep(10)
            sys.exit("a Ctrl-C was lost")
        except KeyboardInterrupt:
            pass
        # From another thread, which a lock that was left held would stop.
        asyncio.run(model.run_async(X))
        check(model)
    for rows in range(1, 99, 9):
        assert_same([dense(x := floats(rows, 8))], run_onnxruntime(DENSE, {"x": x}))


def interrupted_batches(device):
    """Ctrl-C after each call in turn that the main thread makes in a batch."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    save_affine()
    save_inputs(3)
    items = named(names_in("in"))
    decode = partial(decode_feeds, options=PictureOptions())
    job = Job("affine.onnx", device, None, "f32", decode, Path("in"), Path(), {})
    model, again = job.load(), raise_dropped()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(calls) == moment:
            signal.raise_signal(signal.SIGINT)

    pipeline.run_items(model, job, items, lambda outcome: None)
    for moment in itertools.count():
        calls, reported, folder = itertools.count(), [], Path(f"out{moment}")
        own = dataclasses.replace(job, results_folder=folder)
        try:
            sys.setprofile(interrupt)
            pipeline.run_items(model, own, items, reported.append)
            sys.setprofile(None)
            if next(calls) <= moment:
                break
            again()
            time.sleep(10)
            sys.exit(f"the Ctrl-C at call {moment} was lost")
        except KeyboardInterrupt:
            assert sorted(f"{outcome.source}.npz" for outcome in reported) == names_in(folder), moment
    assert moment > 100
    assert_complete(3, folder)


def out_of_memory(device):
    inputs = {"x": (np.float32, ["rows", 1]), "y": (np.float32, [1, 4096])}
    table = build([node("Add", "x y", "z")], inputs, ["z"])
    model, y = anygpu.load(table, device), anygpu.tensor(floats(1, 4096), device=device)
    rows = (
        min(model.device.limits["max-storage-buffer-binding-size"], 1 << 30 if model.device.is_hardware else 1 << 27)
        // 4096
        // 4
    )
    x, hoard = anygpu.tensor(floats(rows, 1), device=device), []
    model(x, y)
    if not model.device.is_hardware:
        import resource

        with open("/proc/self/statm") as file:  # noqa: PTH123
            size = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (700 << 20), resource.RLIM_INFINITY))
    with pytest.raises(anygpu.DeviceError, match="out of memory"):
        while True:
            hoard.append(model(x, y))
    hoard.clear()
    assert_same([np.asarray(model(x, y)[:2])], [floats(rows, 1)[:2] + floats(1, 4096)])


def exit_with_work_under_way(device):
    model = anygpu.load(PICTURES, device)
    next(abandoned := model.map([X] * 99))

    def late():
        threading.main_thread().join()
        assert len([*model.map([X] * 50), *abandoned, asyncio.run(model.run_async(X))]) == 149

    def endless():
        while True:
            check(model)

    threading.excepthook = lambda failure: (threading.__excepthook__(failure), os._exit(1))
    threading.Thread(target=late).start()
    threading.Thread(target=endless, daemon=True).start()


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
