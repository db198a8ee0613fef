"""`from_torch`. PyTorch is imported in the call, so that naming it needs none."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from anygpu.graph.precision import PrecisionName
from anygpu.runtime import DeviceChoice
from anygpu.support.threads import importing

if TYPE_CHECKING:
    from anygpu.api.torch.module import TorchModule


def from_torch(
    module: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    device: DeviceChoice = None,
    precision: PrecisionName = "f32",
    compare_weights: bool = True,
) -> "TorchModule":
    """Compile a `torch.nn.Module`. The result is called like the module, and follows changes to its weights.

    `args` and `kwargs` are an example of a call. `dynamic_shapes` names the sizes that vary, as for `torch.export`.
    `device` and `precision` are those of `load`. Without `compare_weights`, only the writes that PyTorch counts are
    followed, and not those through `.data` or NumPy.
    """
    with importing:
        from anygpu.api.torch.module import TorchModule
        from anygpu.api.torch.runner import Settings
    settings = Settings(type(module).__name__, device, precision, compare_weights)
    return TorchModule(module, args, kwargs or {}, dynamic_shapes, settings)
