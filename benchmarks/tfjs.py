"""TensorFlow.js in a Node process."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from benchmarks.cases import Array, Detector

_SCRIPT = Path(__file__).with_suffix(".mjs")
_ANSWER = "answer "


class TensorFlowJs:
    def __init__(self, process: "subprocess.Popen[str]", scratch: Path) -> None:
        self._process, self._scratch = process, scratch

    def ask(self, command: str, **arguments: object) -> Any:
        """Call one of the script's commands."""
        assert self._process.stdin and self._process.stdout
        # If Node has died, its output says why.
        with suppress(OSError):
            print(json.dumps({"command": command, **arguments}), file=self._process.stdin, flush=True)
        printed = []
        for line in self._process.stdout:
            if line.startswith(_ANSWER):
                return json.loads(line.removeprefix(_ANSWER))
            printed.append(line.strip())
        if any("Cannot find module" in line for line in printed):
            raise RuntimeError("TensorFlow.js is not installed. Run `npm install` in the benchmarks folder")
        reasons = [line for line in printed if "Error:" in line] or printed[-3:]
        raise RuntimeError(f"Node ended with status {self._process.wait()}: {' '.join(reasons)}")

    def load(self, case: Detector, models: Path, x: Array) -> None:
        x.tofile(self._scratch / "input")
        files = {"file": str(case.path(models)), "input": str(self._scratch / "input")}
        self.ask("load", **files, shape=x.shape, outputs=case.outputs)

    def outputs(self) -> list[Array]:
        saved = self.ask("save", folder=str(self._scratch))
        return [np.fromfile(output["file"], np.float32).reshape(output["shape"]) for output in saved]


@contextmanager
def start(backend: Literal["cpu", "webgpu"]) -> Iterator[TensorFlowJs]:
    node = shutil.which("node")
    if node is None:
        raise RuntimeError("TensorFlow.js needs Node 20 or later, and there is no `node` on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        pipe = subprocess.PIPE
        command = [node, str(_SCRIPT), backend]
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, encoding="utf-8")
        try:
            yield TensorFlowJs(process, Path(scratch))
        finally:
            process.kill()
            process.communicate()
