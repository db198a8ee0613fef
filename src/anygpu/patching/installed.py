"""Diverts the classes of an installed ONNX Runtime to anygpu.

The classes are changed in place, and not replaced, because a package may already have imported or subclassed them.
A session or binding that runs on anygpu has a `guest`, anygpu's object, to which its methods pass their calls. One
without a guest runs ONNX Runtime's own code, so with no patch in force the changed classes behave as they did.
"""

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from anygpu.api.session import errors
from anygpu.api.session.binding import IOBinding
from anygpu.api.session.inference import ModelSource, set_seed
from anygpu.api.session.options import SessionOptions
from anygpu.api.session.profile import WEBGPU
from anygpu.api.session.values import OrtValue, on_host
from anygpu.errors import Error, ModelError, OutOfMemoryError, UnsupportedError
from anygpu.patching.sessions import PatchedSession, Settings, active, warn
from anygpu.support.threads import new_lock

_GUEST = "_anygpu_guest"
_REFUSALS = (UnsupportedError, ModelError, OutOfMemoryError)
# ONNX Runtime's options cannot be asked what these methods have added to them.
_ADDITIONS = {
    "SessionOptions": (
        "add_external_initializers",
        "add_external_initializers_from_files_in_memory",
        "add_free_dimension_override_by_denotation",
        "add_free_dimension_override_by_name",
        "add_initializer",
        "add_session_config_entry",
    ),
    "RunOptions": ("add_active_adapter",),
}

# An object that is not in here is older than the patch, and may hold anything.
_added: "weakref.WeakKeyDictionary[object, list[tuple[str, tuple[Any, ...]]]]" = weakref.WeakKeyDictionary()
_diverted: set[type] = set()
_lock = new_lock()


def divert(runtime: ModuleType) -> None:
    with _lock:
        if runtime.InferenceSession in _diverted:
            return
        _diverted.add(runtime.InferenceSession)
        _divert_construction(runtime)
        for kind in (runtime.InferenceSession, runtime.IOBinding):
            kind.__getattr__ = _guests_attribute
            for name, _ in inspect.getmembers(kind, inspect.isfunction):
                # `io_binding` only makes an IOBinding, which finds the guest itself.
                if not name.startswith("_") and name != "io_binding":
                    _divert_method(runtime, kind, name)
        for name in ("ortvalue_from_numpy", "ortvalue_from_shape_and_type"):
            _divert_allocation(runtime.OrtValue, name)
        for owner, names in _ADDITIONS.items():
            _record_construction(getattr(runtime, owner))
            for name in filter(functools.partial(hasattr, getattr(runtime, owner)), names):
                _record_calls(getattr(runtime, owner), name)
        _divert_seed(runtime)


class _Guest(PatchedSession):
    """Some things that anygpu lacks show only in a run. The session then moves to ONNX Runtime, for good."""

    def __init__(
        self,
        runtime: ModuleType,
        source: ModelSource,
        given: object,
        settings: Settings,
        open_theirs: Callable[[], Any],
    ) -> None:
        options = SessionOptions.like(given)
        for name, arguments in _additions(given, runtime.SessionOptions):
            getattr(options, name)(*arguments)
        saves, options.optimized_model_filepath = options.optimized_model_filepath, ""
        super().__init__(source, options, device=settings.device, precision=settings.precision)
        if saves:
            # ONNX Runtime's own tools make a session only to get this file, which must be its optimiser's work.
            open_theirs()
        self._sess_options = runtime.SessionOptions() if given is None else given
        self._runtime, self._source, self._settings, self._open_theirs = runtime, source, settings, open_theirs
        self._theirs: Any = None
        self._moving = new_lock()

    def get_providers(self) -> list[str]:
        return super().get_providers() if self._theirs is None else list(self._theirs.get_providers())

    def end_profiling(self) -> str:
        return super().end_profiling() if self._theirs is None else str(self._theirs.end_profiling())

    def _value(self, result: Any, device_type: str) -> Any:
        """A tensor on the host is given in ONNX Runtime's own class, which knows only NumPy's own types."""
        if device_type != "cpu" or result is None or isinstance(result, list) or result.dtype.isbuiltin == 2:
            return super()._value(result, device_type)
        # ONNX Runtime must own the memory, as the arrays that a value hands out may outlive it.
        value = self._runtime.OrtValue.ortvalue_from_shape_and_type(result.shape, result.dtype.type)
        if result.size:
            value.update_inplace(on_host(result))
        return value

    def _run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: object, on_device: bool = False
    ) -> list[Any]:
        if self._theirs is None:
            try:
                if _additions(run_options, self._runtime.RunOptions):
                    raise errors.NotImplemented("the run's options hold a LoRA adapter.")
                return super()._run(names, feeds, run_options, on_device)
            except _REFUSALS as refusal:
                if not self._settings.fallback:
                    raise
                with self._moving:
                    if self._theirs is None:
                        self._theirs = self._open_theirs()
                        warn(self._source, f"moves to ONNX Runtime, because anygpu refused a run: {refusal}", 4)
        feeds = {name: x.numpy() if isinstance(x, OrtValue) else on_host(x) for name, x in feeds.items()}
        return list(self._theirs.run(names, feeds, run_options))


def _divert_construction(runtime: ModuleType) -> None:
    session_class = runtime.InferenceSession
    open_session, open_binding = session_class.__init__, runtime.IOBinding.__init__

    @functools.wraps(open_session)
    def session(self: Any, path_or_bytes: Any, sess_options: Any = None, *rest: Any, **keywords: Any) -> None:
        vars(self).pop(_GUEST, None)
        settings = active[-1] if active else None
        is_model = isinstance(path_or_bytes, str | os.PathLike | bytes)
        # The working folder may have changed by the time a run is refused.
        later = Path(path_or_bytes).absolute() if is_model and not isinstance(path_or_bytes, bytes) else path_or_bytes

        def opened(target: Any, source: Any) -> Any:
            given = dict(zip(("providers", "provider_options"), rest), **keywords)
            open_session(target, source, sess_options, **_without_our_provider(runtime, given))
            return target

        if settings is None or not is_model or not settings.takes(path_or_bytes):
            opened(self, path_or_bytes)
            return
        try:
            vars(self)[_GUEST] = _Guest(
                runtime, path_or_bytes, sess_options, settings, lambda: opened(object.__new__(session_class), later)
            )
        except _REFUSALS as refusal:
            if not settings.fallback:
                raise
            # For a file that is missing or damaged, this raises what the package expects.
            opened(self, path_or_bytes)
            warn(path_or_bytes, f"stays on ONNX Runtime, because anygpu refused it: {refusal}", 2)

    @functools.wraps(open_binding)
    def binding(self: Any, session: Any) -> None:
        if (guest := _guest_of(session)) is None:
            open_binding(self, session)
        else:
            vars(self)[_GUEST] = IOBinding(guest)

    session_class.__init__, runtime.IOBinding.__init__ = session, binding


def _without_our_provider(runtime: ModuleType, keywords: dict[str, Any]) -> dict[str, Any]:
    """Packages make one session with the providers that another reports, and ONNX Runtime would warn of ours."""
    providers = keywords.get("providers")
    if (
        not isinstance(providers, list | tuple)
        or WEBGPU not in providers
        or WEBGPU in runtime.get_available_providers()
    ):
        return keywords
    lists = {name: keywords[name] for name in ("providers", "provider_options") if keywords.get(name)}
    return keywords | {name: [x for x, y in zip(items, providers) if y != WEBGPU] for name, items in lists.items()}


def _guest_of(host: object) -> Any:
    return getattr(host, "__dict__", {}).get(_GUEST)


def _guests_attribute(self: object, name: str) -> Any:
    if (guest := _guest_of(self)) is None or name.startswith("__"):
        return object.__getattribute__(self, name)
    return getattr(guest, name)


def _divert_method(runtime: ModuleType, kind: type, name: str) -> None:
    original = getattr(kind, name)

    def theirs(value: Any) -> Any:
        if isinstance(value, dict) and any(isinstance(item, OrtValue) for item in value.values()):
            return {key: theirs(item) for key, item in value.items()}
        is_ours = isinstance(value, OrtValue) and value.is_tensor()
        return runtime.OrtValue.ortvalue_from_numpy(value.move_to_host()) if is_ours else value

    def ours(value: Any) -> Any:
        return _guest_of(value) or value if isinstance(value, runtime.IOBinding) else value

    @functools.wraps(original)
    def method(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if (guest := _guest_of(self)) is None:
            return original(self, *map(theirs, arguments), **{key: theirs(x) for key, x in keywords.items()})
        if not hasattr(guest, name):
            raise errors.NotImplemented(f"anygpu has no {kind.__name__}.{name}. Leave this model out with `only`.")
        try:
            return getattr(guest, name)(*map(ours, arguments), **{key: ours(x) for key, x in keywords.items()})
        except (errors.InvalidArgument, errors.Fail) as error:
            raise _their_error(runtime, error) from error.__cause__

    setattr(kind, name, method)


def _their_error(runtime: ModuleType, error: Error) -> Any:
    """Packages catch ONNX Runtime's own classes. A refusal stays anygpu's, for the caller who asked for no fallback."""
    if type(error) not in (errors.InvalidArgument, errors.Fail):
        return error
    return getattr(runtime.capi.onnxruntime_pybind11_state, type(error).__name__)(*error.args)


def _divert_allocation(kind: type, name: str) -> None:
    """A value for a GPU that ONNX Runtime cannot reach is anygpu's."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def allocated(*arguments: Any, **keywords: Any) -> Any:
        try:
            return original(*arguments, **keywords)
        except RuntimeError:
            if active and (value := getattr(OrtValue, name)(*arguments, **keywords)).device_name() != "cpu":
                return value
            raise

    setattr(kind, name, staticmethod(allocated))


def _additions(options: object, kind: type) -> list[tuple[str, tuple[Any, ...]]]:
    if not isinstance(options, kind):
        return []
    if options not in _added:
        raise errors.NotImplemented(
            f"its {kind.__name__} were made before patch_onnxruntime(), and cannot be asked whether they replace "
            "weights. Patch first."
        )
    return _added[options]


def _record_construction(kind: Any) -> None:
    original = kind.__init__

    def recorded(self: object) -> None:
        original(self)
        _added[self] = []

    kind.__init__ = recorded


def _record_calls(kind: type, name: str) -> None:
    original = getattr(kind, name)

    def recorded(self: object, *arguments: Any) -> None:
        original(self, *arguments)
        _added.get(self, []).append((name, arguments))

    setattr(kind, name, recorded)


def _divert_seed(runtime: Any) -> None:
    original = runtime.set_seed

    def seeded(seed: int) -> None:
        original(seed)
        set_seed(seed)

    runtime.set_seed = seeded
