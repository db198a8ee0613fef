"""ONNX Runtime's exception classes. Each is an `anygpu.Error` too."""

from anygpu.errors import DeviceError, Error, InputError, ModelError, UnsupportedError

__all__ = [
    "DeviceReset", "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf",
    "ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NoModel", "NoSuchFile", "NotFound",
    "NotImplemented", "RuntimeException",
]  # fmt: skip


class Fail(Error):
    """A run was terminated, or the model needs what anygpu does not have."""


class InvalidArgument(InputError):
    """An input or a name does not fit the model."""


class NoSuchFile(ModelError):
    """The model's file does not exist."""


class InvalidProtobuf(ModelError):
    """The file is no model, or a damaged one."""


class InvalidGraph(ModelError):
    """The model is inconsistent."""


class NotImplemented(UnsupportedError, Fail):
    """The model needs what anygpu does not have. For an unknown operator, ONNX Runtime raises `Fail`."""


class EPFail(DeviceError):
    """There is no such device, or it failed."""


class RuntimeException(Error, RuntimeError):
    """A binding, a value or an option was misused. ONNX Runtime raises a plain RuntimeError there."""


class MissingInput(InvalidArgument, ValueError):
    """ONNX Runtime raises a plain ValueError for an input that is not fed."""


# Programs name these in `except` clauses. anygpu never raises them.
class NoModel(ModelError): ...


class ModelLoaded(ModelError): ...


class ModelLoadCanceled(ModelError): ...


class ModelRequiresCompilation(ModelError): ...


class NotFound(InputError): ...


class EngineError(DeviceError): ...


class DeviceReset(DeviceError): ...


_COUNTERPARTS: dict[type[Error], type[Error]] = {
    InputError: InvalidArgument,
    ModelError: InvalidGraph,
    UnsupportedError: NotImplemented,
    DeviceError: EPFail,
}


def translated(error: Error) -> Error:
    """The same error in ONNX Runtime's class. One of a narrower class, such as LimitError, keeps it."""
    kind = _COUNTERPARTS.get(type(error))
    return error if kind is None else kind(*error.args)
