"""Serves exports on loopback, and runs JavaScript beside them in Chromium, under a strict content security policy."""

import itertools
import threading

import numpy as np

import anygpu
from anygpu.export.server import server_for

_BLANK = """<!doctype html><meta http-equiv="Content-Security-Policy" content="default-src 'self'; img-src data:">
<link rel="icon" href="data:,">"""

# `body` sees `load`, `given`, and these helpers.
_SCRIPT = """async ([name, given]) => {{
    const {{ load }} = await import(`/${{name}}/model.js`);
    const plain = (outputs) => Object.entries(outputs).map(([key, x]) => [key, Array.from(x.data), x.shape, x.dtype]);
    const failure = (promise) => promise.then(() => "no failure", (error) => `${{error.name}}: ${{error.message}}`);
    {body}
}}"""


def fed(feeds):
    """A list of pairs, since Playwright drops some keys of an object."""
    return [[name, {"data": np.ravel(x).tolist(), "shape": list(np.shape(x))}] for name, x in feeds.items()]


def arrays(plain):
    return {name: np.array(data, dtype).reshape(shape) for name, data, shape, dtype in plain}


class Site:
    def __init__(self, folder, browser, backends=("webgpu",)):
        """`backends` are what exports get, unless they name their own."""
        self._backends = backends
        self.folder, self._names = folder, itertools.count()
        (folder / "index.html").write_text(_BLANK)
        self._server = server_for(folder, 0)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        # A new tab takes longer than most tests, so they share one, each with a new document.
        self._page, self._errors = browser.new_page(), []
        self._page.on("pageerror", lambda error: self._errors.append(error))
        self._page.goto(self.url)

    def close(self):
        self._page.close()
        self._server.shutdown()
        self._server.server_close()

    def export(self, subject, example, **options):
        name = f"export-{next(self._names)}"
        subject = anygpu.load(subject, device="numpy") if isinstance(subject, bytes) else subject
        subject.export(self.folder / name, example, **{"backends": self._backends, **options})
        return name

    def visit(self, path, use):
        """An error that the page does not handle fails the test."""
        self._errors.clear()
        try:
            if path:
                self._page.goto(f"{self.url}/{path}")
            result = use(self._page)
            assert self._errors == []
            return result
        finally:
            self._page.goto(self.url)

    def evaluate(self, name, body, given=None):
        return self.visit("", lambda page: page.evaluate(_SCRIPT.format(body=body), [name, given]))

    def run(self, name, *runs, worker=False):
        """Each run's outputs, or its error as text."""
        body = """const model = await load({ worker: given.worker });
            const results = [];
            for (const feeds of given.runs) {
                const running = model.run(Object.fromEntries(feeds));
                results.push(await running.then(plain, () => failure(running)));
            }
            return results;"""
        results = self.evaluate(name, body, {"worker": worker, "runs": list(map(fed, runs))})
        return [result if isinstance(result, str) else arrays(result) for result in results]
