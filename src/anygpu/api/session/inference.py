"""A stand-in for `onnxruntime.InferenceSession`, so that existing code changes only an import."""

import functools
import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from anygpu.api.feeds import require_shape
from anygpu.api.loading import load
from anygpu.api.model import Model, input_value
from anygpu.api.session import errors
from anygpu.api.session.binding import IOBinding
from anygpu.api.session.descriptions import ModelMetadata, NodeArg
from anygpu.api.session.options import SessionOptions
from anygpu.api.session.profile import CPU, WEBGPU, Profile
from anygpu.api.session.values import OrtValue, fed, is_value, on_host
from anygpu.api.tensors import Tensor
from anygpu.api.tensors.copies import copied
from anygpu.errors import AnygpuWarning, Error, InputError, ModelError, quoted
from anygpu.frontends.source import TensorInfo
from anygpu.graph.precision import PrecisionName
from anygpu.runtime import NUMPY, DeviceChoice
from anygpu.runtime.engine.mapping import ASYNC_RUNS
from anygpu.support import files
from anygpu.support.pools import Pool

ModelSource: TypeAlias = str | os.PathLike[str] | bytes
Providers: TypeAlias = Sequence[object] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None

_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

_seed: int | None = None


def set_seed(seed: int) -> None:
    """The random operators of each session that is made from now on draw the same sequence for the same seed."""
    global _seed
    _seed = int(seed)


class InferenceSession:
    """Runs a model through ONNX Runtime's calls. `model` is the `anygpu.Model` behind it.

    `device` and `precision` are as in `anygpu.load`. Providers are accepted so that existing calls work, and have no
    effect: most programs name the CPU's only because ONNX Runtime has no other.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: object = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        device: DeviceChoice = None,
        precision: PrecisionName = "f32",
        **keywords: object,
    ) -> None:
        if unknown := sorted(keywords.keys() - _KEYWORDS):
            message = f"InferenceSession has no argument {', '.join(map(quoted, unknown))}, which is ignored."
            warnings.warn(message, AnygpuWarning, stacklevel=2)
        # Packages read these private attributes of ONNX Runtime's class.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._sess_options = SessionOptions() if sess_options is None else sess_options

        options, self._pool = SessionOptions.like(sess_options), Pool(ASYNC_RUNS)
        file = None if self._model_path is None or "://" in self._model_path else Path(self._model_path).absolute()
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None
        self._start_ns = self._profile.start_ns if self._profile else 0
        try:
            self.model = load(_edited(file or path_or_bytes, options) or path_or_bytes, device, precision=precision)
        except Error as error:
            raise _load_error(error, file or self._model_bytes) from error.__cause__

        sizes = dict(options._sizes_by_name), dict(options._sizes_by_denotation)
        self._inferred = functools.cache(functools.partial(_inferred, file or self._model_bytes, *sizes))
        self._inputs = [self._inferred().get(x.name, x) for x in self.model.inputs] if any(sizes) else self.model.inputs
        self._overridden = [info for info in self._inputs if info not in self.model.inputs]
        function, engine = self.model._open()
        self._aliases = function.source.aliases
        self._required = {info.name for info in function.source.inputs if not info.is_optional}
        if _seed is not None:
            for noise in engine.noise.values():
                noise.seed(_seed)
        if self._profile:
            self._profile.add_load()
            self._saving = weakref.finalize(self, self._profile.save)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """Compute the outputs named, and only those. With no names, compute all, in the model's order."""
        results = self._run(output_names, input_feed, run_options)
        return on_host(results) if any(map(is_value, input_feed.values())) else results

    def run_with_ort_values(
        self, output_names: Sequence[str] | None, input_dict_ort_values: Mapping[str, Any], run_options: object = None
    ) -> list[OrtValue]:
        """The results stay on the GPU if any input is there."""
        results = self._run(output_names, input_dict_ort_values, run_options)
        places = (x.device_name() for x in input_dict_ort_values.values() if isinstance(x, OrtValue))
        place = next((place for place in places if place != "cpu"), "cpu")
        return [self._value(result, place) for result in results]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Calls `callback(results, user_data, error)` on another thread. The error is "" if the run succeeded."""
        _require_call(output_names, input_feed)
        if missing := self._missing(input_feed):
            raise errors.MissingInput(f"the model needs a value for input {', '.join(map(quoted, sorted(missing)))}.")
        names = None if output_names is None else list(output_names)
        feeds = {name: copied(x.numpy() if is_value(x) else x) for name, x in input_feed.items()}

        def work() -> None:
            try:
                results, message = self.run(names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error) or repr(error)
            try:
                callback(results, user_data, message)
            except Exception as error:
                # Nobody waits for this thread, so its error would be lost.
                sys.excepthook(type(error), error, error.__traceback__)

        self._pool.submit(work)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise errors.InvalidArgument("a session runs only a binding that its own io_binding() made.")
        iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **keywords: Any) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(*arguments, **keywords)

    def end_profiling(self) -> str:
        """Write the profile, and give its path. That is "" if there is none, or if it has been written."""
        profile, self._profile = self._profile, None
        if profile is None:
            return ""
        profile.add_kernels(self.model)
        return self._saving() or ""

    def get_profiling_start_time_ns(self) -> int:
        return self._start_ns

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that must be fed. Any that the file declares but never uses may be fed too."""
        return [NodeArg(info, self._inferred if "?" in (info.shape or ()) else dict) for info in self._inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(info, self._inferred) for info in self.model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Inputs that have a stored value, which a feed may replace."""
        return [NodeArg(info, self._inferred) for info in self.model.optional_inputs]

    def get_modelmeta(self) -> ModelMetadata:
        metadata: Mapping[str, Any] = self.model.metadata
        known = [entry.name for entry in fields(ModelMetadata)]
        return ModelMetadata(**{name: metadata[name] for name in known if name in metadata})

    def get_providers(self) -> list[str]:
        """ONNX Runtime's name for where the model really runs."""
        return [CPU if self.model.device == NUMPY else WEBGPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._sess_options

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Has no effect, like `providers`."""

    def disable_fallback(self) -> None:
        """Has no effect: a session never changes its device."""

    enable_fallback = disable_fallback

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Has no effect: every run replays a plan, which is tied to no binding."""

    # Packages read these too.
    _providers = property(lambda self: self.get_providers())
    _provider_options = property(lambda self: self.get_provider_options())
    _inputs_meta = property(get_inputs)
    _outputs_meta = property(get_outputs)
    _model_meta = property(get_modelmeta)

    def _missing(self, feeds: Mapping[str, Any]) -> set[str]:
        return self._required - {self._aliases.get(name, name) for name in feeds}

    def _value(self, result: Any, device_type: str) -> Any:
        return OrtValue(result, device_type)

    def _run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: object, on_device: bool = False
    ) -> list[Any]:
        """The results are Tensors if an input is on the GPU, or with `on_device`."""
        start = time.perf_counter()
        _require_call(names, feeds)
        if getattr(run_options, "terminate", False):
            raise errors.Fail("the run was not started, as its options have `terminate` set.")
        try:
            feeds = {name: x if type(x) is np.ndarray else fed(x, self.model.device) for name, x in feeds.items()}
            for info in self._overridden:
                if info.name in feeds:
                    require_shape(info, np.shape(feeds[info.name]))
            if on_device:
                # These are uploaded by the run, like arrays, but a Tensor among the inputs keeps the outputs there.
                tensors = (info for info in self.model.inputs if info.is_tensor and info.name in feeds)
                feeds |= {info.name: Tensor(input_value(info, feeds[info.name])) for info in tensors}
            results = _outputs(self.model, names, feeds)
        except Error as error:
            lacks = isinstance(error, InputError) and self._missing(feeds)
            theirs = errors.MissingInput(*error.args) if lacks else errors.translated(error)
            raise theirs.with_traceback(error.__traceback__) from error.__cause__
        if profile := self._profile:
            profile.add_run(start, feeds)
        return results


def _require_call(names: object, feeds: object) -> None:
    if isinstance(names, str | Mapping) or not isinstance(feeds, Mapping):
        raise errors.InvalidArgument("`run` takes a list of output names, or None, and then a dict: run(None, feeds).")


def _outputs(model: Model, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
    if names is None or len(names) == 0:
        return list(model.run(feeds).values())
    results = model.run(feeds, outputs=list(dict.fromkeys(names)))
    return [results[name] for name in names]


def _edited(model: object, options: SessionOptions) -> bytes | None:
    """The model with the weights that the options give, or None if they give none. Saves it if they say so."""
    folder, copy = options._entries.get(_WEIGHTS_FOLDER, ""), options.optimized_model_filepath
    has_weights = bool(options._weights or options._files or folder)
    if not (has_weights or copy):
        return None
    if not isinstance(model, Path | bytes) or Path(copy).suffix == ".ort":
        raise errors.NotImplemented(
            "options that save a model or give it weights work only from ONNX file to ONNX file."
        )
    from anygpu.frontends.onnx.editing import with_weights

    weights = {name: value.numpy() for name, value in options._weights.items()}
    edited = with_weights(model, weights, options._files, folder)
    if copy:
        with files.replacing(Path(copy)) as file:
            file.write(edited)
    return edited if has_weights else None


def _inferred(
    model: Path | bytes | None, by_name: Mapping[str, int], by_denotation: Mapping[str, int]
) -> dict[str, TensorInfo]:
    """Empty for a model of another format, or whose file is gone. Its declarations then stand."""
    from anygpu.frontends.onnx.editing import inferred_infos

    try:
        return {} if model is None else inferred_infos(model, by_name, by_denotation)
    except ModelError:
        return {}


def _load_error(error: Error, model: Path | bytes | None) -> Error:
    if type(error) is not ModelError or model is None:
        return errors.translated(error)
    if isinstance(model, Path) and not model.exists():
        return errors.NoSuchFile(*error.args)
    return (errors.InvalidGraph if _inferred(model, {}, {}) else errors.InvalidProtobuf)(*error.args)
