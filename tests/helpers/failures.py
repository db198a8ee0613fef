"""Uses a device whose driver fails, in a process of its own: python failures.py FUNCTION ARGUMENT...

It needs the stand-in driver.
"""

import asyncio
import collections
import faulthandler
import itertools
import json
import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import stand_in
from onnx_models import assert_same, build, floats, node, run_onnxruntime
from serving_models import DENSE, FEEDS, PICTURES

import anygpu
from anygpu.runtime import stream
from anygpu.runtime.drivers import dawn

# Only a hang takes this long.
PATIENCE = 60
# What an error says, by whether the fault is a loss. Of several threads, only one may learn that memory ran out.
CAUSES = {True: "was lost|could not be opened", False: "out of memory|was lost|could not be opened"}
# The host reads the count in the middle of a run.
COUNTING = build(
    [node("Greater", "x zero", "kept"), node("NonZero", "kept", "y")],
    {"x": (np.float32, [3, 8])},
    ["y"],
    {"zero": np.float32(0)},
)
# Dawn's driver submits so many dispatches in parts.
LONG = build(
    [node("Softmax" if i % 2 else "LogSoftmax", f"x{i or ''}", f"x{i + 1}", axis=i % 2) for i in range(80)]
    + [node("Add", "x80 x", "y")],
    {"x": (np.float32, [3, 8])},
    ["y"],
)
seeds = itertools.count()


def case(source):
    """No two have the same result, so a stale one is wrong."""
    seed = next(seeds)
    feeds = FEEDS[source](seed) if source in FEEDS else {"x": floats(3, 8, seed=seed)}
    return feeds, run_onnxruntime(source, feeds)


def run(model, source, times=2):
    for feeds, expected in (case(source) for _ in range(times)):
        assert_same(list(model.run(feeds).values()), expected)


def load(model, source):
    with anygpu.load(source, model.device) as other:
        run(other, source, 1)


def series(model, source):
    feeds, expected = zip(*(case(source) for _ in range(8)))
    for results, wanted in zip(model.map(feeds, return_errors=True), expected, strict=True):
        assert_same(list(results.values()), wanted)


def threads(model, source):
    with ThreadPoolExecutor(3) as pool:
        raise_worst([job.exception() for job in [pool.submit(run, model, source) for _ in range(3)]])


def tasks(model, source):
    async def check(feeds, expected):
        assert_same(list((await model.run_async(feeds)).values()), expected)

    async def together():
        return await asyncio.gather(*(check(*case(source)) for _ in range(3)), return_exceptions=True)

    raise_worst(asyncio.run(together()))


def raise_worst(errors):
    if raised := [error for error in errors if error is not None]:
        raise min(raised, key=lambda error: isinstance(error, anygpu.DeviceError))


def tensors(model, source):
    feeds, expected = case(source)
    results = model(anygpu.tensor(feeds["x"], device=model.device) * 1)
    assert_same([np.asarray(x) for x in (results if isinstance(results, tuple) else [results])], expected)


def timing(model, source):
    assert model.gpu_time(case(source)[0], 1) > 0


USES = [run, load, series, threads, tasks, tensors, timing]


def at_random(library, runs, seed, *faults):
    """So many times, a fault strikes a use. That must give a right result or a DeviceError, and the next load works."""
    dice, outcomes = random.Random(int(seed)), collections.Counter()
    stream._RUNS_BEFORE_STACKING = 3
    models = {}

    def loaded(source):
        return models.get(source) or models.setdefault(source, anygpu.load(source, library))

    for fault in itertools.cycle(faults):
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        use, source = dice.choice(USES), dice.choice([PICTURES, DENSE, COUNTING, LONG])
        is_cold = source not in models and dice.random() < 0.3
        after = int(dice.expovariate(1 / (1.5 if "submission" in fault or fault == "full" else 12)))
        print(fault, after, use.__name__, "cold" * is_cold, file=sys.stderr)
        if not is_cold:
            run(loaded(source), source, dice.randrange(3))
        error = None
        with stand_in.failing(fault, after) as outcome:
            try:
                use(loaded(source), source)
            except anygpu.DeviceError as raised:
                error = str(raised)
        assert error is None or (outcome.struck and re.search(CAUSES[fault in stand_in.LOSSES], error)), error
        if not outcome.struck:
            continue
        outcomes["error" if error else "right"] += 1
        # The loss may have come too late for the use to notice, and the next load must work even so.
        load(SimpleNamespace(device=library), PICTURES)
        try:
            for known in models:
                run(models[known], known)
        except anygpu.DeviceError as raised:
            assert "was lost" in str(raised)
            models.clear()
        if outcomes["error"] + outcomes["right"] == int(runs):
            break
    print(json.dumps(outcomes))


def once(library, fault):
    model = anygpu.load(PICTURES, library)
    run(model, PICTURES)
    with stand_in.failing(fault, 0), pytest.raises(anygpu.DeviceError, match="was lost"):
        run(model, PICTURES)


def lost_while_idle(library):
    """The old model is still there, and its device's memory must not be."""
    run(model := anygpu.load(PICTURES, library), PICTURES)
    for _ in range(3):
        with stand_in.failing("during a submission", 0) as outcome:
            run(successor := anygpu.load(PICTURES, library), PICTURES)
        assert outcome.struck and stand_in.devices_alive() == 1
    with pytest.raises(anygpu.DeviceError, match="was lost"):
        run(model, PICTURES)
    run(successor, PICTURES)


def full(library):
    """No room for a buffer leaves the device as it was. No room in a submission does not."""
    model, large = anygpu.load(DENSE, library), {"x": floats(1 << 19, 8)}
    run(model, DENSE)
    with stand_in.failing("full", 0), pytest.raises(anygpu.DeviceError, match="is out of memory"):
        model.run(large)
    run(model, DENSE)
    if library == "dawn":
        with stand_in.failing("no memory", 0), pytest.raises(anygpu.DeviceError, match="lost, as it ran out of memory"):
            run(model, DENSE)
        load(model, DENSE)


if __name__ == "__main__":
    if os.environ.get("AS_DISCRETE"):
        dawn.SHARING_HOST_MEMORY = ()
    globals()[sys.argv[1]](*sys.argv[2:])
