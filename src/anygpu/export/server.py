"""Serves a folder to browsers on this machine."""

import functools
import io
import socketserver
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from anygpu.errors import InputError, quoted

HOST = "127.0.0.1"

_HEADERS = {
    "Cache-Control": "no-cache",
    "X-Content-Type-Options": "nosniff",
    # Only an isolated page gets a fine clock.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "credentialless",
}


class _Handler(SimpleHTTPRequestHandler):
    # Windows takes these from its registry, where .js is often plain text.
    extensions_map = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css", ".html": "text/html"}  # noqa: RUF012

    def send_head(self) -> io.BytesIO | BinaryIO | None:
        try:
            # A site can point its own name at this machine, and would then be allowed to read the answers.
            is_local = urlsplit(f"//{self.headers.get('Host', '')}").hostname in (HOST, "localhost")
            root, path = Path(self.directory).resolve(), Path(self.translate_path(self.path))
            path = (path / "index.html" if path.is_dir() else path).resolve()
            is_public = not any(part.startswith(".") for part in path.relative_to(root).parts) and path.is_file()
        except (OSError, ValueError):
            is_local, is_public = True, False
        if is_local and is_public:
            return super().send_head()
        self.send_error(HTTPStatus.NOT_FOUND if is_local else HTTPStatus.FORBIDDEN)
        return None

    def end_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, format: str, *arguments: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def server_bind(self) -> None:
        """Without the base class's look-up of this machine's name, which can take seconds."""
        socketserver.TCPServer.server_bind(self)

    def handle_error(self, request: object, client_address: object) -> None:
        """A browser that drops a download is no fault."""


def server_for(folder: Path, port: int) -> ThreadingHTTPServer:
    """Port 0 takes a free one. Hidden files, and links that leave the folder, are not served."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {quoted(folder)}. Make one with `anygpu export MODEL -o FOLDER`.")
    try:
        return _Server((HOST, port), functools.partial(_Handler, directory=str(folder.resolve())))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}. Choose another with --port.") from error
