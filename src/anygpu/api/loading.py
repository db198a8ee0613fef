"""`load`. The compiler is imported in the first call, while the drivers start."""

import importlib
import os
import warnings
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from anygpu.errors import AnygpuWarning
from anygpu.graph.precision import PrecisionName, precision_named
from anygpu.runtime import NUMPY, DeviceChoice, select
from anygpu.runtime.gpu import opening_ahead
from anygpu.support import stopwatch
from anygpu.support.collector import collector_paused
from anygpu.support.progress import progress_line
from anygpu.support.threads import importing

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

    from anygpu.api.model import Model
    from anygpu.runtime.engine.sizes import SizeRanges


def load(
    source: "str | os.PathLike[str] | bytes | ModelProto | ExportedProgram",
    device: DeviceChoice = None,
    outputs: Sequence[str] | None = None,
    precision: PrecisionName = "f32",
    tuned: bool = True,
    sizes: "SizeRanges | None" = None,
    *,
    cache: bool = True,
) -> "Model":
    """Load a model from a path, bytes, an https URL, "hf://owner/repo/file", an ONNX proto or an ExportedProgram.

    `device` is None for the best there is, "gpu", "webgpu", "numpy", an index, part of a name, or a Device.
    `outputs` names the tensors wanted, inner ones too; the rest of the graph is dropped.
    `precision="f16"` multiplies in float16, on matrix units if there are any, wherever the values fit.
    `tuned=False` ignores what `tune` has stored.
    `sizes` gives ranges for open dimensions, as in {"batch": (1, 64)}. They are compiled now, and never in a run.
    `cache=False` neither reads nor writes the plans that are kept on disk.
    """
    policy = precision_named(precision)
    # Only the last part: a profile gets shared, and a URL may carry a token.
    name = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
    title = PurePath(name.partition("?")[0]).name or "model"

    def doing() -> str | None:
        # A download has a bar of its own.
        phase = timeline.marks[-1][0]
        return (
            None if "://" in name and phase in (stopwatch.OPENING, stopwatch.READING) else f"Loading {title}: {phase}"
        )

    with stopwatch.Timeline(stopwatch.OPENING) as timeline, progress_line(doing):
        with opening_ahead(device):
            with importing:
                from anygpu.api.objects import in_memory
                from anygpu.frontends import Source
                from anygpu.runtime.cache.source import read_cached
            stopwatch.mark(stopwatch.READING)
            is_cached = cache and device not in (NUMPY, "numpy")
            found = in_memory(source, outputs := [outputs] if isinstance(outputs, str) else outputs)
            parsed = found if isinstance(found, Source) else read_cached(found, outputs, is_cached, _import_compiler)
            stopwatch.mark(stopwatch.OPENING)
        from anygpu.api.opening import opened, require_supported

        require_supported(parsed)
        chosen = select(device)
        model = opened(parsed, chosen, policy, tuned, sizes)
    if precision == "f16" and "shader-f16" not in chosen.features:
        done = "stores the weights in float16 all the same, and computes in float32"
        message = f'{chosen} has no shader-f16. precision="f16" {done if chosen != NUMPY else "has no effect on it"}.'
        warnings.warn(message, AnygpuWarning, stacklevel=2)
    model._journal.load, model._title = timeline, title
    return model


@collector_paused()
def _import_compiler() -> None:
    stopwatch.mark(stopwatch.OPENING)
    with importing:
        importlib.import_module("anygpu.api.opening")
    stopwatch.mark(stopwatch.READING)
