"""Writes an export whole or not at all, and touches no file that an export did not write.

A list in the folder names the last export's files, with their hashes. One that was changed since is the user's.
"""

import contextlib
import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from anygpu.errors import InputError, quoted
from anygpu.export.documents import FORMAT, VERSION
from anygpu.plan import encoding

LIST = "anygpu-export.json"

_SAFE_NAME = re.compile(r"(example/)?\w[\w.-]*")
_CONTENT_NAMED = re.compile(r"(weights|plan|text)-[0-9a-f]{16}\.\w+")


def write(folder: Path, files: Iterable[tuple[str, bytes]]) -> None:
    try:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"cannot export to {quoted(folder)}: it is a file.")
        # On the same file system as the folder, so that files move in without a copy.
        home = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.is_dir())
        staging = home / f".anygpu-{uuid.uuid4().hex}.part"
        try:
            (staging / "new/example").mkdir(parents=True)
            hashes = {}
            for name, content in files:
                (staging / "new" / name).write_bytes(content)
                hashes[name] = hashlib.sha256(content).hexdigest()
            listing = {"format": FORMAT, "version": VERSION, "files": hashes}
            (staging / "new" / LIST).write_text(json.dumps(listing, indent=1), encoding="utf-8")
            if folder.is_dir():
                _merge(staging, folder, hashes)
            else:
                folder.absolute().parent.mkdir(parents=True, exist_ok=True)
                (staging / "new").rename(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise InputError(f"cannot export to {quoted(folder)}: {error.strerror or error}.") from error


def _merge(staging: Path, folder: Path, hashes: Mapping[str, str]) -> None:
    """The old model keeps working until model.js is replaced, as its weights and plans go last."""
    own = _own_files(folder)
    for name in (*hashes, LIST):
        path = folder / name
        if path.parent != folder and path.parent.is_symlink():
            raise InputError(f"cannot export to {quoted(folder)}: {quoted(path.parent)} is a link.")
        if (path.exists() or path.is_symlink()) and name not in own and _hash(path) != hashes.get(name, ""):
            raise InputError(
                f"cannot export to {quoted(folder)}: {quoted(name)} is there, and is not as an export left it. "
                "Move it away, or choose another folder."
            )
    (staging / "old/example").mkdir(parents=True)
    with contextlib.ExitStack() as undo:
        if not (folder / "example").is_dir():
            (folder / "example").mkdir()
            undo.callback((folder / "example").rmdir)
        for name in (*hashes, LIST):
            if (folder / name).exists():
                undo.callback(Path(shutil.copy2(folder / name, staging / "old" / name)).replace, folder / name)
            else:
                undo.callback((folder / name).unlink, missing_ok=True)
            (staging / "new" / name).replace(folder / name)
        undo.pop_all()
    for name in own - {*hashes, LIST}:
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def _own_files(folder: Path) -> set[str]:
    """A damaged shard counts too, so that exporting again mends it."""
    try:
        listing = json.loads((folder / LIST).read_bytes())
        files = dict(listing["files"]) if listing["format"] == FORMAT else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        files = None
    if files is None:
        return set()
    present = {name: found for name in files if _SAFE_NAME.fullmatch(str(name)) and (found := _hash(folder / name))}
    return {LIST} | {name for name, found in present.items() if found == files[name] or _CONTENT_NAMED.fullmatch(name)}


def _hash(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def summary(folder: Path) -> dict[str, Any]:
    """What the export in a folder takes and gives, and the size of the weights of each backend's plain plan.

    A page downloads one backend's, so the outer sizes are those of the first, and no sum.
    """
    names = list(json.loads((folder / LIST).read_bytes())["files"])
    plans = (json.loads((folder / name).read_bytes()) for name in names if name.startswith("plan-"))
    described = [(plan.get("backend", "webgpu"), plan["model"]) for plan in plans if "model" in plan]
    models = {backend: model for backend, model in described if not model.get("features")}
    weights = {}
    for backend, model in models.items():
        size = sum(model["weights"])
        weights[backend] = {"weight_bytes": size, "shards": model.get("shards", -(-size // encoding.SHARD_BYTES))}
    first = next(iter(models))
    return {
        **{
            side: [{key: tensor[key] for key in ("name", "dtype", "shape")} for tensor in models[first][side]]
            for side in ("inputs", "outputs")
        },
        **weights[first],
        "backends": weights,
        "variants": [model["features"] for _, model in described if model.get("features")],
        "files": names,
    }
