"""The steps of `load` that need the compiler: reading a model, and putting it on its device."""

import contextlib
import math
import os
from collections.abc import Sequence

from anygpu import frontends, limits, sources
from anygpu.api.model import Model, tensor_names
from anygpu.api.tensors import execution
from anygpu.api.tensors.execution import Engine
from anygpu.errors import InputError, ModelError, UnsupportedError
from anygpu.frontends import Source
from anygpu.graph.ir import ValueNeededError
from anygpu.graph.precision import Precision
from anygpu.runtime import NUMPY, Device
from anygpu.runtime.cache.engine import CachingEngine
from anygpu.runtime.cache.source import CachedSource
from anygpu.runtime.engine import GpuEngine
from anygpu.runtime.engine.sizes import SizeRanges, declared_sizes
from anygpu.runtime.engine.tracing import Example
from anygpu.runtime.tuning import Choices
from anygpu.support import stopwatch


def opened(source: Source, device: Device, precision: Precision, tuned: bool, sizes: SizeRanges | None = None) -> Model:
    """The model on its device, compiled if its sizes are fixed or declared."""
    declared = None if sizes is None or sizes == {} else declared_sizes(source, sizes)
    engine: Engine
    if isinstance(source, CachedSource) and device != NUMPY:
        engine = CachingEngine(source, device, precision, Choices(device, stored=tuned))
    else:
        engine = execution.new_engine(source, device, precision, tuned)
    if declared is None:
        _compile_ahead(source, engine)
    elif isinstance(engine, GpuEngine):
        engine.declare(declared, tensor_names(source.outputs))
    if isinstance(engine, GpuEngine):
        # The device opens in the background. This raises if that failed.
        stopwatch.mark(stopwatch.OPENING)
        engine.gpu.opening.result()
    return Model(source, device, engine, precision, sizes)


def read_model(source: str | os.PathLike[str] | bytes, outputs: Sequence[str] | None = None) -> Source:
    """Fetch and parse a model, with no device."""
    return sources.read(frontends.find_model(source), lambda model, fetch: frontends.read(model, outputs, fetch))


def require_supported(parsed: Source) -> None:
    if parsed.unsupported:
        raise UnsupportedError("the model needs what anygpu does not have:\n  " + "\n  ".join(parsed.unsupported))


def _compile_ahead(source: Source, engine: Engine) -> None:
    """With every size fixed, what would go wrong in the first run shows now."""
    examples = {}
    for info in source.inputs:
        if not info.is_tensor:
            return
        if info.dtype is None or info.shape is None or any(isinstance(size, str) for size in info.shape):
            return
        examples[info.name] = Example(tuple(map(int, info.shape)), info.dtype)
    # Sizes cost a damaged file nothing to declare. Huge ones are believed once they are fed.
    if sum(math.prod(example.shape) for example in examples.values()) > limits.ELEMENTS:
        return
    try:
        with contextlib.suppress(ValueNeededError):
            engine.prepare(examples, tensor_names(source.outputs))
    except InputError as error:
        raise ModelError(f"the model is inconsistent: {error}") from error
