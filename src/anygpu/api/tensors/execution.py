"""Computes pending values, on engines that are kept by the structure of the expression."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from anygpu.api.tensors.expression import Data, Leaf, Value, ordered
from anygpu.api.tensors.program import Program
from anygpu.errors import InputError
from anygpu.frontends import Source
from anygpu.graph.dtypes import FLOAT32, INT32, INT32_MAX, INT32_MIN, Array, DType
from anygpu.graph.precision import FULL, Precision
from anygpu.runtime import NUMPY, Device, DeviceChoice, select
from anygpu.runtime.devices import or_default
from anygpu.runtime.engine import GpuEngine, NumpyEngine
from anygpu.runtime.engine.gpu_engine import POOLED_BYTES, Launch
from anygpu.runtime.tuning import Choices
from anygpu.support.threads import new_lock

MOST_ENGINES = 64
# An expression of more calls runs unasked, so that a loop that never reads holds a bounded amount.
MOST_PENDING = 128

Engine = GpuEngine | NumpyEngine

# Held while an expression is walked or run, since running it changes its values.
lock = new_lock()
# Both in the order of use.
_engines: dict[tuple[Program, Device], Engine] = {}
_held: dict[Any, int] = {}


def chosen_device(choice: DeviceChoice) -> Device:
    if choice is not None and not isinstance(choice, Device | str | int):
        raise InputError(f"device must be a name, an index or a Device, not {type(choice).__name__}.")
    return choice if isinstance(choice, Device) else _selected(or_default(choice))


def new_engine(source: Source, device: Device, precision: Precision = FULL, tuned: bool = True) -> Engine:
    engine = (
        NumpyEngine(source) if device == NUMPY else GpuEngine(source, device, precision, Choices(device, stored=tuned))
    )
    if isinstance(source, Program):
        engine.noise = {draw.name: draw.noise for draw in source.draws}
    return engine


def start(
    engine: Engine, feeds: Mapping[str, Data], outputs: tuple[str, ...], on_device: bool, launch: Launch | None = None
) -> Callable[[], dict[str, Any]]:
    """Gives a function that waits for the results. With `on_device`, they stay on the engine's device."""
    if isinstance(engine, GpuEngine):
        return engine.start(feeds, outputs, on_device, launch)
    results = engine.run({name: on_host(data) for name, data in feeds.items()}, outputs)
    return lambda: results


def upload(array: Array, device: Device) -> Data:
    with lock:
        engine = _engine(Program(), device)
        return np.array(array) if isinstance(engine, NumpyEngine) else engine.upload(array)


def on_host(data: Data) -> Array:
    return data if isinstance(data, np.ndarray) else data.numpy()


def data_of(value: Value, device: Device | None = None) -> Data:
    """A value's data, in a form that an engine on `device` takes."""
    if value.traced:
        raise InputError(
            "a tensor that depends on the arguments of a jit function has no value to read. Use anygpu.ops on it, "
            "such as ops.cos for math.cos and ops.where for `if`, or return it and read it outside."
        )
    with lock:
        if value.call is not None:
            # Results of one call, such as top-k's values and indices, are seldom wanted alone.
            roots = [result for reference in value.call.results if (result := reference()) and result.call]
            home = value.device or device or chosen_device(None)
            for root, data in zip(roots, evaluated(roots, home)):
                root.data, root.device, root.call = data, home, None
    assert value.data is not None
    return value.data if device is None else _usable(value, device)


def limit_pending(value: Value) -> None:
    if (call := value.call) is not None and call.pending > MOST_PENDING:
        with lock:
            call.pending = len(ordered([value])[1])
            if call.pending > MOST_PENDING:
                data_of(value)


def evaluated(roots: Sequence[Value], device: Device) -> list[Data]:
    """Run an expression. Every number in it is an input, so that other numbers need no other plan."""
    with lock:
        # A jit function's arguments go first, as running them may shorten the rest.
        for example in [value.example for value in ordered(roots)[0] if value.example]:
            data_of(example, device)
        values, calls = ordered(roots)
        feeds: dict[str, Data] = {}
        # Numbers share two inputs, since a shader binds few buffers.
        numbers: dict[DType, list[Array]] = {}
        leaves = {}
        for value in values:
            data = data_of(value.example or value, device)
            if isinstance(data, np.ndarray) and (shared := _shared_dtype(data)) is not None:
                pack = numbers.setdefault(shared, [])
                leaves[value] = Leaf(f"{shared} numbers", value.dtype, 0, len(pack))
                pack.append(data)
            else:
                name = f"operand {len(feeds)}"
                leaves[value], feeds[name] = Leaf(name, value.dtype, len(value.shape)), data
        feeds |= {f"{dtype} numbers": np.array(pack, dtype) for dtype, pack in numbers.items()}
        program = Program.of(leaves, calls, roots)
        results = start(engine := _engine(program, device), feeds, program.output_names, on_device=True)()
        _limit_pool(engine)
        return list(results.values())


def _usable(value: Value, device: Device) -> Data:
    assert value.data is not None
    return value.data if value.device is device or value.device == device else on_host(value.data)


def _shared_dtype(array: Array) -> DType | None:
    if array.ndim:
        return None
    if array.dtype.kind == "f":
        return FLOAT32 if array.dtype.itemsize <= 4 else None
    return INT32 if INT32_MIN <= array.item() <= INT32_MAX else None


def _engine(program: Program, device: Device) -> Engine:
    engine = _engines.pop((program, device), None)
    if engine is None or (isinstance(engine, GpuEngine) and engine.gpu.has_failed):
        engine = new_engine(program, device)
    _engines[program, device] = engine
    if len(_engines) > MOST_ENGINES:
        _held.pop(_engines.pop(next(iter(_engines))), None)
    return engine


def _limit_pool(latest: Engine) -> None:
    """The engines share one allowance, besides the one that has just run."""
    if isinstance(latest, GpuEngine):
        _held.pop(latest, None)
        while sum(_held.values()) > POOLED_BYTES:
            (oldest := next(iter(_held))).release()
            del _held[oldest]
        _held[latest] = latest.held_bytes


@functools.cache
def _selected(choice: str | int | None) -> Device:
    return select(choice)
