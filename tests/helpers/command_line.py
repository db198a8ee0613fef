"""Runs the `anygpu` command in a test's own process."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

from anygpu.tools.cli import main

HEADER = '<ir_version: 9, opset_import: ["": 17, "org.example": 1]>'
TWO_INPUTS = """
    two (float[batch, length] a, float[batch, length] b) => (float[batch, length] difference, float[batch, length] relu)
    { difference = Sub(a, b)  inner = Neg(a)  relu = Relu(inner) }
"""
A, B = np.array([[1, -5, 3]], np.float32), np.array([[4, 1, 1]], np.float32)
ORANGE = (255, 102, 0)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds two.onnx, a.npy, b.npy and orange.png."""
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(HEADER + TWO_INPUTS), "two.onnx")
    np.save("a.npy", A)
    np.save("b.npy", B)
    Image.new("RGB", (12, 6), ORANGE).save("orange.png")

    def run(line, *more):
        with pytest.raises(SystemExit) as ended:
            main([*line.split(), *more])
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


def save_identity(shape, element=TensorProto.FLOAT, names=("x", "y")):
    x, y = (helper.make_tensor_value_info(name, element, shape) for name in names)
    graph = helper.make_graph([helper.make_node("Identity", [x.name], [y.name])], "identity", [x], [y])
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), "identity.onnx")


def fitted(command, arguments):
    """The array that a picture becomes, and what the command says of it."""
    report = command(f"run identity.onnx -d numpy -o y.npy --json {arguments}").json
    return np.load("y.npy"), report["inputs"][0]["note"]


def assert_fails(outcome, *fragments):
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.startswith("error: ")
    assert outcome.err.count("error: ") == 1
    for fragment in fragments:
        assert fragment in outcome.err
