"""Counts what is compiled, and what crosses between the host and a GPU."""

import contextlib
from dataclasses import dataclass
from unittest import mock

from anygpu.runtime.engine import DeviceArray, GpuEngine, NumpyEngine
from anygpu.runtime.gpu import Gpu


@dataclass
class Traffic:
    plans: int = 0
    # Engines made on NumPy.
    programs: int = 0
    runs: int = 0
    downloads: int = 0
    # Bytes of tensors and weights, without the arrays that a run is fed.
    uploaded: int = 0
    fed: int = 0


@contextlib.contextmanager
def watching():
    traffic = Traffic()

    def watch(owner, method, **amounts):
        original = getattr(owner, method)

        def counted(*arguments, **keywords):
            result = original(*arguments, **keywords)
            for name, amount in amounts.items():
                setattr(traffic, name, getattr(traffic, name) + amount(arguments[1:], result))
            return result

        return mock.patch.object(owner, method, counted)

    def once(arguments, result):
        return 1

    def on_host(values):
        return [value for value in values.values() if not isinstance(value, DeviceArray)]

    with (
        watch(GpuEngine, "prepare", plans=once),
        watch(NumpyEngine, "__init__", programs=once),
        watch(DeviceArray, "numpy", downloads=once),
        watch(Gpu, "upload", uploaded=lambda arguments, result: arguments[0].nbytes),
        watch(
            GpuEngine,
            "start",
            runs=once,
            downloads=lambda arguments, result: 0 if arguments[2] else len(arguments[1]),
            fed=lambda arguments, result: sum(array.nbytes for array in on_host(arguments[0])),
        ),
    ):
        yield traffic
