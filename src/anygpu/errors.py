"""The errors and the warning that anygpu raises."""

import json


class Error(Exception):
    """Base of every error that anygpu raises on purpose."""


class ModelError(Error):
    """A model cannot be found, or is damaged or inconsistent."""


class UnsupportedError(Error):
    """A valid model needs something that anygpu does not have."""


class OversizeError(UnsupportedError):
    """A tensor is larger than one binding of the device."""


class LimitError(UnsupportedError):
    """A model is past one of the limits in `anygpu.limits`."""


class InputError(Error):
    """An input or an argument does not fit."""


class DeviceError(Error):
    """No suitable device exists, or the one in use failed."""


class OutOfMemoryError(DeviceError):
    """The device has no room for a buffer."""


class AnygpuWarning(UserWarning):
    """The run goes on, but slower or less precisely than the caller may expect."""


_as_json = json.JSONEncoder(ensure_ascii=False).encode


def printable(text: str) -> str:
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(text: object) -> str:
    """A user's name in double quotes, with nothing left in it that a terminal would obey."""
    return printable(_as_json(str(text)))
