"""Headless Chromium as a script's host. Its page fetches each request, so no debugger is attached while it is timed."""

import functools
import json
import os
import queue
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from benchmarks.scripts import Script

_HERE = Path(__file__).parent
_PAGE = """<!doctype html><link rel="icon" href="data:,">
<script type="importmap">{ "imports": { "/scripts/node.mjs": "/scripts/chromium.mjs" } }</script>
<script type="module">import { start } from "/scripts/chromium.mjs"; start();</script>"""
# The sandbox cannot start in most containers, and the page is our own.
_FLAGS = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--no-first-run", "--enable-logging=stderr"]
_FLAGS += ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
_FLAGS += ["--enable-gpu", "--enable-unsafe-webgpu", "--enable-webgpu-developer-features", "--ignore-gpu-blocklist"]


class _InChromium(Script):
    process: "subprocess.Popen[bytes]"

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch)
        self.site = scratch / "site"
        self.requests, self.answers = queue.SimpleQueue[bytes](), queue.SimpleQueue[bytes]()
        self._links: dict[Path, str] = {}

    def address(self, file: Path) -> str:
        if (folder := file.resolve().parent) not in self._links:
            (self.site / self._links.setdefault(folder, str(len(self._links)))).symlink_to(folder)
        return f"/{self._links[folder]}/{quote(file.name)}"

    def ask(self, command: str, **arguments: object) -> Any:
        self.requests.put(json.dumps({"command": command, **arguments}).encode())
        return self.answer()

    def answer(self) -> Any:
        while self.process.poll() is None:
            try:
                error, result = json.loads(self.answers.get(timeout=1))
            except queue.Empty:
                continue
            if error:
                raise RuntimeError(f"Chromium: {error}")
            return result
        printed = (self.scratch / "log").read_text(encoding="utf-8", errors="replace").splitlines()
        raise RuntimeError(f"Chromium ended with status {self.process.returncode}: {' '.join(printed[-3:])}")


class _Handler(SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    extensions_map = {".js": "text/javascript", ".mjs": "text/javascript", ".html": "text/html"}  # noqa: RUF012

    def __init__(self, script: _InChromium, *arguments: Any) -> None:
        self._script = script
        super().__init__(*arguments, directory=str(script.site))

    def do_POST(self) -> None:
        """Brings the last answer, and waits for the next request."""
        self._script.answers.put(self.rfile.read(int(self.headers["Content-Length"])))
        request = self._script.requests.get()
        self.send_response(200)
        self.send_header("Content-Length", str(len(request)))
        self.end_headers()
        self.wfile.write(request)

    def end_headers(self) -> None:
        # Only an isolated page gets a fine clock.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, format: str, *arguments: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request: object, client_address: object) -> None:
        """The browser is stopped with its connections open."""


@contextmanager
def start_chromium(
    command: Sequence[str], script: str, *arguments: str, toggles: Sequence[str] = ()
) -> Iterator[Script]:
    """`command` is the program with any flags of its own, and `toggles` are Dawn's."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        host = _InChromium(Path(scratch))
        host.site.mkdir()
        (host.site / "index.html").write_text(_PAGE, encoding="utf-8")
        (host.site / "scripts").symlink_to(_HERE)
        (host.site / "packages").symlink_to(Path(os.environ.get("NODE_PATH", _HERE / "node_modules")).resolve())
        server = _Server(("127.0.0.1", 0), functools.partial(_Handler, host))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/?{urlencode({'argument': [script, *arguments]}, True)}"
        flags = [*_FLAGS, f"--user-data-dir={scratch}/profile", f"--enable-dawn-features={','.join(toggles)}"]
        with server, (host.scratch / "log").open("wb") as log:
            host.process = subprocess.Popen([command[0], *flags, *command[1:], address], stdout=log, stderr=log)
            try:
                host.answer()
                yield host
            finally:
                host.process.terminate()
                host.process.wait()
                server.shutdown()
