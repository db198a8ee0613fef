"""The scripts that run a model in JavaScript, which are export.mjs, tfjs.mjs and ort.mjs, and Node as their host."""

import base64
import json
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Array

_ANSWER = "answer "


class Script(ABC):
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    @abstractmethod
    def ask(self, command: str, **arguments: object) -> Any:
        """Call one of the script's commands."""

    @abstractmethod
    def address(self, file: Path) -> str:
        """The URL at which the script finds a file, with its neighbours beside it."""

    def load(self, model: Path, x: Array, outputs: Sequence[object]) -> None:
        """`outputs` are names, or for onnxruntime-web shapes."""
        x.tofile(self.scratch / "input")
        tensor = {"input": self.address(self.scratch / "input"), "shape": x.shape, "dtype": x.dtype.name}
        self.ask("load", file=self.address(model), outputs=outputs, **tensor)

    def outputs(self) -> list[Array]:
        return [np.frombuffer(base64.b64decode(data), np.float32).reshape(shape) for shape, data in self.ask("outputs")]


class _InNode(Script):
    def __init__(self, process: "subprocess.Popen[str]", scratch: Path) -> None:
        super().__init__(scratch)
        self._process = process

    def address(self, file: Path) -> str:
        return file.resolve().as_uri()

    def ask(self, command: str, **arguments: object) -> Any:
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


@contextmanager
def start_node(script: str, *arguments: str) -> Iterator[Script]:
    node = shutil.which("node")
    if node is None:
        raise RuntimeError("the detectors need Node 20.16 or later, and there is no `node` on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        pipe = subprocess.PIPE
        command = [node, str(Path(__file__).with_name(script)), *arguments]
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, encoding="utf-8")
        try:
            yield _InNode(process, Path(scratch))
        finally:
            process.kill()
            process.communicate()
