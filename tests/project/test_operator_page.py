"""docs/operators.md says what the readers support."""

import re
import subprocess
import sys

from folders import ROOT

from anygpu.frontends import onnx, tfjs, tflite
from anygpu.frontends.onnx.definitions import defined_operators
from anygpu.frontends.tfjs import layers


def test_the_page_is_current():
    command = [sys.executable, str(ROOT / "scripts" / "operator_page.py"), "--check"]
    check = subprocess.run(command, capture_output=True, text=True)
    assert check.returncode == 0, check.stderr


def test_each_section_names_exactly_its_operators():
    page = (ROOT / "docs" / "operators.md").read_text(encoding="utf-8")
    named = {part.partition("\n")[0]: set(re.findall("`(.+?)`", part)) for part in re.split("\n##+ ", page)[1:]}
    assert named == {
        "ONNX": set(onnx.OPERATORS) | defined_operators(),
        "TensorFlow.js": set(tfjs.OPERATORS),
        "Refused by design": set(tfjs.REFUSED),
        "Keras layers": {*layers.LAYERS, *layers.CELLS, *layers.STRUCTURAL, *layers.ACTIVATIONS, *layers.OPERATIONS},
        "TFLite": set(tflite.OPERATORS),
    }
