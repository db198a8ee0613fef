"""Finds a model: on disk, in memory, on Hugging Face, or at an https URL.

A URL is downloaded once and then trusted to stay the same. Hugging Face's client keeps its own cache.
"""

from __future__ import annotations

import hashlib
import ipaddress
import os
import re
import time
import urllib.error
import uuid
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, TYPE_CHECKING, overload
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from anygpu.errors import InputError, ModelError, quoted
from anygpu.files import cache_folder
from anygpu.version import __version__

# These take a tenth of the time that importing anygpu does, so only a download imports them.
if TYPE_CHECKING:
    import http.client
    import urllib.request

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview

TIMEOUT_SECONDS = 30.0
RETRY_PAUSES_SECONDS = (0.5, 2.0)

_CHUNK_BYTES = 1 << 18
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
# Two letters at least, so that a Windows drive is not a scheme.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_HUB_ADDRESS = re.compile(r"(?i:hf)://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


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
    _download(url, target)
    return target


def fetch_sibling(source: ModelSource, relative_path: str) -> None:
    """Put a file that lies beside a remote model in the same place beside its cached copy."""
    scheme = _scheme_of(source)
    if scheme is None:
        return
    if _leaves_folder(relative_path):
        raise ModelError(
            f"{_shown(str(source))} refers to the file {quoted(relative_path)}, which is not inside the model's folder."
        )
    relative = PurePosixPath(relative_path)
    if scheme == "hf":
        _from_hub(f"{str(source).rpartition('/')[0]}/{relative}")
        return
    url = _checked_url(str(source))
    parts = urlsplit(url)
    sibling = parts._replace(path=f"{parts.path.rpartition('/')[0]}/{quote(str(relative))}")
    _download(urlunsplit(sibling), _cached_path(url).parent / relative)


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
        raise ModelError(f"cannot open the model {quoted(name)}: no such file.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot open the model {quoted(name)}: {_cause(error)}.") from error
    return path


def _leaves_folder(relative_path: str) -> bool:
    # Windows' rules know both kinds of slash, and drives.
    path = PureWindowsPath(relative_path)
    return bool(path.anchor) or not path.parts or ".." in path.parts or "\0" in relative_path


def _shown(url: str) -> str:
    """An address for a message, without the password or the query, where tokens travel."""
    return quoted(re.sub(r"//[^/]*@", "//", url.partition("?")[0], count=1))


def _cause(error: BaseException) -> str:
    if isinstance(error, urllib.error.HTTPError):
        from http.client import responses

        return f"the server answered {error.code} {responses.get(error.code, '')}".rstrip()
    if isinstance(error, urllib.error.URLError) and isinstance(error.reason, BaseException):
        return _cause(error.reason)
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return "".join(char for char in text.splitlines()[0] if char.isprintable()).rstrip(".")


def _from_hub(source: str) -> Path:
    address = _HUB_ADDRESS.fullmatch(source)
    if address is None or _leaves_folder(address["file"]):
        raise ModelError(
            f"{quoted(source)} does not name a file on Hugging Face. "
            "Expected hf://owner/repo/path/file or hf://owner/repo@revision/path/file."
        )
    from huggingface_hub import errors, hf_hub_download

    revision = unquote(address["revision"]) if address["revision"] else None
    causes: dict[type[Exception], str] = {
        errors.GatedRepoError: "the repository is gated. Accept its terms on huggingface.co, and run `hf auth login`",
        errors.RepositoryNotFoundError: "there is no such repository. If it is private, run `hf auth login`",
        errors.RevisionNotFoundError: "the repository has no such revision",
        errors.LocalEntryNotFoundError: "Hugging Face cannot be reached or does not offer it, and it is not cached",
        errors.EntryNotFoundError: "the repository has no such file",
    }
    try:
        return Path(hf_hub_download(address["repo"], address["file"], revision=revision, library_name="anygpu"))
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


def _checked_redirects() -> urllib.request.BaseHandler:
    from urllib.request import HTTPRedirectHandler

    class CheckedRedirects(HTTPRedirectHandler):
        def redirect_request(
            self,
            req: urllib.request.Request,
            fp: IO[bytes],
            code: int,
            msg: str,
            headers: http.client.HTTPMessage,
            newurl: str,
        ) -> urllib.request.Request | None:
            stays_on_this_machine = newurl.startswith("http://") and _is_loopback(req.full_url) and _is_loopback(newurl)
            if not newurl.startswith("https://") and not stays_on_this_machine:
                fp.close()
                raise ValueError(f"it redirects to {_shown(newurl)}, which is not https")
            return super().redirect_request(req, fp, code, msg, headers, newurl)

    return CheckedRedirects()


def _may_pass(error: BaseException) -> bool:
    """Whether another try could succeed."""
    from http.client import HTTPException
    from ssl import SSLCertVerificationError, SSLError

    if isinstance(error, urllib.error.HTTPError):
        return error.code in _PASSING_STATUSES
    if isinstance(error, urllib.error.URLError):
        return not isinstance(error.reason, SSLCertVerificationError)
    return isinstance(error, ConnectionError | TimeoutError | SSLError | HTTPException)


def _download(url: str, target: Path) -> None:
    from http.client import HTTPException

    for pause in (*RETRY_PAUSES_SECONDS, None):
        try:
            if not target.is_file():
                _download_once(url, target)
            return
        except (OSError, ValueError, HTTPException) as error:
            if pause is None or not _may_pass(error):
                is_disk_error = type(error) is not urllib.error.HTTPError and getattr(error, "filename", None)
                place = f" to {quoted(target.parent)}" if is_disk_error else ""
                raise ModelError(f"cannot download {_shown(url)}{place}: {_cause(error)}.") from error
            time.sleep(pause)


def _download_once(url: str, target: Path) -> None:
    from urllib.request import ProxyHandler, Request, build_opener

    # A proxy's loopback is not this machine's.
    proxies = ProxyHandler({} if _is_loopback(url) else None)
    request = Request(url, headers={"User-Agent": f"anygpu/{__version__}"})
    with build_opener(proxies, _checked_redirects()).open(request, timeout=TIMEOUT_SECONDS) as response:
        # Kept, a log-in or preview page would pass for the model from then on.
        if response.headers.get_content_type() == "text/html":
            raise ValueError("it is a web page. Give the address of the file itself")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f"{uuid.uuid4().hex}.part")
        try:
            with partial.open("xb") as file:
                _copy_with_progress(response, file, target.name)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _copy_with_progress(response: http.client.HTTPResponse, file: IO[bytes], name: str) -> None:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    expected = response.length
    bar = progress.Progress(
        progress.TextColumn("Downloading {task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    with bar:
        task = bar.add_task(quoted(name), total=expected)
        while chunk := response.read1(_CHUNK_BYTES):
            file.write(chunk)
            bar.advance(task, len(chunk))
    # http.client takes a connection that closes early for the end of the file.
    if expected is not None and file.tell() != expected:
        raise ConnectionError(f"the download ended after {file.tell():,} of {expected:,} bytes")
    if file.tell() == 0:
        raise ValueError("the file is empty")
