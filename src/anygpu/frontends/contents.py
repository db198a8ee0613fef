"""A model's files as they were at one moment: what is hashed is also what is parsed, however much later."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from anygpu.errors import ModelError
from anygpu.frontends import disk
from anygpu.frontends.finding import format_of
from anygpu.frontends.folder import Fetch, Folder
from anygpu.frontends.formats import read_as
from anygpu.frontends.source import Source
from anygpu.support.digests import digest_of

# Language models' files are read a tensor at a time. Hashing them would take longer than compiling does.
_FORMATS = ("onnx", "tflite", "tfjs")


class Contents:
    """`digest` is that of the model's own file."""

    def __init__(self, model: Path | bytes, file_format: str, fetch: Fetch | None, most_bytes: int) -> None:
        self.format, self._model, self._fetch = file_format, model, fetch
        data = disk.read_whole(model) if isinstance(model, Path) else model
        self._held = disk.Held(model, data, most_bytes - len(data))
        self.digest = digest_of(data)

    @classmethod
    def of(cls, model: Path | bytes, fetch: Fetch | None, most_bytes: int) -> "Contents | None":
        """None for a model that is too large, and for one that its reader has more to say about."""
        try:
            if (file_format := format_of(model)) == "tfjs" and isinstance(model, Path) and model.is_dir():
                model /= "model.json"
            size = model.stat().st_size if isinstance(model, Path) else len(model)
            return (
                cls(model, file_format, fetch, most_bytes) if file_format in _FORMATS and size <= most_bytes else None
            )
        except OSError:
            return None

    def take(self, locations: Iterable[str]) -> None:
        """Hold these files beside the model, as parsing it would. Raises ModelError."""
        with self._held.in_use():
            folder = Folder(self._model if isinstance(self._model, Path) else None, self._fetch)
        for location in locations:
            folder.hold(location, is_whole=self.format == "tfjs")

    def digests(self) -> dict[str, str] | None:
        """Those of the files beside the model, by location. None if they are too large."""
        if self._held.room < 0:
            return None
        for _, file in self._held.beside.values():
            file.digest = file.digest or file.present_digest()
        return {location: file.digest for location, (_, file) in self._held.beside.items()}

    def parse(self, outputs: Sequence[str] | None) -> Source:
        with self._held.in_use():
            return read_as(self.format, self._model, outputs, self._fetch)

    def release(self) -> None:
        """Let go of what is in memory, once the parsed model has taken what it needs."""
        held = self._held
        self._model = held.model = held.data = b""
        # A file that has no digest, or that is opened after this, leaves no room.
        held.room = 0 if held.room >= 0 and all(file.digest for _, file in held.beside.values()) else -1
        held.beside = {location: (path, file) for location, (path, file) in held.beside.items() if file.close.alive}

    @property
    def open_files(self) -> list[disk.OpenFile]:
        """Those that are read in place, so that the host holds little of them at a time."""
        return [file for _, file in self._held.beside.values() if file.close.alive]

    def require_as_hashed(self) -> None:
        for file in self.open_files:
            file.require_as_hashed()

    def are_untouched(self) -> bool:
        """Whether all that has been read so far is what was hashed. Large files are read in place, and may change."""
        try:
            self.require_as_hashed()
        except ModelError:
            return False
        return self._held.room >= 0 and not any(file.was_touched for file in self.open_files)
