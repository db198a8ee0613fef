"""Downloads one file with Requests. That is slow to import, so this module is imported only when it is needed."""

import filecmp
import ssl
import uuid
from collections.abc import Callable
from http.client import responses
from pathlib import Path
from typing import IO, Any
from urllib.parse import urljoin

import requests
from requests.adapters import HTTPAdapter
from rich import progress
from rich.console import Console
from urllib3 import Retry
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError, ReadTimeoutError, SSLError

from anygpu.errors import quoted
from anygpu.support.files import reason_for
from anygpu.version import __version__

TIMEOUT_SECONDS = 30.0
# A server's Retry-After may be hours.
RETRIES = Retry(
    total=2,
    backoff_factor=1,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    raise_on_status=False,
    respect_retry_after_header=False,
)

_CHUNK_BYTES = 1 << 18
# Weights hardly shrink, and a plain body tells its length.
_HEADERS = {"User-Agent": f"anygpu/{__version__}", "Accept-Encoding": "identity"}
# Without a package for one of these, urllib3 would hand the body over as it came.
_OPTIONAL_ENCODINGS = {"br", "zstd", "compress"}


class _Adapter(HTTPAdapter):
    """Trusts the system's certificates too, where a company keeps its own."""

    def __init__(self) -> None:
        super().__init__(max_retries=RETRIES)
        self._context = ssl.create_default_context()

    def build_connection_pool_key_attributes(self, request: Any, verify: Any, cert: Any = None) -> Any:
        host, options = super().build_connection_pool_key_attributes(request, verify, cert)
        return host, {**options, "ssl_context": self._context}


def download(url: str, target: Path, *, use_proxy: bool, check_redirect: Callable[[str, str], None]) -> None:
    """`target` is replaced once the file is complete. Raises OSError or ValueError.

    `check_redirect` gets the addresses that a redirect leads from and to, and raises to keep it from being followed.
    """

    def on_response(response: requests.Response, **_: Any) -> None:
        if response.is_redirect:
            check_redirect(response.url, urljoin(response.url, response.headers["Location"]))

    with requests.Session() as session:
        session.mount("http://", HTTPAdapter(max_retries=RETRIES))
        session.mount("https://", _Adapter())
        session.headers.update(_HEADERS)
        session.hooks["response"].append(on_response)
        retries = RETRIES
        try:
            while True:
                proxies = None if use_proxy else {"http": "", "https": ""}
                with session.get(url, stream=True, timeout=TIMEOUT_SECONDS, proxies=proxies) as response:
                    _require_file(response)
                    try:
                        _save(response, target)
                        return
                    # Once a streamed body has begun, urllib3 has to be told of a failure.
                    except (ProtocolError, ReadTimeoutError, SSLError) as error:
                        retries = retries.increment("GET", url, error=error)
                retries.sleep()
        except (requests.RequestException, HTTPError) as error:
            raise ConnectionError(_reason(error)) from error


def _reason(error: BaseException) -> str:
    """The innermost error's text. The outer ones repeat the URL's query, where tokens travel."""
    wrapped = error.reason if isinstance(error, MaxRetryError) else error.__cause__
    inner = next((item for item in (wrapped, *error.args) if isinstance(item, BaseException)), None)
    return _reason(inner) if inner else getattr(error, "strerror", None) or str(error) or type(error).__name__


def _require_file(response: requests.Response) -> None:
    if (status := response.status_code) not in (200, 203):
        raise ValueError(f"the server answered {status} {responses.get(status, '')}")
    # Kept, a log-in or preview page would pass for the model from then on.
    if response.headers.get("Content-Type", "").lower().startswith("text/html"):
        raise ValueError("it is a web page. Give the address of the file itself")
    encodings = {name.strip() for name in response.headers.get("Content-Encoding", "").lower().split(",")}
    if unknown := encodings.intersection(_OPTIONAL_ENCODINGS).difference(response.raw.CONTENT_DECODERS):
        raise ValueError(f'the server compresses it with {unknown.pop()}. Try pip install "urllib3[brotli,zstd]"')


def _save(response: requests.Response, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{uuid.uuid4().hex}.part")
    try:
        with partial.open("xb") as file:
            _copy_with_progress(response, file, target.name)
            if file.tell() == 0:
                raise ValueError("the file is empty")
        try:
            partial.replace(target)
        except PermissionError as error:
            # Windows replaces no file that is open, as it may be by one who has just downloaded it too.
            if not (target.is_file() and filecmp.cmp(partial, target, shallow=False)):
                raise PermissionError(error.errno, reason_for(error)) from None
    finally:
        partial.unlink(missing_ok=True)


def _copy_with_progress(response: requests.Response, file: IO[bytes], name: str) -> None:
    console = Console(stderr=True)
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
        task = bar.add_task(quoted(name), total=response.raw.length_remaining)
        for chunk in response.raw.stream(_CHUNK_BYTES, decode_content=True):
            file.write(chunk)
            bar.update(task, completed=response.raw.tell() or file.tell())
