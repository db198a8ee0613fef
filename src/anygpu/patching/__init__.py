"""`patch_onnxruntime`, for packages that import ONNX Runtime themselves. It is the one patch that anygpu makes."""

import contextlib
from collections.abc import Callable
from typing import Self

from anygpu.errors import InputError
from anygpu.graph.precision import PrecisionName, precision_named
from anygpu.patching import importing
from anygpu.patching.sessions import ModelFile, Settings, active
from anygpu.runtime import Device, DeviceChoice

__all__ = ["ModelFile", "Patch", "patch_onnxruntime"]


class Patch:
    """A patch lasts until `undo`, or to the end of a `with` block. Sessions stay where they were made."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def undo(self) -> None:
        with contextlib.suppress(ValueError):
            active.remove(self._settings)
        if not active:
            importing.withdraw()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.undo()


def patch_onnxruntime(
    device: DeviceChoice = None,
    precision: PrecisionName = "f32",
    *,
    only: Callable[[ModelFile], bool] | None = None,
    fallback: bool = True,
) -> Patch:
    """Make every new `onnxruntime.InferenceSession` of this process run on anygpu, whoever makes it.

    `device` and `precision` are as in `load`. No device is opened until a session is made.
    Where ONNX Runtime is installed, it keeps the models for which `only(model)` is false. It also keeps those that
    anygpu refuses, with a warning; with `fallback=False` they are an error. Where it is not, `import onnxruntime`
    gives the names of `anygpu.onnxruntime`. Of several patches, the latest counts.
    """
    precision_named(precision)
    if device is not None and not isinstance(device, Device | str | int):
        raise InputError(f"device must be a name, an index or a Device, not {type(device).__name__}.")
    if only is not None and not callable(only):
        raise InputError("`only` must be a function, as in only=lambda model: model.size > 10_000_000.")
    importing.apply()
    active.append(settings := Settings(device, precision, only, fallback))
    return Patch(settings)
