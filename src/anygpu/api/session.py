"""A stand-in for `onnxruntime.InferenceSession`, so that existing code changes only an import."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from anygpu.api.loading import load
from anygpu.errors import InputError
from anygpu.frontends.source import TensorInfo
from anygpu.runtime import DeviceChoice

# ONNX's names for element types, where they are not NumPy's.
_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A size that is not fixed is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def _node_arg(info: TensorInfo) -> NodeArg:
    element = "undefined" if info.dtype is None else _ONNX_TYPE_NAMES.get(info.dtype.name, info.dtype.name)
    kind = f"seq(tensor({element}))" if info.is_sequence else f"tensor({element})"
    kind = f"optional({kind})" if info.is_optional else kind
    return NodeArg(info.name, kind, [None if size == "?" else size for size in info.shape or ()])


class InferenceSession:
    """Runs a model through ONNX Runtime's calls. `model` is the `anygpu.Model` behind it.

    Providers, session options and run options are accepted so that existing calls work, and have no effect:
    `device`, as in `anygpu.load`, chooses where the model runs.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: object = None,
        providers: Sequence[object] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        device: DeviceChoice = None,
        disabled_optimizers: object = None,
        enable_fallback: object = None,
        read_config_from_model: object = None,
    ) -> None:
        self.model = load(path_or_bytes, device=device)
        self._session_options = sess_options

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """Compute the outputs named, and only those. With no names, compute all, in the model's order."""
        if isinstance(output_names, str | Mapping):
            raise InputError("the first argument of `run` is a list of output names, or None: run(None, feeds).")
        if output_names is None or len(output_names) == 0:
            results = self.model.run(input_feed)
            return [results[info.name] for info in self.model.outputs]
        results = self.model.run(input_feed, outputs=list(dict.fromkeys(output_names)))
        return [results[name] for name in output_names]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed. Any that the file declares but never uses may be fed too."""
        return [_node_arg(info) for info in self.model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_node_arg(info) for info in self.model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Inputs that have a stored value, which a feed may replace."""
        return [_node_arg(info) for info in self.model.optional_inputs]

    def get_modelmeta(self) -> ModelMetadata:
        metadata: Mapping[str, Any] = self.model.metadata
        known = [entry.name for entry in fields(ModelMetadata)]
        return ModelMetadata(**{name: metadata[name] for name in known if name in metadata})

    def get_providers(self) -> list[str]:
        """ONNX Runtime's name for where the model really runs."""
        return ["CPUExecutionProvider" if self.model.device.backend == "NumPy" else "WebGpuExecutionProvider"]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def get_session_options(self) -> object:
        """The options that were passed in."""
        return self._session_options

    def set_providers(
        self, providers: Sequence[object] | None = None, provider_options: Sequence[Mapping[Any, Any]] | None = None
    ) -> None:
        """Has no effect, like `providers`."""

    def disable_fallback(self) -> None:
        """Has no effect: a session never changes its device."""

    def enable_fallback(self) -> None:
        """Has no effect: a session never changes its device."""
