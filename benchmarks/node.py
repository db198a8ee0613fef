"""A Node process that runs a model: with tfjs.mjs in TensorFlow.js, or with export.mjs as anygpu exported it."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Array

_ANSWER = "answer "


class Node:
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
            raise RuntimeError("a Node package is not installed. Run `npm install` in the benchmarks folder")
        reasons = [line for line in printed if "Error:" in line] or printed[-3:]
        raise RuntimeError(f"Node ended with status {self._process.wait()}: {' '.join(reasons)}")

    def load(self, model: Path, x: Array, outputs: Sequence[str]) -> None:
        x.tofile(self._scratch / "input")
        tensor = {"input": str(self._scratch / "input"), "shape": x.shape, "dtype": x.dtype.name}
        self.ask("load", file=str(model), outputs=outputs, **tensor)

    def outputs(self) -> list[Array]:
        saved = self.ask("save", folder=str(self._scratch))
        return [np.fromfile(output["file"], np.float32).reshape(output["shape"]) for output in saved]


@contextmanager
def start_node(script: str, *arguments: str) -> Iterator[Node]:
    node = shutil.which("node")
    if node is None:
        raise RuntimeError("the detectors need Node 20.16 or later, and there is no `node` on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        pipe = subprocess.PIPE
        command = [node, str(Path(__file__).with_name(script)), *arguments]
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, encoding="utf-8")
        try:
            yield Node(process, Path(scratch))
        finally:
            process.kill()
            process.communicate()
