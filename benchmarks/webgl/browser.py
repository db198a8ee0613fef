"""anygpu's WebGL export and TensorFlow.js's WebGL backend, in one headless Chromium that has no WebGPU."""

import base64
import json
import os
import shutil
import statistics
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Browser, Error, sync_playwright

import anygpu
from anygpu.export.server import server_for
from benchmarks import command
from benchmarks.cases import Array, Detector, Operator
from benchmarks.results import Cell
from benchmarks.webgl.subjects import Subject, fault

_PACKAGES = Path(__file__).parent.parent / "node_modules/@tensorflow"
_PARTS = ("core", "converter", "backend-cpu", "backend-webgl")
_FLAGS = ["--disable-blink-features=WebGPU", "--enable-unsafe-swiftshader", "--disable-background-networking"]
_ROUNDS, _ROUND_SECONDS = 7, 0.5

# The departures from TensorFlow.js's defaults that can bear on a case. `dataSync` is a way to read, not a flag.
_DIRECT = [("WEBGL_EXP_CONV", True), ("WEBGL_CONV_IM2COL", False)]
_ALWAYS = [("WEBGL_PACK", False), ("dataSync", True)]
_CHANGES = {
    "Conv": [*_DIRECT, *_ALWAYS],
    "ConvTranspose": [("WEBGL_PACK_CONV2DTRANSPOSE", False), *_ALWAYS],
    "detector": [*_DIRECT, ("WEBGL_PACK_DEPTHWISECONV", False), ("WEBGL_PACK_CONV2DTRANSPOSE", False), *_ALWAYS],
}


class _Tab:
    """page.js, in a context of its own."""

    def __init__(self, browser: Browser, address: str) -> None:
        self._page = browser.new_page()
        self._page.goto(address)

    def call(self, function: str, argument: object = None) -> Any:
        script = "async ([name, argument]) => (await import('/page.js'))[name](argument)"
        return self._page.evaluate(script, [function, argument])

    def outputs(self) -> list[Array]:
        return [
            np.frombuffer(base64.b64decode(address.partition(",")[2]), np.float32).reshape(shape)
            for shape, address in self.call("outputs")
        ]

    def close(self) -> None:
        self._page.close()


class _Entrant:
    """An engine in one mode. It drops out at its first error or wrong result."""

    def __init__(self, tab: _Tab, subject: Subject, opener: str, job: Mapping[str, Any]) -> None:
        self.tab, self._subject, self.cell = tab, subject, Cell()
        self.times: list[float] = []
        with self._checked():
            self.cell.figures["first_seconds"] = tab.call(opener, job)

    @property
    def seconds(self) -> float:
        return np.inf if self.cell.failure else self.cell.figures["seconds"]

    def time(self, seconds: float) -> None:
        if not self.cell.failure:
            with self._checked():
                timed = self.tab.call("time", seconds)
                self.times += timed["times"]
                self.cell.figures |= {"seconds": statistics.median(self.times), "draws": timed["draws"]}

    @contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
            failure = fault(self._subject, self.tab.outputs())
        except Error as error:
            failure = error.message.splitlines()[0]
        if failure:
            self.cell = Cell(failure=failure)


class Bench:
    def __init__(self, browser: Browser, folder: Path, address: str, quick: bool) -> None:
        self._browser, self._folder, self._address, self._quick = browser, folder, address, quick
        self._seconds = 0 if quick else _ROUND_SECONDS

    def facts(self) -> dict[str, str]:
        tab = self._tab()
        renderer = tab.call("renderer")
        tab.close()
        package = json.loads((_PACKAGES / "tfjs-backend-webgl/package.json").read_text(encoding="utf-8"))
        return {"renderer": renderer, "Chromium": self._browser.version, "TensorFlow.js": package["version"]}

    def measure(self, subject: Subject) -> dict[str, Cell]:
        case = subject.case
        job: dict[str, Any] = {"input": self._served(f"{case.name}-input", case.input()), "shape": case.shape}
        job |= {"outputs": subject.outputs}
        ours = _Entrant(self._tab(), subject, "openExport", job | {"module": self._export(subject)})
        ours.time(self._seconds)
        theirs = self._best_tensorflow(subject, job | self._tensorflow_job(subject))
        self._take_turns(ours, theirs, rounds=1 if self._quick else _ROUNDS)
        ours.tab.close()
        theirs.tab.close()
        return {"anygpu": ours.cell, "tfjs": theirs.cell}

    def _take_turns(self, *entrants: _Entrant, rounds: int) -> None:
        """Time them anew, so that all meet the same load on the machine."""
        for entrant in entrants:
            entrant.times.clear()
        for entrant in entrants * rounds:
            entrant.time(self._seconds)

    def _best_tensorflow(self, subject: Subject, job: Mapping[str, Any]) -> _Entrant:
        """Each change is tried in turn, and kept if it is faster."""
        tried: dict[str, float | str] = {}

        def entrant(mode: Mapping[str, bool]) -> _Entrant:
            new = _Entrant(self._tab(), subject, "openTensorFlow", {**job, "mode": mode})
            new.time(self._seconds)
            name = ", ".join(f"{flag}={str(value).lower()}" for flag, value in mode.items()) or "default"
            tried[name] = new.cell.failure or new.seconds
            new.cell.details = {"mode": name, "tried": tried}
            command.say(f"{subject.case.name}, tfjs, {name}: {new.cell.failure or f'{1e3 * new.seconds:.1f} ms'}")
            return new

        mode: dict[str, bool] = {}
        best = entrant(mode)
        first_seconds = best.cell.figures.get("first_seconds")
        changes = _CHANGES[subject.case.op_type if isinstance(subject.case, Operator) else "detector"]
        for flag, value in changes[:1] if self._quick else changes:
            other = entrant(mode | {flag: value})
            if best.seconds / 2 < other.seconds < 2 * best.seconds:
                self._take_turns(best, other, rounds=1)
            if other.seconds < best.seconds:
                best, other, mode = other, best, mode | {flag: value}
            other.tab.close()
        if first_seconds and not best.cell.failure:
            # Later modes find shaders in the browser's cache.
            best.cell.figures["first_seconds"] = first_seconds
        return best

    def _tab(self) -> _Tab:
        return _Tab(self._browser, self._address)

    def _served(self, name: str, array: Array) -> str:
        np.ascontiguousarray(array).tofile(self._folder / f"{name}.bin")
        return f"/{name}.bin"

    def _export(self, subject: Subject) -> str:
        name = subject.case.name
        with anygpu.load(subject.model, device="numpy", outputs=subject.outputs) as model:
            feeds = {model.inputs[0].name: subject.case.input()}
            model.export(self._folder / name, feeds, backends=["webgl"], dynamic=False)
        return f"/{name}/model.js"

    def _tensorflow_job(self, subject: Subject) -> dict[str, Any]:
        case, scripts = subject.case, [f"/tf-{part}.es2017.min.js" for part in _PARTS]
        if isinstance(case, Detector):
            assert isinstance(subject.model, Path)
            for file in (subject.model, subject.model.with_suffix(".bin")):
                shutil.copy(file, self._folder)
            return {"scripts": scripts, "graph": f"/{subject.model.name}"}
        weight = case.weight().transpose(2, 3, 1, 0)
        return {
            "scripts": scripts,
            "filter": self._served(f"{case.name}-filter", weight),
            "filterShape": weight.shape,
            "transposed": case.op_type == "ConvTranspose",
            "outputShape": subject.expected[0].shape,
            "stride": case.stride,
            "padding": case.padding,
        }


@contextmanager
def opened(quick: bool) -> Iterator[Bench]:
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        raise RuntimeError("Chromium was not found. Put it on PATH, or set CHROMIUM to its path")
    scripts = [_PACKAGES / f"tfjs-{part}/dist/tf-{part}.es2017.min.js" for part in _PARTS]
    if not all(script.exists() for script in scripts):
        raise RuntimeError("TensorFlow.js is not installed. Run `npm install` in the benchmarks folder")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        for script in (*scripts, Path(__file__).with_name("page.js")):
            shutil.copy(script, folder)
        (folder / "index.html").write_text('<!doctype html><link rel="icon" href="data:,">', encoding="utf-8")
        with (
            server_for(folder, 0) as server,
            playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
        ):
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield Bench(browser, folder, f"http://127.0.0.1:{server.server_address[1]}/", quick)
            finally:
                server.shutdown()
