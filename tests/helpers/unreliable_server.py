"""Serves a folder on loopback to any origin, and fails in the ways that a test asks for."""

import contextlib
import fnmatch
import threading
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        attempt = server.requests[name]
        server.requests[name] += 1
        faults = next((x for pattern, x in server.faults.items() if fnmatch.fnmatch(name, pattern)), [])
        fault = faults[attempt] if attempt < len(faults) else None
        if fault is None:
            super().do_GET()
        elif isinstance(fault, int):
            self.send_error(fault)
        elif fault == "hang":
            server.ended.wait()
        else:
            data = Path(self.translate_path(self.path)).read_bytes()
            self.send_response(200)
            if fault != "cut quietly":
                self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[::-1] if fault == "garbled" else data[: len(data) // 2])

    def end_headers(self):
        self.send_header("Cache-Control", "no-store")
        self.send_header("Access-Control-Allow-Origin", "*")
        super().end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def unreliable_server(folder):
    """`faults` maps patterns of names to what each request in turn meets: a status, "cut", "cut quietly", "garbled"
    or "hang". `requests` counts them by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), lambda *given: _Handler(*given, directory=folder)) as server:
        server.faults, server.requests, server.ended = {}, Counter(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        server.handle_error = lambda *request: None
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
