"""Finds a model: on disk, in memory, on Hugging Face, or at an https URL.

A URL is downloaded once and then trusted to stay the same. Hugging Face's client keeps its own cache.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import ipaddress
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TypeVar, overload
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from anygpu.errors import InputError, ModelError, quoted
from anygpu.support.files import cache_folder

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview

_Parsed = TypeVar("_Parsed")

_HEAD_BYTES = 4096
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd"
# Two letters at least, so that a Windows drive is not a scheme.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# "owner/repo", perhaps with more after it, but not a file in a folder.
_BARE_REPOSITORY = re.compile(
    r"[A-Za-z0-9][\w.-]*/(?![^/]*\.(?:onnx|tflite|json|gguf|safetensors|pt2)$)\w[\w.-]*(?:[/@]|$)"
)
# The grammar of the client's `parse_hf_uri`, which its 0.x releases lack. `HfFileSystem` would need the network.
_HUB_ADDRESS = re.compile(
    r"""(?i:hf)://
    (?: (?P<type>model|dataset|space|kernel)s/ | (?!(?:model|dataset|space|kernel|bucket)s/) )
    (?P<repo>[^/@]+/[^/@]+)
    (?: @(?P<revision>refs/pr/\d+ | refs/convert/[\w.-]+ | [^/]+) )?
    (?: /(?P<file>.*) )?""",
    re.VERBOSE,
)


class _DownloadError(ModelError):
    """A file has not arrived, which says nothing against those that have."""


def read(
    source: str | os.PathLike[str] | bytes, parse: Callable[[Path | bytes, Callable[[str], None]], _Parsed]
) -> _Parsed:
    """Call `parse` on the model, and on a function that fetches the files beside it.

    Only a parser can tell that a download is damaged. Cached files are then downloaded again, and fresh ones deleted.
    """
    if _scheme_of(source) in (None, "hf"):
        return parse(resolve(source), functools.partial(fetch_sibling, source))
    url = _checked_url(str(source))
    # For each file that the model uses: its URL, and whether it was cached before.
    used = {_cached_path(url): (url, _is_cached(_cached_path(url)))}

    def fetch(relative_path: str) -> None:
        sibling, target = _sibling(url, relative_path)
        used.setdefault(target, (sibling, _is_cached(target)))
        fetch_sibling(source, relative_path)

    while True:
        try:
            return parse(resolve(source), fetch)
        except _DownloadError:
            raise
        except ModelError as error:
            doubtful = {path: address for path, (address, was_cached) in used.items() if was_cached}
            if not doubtful:
                for path in used:
                    with contextlib.suppress(OSError):
                        path.unlink()
                raise
            for path, address in doubtful.items():
                try:
                    _download(address, path)
                except _DownloadError as failure:
                    raise ModelError(f"{error}\nThe cached copy may be damaged, but anygpu {failure}") from failure
                used[path] = address, False


@overload
def resolve(source: str | os.PathLike[str]) -> Path: ...
@overload
def resolve(source: bytes) -> bytes: ...
def resolve(source: ModelSource) -> Path | bytes:
    """The model's bytes, or its path on this machine, after a download if need be.

    Links are not followed: a model's other files lie beside the link, not beside its target.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a model is a path, a URL or bytes, not {type(source).__name__}.")
    scheme = _scheme_of(source)
    if scheme is None:
        return _local_path(source)
    if scheme == "hf":
        return _from_hub(str(source))
    url = _checked_url(str(source))
    target = _cached_path(url)
    if not _is_cached(target):
        _download(url, target)
    return target


def fetch_sibling(source: ModelSource, relative_path: str) -> None:
    """Put a file that lies beside a remote model in the same place beside its cached copy."""
    scheme = _scheme_of(source)
    if scheme is None:
        return
    if scheme == "hf":
        _from_hub(f"{str(source).rpartition('/')[0]}/{_inside_folder(str(source), relative_path)}")
        return
    url, target = _sibling(_checked_url(str(source)), relative_path)
    if not _is_cached(target):
        _download(url, target)


def is_on_hub(source: str) -> bool:
    return _scheme_of(source) == "hf"


def files_in(source: str | os.PathLike[str]) -> list[str]:
    """The files in a folder, on this machine or on Hugging Face, as relative paths. Anything else has none."""
    scheme = _scheme_of(source)
    if scheme is None:
        folder = _local_path(source)
        # A folder on disk may be a whole tree of others, so only the one where exporters put ONNX counts.
        found = [*folder.glob("*"), *folder.glob("onnx/*")] if folder.is_dir() else []
        return sorted(file.relative_to(folder).as_posix() for file in found if not file.name.startswith("."))
    address = _HUB_ADDRESS.fullmatch(str(source))
    if address is None:
        return []
    inside = f"{(address['file'] or '').strip('/')}/".lstrip("/")
    try:
        with _hub_errors(str(source)):
            return sorted(file.removeprefix(inside) for file in _hub_files(address) if file.startswith(inside))
    except ModelError:
        # It may be a file, which needs no listing. If not, downloading it meets the same error.
        if inside:
            return []
        raise


def download_folder() -> Path:
    """Where models from URLs are kept. It is safe to delete."""
    return cache_folder() / "downloads"


def _scheme_of(source: ModelSource) -> str | None:
    match = _SCHEME.match(source) if isinstance(source, str) else None
    return match[1].lower() if match else None


def _local_path(source: str | os.PathLike[str]) -> Path:
    name = os.fsdecode(source)
    if not name:
        raise ModelError("the model's path is empty.")
    try:
        path = Path(name).expanduser()
        path.stat()
    except FileNotFoundError:
        is_repository = isinstance(source, str) and _BARE_REPOSITORY.match(name) and not Path(path.parts[0]).exists()
        advice = f" If it is on Hugging Face, pass {quoted(f'hf://{name}')}." if is_repository else ""
        raise ModelError(f"cannot open the model {quoted(name)}: no such file.{advice}") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot open the model {quoted(name)}: {_cause(error)}.") from error
    return path


def _leaves_folder(relative_path: str) -> bool:
    # Windows' rules know both kinds of slash, and drives.
    path = PureWindowsPath(relative_path)
    return bool(path.anchor) or not path.parts or ".." in path.parts or "\0" in relative_path


def _inside_folder(source: str, relative_path: str) -> PurePosixPath:
    if _leaves_folder(relative_path):
        raise ModelError(
            f"{_shown(source)} refers to the file {quoted(relative_path)}, which is not inside the model's folder."
        )
    return PurePosixPath(relative_path)


def _sibling(url: str, relative_path: str) -> tuple[str, Path]:
    """The URL of a file beside a model, and its place in the cache."""
    relative, parts = _inside_folder(url, relative_path), urlsplit(url)
    sibling = parts._replace(path=f"{parts.path.rpartition('/')[0]}/{quote(str(relative))}")
    return urlunsplit(sibling), _cached_path(url).parent / relative


def _shown(url: str) -> str:
    """An address for a message, without the password or the query, where tokens travel."""
    return quoted(re.sub(r"//[^/]*@", "//", url.partition("?")[0], count=1))


def _cause(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return "".join(char for char in text.splitlines()[0] if char.isprintable()).rstrip(".")


def _from_hub(source: str) -> Path:
    address = _HUB_ADDRESS.fullmatch(source)
    if address is None or _leaves_folder(address["file"] or ""):
        raise ModelError(
            f"{quoted(source)} does not name a file on Hugging Face. "
            "Expected hf://owner/repo/path/file or hf://owner/repo@revision/path/file, "
            "perhaps with models/, datasets/ or spaces/ before the owner."
        )
    from huggingface_hub import hf_hub_download

    with _hub_errors(source):
        repo, file, kind = address.group("repo", "file", "type")
        return Path(hf_hub_download(repo, file, repo_type=kind, revision=_revision(address), library_name="anygpu"))


def _hub_files(address: re.Match[str]) -> list[str]:
    """If Hugging Face cannot be reached, those that are cached."""
    from huggingface_hub import HfApi, errors, snapshot_download

    repo, kind, revision = address["repo"], address["type"], _revision(address)
    try:
        return HfApi(library_name="anygpu").list_repo_files(repo, repo_type=kind, revision=revision)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception:
        cached = Path(
            snapshot_download(repo, repo_type=kind, revision=revision, local_files_only=True, allow_patterns=[])
        )
        return [file.relative_to(cached).as_posix() for file in cached.rglob("*") if file.is_file()]


def _revision(address: re.Match[str]) -> str | None:
    return unquote(address["revision"]) if address["revision"] else None


@contextlib.contextmanager
def _hub_errors(source: str) -> Iterator[None]:
    from huggingface_hub import errors

    causes: dict[type[Exception], str] = {
        errors.GatedRepoError: "the repository is gated. Accept its terms on huggingface.co, and run `hf auth login`",
        errors.RepositoryNotFoundError: "there is no such repository. If it is private, run `hf auth login`",
        errors.RevisionNotFoundError: "the repository has no such revision",
        errors.LocalEntryNotFoundError: "Hugging Face cannot be reached or does not offer it, and it is not cached",
        errors.EntryNotFoundError: "the repository has no such file",
    }
    try:
        yield
    # The client lets the errors of its transports through, and those share no base.
    except Exception as error:
        cause = next((text for kind, text in causes.items() if isinstance(error, kind)), _cause(error))
        raise ModelError(f"cannot download {quoted(source)}: {cause}.") from error


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _checked_url(url: str) -> str:
    """The URL as it is sent, if it is one that may be fetched."""
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_address = False
    if not has_address or parts.scheme not in ("http", "https"):
        raise ModelError(f"cannot download {_shown(url)}: expected https://host/file or hf://owner/repo/file.")
    if parts.scheme == "http" and not _is_loopback(url):
        raise ModelError(f"cannot download {_shown(url)}: plain http is only for this machine. Use https.")
    if parts.username is not None:
        raise ModelError(f"cannot download {_shown(url)}: a user name in a URL is not supported.")
    unescaped = "%/:=&?~+!$,;'@()*[]"
    return urlunsplit(
        parts._replace(path=quote(parts.path, unescaped), query=quote(parts.query, unescaped), fragment="")
    )


def _cached_path(url: str) -> Path:
    name = unquote(urlsplit(url).path.rpartition("/")[2])
    safe_name = re.sub(r"[^A-Za-z0-9._-]", "_", name)[-100:].strip(".") or "model"
    return download_folder() / hashlib.sha256(url.encode()).hexdigest()[:24] / safe_name


def _check_redirect(origin: str, destination: str) -> None:
    scheme = urlsplit(destination).scheme
    if scheme != "https" and not (scheme == "http" and _is_loopback(origin) and _is_loopback(destination)):
        raise ValueError(f"it redirects to {_shown(destination)}, which is not https")


def _is_cached(path: Path) -> bool:
    """A cache may hold a body that was stored still compressed. Read as raw weights, that would raise no error."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return False
    if head.startswith(_GZIP_MAGIC):
        # Weights may begin so by chance.
        with contextlib.suppress(zlib.error):
            zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head)
            return False
    return not head.startswith(_ZSTD_MAGIC)


def _download(url: str, target: Path) -> None:
    from anygpu.support.downloads import download

    try:
        # A proxy's loopback is not this machine's.
        download(url, target, use_proxy=not _is_loopback(url), check_redirect=_check_redirect)
    except (OSError, ValueError) as error:
        place = f" to {quoted(target.parent)}" if getattr(error, "filename", None) else ""
        raise _DownloadError(f"cannot download {_shown(url)}{place}: {_cause(error)}.") from error
